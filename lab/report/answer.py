"""The measured answer to an experiment's question, in a few sentences."""

from collections.abc import Sequence

from lab.analysis.sheet import Sheet, everywhere
from lab.analysis.standings import by_counts, by_time
from lab.analysis.worth import determinism
from lab.report.words import interval, listed, span, tally, times

_MOST_NAMED = 4
_MOST_DOUBTS = 3


def answer(sheets: Sequence[Sheet]) -> list[str]:
    """Whatever weakens the check comes first."""
    names = list(dict.fromkeys(name for sheet in sheets for name in sheet.contenders))
    sentences = _doubts(sheets)
    sentences += [(_counted if sheet.kind.counts else _timed)(sheet, sheet.siblings(sheets)) for sheet in sheets]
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
    if sheets[0].experiment.compare == "variant":
        sentences.append(_determinism(sheets, names))
    if not any(sheet.kind.on_gpu for sheet in sheets):
        sentences.append("Nothing here ran on a GPU. Host times and counts are not GPU speed, and advise on no GPU.")
    return [sentence for sentence in sentences if sentence]


def _doubts(sheets: Sequence[Sheet]) -> list[str]:
    """Each contender's first doubt stands for its others."""
    first: dict[str, str] = {}
    for sheet in sheets:
        for case in sheet.cases:
            if case.doubt:
                first.setdefault(sheet.contender(case), case.doubt)
    return [
        f"Passing proves little for {listed(name for name in first if first[name] == doubt)}, so there is no "
        f"recommendation. {doubt}"
        for doubt in list(dict.fromkeys(first.values()))[:_MOST_DOUBTS]
    ]


def _checked(sheets: Sequence[Sheet], names: Sequence[str]) -> str:
    cases = [case for sheet in sheets for case in sheet.cases]
    errors = [case.error or 0 for case in cases if case.status == "ok"]
    sentence = f"{len(errors)} of {len(cases)} cases pass the check"
    sentence += f", with errors up to {max(errors):.1e}." if errors else "."
    for status, label in (("wrong", "Wrong"), ("failed", "Failed"), ("skipped", "Skipped somewhere")):
        if found := [name for name in names if any(case.status == status for case in everywhere(sheets, name))]:
            sentence += f" {label}: {listed(found)}."
    return sentence


def _determinism(sheets: Sequence[Sheet], names: Sequence[str]) -> str:
    shown = {name: determinism(everywhere(sheets, name)) for name in names}
    labels = {True: "Deterministic", False: "Not deterministic", None: "Determinism untested"}
    parts = {label: [name for name in names if shown[name] is flag] for flag, label in labels.items()}
    return " ".join(f"{label}: {listed(part, 12)}." for label, part in parts.items() if part)


def _timed(sheet: Sheet, sheets: Sequence[Sheet]) -> str:
    if not (rivals := by_time(sheet, sheets)):
        return ""
    best, *others = rivals
    if len(best.cases) == 1:
        detail = f"95% interval {interval(best.cases[0].speedup)}; {best.cases[0].verdict}"
    else:
        detail = f"geometric mean of {len(best.cases)} points, {span(best.speedups)}; {tally(best.cases)}"
    if best.is_ahead:
        lead = f"{best.name} is the fastest,"
    else:
        lead = f"nothing beats {sheet.baseline} overall. The best rival is {best.name},"
    text = f"On {sheet.title}, {lead} at {times(best.mean)} the speed of {sheet.baseline} ({detail})."
    if len(rivals) <= _MOST_NAMED:
        text += "".join(f" {other.name} is at {times(other.mean)} ({tally(other.cases)})." for other in others)
    return text


def _counted(sheet: Sheet, sheets: Sequence[Sheet]) -> str:
    if not (rivals := by_counts(sheet, sheets)):
        return ""
    best = rivals[0]
    return (
        f"On {sheet.title}, the rival with the fewest warp instructions is {best.name}: "
        f"{span(best.warp_instructions)} those of {sheet.baseline}, with {span(best.sectors)} its sectors and "
        f"{span(best.longest_warp)} its longest warp."
    )
