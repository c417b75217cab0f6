"""The threads of some blocks of a launch, the groups in which they move, and their registers."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lab.ptx.rules import U32, unsigned

if TYPE_CHECKING:
    from lab.ptx.memory import Memory

Array = np.ndarray
WAVES = (32, 64)


class Threads:
    """Whole blocks, numbered from zero. `rank` decides who goes first where threads meet at one address."""

    def __init__(self, grid: tuple[int, int, int], block_dim: int, blocks: Array, memory: "Memory") -> None:
        self.grid, self.block_dim, self.blocks, self.memory = grid, block_dim, blocks, memory
        self.count = len(blocks) * block_dim
        self.block, self.tid = np.divmod(np.arange(self.count), block_dim)
        self.lane = self.tid % 32
        self.wave = {width: self.block * -(-block_dim // width) + self.tid // width for width in WAVES}
        self.serial = blocks[self.block] * block_dim + self.tid
        self.rank: Array | None = None
        self.registers: dict[str, Array] = {}

    def describe(self, thread: int) -> str:
        return f"thread {self.tid[thread]} of block {self.blocks[self.block[thread]]}"

    def lane_masks(self, index: Array) -> Array:
        """For each warp, a bit for each of its threads in `index`."""
        warp = self.wave[32]
        return np.bincount(warp[index], 1 << self.lane[index], warp[-1] + 1).astype(U32)


def _coordinate(axis: int) -> Callable[[Threads], Array]:
    return lambda t: np.unravel_index(t.blocks[t.block], t.grid, order="F")[axis]


SPECIAL: dict[str, Callable[[Threads], Any]] = {
    "%tid.x": lambda t: t.tid,
    "%ntid.x": lambda t: t.block_dim,
    **{f"%tid.{axis}": lambda t: 0 for axis in "yz"},
    **{f"%ntid.{axis}": lambda t: 1 for axis in "yz"},
    **{f"%ctaid.{axis}": _coordinate(n) for n, axis in enumerate("xyz")},
    **{f"%nctaid.{axis}": lambda t, n=n: t.grid[n] for n, axis in enumerate("xyz")},  # type: ignore[misc]
    "%laneid": lambda t: t.lane,
    "%lanemask_eq": lambda t: 1 << t.lane,
    "%lanemask_lt": lambda t: (1 << t.lane) - 1,
    "%lanemask_le": lambda t: (2 << t.lane) - 1,
    "%lanemask_gt": lambda t: -(2 << t.lane),
    "%lanemask_ge": lambda t: -(1 << t.lane),
    "WARP_SZ": lambda t: 32,
}


class Group(dict[str, Array]):
    """Threads at the same instruction, and their values of the registers that they have touched since they met.

    A value of length one is the same for all of them.
    """

    def __init__(self, threads: Threads, index: Array) -> None:
        self.threads, self.index, self.size = threads, index, len(index)
        self.changed: set[str] = set()

    def __missing__(self, name: str) -> Array:
        stored = self.threads.registers[name]
        value = self[name] = stored if len(stored) == 1 else stored[self.index]
        return value

    def spread(self, value: Array) -> Array:
        return value if len(value) == self.size else value.repeat(self.size)

    def store(self, live: set[str], constant: set[str]) -> None:
        """Write changed registers back. For those in `constant`, one value can serve all threads."""
        registers = self.threads.registers
        for name in self.changed & live:
            if (value := self.get(name)) is None:
                continue
            if len(value) < self.size and name in constant:
                registers[name] = value
                continue
            stored = registers[name]
            if len(stored) != self.threads.count or len(stored) == 1:
                stored = registers[name] = np.resize(stored, self.threads.count).view(unsigned(stored.dtype))
            stored[self.index] = value.view(stored.dtype)

    @cached_property
    def waves(self) -> dict[int, Array]:
        """The distinct warps that these threads are in, for each width."""
        numbers = {width: self.threads.wave[width][self.index] for width in WAVES}
        return {width: n[np.concatenate(([True], n[1:] != n[:-1]))] for width, n in numbers.items()}

    @cached_property
    def present(self) -> Array:
        """For each thread, the lanes of its warp that are here."""
        return self.threads.lane_masks(self.index)[self.threads.wave[32][self.index]]

    @cached_property
    def order(self) -> Array | slice:
        return slice(None) if self.threads.rank is None else np.argsort(self.threads.rank[self.index])


class Subgroup(Group):
    """Those threads of a group for which a predicate holds."""

    def __init__(self, parent: Group, chosen: Array) -> None:
        super().__init__(parent.threads, parent.index[chosen])
        self.parent, self.chosen = parent, chosen

    def __missing__(self, name: str) -> Array:
        return self.parent.spread(self.parent[name])[self.chosen]
