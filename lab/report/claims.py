"""Others' published findings and the experiment's own goals, in words."""

from collections.abc import Sequence

from lab.analysis.claims import EXPLAINING, SAME, Attainment, Reproduction, attainments, crossover, reproductions
from lab.analysis.sheet import Sheet, counted_sheet, leading_sheet
from lab.analysis.standings import Explained
from lab.model.experiment import Ratio, point_text
from lab.model.platform import Gpu
from lab.report.document import Block, Bullets, Table, section
from lab.report.why import why
from lab.report.words import at, listed, number, span, times

_MOST_FINDINGS, _MOST_RATIOS = 2, 2
_LABELS = {metric: metric.removeprefix("warp_").replace("_", " ") for metric in EXPLAINING}


def published_section(sheets: Sequence[Sheet]) -> list[Block]:
    """Each published finding, then its ratios beside ours."""
    experiment, counted = sheets[0].experiment, counted_sheet(sheets)
    timed = [sheet for sheet in sheets if sheet.timed]
    rows = [
        [
            _pair(sheets[0], found.claim),
            point_text(found.claim.where),
            found.claim.metric.replace("_", " "),
            times(found.claim.ratio) or "no gain",
            times(found.same),
            *(times(found.times.get(sheet.device)) for sheet in timed),
            *(times(found.counts.get(metric)) for metric in EXPLAINING),
            _explained(found),
        ]
        for found in reproductions(sheets)
    ]
    header = [
        "ratio of",
        "at",
        "in",
        "theirs",
        "ours",
        *(f"our {'prediction' if sheet.kind.predicts else 'time'} on {sheet.device}" for sheet in timed),
    ]
    header += [*(f"{counted and counted.kind.name} {label}" for label in _LABELS.values()), "counts explain theirs?"]
    findings = [f"{theirs.source}: {theirs.finding}" for theirs in experiment.published]
    findings += filter(None, (_crossover(sheet, claim) for claim in experiment.ratios for sheet in timed))
    lead = (
        "Their figures are from their hardware. Ours are geometric means over the matching points. A count explains a "
        f"finding if it moves the same way, changes under {SAME - 1:.0%} counting as none."
    )
    return section("Published findings beside ours", Bullets(findings), Table(header, rows), lead=lead)


def published_in_brief(sheets: Sequence[Sheet]) -> list[str]:
    """Each published finding, the first few of its ratios as the best evidence has them, and the model's reason."""
    leading = leading_sheet([sheet for sheet in sheets if not sheet.kind.on_host])
    found, lines = reproductions(sheets), []
    for theirs in sheets[0].experiment.published[:_MOST_FINDINGS]:
        lines.append(f"Published in {theirs.source}: {theirs.finding}")
        ours = [
            (each.claim, ratio)
            for each in found
            if each.claim in theirs.ratios
            and (ratio := each.same or (each.times.get(leading.device) if leading else None))
        ][:_MOST_RATIOS]
        if ours:
            first = ours[0][0]
            evidence = leading.evidence if leading and first.metric == "time" else "counted"
            ratios = "; ".join(_beside(sheets[0], *each) for each in ours if each[0].where == first.where)
            lines.append(f"Ours, {evidence}{at(point_text(first.where))}: {ratios}.{_reason(sheets, first)}")
    return lines


def _reason(sheets: Sequence[Sheet], claim: Ratio) -> str:
    """At the last point that the finding is about."""
    name, other = sheets[0].name_of(claim.variant), sheets[0].name_of(claim.against)
    for sheet in (sheet for sheet in sheets if sheet.kind.predicts):
        for point, row in reversed(sheet.matching(claim.where)):
            if name in row and other in row and (own := row[name].prediction) and (base := row[other].prediction):
                reason = why(Explained(point, own, base), is_baseline=False).replace("the baseline", other)
                ratio = "" if claim.metric == "time" else f" takes {times(own.us / base.us)} the time, and"
                return f" In the model, {name}{ratio} is {reason}."
    return ""


def _pair(sheet: Sheet, claim: Ratio) -> str:
    return f"{sheet.name_of(claim.variant)} / {sheet.name_of(claim.against)}"


def _beside(sheet: Sheet, claim: Ratio, ratio: float) -> str:
    metric = claim.metric.replace("_", " ")
    return f"{_pair(sheet, claim)} is {times(ratio)} in {metric} (theirs: {times(claim.ratio) or 'no gain'})"


def _explained(found: Reproduction) -> str:
    others = [_LABELS[metric] for metric in found.counts if metric not in found.agreeing]
    if not found.agreeing:
        return "no" if found.counts else ""
    return f"partly: not {listed(others)}" if others else "yes"


def _crossover(sheet: Sheet, claim: Ratio) -> str:
    if (found := crossover(sheet, claim)) is None:
        return ""
    axis, name, other = claim.crossover, sheet.name_of(claim.variant), sheet.name_of(claim.against)
    ahead = listed(f"{value:.15g}" for value in found.ahead)
    ours = f"is ahead of {other} at {axis} = {ahead}" if ahead else f"is never ahead of {other}"
    text = f"Ours on {sheet.device}, with {axis} from {found.swept[0]:.15g} to {found.swept[-1]:.15g}: {name} {ours}."
    if claim.per_multiprocessor:
        multiprocessors = sheet.hardware.multiprocessors
        whose = "this GPU" if multiprocessors else "an H100, and only a GPU can test it"
        text += f" Their rule gives {claim.per_multiprocessor * (multiprocessors or Gpu.multiprocessors)} for {whose}."
    return text


def goal_section(sheets: Sequence[Sheet]) -> list[Block]:
    """Whether each `[[target]]` of the experiment is met."""
    header = ["device", "variant", "at", "target", "found", "outcome", "missed at"]
    return section("Targets", Table(header, [_goal_row(found) for found in attainments(sheets)]))


def _goal_row(found: Attainment) -> list[str]:
    goal, sheet = found.goal, found.sheet
    wanted = f"{goal.metric.replace('_', ' ')} ≤ {goal.at_most:.3g}"
    if goal.against:
        wanted += f" × the best of {', '.join(goal.against)}" if goal.against[1:] else f" × {goal.against[0]}"
    lead = [sheet.device if sheet else goal.device, goal.variant, point_text(goal.where), wanted]
    if not sheet or not found.values:
        return [*lead, "", "unmeasured", ""]
    places = [sheet.label({axis: v for axis, v in point.items() if axis not in goal.where}) for point in found.missed]
    return [
        *lead,
        span(found.values) if goal.against else number(round(max(found.values))),
        ("missed" if places else "met") + (" by prediction" if sheet.kind.predicts else ""),
        "all" if len(places) == len(found.values) > 1 else "; ".join(places[:4]),
    ]
