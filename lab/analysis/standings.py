"""How the sound rivals stand against the baseline on one device."""

from collections.abc import Sequence
from dataclasses import dataclass

from lab.analysis.claims import ratios
from lab.analysis.sheet import Sheet, everywhere
from lab.analysis.worth import is_sound
from lab.measure.statistics import geometric_mean
from lab.model.results import Case


@dataclass
class Timed:
    """A rival's `cases` that have a speedup, and those `speedups`."""

    name: str
    cases: list[Case]
    speedups: list[float]

    @property
    def mean(self) -> float:
        return geometric_mean(self.speedups)

    @property
    def is_ahead(self) -> bool:
        return self.mean > 1 and any(case.verdict == "faster" for case in self.cases)


@dataclass
class Counted:
    """A rival's counts over the baseline's, at each point."""

    name: str
    warp_instructions: list[float]
    sectors: list[float]
    longest_warp: list[float]


def _rivals(sheet: Sheet, sheets: Sequence[Sheet]) -> list[str]:
    return [name for name in sheet.contenders if name != sheet.baseline and is_sound(everywhere(sheets, name))]


def by_time(sheet: Sheet, sheets: Sequence[Sheet]) -> list[Timed]:
    """The best first. One that ran at more points goes before one that is faster at fewer."""
    found = []
    for name in _rivals(sheet, sheets):
        if cases := [case for case in sheet.of(name) if case.speedup]:
            found.append(Timed(name, cases, [case.speedup.value for case in cases if case.speedup]))
    return sorted(found, key=lambda rival: (len(rival.cases), rival.mean), reverse=True)


def by_counts(sheet: Sheet, sheets: Sequence[Sheet]) -> list[Counted]:
    """The one with the fewest warp instructions first."""

    def relative(name: str, metric: str) -> list[float]:
        return [ratio for _, ratio in ratios(sheet, name, [sheet.baseline], metric, {})]

    found = [
        Counted(name, instructions, relative(name, "sectors"), relative(name, "longest_warp"))
        for name in _rivals(sheet, sheets)
        if (instructions := relative(name, "warp_instructions")) and all(instructions)
    ]
    return sorted(found, key=lambda rival: geometric_mean(rival.warp_instructions))
