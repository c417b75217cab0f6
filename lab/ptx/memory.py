"""The global and constant memory of a simulated device.

Poison is a recognisable value that fills memory until something writes it, so that reading it too early shows.
"""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lab.formats.cpp_names import plain_name
from lab.formats.ptx import Variable, initial_bytes
from lab.ptx.abi import C, slot_address
from lab.ptx.build import engine

WRITTEN: int = C.WRITTEN  # The bit of an item of `Region.uses` that says that the byte was written.
READ_FIRST: int = C.READ_FIRST  # The bit that says that it was read before any write.
NEVER_WRITTEN: int = C.NEVER_WRITTEN  # The item of `Region.unwritten` for a byte that nothing has written.


@dataclass(eq=False)
class Region:
    """A buffer, or a `__device__` or `__constant__` variable."""

    name: str
    label: str  # What messages call it, such as "buffer 'x'".
    slot: int  # Its index in the engine's table of regions, which also gives its address.
    bytes: np.ndarray
    constant: bool = False  # Whether it is in constant memory, where a write is a fault.
    may_race: bool = True  # Whether it is checked for races, which takes six times its size in memory.
    on_unwritten: int = C.READS_POISON  # What it means to read an unwritten byte: an `UnwrittenRead` of abi.h.
    unwritten: np.ndarray | None = None  # For each byte, nonzero until it is written. None means that all are written.
    spare_marks: np.ndarray | None = None  # Zeros, which become `unwritten` if a kernel copies fresh memory here.
    uses: np.ndarray | None = None  # If set, `Observers.BYTE_USES` records each byte's `ByteUse` bits here.
    is_updated: bool = False  # Whether the last launch that wrote to it did so with any atomic.

    @property
    def address(self) -> int:
        return slot_address(self.slot)

    def mark(self, unwritten: bool, offset: int = 0, size: int | None = None) -> None:
        """Record whether `size` bytes at `offset` are unwritten. By default this covers all."""
        if unwritten and self.unwritten is None:
            self.unwritten = np.zeros_like(self.bytes)
        if self.unwritten is not None:
            self.unwritten[offset:][:size] = NEVER_WRITTEN if unwritten else 0

    def track_fresh_memory(self, marks: np.ndarray | None) -> None:
        """Make it a hazard to use the bytes that `marks` has as unwritten, or those that get a copy of such bytes."""
        self.on_unwritten = C.READS_FRESH_MEMORY
        self.unwritten = marks
        self.spare_marks = np.zeros(self.bytes.size, np.uint8) if marks is None else None


class MappedRegion(NamedTuple):
    """A region, with the addresses at which a captured program has it. See `Mapping` in engine/abi.h."""

    region: Region
    origin: int
    reach: int


class Memory:
    """The regions that kernels can address, and the state that hazard observers keep between launches."""

    def __init__(self, poison: int = 0) -> None:
        self.poison = poison  # The word that fills registers and shared and local memory before they are written.
        self.slots: dict[int, Region] = {}  # The regions by slot.
        self.named: dict[Hashable, Region] = {}  # The regions by the key that they were created with.
        self.initial_values: dict[Hashable, bytes] = {}  # Of the variables that were created here, by that key.
        # A kernel may use a captured program's own addresses. `find` adds their regions when they are first accessed.
        self.find: Callable[[int], MappedRegion | None] = lambda address: None
        self.findable_regions = 0  # The most that it may add.
        self.variable_addresses: dict[str, int] = {}  # Of the variables that the program holds, by symbol.
        self.hazard_observers = engine().create_hazard_observers()
        weakref.finalize(self, engine().destroy_hazard_observers, self.hazard_observers)

    def allocate(self, key: Hashable, name: str, size: int, label: str = "") -> Region:
        """Add a region of `size` zero bytes."""
        aligned = np.zeros(size // 8 + 1, np.uint64)
        return self.adopt(key, name, aligned.view(np.uint8)[:size], label)

    def adopt(self, key: Hashable, name: str, contents: np.ndarray, label: str = "") -> Region:
        """Add a region that uses an existing array of bytes, without copying it."""
        slot = _slot_of_region(len(self.slots))
        self.slots[slot] = self.named[key] = Region(name, label or f"buffer '{name}'", slot, contents)
        return self.slots[slot]

    @property
    def slot_count(self) -> int:
        """The size of a table of regions that also has room for those that may be found."""
        return _slot_of_region(len(self.slots) + self.findable_regions)

    def locate(self, address: int) -> tuple[Region, int] | None:
        """Return the region that an address stands for, and its offset in that."""
        if region := self.slots.get(address >> C.SLOT_BITS):
            return region, address - region.address
        found = self.find(address)
        return (found.region, address - found.origin) if found else None

    def variable_address(self, module: Hashable, variable: Variable) -> int:
        """Return the address at which a kernel finds a module's variable."""
        return self.variable_addresses.get(variable.name) or self.variable(module, variable).address

    def variable(self, module: Hashable, variable: Variable) -> Region:
        """Return the region of a module's variable. It is created on first use, and lasts between launches."""
        key = (module, variable.name)
        if key not in self.named:
            contents = self.initial_values[key] = initial_bytes(variable)
            name = plain_name(variable.name)
            region = self.allocate(key, name, len(contents), label=f"'{name}'")
            region.bytes[:] = np.frombuffer(contents, np.uint8)
            region.constant = variable.space == "const"
            is_compiler_generated = variable.name.startswith(("$", "__"))
            if region.constant and not variable.initial and not is_compiler_generated:
                region.on_unwritten = C.READS_UNSET_CONSTANT
                region.mark(unwritten=True)
        return self.named[key]


def _slot_of_region(number: int) -> int:
    """Return the slot of a memory's region, given how many came before it."""
    slot = C.FIRST_BUFFER + number
    return slot if slot < C.FIRST_MAPPED_SLOT else slot + C.MAPPED_SLOTS
