"""What Nsight measured, before against after, and how the `ptx` counts compare with its counters."""

from collections.abc import Sequence

from lab.analysis.sheet import Sheet, counted_sheet
from lab.model.results import Case, Profiled
from lab.nsight.metrics import LABELS, combined
from lab.report.document import Block, Table, Text, section
from lab.report.words import number, times

_COMPARED = ("threads_per_warp", "warp_instructions", "load_sectors", "store_sectors", "atomic_requests")
_TITLES = LABELS | {"atomic_requests": "atomic and reduction requests"}


def profile_sections(sheets: Sequence[Sheet]) -> list[Block]:
    """A section for each tool and device that has a profile."""
    blocks: list[Block] = []
    counted = counted_sheet(sheets)
    for sheet in sheets:
        lead = "Taken under the profiler, so none of it enters a verdict."
        if sheet.kind.on_host:
            lead += " These are host times of each step's range: there were no kernels to trace."
        blocks += section(f"Nsight Systems on {sheet.title}", _trace_table(sheet), lead=lead)
        comparison = _against_counts(sheet, counted) if counted else None
        note = Text("PTX instructions are not SASS instructions, so that ratio is not expected to be 1.")
        extra: list[Block] = [note, comparison] if comparison and comparison.rows else []
        blocks += section(f"Nsight Compute on {sheet.title}", _counter_table(sheet), *extra, lead=lead)
    return blocks


def _from(case: Case, tool: str) -> list[Profiled]:
    return [entry for entry in case.profile if entry.tool == tool]


def _trace_table(sheet: Sheet) -> Table:
    rows = [
        [*sheet.cells(point), name, entry.step, entry.kernel, number(entry.calls), number(entry.metrics["duration_us"])]
        for point, row in sheet.grid
        for name, case in row.items()
        for entry in _from(case, "nsys")
    ]
    return Table([*sheet.varying, sheet.experiment.compare, "step", "kernel", "calls", "µs in all"], rows)


def _counter_table(sheet: Sheet) -> Table:
    rows = []
    for point, row in sheet.grid:
        totals = {name: combined([e.metrics for e in _from(case, "ncu")]) for name, case in row.items()}
        for name, after in totals.items():
            before = totals.get(sheet.baseline, {}) if name != sheet.baseline else {}
            cells = [f"{number(before[m])} → " if m in before and m in after else "" for m in LABELS]
            if after:
                rows.append(
                    [*sheet.cells(point), name, *(c + number(after.get(m)) for c, m in zip(cells, LABELS, strict=True))]
                )
    return Table([*sheet.varying, sheet.experiment.compare, *LABELS.values()], rows)


def _against_counts(sheet: Sheet, counted: Sheet) -> Table:
    twins = {(case.variant, repr({"wave": 32} | case.axes)): case for case in counted.cases}
    rows = []
    for case in sheet.cases:
        twin = twins.get((case.variant, repr({"wave": 32} | case.axes)))
        for entry in _from(case, "ncu") if twin else ():
            if counts := twin and twin.counts.get(entry.step):
                seen = entry.metrics | {
                    "atomic_requests": sum(entry.metrics.get(m, 0) for m in ("atomics", "reductions"))
                }
                pairs = [(getattr(counts, metric), seen.get(metric)) for metric in _COMPARED]
                cells = [f"{number(a)} / {number(b)}" + (f" = {times(a / b)}" if a and b else "") for a, b in pairs]
                rows.append([*sheet.cells(sheet.point(case)), sheet.contender(case), entry.step, *cells])
    header = [*sheet.varying, sheet.experiment.compare, "step", *(f"{_TITLES[m]}: ptx / ncu" for m in _COMPARED)]
    return Table(header, rows, fold="ptx counts against ncu's, at equal sizes")
