"""The comment that `compare` prints."""

from lab.analysis.regressions import Change, Comparison
from lab.devices import kinds
from lab.model.results import Case
from lab.report.document import Block, Bullets, Heading, Table, section
from lab.report.words import case_text, listed, number, plural, times

_HEADER = ["case", "what", "old", "new"]
_DETERMINISM = {True: "deterministic", False: "not", None: "untested"}


def comment(found: Comparison) -> list[Block]:
    """The verdict, then a table for each kind of change."""
    noisy = [
        [case, f"{what}; {_cause(change)}", *rest] for change in found.noisy for case, what, *rest in [_row(change)]
    ]
    unmatched = [
        [case_text(change.case), "only in old" if change.old else "only in new", change.case.status]
        for change in found.unmatched
    ]
    return [
        Heading(2, f"Kernel lab: {_title(found)}"),
        Bullets(_remarks(found)),
        *section("Regressions", _table(found.regressions)),
        *section("No longer checked", _table(found.unchecked)),
        *section("Noisy", Table(_HEADER, noisy), lead="These are not regressions, but their times cannot be trusted."),
        *section("Improvements", _table(found.improvements)),
        *section("Other changes", _table(found.changes, fold="Within the threshold, or no worse than before")),
        *section("Not compared", Table(["case", "found", "status"], unmatched)),
    ]


def _title(found: Comparison) -> str:
    parts = []
    if regressed := {change.case.identity for change in found.regressions}:
        parts.append(f"{plural(len(regressed), 'case')} regressed")
    if found.unchecked:
        parts.append(f"{len(found.unchecked)} no longer checked")
    parts += [f"the {age} run did not finish" for age in found.unfinished]
    if not parts:
        parts.append("no regression" if found.passes else "nothing could be compared")
    if still := [change for change in found.changes if change.what == "status"]:
        parts.append(f"{len(still)} still wrong or failed")
    if gone := len(found.stale) + sum(change.new is None for change in found.unmatched):
        parts.append(f"{gone} not run again")
    if found.doubtful:
        parts.append(f"{len(found.doubtful)} whose check proves little")
    return ", ".join(parts)


def _remarks(found: Comparison) -> list[str]:
    drift = " and ".join(f"{kind.drift - 1:.0%} on {name}" for name, kind in kinds().items() if kind.times)
    remarks = [
        f"{plural(found.compared, 'case')} compared. Counts, registers and spills may grow by "
        f"{100 * found.count_threshold:g}%. Times may grow by {100 * found.threshold:g}%, beyond a drift between runs "
        f"of {drift}. Predicted times do not drift."
    ]
    if found.identical:
        which = "all of them" if len(found.identical) == found.compared else _some(found.identical)
        remarks.append(f"The compiled code is identical (same code as before) in {which}.")
    if found.doubtful:
        remarks.append(f"Passing proves little in {_some(found.doubtful)}. {found.doubtful[0].doubt}")
    if found.stale:
        remarks.append(
            f"The new folder keeps rows of an earlier command, which are not compared: {_some(found.stale)}."
        )
    if found.other_architectures:
        remarks.append("Counts and registers for different architectures are not compared.")
    for device, machines in found.other_hardware.items():
        remarks.append(f"Times on {device} are not compared: the hardware differs ({' against '.join(machines)}).")
    for device in sorted(found.other_methods):
        remarks.append(f"Some times on {device} are not compared: they were taken by different methods.")
    for device in sorted(found.other_models):
        remarks.append(f"Predictions on {device} are not compared: the model or the GPU's description has changed.")
    return remarks


def _some(cases: list[Case]) -> str:
    return f"{len(cases)}: {listed(map(case_text, cases), 3)}"


def _table(changes: list[Change], fold: str = "") -> Table:
    return Table(_HEADER, [_row(change) for change in changes], fold)


def _row(change: Change) -> list[str]:
    name, old, new = case_text(change.case), change.old, change.new
    if change.what == "status":
        return [name, change.case.reason[:300] or "status", old, new]
    if change.what == "deterministic":
        return [name, "newly deterministic" if new else "newly non-deterministic", _DETERMINISM[old], _DETERMINISM[new]]
    what, unit = change.what.replace("_", " "), " µs" if change.what.endswith("time") else ""
    return [name, f"{what}, {times(new / old)}" if old else what, number(old) + unit, number(new) + unit]


def _cause(change: Change) -> str:
    return "the plan is identical" if change.scatter is None else f"samples scatter by {change.scatter:.0%}"
