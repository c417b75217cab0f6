"""Is it worth it? Gain against lines of code, judged by the experiment's policy on whole intervals."""

from collections.abc import Sequence

from lab.analysis.sheet import Sheet
from lab.measure.statistics import geometric_mean
from lab.model.experiment import Policy
from lab.model.results import Case, Speedup
from lab.report.document import Table
from lab.report.words import number, tally, times, yes_no

REPLACE, DISPATCH, NOT_WORTH, UNKNOWN = (
    "replace the baseline",
    "keep both and dispatch",
    "not worth it",
    "not enough evidence",
)


def everywhere(sheets: Sequence[Sheet], contender: str) -> list[Case]:
    return [case for sheet in sheets for case in sheet.of(contender)]


def determinism(cases: Sequence[Case]) -> bool | None:
    """One device that saw a difference outweighs all that saw none."""
    shown = [case.deterministic for case in cases if case.deterministic is not None]
    return all(shown) if shown else None


def is_sound(cases: Sequence[Case]) -> bool:
    return not any(case.status in ("wrong", "failed") for case in cases)


def recommend(speedups: Sequence[Speedup], points: int, cases: Sequence[Case], policy: Policy) -> tuple[str, str]:
    """The recommendation and its ground. `cases` are the variant's on every device, and `points` the baseline's."""
    gain, loss = 1 + policy.least_gain, 1 / (1 + policy.largest_loss)
    if not is_sound(cases):
        return NOT_WORTH, "it is wrong or fails"
    if policy.deterministic and determinism(cases) is False:
        return NOT_WORTH, "it is not deterministic"
    if not speedups:
        return UNKNOWN, "it has no time"
    lows, highs = [s.low for s in speedups], [s.high for s in speedups]
    loses = min(highs) < loss or len(speedups) < points
    if max(highs) < gain or (not loses and geometric_mean(highs) < gain):
        return NOT_WORTH, "it is slower" if geometric_mean(highs) < 1 else f"it gains under {policy.least_gain:.0%}"
    if policy.deterministic and determinism(cases) is None:
        return UNKNOWN, "determinism is untested"
    if loses and max(lows) >= gain:
        return DISPATCH, "it wins at some points only"
    if not loses and geometric_mean(lows) >= gain and min(lows) >= loss:
        return REPLACE, ""
    return UNKNOWN, "the intervals are too wide"


def worth_table(sheet: Sheet, sheets: Sequence[Sheet]) -> Table:
    sources = {name: {u: n for case in sheet.of(name) for u, n in case.sources.items()} for name in sheet.contenders}
    points = sum(bool(case.speedup) for case in sheet.of(sheet.baseline))
    rows = []
    for name in sheet.contenders:
        cases, speedups = everywhere(sheets, name), [case.speedup for case in sheet.of(name) if case.speedup]
        if not speedups and all(case.status == "skipped" or case.ignores for case in sheet.of(name)):
            continue
        others = {unit for other, units in sources.items() if other != name for unit in units}
        own = sum(lines for unit, lines in sources[name].items() if unit not in others)
        lines = [number(own), number(sum(sources[name].values()) - own)]
        values = [speedup.value for speedup in speedups]
        gains = [times(geometric_mean(values)), times(min(values)), times(max(values))] if values else [""] * 3
        advice = (
            ("baseline", "") if name == sheet.baseline else recommend(speedups, points, cases, sheet.experiment.policy)
        )
        verdicts = tally(case for case in sheet.of(name) if name != sheet.baseline)
        rows.append(
            [
                name,
                *gains,
                verdicts,
                yes_no(determinism(cases)),
                *(lines if sheet.experiment.compare == "variant" else ["", ""]),
                *advice,
            ]
        )
    header = [
        "geometric mean",
        "worst",
        "best",
        "verdicts",
        "deterministic",
        "own lines",
        "shared lines",
        "recommendation",
        "because",
    ]
    return Table([sheet.experiment.compare, *header], rows)
