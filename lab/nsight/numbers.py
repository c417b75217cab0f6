"""Numbers as profilers print them: in the user's locale, and in scaled units."""

import re
from collections.abc import Iterable

from lab.errors import UsageError

_NUMERIC = re.compile(r"-?\d[\d.,'’\s]*(?:e[+-]?\d+)?", re.IGNORECASE)
# For each decimal mark, what a number can look like.
_CONVENTIONS = {
    mark: re.compile(rf"-?(?:\d+|[1-9]\d{{0,2}}(?:[{group}'’\s]\d{{3}})+)(?:[{mark}]\d+)?(?:e[+-]?\d+)?", re.IGNORECASE)
    for mark, group in ((".", ","), (",", "."))
}
_SECONDS = {"n": 1e-3, "u": 1.0, "µ": 1.0, "μ": 1.0, "m": 1e3, "": 1e6}
_BYTES = {"": 1.0, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}


class Numbers:
    """Reads cells by those conventions that fit every number in the file. Where they disagree, it refuses."""

    def __init__(self, source: str, cells: Iterable[str]) -> None:
        numbers = {cell.strip() for cell in cells if _NUMERIC.fullmatch(cell.strip())}
        self.source = source
        self.marks = [mark for mark, pattern in _CONVENTIONS.items() if all(map(pattern.fullmatch, numbers))]

    def read(self, cell: str, unit: str = "") -> float | None:
        """In microseconds, bytes or plain counts. None for `n/a` and other text."""
        text = cell.strip()
        if not _NUMERIC.fullmatch(text):
            return None
        marks = self.marks or _CONVENTIONS
        readings = {
            float(re.sub(rf"[^\deE+{mark}-]", "", text).replace(",", "."))
            for mark in marks
            if _CONVENTIONS[mark].fullmatch(text)
        }
        if len(readings) != 1:
            raise UsageError(
                f"{self.source}: the number '{text}' is ambiguous, since the file does not show which locale wrote it. "
                "Export it again with LC_ALL=C."
            )
        return readings.pop() * self._scale(unit.strip())

    def _scale(self, unit: str) -> float:
        if found := re.fullmatch(r"([nuµμm]?)s(?:econd)?", unit):
            return _SECONDS[found[1]]
        if found := re.fullmatch(r"([KMGT]?)(?:byte|sector|request|inst|warp|register/thread|thread|%|)", unit):
            return _BYTES[found[1]]
        raise UsageError(f"{self.source}: the unit '{unit}' is unknown. Export it again with --print-units base.")
