"""The section of a report on a captured program: its kernels by cost, what launches them, and the effect of a swap."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import structs

from lab.analysis.call_tree import call_tree, has_nvtx_ranges
from lab.analysis.kernels import (
    estimated_share,
    kernel_costs,
    prediction_of,
    total_cost,
    untimed_besides_kernels,
    untimed_work,
)
from lab.analysis.origin import Origin
from lab.model.grades import Grade
from lab.model.hazards import unwaived
from lab.model.results import CapturedRun, Results
from lab.report import formatting as fmt
from lab.report import plots
from lab.report.bottleneck import brief_bottleneck, explain_difference
from lab.report.capture_verdicts import capture_verdicts, check_gap, hazard_cell
from lab.report.document import (
    MAX_SUMMARY_ROWS,
    Answer,
    Block,
    Bullets,
    Picture,
    Table,
    Toned,
    Verdict,
    fold,
    without_empty,
)
from lab.report.flame_graph import flame_graph
from lab.report.predictions import step_table
from lab.report.source_view import code_at, listing, source_fold
from lab.report.swap_table import replaced_steps, swap_table
from lab.support.grouping import group_by
from lab.support.text import without_folders
from lab.timing.interval import predicted_speedup

_MAX_NAME_LENGTH = 36
_SWAP_COLOUR = plots.COLOURS[1]


@dataclass(eq=False)
class CaptureSection(Origin):
    """The report on one program on one device. It implements `compose.Section`."""

    original: CapturedRun
    swapped: CapturedRun | None  # The same program with replacements, if any were swapped in.

    @property
    def title(self) -> str:
        """The program, its replacements and the device."""
        replacements = f" with {self.swapped.variant}" if self.swapped else ""
        return f"{self.original.family}{replacements} on {self.device}"

    @property
    def _runs(self) -> list[CapturedRun]:
        return [self.original, self.swapped] if self.swapped else [self.original]

    @property
    def _correct_swap(self) -> CapturedRun | None:
        return self.swapped if self.swapped and not self.swapped.is_faulty else None

    def answer(self, is_brief: bool) -> Answer:
        """Say whether to use the replacements, or else which kernel to work on first."""
        return self._swap_answer(self.swapped) if self.swapped else self._profile_answer(self.original)

    def verdicts(self) -> list[Verdict]:
        """Return the hazards and faults, and the kernels that were not fully checked or not timed."""
        return capture_verdicts(self._runs)

    def summary(self, max_rows: int) -> list[Block]:
        """Return the effect of the swap if there was one, and otherwise the costliest kernels and callers."""
        if swapped := self._correct_swap:
            notes = [*_shortened(swapped.remarks, max_rows), _warp_note(swapped)]
            return without_empty(swap_table(self.original, swapped, max_rows), Bullets.from_notes(notes))
        if self.swapped:
            return []
        return without_empty(
            _kernel_table(self.original, max_rows),
            _caller_table(self.original, max_rows // 2),
            Bullets.from_notes(_notes(self.original), max_length=500),
        )

    def picture(self) -> Picture | None:
        """Plot the speedups of a swap, or else the flame graph."""
        if not ((swapped := self._correct_swap) and (speedup := swapped.any_speedup)):
            return flame_graph(self.original, self, has_nvtx_ranges(self.original.capture))
        rows = [plots.SpeedupRow("whole program", _SWAP_COLOUR, speedup, is_chosen=True)]
        for name, (old, new) in replaced_steps(self.original, swapped).items():
            rows.append(plots.SpeedupRow(name, _SWAP_COLOUR, predicted_speedup(old, new)))
        finding = f"With {swapped.variant}, the whole program is {fmt.speedup_text(speedup.value)}"
        about = "Speedup over the original, with its interval"
        return plots.to_picture(plots.speedup_figure(rows), self, f"swap-{self.device}", finding, about)

    def details(self) -> list[Block]:
        """Return the source, the other flame graphs, all kernels and callers, and the model's terms."""
        listings = [
            listing(run.variant, colour, run, f"on {run.device}", [run])
            for run, colour in zip(self._runs, plots.COLOURS, strict=False)
        ]
        blocks = source_fold(listings)
        if (swapped := self._correct_swap) and (count := len(swapped.capture.swapped)) > MAX_SUMMARY_ROWS:
            blocks += fold("All replacements", swap_table(self.original, swapped, count), in_markdown=True)
        for run in filter(None, [self.original, self._correct_swap]):
            which = f" ({run.variant})" if self.swapped else ""
            has_ranges = has_nvtx_ranges(run.capture)
            blocks += [
                *fold(f"All kernels{which}", _kernel_table(run, len(run.capture.kernels) + len(untimed_work(run)))),
                *fold(
                    f"Callers{which}",
                    flame_graph(run, self, by_ranges=True) if has_ranges and self.swapped else None,
                    flame_graph(run, self, by_ranges=False) if has_ranges or self.swapped else None,
                    _caller_table(run, max_rows=60),
                ),
                *fold(f"Bottlenecks{which}", step_table({"": run.prediction}) if run.prediction else None),
                *fold(f"Order-dependent atomics{which}", _order_table(run), in_markdown=True),
            ]
        return blocks

    def _profile_answer(self, run: CapturedRun) -> Answer:
        """Name the first kernel that has a fault, or else the costliest one."""
        capture = run.capture
        if not capture.kernels:
            why = "the program launched no kernel in its own process"
            if capture.launches:
                why = f"the program made {capture.launches:,} launches, and none was in the range to be profiled"
            return Answer("Nothing to rank", why, "caution")
        costs = list(kernel_costs(run).values())
        unit = "warp instructions" if self.grade is Grade.COUNTED else "µs"
        total = f"{fmt.number(total_cost(run))} {unit} {self.evidence}{limits_of_total([run])}"
        if faulty := [entry.kernel.name for entry in costs if entry.kernel.status in ("wrong", "failed")]:
            hazard = next((each for each in unwaived(run.hazards, capture.waivers) if each.kernel == faulty[0]), None)
            line = hazard.lines[0] if hazard and hazard.lines else ""
            fault = f"it has a hazard ({hazard.kind}){fmt.at(line)}" if hazard else "it failed"
            others = f". Also wrong or failed: {fmt.name_list(faulty[1:], 3)}" if len(faulty) > 1 else ""
            return Answer(f"Fix {faulty[0]} first", fault + others, "bad", f"In all: {total}.", code_at(run, line))
        top = costs[0]
        if top.share is None:
            return Answer("Nothing to rank", total, "caution")
        answer = Answer(
            f"Start with {top.kernel.name}",
            f"it takes {'an estimated ' * top.is_estimate}{top.share:.0%} of the {total}",
        )
        if (own := prediction_of(run, [top.kernel.name])) and own.main:
            answer.why = f"It is bound by {brief_bottleneck(own)}."
            answer.code = code_at(run, own.main.line)
        return answer

    def _swap_answer(self, swapped: CapturedRun) -> Answer:
        """Say whether the program with replacements is correct, and how much faster it is."""
        if swapped.is_faulty:
            outcome = "it fails the check" if swapped.status == "wrong" else "the swap failed"
            return Answer(f"Do not use {swapped.variant}", f"{outcome}, so no time is given", "bad")
        if not swapped.capture.swapped:
            return Answer("Nothing was swapped", "every replacement declined its launches", "caution")
        if speedup := swapped.any_speedup:
            effect = (
                f"is {fmt.speedup_with_interval(speedup, confidence=self.confidence if swapped.prediction else '')}"
            )
        else:
            ratio = total_cost(swapped) / (total_cost(self.original) or 1)
            effect = f"issues {fmt.more_or_less(ratio, 'warp instructions', 'before', 'fewer')}"
        lines = f", for {fmt.plural(sum(swapped.sources.values()), 'new line')}" if swapped.sources else ""
        evidence = f"the whole program {effect}, {self.evidence}{fmt.profiled_range(swapped.capture)}{lines}"
        evidence += limits_of_total(self._runs)
        if gap := check_gap(swapped, swapped.capture.swapped):
            evidence += f", but {gap}"
        answer = Answer(
            "No recommendation",
            evidence,
            "caution",
            speedup=speedup,
            subject=swapped.variant,
            colour=_SWAP_COLOUR,
            origin=self,
        )
        if speedup and not swapped.warning:
            answer.advise_by_verdict(swapped.any_verdict, swapped.variant, "the original", self.grade)
        answer.why = "Each launch agrees, but see the warning." if swapped.warning else "The results agree."
        if steps := replaced_steps(self.original, swapped):
            name, (old, new) = max(steps.items(), key=lambda item: abs(item[1][0].us - item[1][1].us))
            sides = [(name, old, self.original), ("its replacement", new, swapped)]
            (slow_name, slow, run), (fast_name, fast, _) = sorted(sides, key=lambda side: -side[1].us)
            slow_name = "The replacement" if run is swapped else slow_name
            answer.why += f" {explain_difference(slow_name, slow, fast_name, fast, answer.tone != 'caution')}"
            answer.code = code_at(run, (slow.main or slow.steps[0]).line)
        return answer


def capture_sections(results: Results) -> list[CaptureSection]:
    """Return a section for each device on which a program was captured.

    A section's summary gets published, so it has neither the program's arguments nor any absolute path.
    """
    captured = [
        structs.replace(case, reason=case.capture.without_arguments(case.reason))
        for case in results.cases
        if isinstance(case, CapturedRun)
    ]
    return [
        without_folders(CaptureSection(device, results.devices[device], first.grade, first, next(iter(rest), None)))
        for device, (first, *rest) in group_by(captured, lambda run: run.device).items()
    ]


def limits_of_total(runs: Sequence[CapturedRun]) -> str:
    """Return the clauses that follow a total: what it leaves out, and how much of the last run's is an estimate."""
    untimed = dict.fromkeys(work.name.strip("()") for run in runs for work in untimed_work(run))
    exclusion = f", excluding what has no time ({fmt.name_list(untimed, 4)})" if untimed else ""
    share = estimated_share(runs[-1])
    return exclusion + (f", where {max(share, 0.01):.0%} is an estimate for native routines" if share else "")


def _kernel_table(run: CapturedRun, max_rows: int) -> Table:
    """List the costliest kernels and the sum of the others. If the total leaves out any work, list that below it."""
    untimed = untimed_work(run)
    entries = kernel_costs(run)
    names = {work.name for work in untimed}
    costs = [entry for name, entry in entries.items() if entry.cost is not None or name not in names]
    unit = fmt.COST_UNITS[run.grade]
    rows = [
        {
            "kernel": fmt.step_name(fmt.truncate(entry.kernel.name, _MAX_NAME_LENGTH), entry.is_estimate),
            "share": fmt.percent(entry.share),
            unit: fmt.number(entry.cost),
            "launches": fmt.number(entry.kernel.launches),
            "bound by": entry.bound,
            "hazards": hazard_cell(entry.kernel, run),
            "location": entry.kernel.location,
        }
        for entry in costs[:max_rows]
    ]
    if rest := costs[max_rows:]:
        rows.append(
            {
                "kernel": f"{len(rest)} more" + ", some estimated" * any(entry.is_estimate for entry in rest),
                "share": fmt.percent(sum(entry.share or 0 for entry in rest)),
                unit: fmt.number(sum(entry.cost or 0 for entry in rest)),
                "launches": fmt.number(sum(entry.kernel.launches for entry in rest)),
            }
        )
    if untimed and costs:
        rows.append({"kernel": "total", "share": fmt.percent(1), unit: fmt.number(total_cost(run))})
    for work in untimed[:max_rows]:
        name = Toned(f"no time: {fmt.truncate(work.name, _MAX_NAME_LENGTH)}", "caution")
        rows.append({"kernel": name, "launches": fmt.number(work.launches)})
        if entry := entries.get(work.name):
            rows[-1] |= {"hazards": hazard_cell(entry.kernel, run), "location": entry.kernel.location}
    if more := untimed[max_rows:]:
        launches = sum(work.launches or 0 for work in more)
        rows.append({"kernel": Toned(f"no time: {len(more)} more", "caution"), "launches": fmt.number(launches)})
    return Table.from_dicts(rows, ends_in_prose=True)


def _caller_table(run: CapturedRun, max_rows: int) -> Table:
    """List the costliest NVTX ranges as a tree, or the costliest functions if the program has no ranges."""
    by_ranges = has_nvtx_ranges(run.capture)
    root = call_tree(run.capture, by_ranges)
    # Callers that enclose every launch say nothing, so the tree starts at the innermost of them.
    while len(root.children) == 1 and not root.exclusive_costs and next(iter(root.children.values())).children:
        (root,) = root.children.values()
    top_costs = sorted((node.cost for _, node in root.walk(0)), reverse=True)[:max_rows]
    shown = list(root.walk(top_costs[-1]))[:max_rows] if top_costs and root.cost else []
    title = "NVTX range" if by_ranges else "caller"
    if root.name:
        title += f" in {fmt.truncate(root.name, _MAX_NAME_LENGTH)}"
    return Table.from_dicts(
        {
            title: "· " * depth + fmt.truncate(node.name, _MAX_NAME_LENGTH),
            "share": fmt.percent(node.cost / root.cost),
            "launches": fmt.number(node.launches),
            "costliest kernels": fmt.truncate(", ".join(node.kernels_by_cost[:2]), 60),
        }
        for depth, node in shown
    )


def _order_table(run: CapturedRun) -> Table:
    """List each kernel's order-dependent atomics in full."""
    rows = [[kernel.name, "; ".join(kernel.atomics)] for kernel in run.capture.kernels if kernel.atomics]
    return Table(["kernel", "atomics"], rows, ends_in_prose=True)


def _notes(run: CapturedRun) -> list[str]:
    """Return the notes on a program: what was profiled, and how."""
    capture = run.capture
    order_dependent = fmt.name_list((kernel.name for kernel in capture.kernels if kernel.atomics), 5)
    return [
        "" if run.is_faulty else run.reason,
        f"The order of atomics can change the results of {order_dependent}." if order_dependent else "",
        fmt.paragraph(
            f"Launches {capture.first:,} to {capture.last:,} of {capture.launches:,} were profiled."
            if capture.kernels
            else "",
            f"Method: {run.timing.method}. To check for hazards, use --device ptx or --device predict."
            if run.timing
            else "",
            "Nothing ran on a GPU. The total assumes that no launches overlap." if run.prediction else "",
            "Nothing ran on a GPU." if run.grade is Grade.SIMULATED else "",
        ),
        fmt.estimate_note(run.estimated_steps),
        *(f"{work.name}: {work.reason}" for work in untimed_besides_kernels(run)),
        _warp_note(run),
        *run.notes,
    ]


def _shortened(remarks: list[str], max_rows: int) -> list[str]:
    """Return the remarks on a swap. Beside a shortened table, a long list must not crowd out the whole summary."""
    kept = max_rows + 2
    if max_rows >= MAX_SUMMARY_ROWS or len(remarks) <= kept + 1:
        return remarks
    return [*remarks[:kept], f"report.md has {len(remarks) - kept} more notes, and names every declined launch."]


def _warp_note(run: CapturedRun) -> str:
    """Say which Warp compiled the kernels, if it is not the one that the program has."""
    capture = run.capture
    if not capture.project_warp:
        return ""
    return f"The program's environment has Warp {capture.project_warp}, and the lab's Warp {capture.warp} stood in."
