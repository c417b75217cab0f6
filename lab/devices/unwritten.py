"""Tracks the bytes of device memory that a captured program has allocated and not yet written.

The PTX executor updates the marks as kernels run, and reports a hazard if a kernel uses such a byte.
Everything else that writes device memory must be reported here, or the executor would raise a false alarm.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kernel_lab_client.records import Use
from lab.ptx.memory import NEVER_WRITTEN


@dataclass
class _Allocation:
    """An allocation with at least one unwritten byte."""

    address: int
    size: int
    # Nonzero for each unwritten byte. It is None while all are, as most allocations are filled in one go.
    marks: np.ndarray | None = None
    unwritten_index: int = 0  # One of the unwritten bytes. While it stays so, the others need not be searched.

    def all_marks(self) -> np.ndarray:
        """Return the marks, and create them if they do not exist yet."""
        if self.marks is None:
            self.marks = np.full(self.size, NEVER_WRITTEN, np.uint8)
        return self.marks


class UnwrittenMemory:
    """The unwritten bytes of all allocations. One that is fully written takes no memory here."""

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}  # Of every allocation, by address.
        self._addresses: list[int] = []  # In ascending order.
        self._unwritten: dict[int, _Allocation] = {}  # By address.

    def allocate(self, address: int, size: int) -> None:
        """Mark a new allocation as unwritten. A graph allocates the same address again at each replay."""
        if not size:
            return
        if address not in self._sizes:
            bisect.insort(self._addresses, address)
        self._sizes[address] = size
        self._unwritten[address] = _Allocation(address, size)

    def shrink(self, address: int, size: int) -> None:
        """Make an allocation smaller."""
        if address not in self._sizes:
            return
        self._sizes[address] = size
        if allocation := self._unwritten.get(address):
            marks = allocation.marks
            self._unwritten[address] = _Allocation(address, size)
            if marks is not None:
                self.update(address, marks[:size])

    def free(self, address: int) -> None:
        """Forget an allocation."""
        if self._sizes.pop(address, None):
            del self._addresses[bisect.bisect_left(self._addresses, address)]
            self._unwritten.pop(address, None)

    def write(self, address: int, size: int) -> None:
        """Mark a range of bytes as written."""
        allocation = self._unwritten.get(self._start_of(address))
        if allocation is None:
            return
        if size >= allocation.size:
            del self._unwritten[allocation.address]
        else:
            allocation.all_marks()[address - allocation.address :][:size] = 0
            self.update(allocation.address, allocation.all_marks())

    def write_allocation(self, address: int) -> None:
        """Mark all of the allocation that contains an address as written, for work whose writes are not known."""
        self._unwritten.pop(self._start_of(address), None)

    def copy(self, target: int, source: int, size: int) -> None:
        """Give a range of bytes the marks of those that were copied to it."""
        self.set_marks(target, size, self.marks(source, size))

    def set_marks(self, address: int, size: int, marks: np.ndarray | None) -> None:
        """Give a range of bytes the marks that `marks` has returned."""
        self._set_marks(Use(address, True, size), marks)

    def run_routine(self, uses: Sequence[Use]) -> None:
        """Mark what a routine has written. Scratch space, and what it copies or sums from unwritten items, is not."""
        inherited = next((marks for use in uses if (marks := self._passed_on(use)) is not None), None)
        for use in uses:
            if use.is_write and not use.item_size:
                self.write_allocation(use.address)
            elif use.is_write and 0 not in use.shape and not self._permutes_unwritten(use):
                self._set_marks(use, np.array(NEVER_WRITTEN) if use.flow == "scratch" else inherited)

    def _permutes_unwritten(self, use: Use) -> bool:
        """Return whether a write only permutes items that are all unwritten."""
        marks = self._strided_marks(use) if use.flow == "permuted" else None
        return marks is not None and bool(marks[_selected(use)].all())

    def first_unwritten(self, use: Use) -> int | None:
        """Return the address of the first unwritten byte of a strided array, if it has one."""
        marks = self._strided_marks(use)
        if marks is None or not marks[_selected(use)].any():
            return None
        is_unwritten = np.zeros(marks.shape, bool)
        is_unwritten[_selected(use)] = marks[_selected(use)]
        return use.address + int(np.dot(np.unravel_index(is_unwritten.argmax(), marks.shape), marks.strides))

    def _passed_on(self, use: Use) -> np.ndarray | None:
        """Return the marks that the source of a copy or a scan gives to its result, or None if it gives none."""
        marks = None if use.is_write or use.flow in ("", "used") else self._strided_marks(use)
        if marks is None or use.flow == "copy":
            return marks
        sums = np.maximum.accumulate(marks)
        return sums if use.flow == "inclusive_scan" else np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])

    def _strided_marks(self, use: Use) -> np.ndarray | None:
        """Return a view of a strided array's marks, with a last axis for the bytes of an item, or None as `marks`."""
        allocation = self._unwritten.get(self._start_of(use.address))
        return _view(allocation.all_marks(), allocation.address, use) if allocation else None

    def _set_marks(self, use: Use, new: np.ndarray | None) -> None:
        """Replace the marks of a strided array. None means that all of it is written."""
        start = self._start_of(use.address)
        if not start or (new is None and not use.shape):
            self.write(use.address, use.item_size)
            return
        marks = self.marks(start, self._sizes[start])
        if marks is None and new is None:
            return
        if marks is None:
            marks = np.zeros(self._sizes[start], np.uint8)
        if (view := _view(marks, start, use)) is None:
            self.write_allocation(start)
            return
        view[_selected(use)] = 0 if new is None else new
        self.update(start, marks)

    def marks(self, address: int, size: int) -> np.ndarray | None:
        """Return a view that is nonzero for each unwritten byte of a range, or None if its allocation has none."""
        allocation = self._unwritten.get(self._start_of(address))
        return allocation.all_marks()[address - allocation.address :][:size] if allocation else None

    def update(self, address: int, marks: np.ndarray) -> None:
        """Replace all the marks of the allocation that starts at an address."""
        if address not in self._sizes:
            return
        allocation = self._unwritten.setdefault(address, _Allocation(address, marks.size))
        allocation.marks = marks
        if not marks[allocation.unwritten_index]:
            allocation.unwritten_index = int(marks.view(bool).argmax())
        if not marks[allocation.unwritten_index]:
            del self._unwritten[address]

    def _start_of(self, address: int) -> int:
        """Return the address of the allocation that contains an address, or 0 if there is none."""
        index = bisect.bisect_right(self._addresses, address)
        start = self._addresses[index - 1] if index else 0
        return start if address < start + self._sizes.get(start, 0) else 0


def _selected(use: Use) -> np.ndarray | slice:
    """Return the index that picks the used items out of a strided array."""
    return np.frombuffer(use.selection, np.int32) if use.selection else slice(None)


def _view(marks: np.ndarray, start: int, use: Use) -> np.ndarray | None:
    """Return a strided array's part of the marks of the allocation at `start`, or None if it does not fit in that."""
    try:
        return np.ndarray((*use.shape, use.item_size), np.uint8, marks, use.address - start, (*use.strides, 1))
    except ValueError:
        return None
