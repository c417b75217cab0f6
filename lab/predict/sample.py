"""Which blocks of a launch are watched: runs of neighbours, since those share what they read, spread over the grid."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from lab.errors import Unsupported
from lab.ptx.launch import Progress, assignments
from lab.ptx.memory import Region
from lab.ptx.shapes import C

RUNS = 8
_LONGEST_RUN = 32
_WATCHED_INSTRUCTIONS = 1_000_000  # Warp instructions, which take about a tenth of a second.
_MOST_INSTRUCTIONS = 4e9  # A minute or two.
_BATCH = 1 << 16


@dataclass
class Sample:
    """Hands a launch its blocks. A kernel that `waits` for other blocks runs in full and in order.

    One of `quick_instructions` runs in full too. Of others, `is_needed` says whether the rest must run, given the
    regions that the sample wrote, and its share of the blocks, less one that may be partly idle.
    """

    grid: tuple[int, int, int]
    observers: int
    waits: bool
    quick_instructions: int
    is_needed: Callable[[list[Region], float], bool]
    watched: list[int] = field(default_factory=list)
    is_whole: bool = True

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    def __call__(self, progress: Progress) -> Iterator[np.ndarray]:
        starts = self._starts()
        if self.waits:
            self.watched = sorted(starts)
            yield from self._others([], self.watched)
            return
        for step in range(min(_LONGEST_RUN, -(-self.count // len(starts)))):
            chosen = {(start + step) % self.count: run for run, start in enumerate(starts)}
            chosen = {block: run for block, run in chosen.items() if block not in self.watched}
            for part in (dict(list(chosen.items())[half::2]) for half in range(2)):
                if part and (not self.watched or progress.instructions() < _WATCHED_INSTRUCTIONS):
                    self.watched += part
                    yield assignments(list(part), self.observers, list(part.values()))
        in_all = progress.instructions() * self.count / len(self.watched)
        # The ends of a grid are where mistakes are. They are not typical, so they are checked and not timed.
        ends = sorted({0, self.count - 1}.difference(self.watched))
        if ends:
            yield assignments(ends, self.observers & (C.RACES | C.VALUES))
        self.is_whole = in_all <= self.quick_instructions or len(self.watched) + len(ends) == self.count
        self.is_whole = self.is_whole or self.is_needed(
            progress.written(), (len(self.watched) + len(ends) - 1) / self.count
        )
        if self.is_whole and in_all > _MOST_INSTRUCTIONS:
            raise Unsupported(
                f"A launch of about {in_all:.1e} warp instructions would have to run in full, and the limit is "
                f"{_MOST_INSTRUCTIONS:.0e}. Give smaller sizes, by --set or under [device.predict]."
            )
        if self.is_whole:
            yield from self._others(self.watched + ends, [])

    def _starts(self) -> list[int]:
        """In a grid of several rows, runs come in pairs in the same columns, to show what far rows share."""
        width, runs = self.grid[0], min(RUNS, self.count)
        starts = [int((run + 0.5) * self.count / runs) for run in range(runs)]
        if self.count >= RUNS * width:
            columns = [(2 * (run % 4) + 1) * width // RUNS for run in range(runs)]
            starts = [start // width * width + column for start, column in zip(starts, columns, strict=True)]
        return starts

    def _others(self, done: list[int], watched: list[int]) -> Iterator[np.ndarray]:
        for start in range(0, self.count, _BATCH):
            blocks = np.arange(start, min(start + _BATCH, self.count))
            blocks = blocks[~np.isin(blocks, done)]
            if len(blocks):
                yield assignments(
                    blocks, np.where(np.isin(blocks, watched), self.observers, 0), blocks * RUNS // self.count
                )
