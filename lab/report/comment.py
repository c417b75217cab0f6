"""The comment that `compare` prints."""

from lab.analysis.regressions import DRIFT, Comparison
from lab.report.document import Block, Bullets, Heading, Table, section
from lab.report.words import listed


def comment(found: Comparison, threshold: float, count_threshold: float) -> list[Block]:
    count = len({row[0] for row in found.regressions})
    title = f"{count} case{'s' * (count != 1)} regressed" if count else "no regression"
    title += f", and {len(found.unchecked)} no longer checked" * bool(found.unchecked)
    drift = " and ".join(f"{allowance - 1:.0%} on {kind}" for kind, allowance in DRIFT.items())
    remarks = [
        f"{found.matched} cases compared. Counts, registers and spills may grow by {100 * count_threshold:g}%. "
        f"Times may grow by {100 * threshold:g}%, beyond a drift between runs of {drift}.",
        *dict.fromkeys(found.remarks),
    ]
    if found.identical:
        which = (
            "all of them"
            if len(found.identical) == found.matched
            else f"{len(found.identical)}: {listed(found.identical, 3)}"
        )
        remarks.insert(1, f"The compiled code is identical (same code as before) in {which}.")
    header = ["case", "what", "old", "new"]
    return [
        Heading(2, f"Kernel lab: {title}"),
        Bullets(remarks),
        *section("Regressions", Table(header, found.regressions)),
        *section(
            "Noisy", Table(header, found.noisy), lead="These are not regressions, but their times cannot be trusted."
        ),
        *section("No longer checked", Table(header, found.unchecked)),
        *section("Improvements", Table(header, found.improvements)),
        *section("Other changes", Table(header, found.changes, fold="Within the threshold, or no worse than before")),
        *section("Not compared", Table(["case", "found", "status"], found.unmatched)),
    ]
