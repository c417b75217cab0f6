"""Others' published findings and the experiment's own targets, each set beside what was measured."""

import math
from collections.abc import Sequence

from lab.analysis.sheet import Sheet
from lab.measure.statistics import geometric_mean
from lab.model.experiment import Goal, Point, Ratio, point_text
from lab.model.plan import Target
from lab.model.results import figure
from lab.report.document import Block, Bullets, Table, section
from lab.report.words import listed, number, span, times

_EXPLAINING = {
    "warp_instructions": "instructions",
    "longest_warp": "longest warp",
    "sectors": "sectors",
    "atomics": "atomics",
}
_SAME = 1.05


def ratios(sheet: Sheet, name: str, against: Sequence[str], metric: str, where: Point) -> list[tuple[Point, float]]:
    """At each point, a contender's figure over the least of `against`, or with none of those, the figure itself."""
    found = []
    for point, row in sheet.matching(where):
        values = {n: figure(case, metric) for n, case in row.items() if case.status == "ok"}
        if metric == "time" and set(against) - {"floor"}:
            values |= {n: paired for n, paired in sheet.paired_us(row).items() if n in values}
        if (ours := values.get(name)) is None:
            continue
        values["floor"] = values.get("floor", sheet.floor_us(row[name]))
        theirs = [value for other in against if (value := values.get(other)) is not None] if against else [1]
        if theirs and len(theirs) >= len(against):
            found.append((point, ours / min(theirs) if min(theirs) else math.inf if ours else 1.0))
    return found


def _typical(sheet: Sheet | None, claim: Ratio, metric: str) -> float | None:
    """None where either is missing, or both are always zero."""
    pair = (claim.variant, claim.against)
    if not sheet or not any(
        n for value in pair for _, n in ratios(sheet, sheet.name_of(value), [], metric, claim.where)
    ):
        return None
    values = [
        r for _, r in ratios(sheet, sheet.name_of(claim.variant), [sheet.name_of(claim.against)], metric, claim.where)
    ]
    return None if not values else max(values) if math.inf in values else geometric_mean(values) if all(values) else 0.0


def _direction(ratio: float) -> int:
    return (ratio > _SAME) - (ratio < 1 / _SAME)


def _explanation(claim: Ratio, counts: dict[str, float]) -> str:
    """A finding without a ratio is of an idea that did not pay, which any count that is no lower explains."""
    agreeing = [
        _EXPLAINING[metric]
        for metric, ratio in counts.items()
        if (_direction(ratio) >= 0 if claim.ratio is None else _direction(ratio) == _direction(claim.ratio))
    ]
    others = [_EXPLAINING[metric] for metric in counts if _EXPLAINING[metric] not in agreeing]
    return "no" if not agreeing else "yes" if not others else f"partly: not {listed(others)}"


def published_section(sheets: Sequence[Sheet]) -> list[Block]:
    timed, counted = [s for s in sheets if s.timed], next((s for s in sheets if s.kind == "ptx"), None)
    claims, rows = sheets[0].experiment.ratios, []
    for claim in claims:
        ours = [_typical(sheet, claim, claim.metric) if claim.metric == "time" else None for sheet in timed]
        same = None if claim.metric == "time" else _typical(counted or sheets[0], claim, claim.metric)
        counts = {
            m: r for m in _EXPLAINING if claim.metric == "time" and (r := _typical(counted, claim, m)) is not None
        }
        if same is None and not counts and not any(ours):
            continue
        pair = " / ".join(sheets[0].name_of(value) for value in (claim.variant, claim.against))
        cells = [
            pair,
            point_text(claim.where),
            claim.metric.replace("_", " "),
            times(claim.ratio) or "no gain",
            times(same),
        ]
        explained = _explanation(claim, counts) if counts else ""
        rows.append([*cells, *map(times, ours), *(times(counts.get(metric)) for metric in _EXPLAINING), explained])
    header = ["ratio of", "at", "in", "theirs", "ours", *(f"our time on {sheet.device}" for sheet in timed)]
    header += [*(f"ptx {label}" for label in _EXPLAINING.values()), "counts explain theirs?"]
    findings = [f"{theirs.source}: {theirs.finding}" for theirs in sheets[0].experiment.published]
    crossovers = [_crossover(sheet, claim) for claim in claims if claim.crossover for sheet in timed]
    lead = (
        "Their figures are from their hardware. Ours are geometric means over the matching points. A count explains a "
        f"finding if it moves the same way, changes under {_SAME - 1:.0%} counting as none."
    )
    return section(
        "Published findings beside ours",
        Bullets([*findings, *filter(None, crossovers)]),
        Table(header, rows),
        lead=lead,
    )


def _crossover(sheet: Sheet, claim: Ratio) -> str:
    axis, (name, other) = claim.crossover or "", (sheet.name_of(value) for value in (claim.variant, claim.against))
    by_value: dict[float, list[float]] = {}
    for point, ratio in ratios(sheet, name, [other], "time", claim.where):
        by_value.setdefault(float(point.get(axis, 0)), []).append(ratio)
    if len(by_value) < 2:
        return ""
    ahead = [
        f"{v:.15g}"
        for v, found in sorted(by_value.items())
        if geometric_mean(found) < 1 / (1 + sheet.experiment.margin)
    ]
    swept = f"{axis} from {min(by_value):.15g} to {max(by_value):.15g}"
    ours = f"is ahead of {other} at {axis} = {listed(ahead)}" if ahead else f"is never ahead of {other}"
    multiprocessors = sheet.hardware.multiprocessors or Target.multiprocessors
    whose = "this GPU" if sheet.hardware.multiprocessors else "an H100, and only a GPU can test it"
    rule = (
        f" Their rule gives {claim.per_multiprocessor * multiprocessors} for {whose}."
        if claim.per_multiprocessor
        else ""
    )
    return f"Ours on {sheet.device}, with {swept}: {name} {ours}.{rule}"


def target_section(sheets: Sequence[Sheet]) -> list[Block]:
    rows = [
        _target_row(goal, sheet)
        for goal in sheets[0].experiment.target
        if any(goal.variant in sheet.contenders for sheet in sheets)
        for sheet in [s for s in sheets if s.kind == goal.device] or [None]  # type: ignore[list-item]
    ]
    return section("Targets", Table(["device", "variant", "at", "target", "measured", "outcome", "missed at"], rows))


def _target_row(goal: Goal, sheet: Sheet | None) -> list[str]:
    rival = f" × {'the best of ' * (len(goal.against) > 1)}{', '.join(goal.against)}" if goal.against else ""
    wanted = f"{goal.metric.replace('_', ' ')} ≤ {goal.at_most:.3g}{rival}"
    lead = [sheet.device if sheet else goal.device, goal.variant, point_text(goal.where), wanted]
    found = ratios(sheet, goal.variant, goal.against, goal.metric, goal.where) if sheet else []
    if not sheet or not found:
        return [*lead, "", "unmeasured", ""]
    values = [value for _, value in found]
    missed = [
        sheet.label({a: v for a, v in p.items() if a not in goal.where}) for p, value in found if value > goal.at_most
    ]
    measured = span(values) if goal.against else number(round(max(values)))
    return [
        *lead,
        measured,
        "missed" if missed else "met",
        "all" if len(missed) == len(found) > 1 else "; ".join(missed[:4]),
    ]
