"""The allocations of a captured program, found by any address in them."""

import bisect
import weakref
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(eq=False)
class Allocation:
    """It lasts for as long as the program or a graph holds it."""

    address: int
    size: int


class Allocations:
    """`held` are those that the program has not freed."""

    def __init__(self) -> None:
        self.held: dict[int, Allocation] = {}
        self.lasting: weakref.WeakValueDictionary[int, Allocation] = weakref.WeakValueDictionary()
        self.starts: list[int] = []

    def add(self, address: int, size: int, free: Callable[[], object]) -> Allocation:
        """`free` is called when nothing holds it any more."""
        allocation = self.held[address] = self.lasting[address] = Allocation(address, size)
        bisect.insort(self.starts, address)
        weakref.finalize(allocation, self._forget, address, free).atexit = False
        return allocation

    def _forget(self, address: int, free: Callable[[], object]) -> None:
        del self.starts[bisect.bisect_left(self.starts, address)]
        free()

    def around(self, address: int) -> Allocation | None:
        """The one that an address is in, or at the end of."""
        place = bisect.bisect_right(self.starts, address)
        found = self.lasting.get(self.starts[place - 1]) if place else None
        return found if found and address <= found.address + found.size else None
