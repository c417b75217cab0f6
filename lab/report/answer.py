"""The measured answer to an experiment's question, in a few sentences."""

from collections.abc import Sequence

from lab.analysis.sheet import Sheet
from lab.measure.statistics import geometric_mean
from lab.report.claims import ratios
from lab.report.words import interval, listed, span, tally, times
from lab.report.worth import determinism, everywhere, is_sound

_MOST_NAMED = 4


def answer(sheets: Sequence[Sheet]) -> list[str]:
    names = list(dict.fromkeys(name for sheet in sheets for name in sheet.contenders))
    sentences = [(_counted if sheet.kind == "ptx" else _timed)(sheet, sheet.siblings(sheets)) for sheet in sheets]
    for sheet in sheets:
        if ignored := listed(case.ignores for case in sheet.cases if case.ignores):
            sentences.append(
                f"{sheet.device} ignores {ignored} where it does not change the plan, so those cases have no time."
            )
    if old := [case.variant for sheet in sheets for case in sheet.cases if case.carried_over]:
        sentences.append(
            f"{len(old)} cases ({listed(old)}) are from an earlier command, and their code may have changed since."
        )
    sentences.append(_checked(sheets, names))
    shown = {name: determinism(everywhere(sheets, name)) for name in names}
    labels = {True: "Deterministic", False: "Not deterministic", None: "Determinism untested"}
    parts = {label: [name for name in names if shown[name] is flag] for flag, label in labels.items()}
    if sheets[0].experiment.compare == "variant":
        sentences.append(" ".join(f"{label}: {listed(part, 12)}." for label, part in parts.items() if part))
    if not any(sheet.kind == "cuda" for sheet in sheets):
        sentences.append("Nothing here ran on a GPU. Host times and counts are not GPU speed.")
    return [sentence for sentence in sentences if sentence]


def _checked(sheets: Sequence[Sheet], names: Sequence[str]) -> str:
    cases = [case for sheet in sheets for case in sheet.cases]
    passed = [case for case in cases if case.status == "ok"]
    largest = max((case.error or 0 for case in passed), default=0)
    sentence = (
        f"{len(passed)} of {len(cases)} cases pass the check"
        + f", with errors up to {largest:.1e}" * bool(passed)
        + "."
    )
    for status in ("wrong", "failed", "skipped"):
        if found := [name for name in names if any(case.status == status for case in everywhere(sheets, name))]:
            sentence += f" {status.capitalize()}{' somewhere' * (status == 'skipped')}: {listed(found)}."
    return sentence


def _timed(sheet: Sheet, sheets: Sequence[Sheet]) -> str:
    rivals = {
        name: cases
        for name in sheet.contenders
        if name != sheet.baseline
        and is_sound(everywhere(sheets, name))
        and (cases := [c for c in sheet.of(name) if c.speedup])
    }
    if not rivals:
        return ""
    values = {name: [case.speedup.value for case in cases if case.speedup] for name, cases in rivals.items()}
    best = max(values, key=lambda name: (len(values[name]), geometric_mean(values[name])))
    verdicts = [str(case.verdict) for case in rivals[best]]
    if len(verdicts) == 1:
        detail = f"95% interval {interval(rivals[best][0].speedup)}; {verdicts[0]}"
    else:
        detail = f"geometric mean of {len(verdicts)} points, {span(values[best])}; {tally(rivals[best])}"
    mean = geometric_mean(values[best])
    ahead = mean > 1 and "faster" in verdicts
    lead = f"{best} is the fastest," if ahead else f"nothing beats {sheet.baseline} overall. The best rival is {best},"
    others = [name for name in rivals if name != best] if len(rivals) <= _MOST_NAMED else []
    rest = "".join(f" {name} is at {times(geometric_mean(values[name]))} ({tally(rivals[name])})." for name in others)
    return f"On {sheet.title}, {lead} at {times(mean)} the speed of {sheet.baseline} ({detail}).{rest}"


def _counted(sheet: Sheet, sheets: Sequence[Sheet]) -> str:
    def relative(name: str, metric: str) -> list[float]:
        return [ratio for _, ratio in ratios(sheet, name, [sheet.baseline], metric, {})]

    rivals = {
        n: relative(n, "warp_instructions")
        for n in sheet.contenders
        if n != sheet.baseline and is_sound(everywhere(sheets, n))
    }
    rivals = {name: values for name, values in rivals.items() if values and all(values)}
    if not rivals:
        return ""
    best = min(rivals, key=lambda name: geometric_mean(rivals[name]))
    return (
        f"On {sheet.title}, the rival with the fewest warp instructions is {best}: {span(rivals[best])} those of "
        f"{sheet.baseline}, with {span(relative(best, 'sectors'))} its sectors and "
        f"{span(relative(best, 'longest_warp'))} its longest warp."
    )
