"""Finds the footprint of a piece of work: which bytes of which allocations it accesses, and how.

That of a kernel takes another run of it, on a copy of its memory. So it is traced only when it is needed.
"""

import contextlib
import functools
import hashlib
import itertools
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kernel_lab_client.records import Use
from lab.capture.allocations import Allocation, Allocations
from lab.capture.launch_memory import LaunchMemory
from lab.capture.operations import Operation
from lab.devices.base import InPlace, host_bytes
from lab.devices.simulator.policy import EveryBlock
from lab.devices.simulator.program import SimulatedProgram
from lab.errors import Fault, Unsupported
from lab.model.dtypes import dtype_from_name
from lab.model.platform import Gpu
from lab.model.program import CopyOp, FillOp, KernelOp, Leaf, Program, leaves
from lab.ptx.hazards.streams import ATOMIC, READ, SITE_SHIFT, STRONG_READ, WRITE
from lab.ptx.launch import Observers
from lab.ptx.translate import translate
from lab.warp_adapter.array_layout import array_arguments
from lab.warp_adapter.kernel_launch import KernelLaunch

_ANY = READ | STRONG_READ | ATOMIC | WRITE
_CONFLICTING_KINDS = ((WRITE, _ANY), (_ANY, WRITE), (ATOMIC, READ), (READ, ATOMIC))
_ATOMIC_INSTRUCTION = re.compile(r"\s(atom|red)\.")


@dataclass(eq=False)
class Ranges:
    """Ranges of bytes in one allocation. Both their starts and their ends are in ascending order."""

    starts: np.ndarray
    ends: np.ndarray
    accesses: np.ndarray  # For each range, its kinds of access and their site. See lab/ptx/hazards/streams.py.


class Footprint(NamedTuple):
    """The bytes that a piece of work accesses."""

    ranges: Mapping[Allocation, list[Ranges]]
    is_traced: bool = False  # Whether its accesses have sites.


class ReplacedWork(NamedTuple):
    """A replacement that has passed in place of the latest launches on a stream."""

    variant: str
    name: str  # That of the kernel or the chain, in the results.
    launches: int
    footprint: Footprint
    reject: Callable[[str], None]  # Marks the replacement as wrong, for this reason.


class Conflict(NamedTuple):
    """A byte that two pieces of work access in ways that do not commute, with the access of each."""

    offset: int
    earlier: int
    later: int


# A program repeats its launches, so equal ranges are stored once. Each is keyed by a hash of its contents.
_shared_ranges: weakref.WeakValueDictionary[bytes, Ranges] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=64)
def find_conflict(earlier: Ranges, later: Ranges) -> Conflict | None:
    """Return a conflict between two sets of ranges in the same allocation, if there is one."""
    for earlier_kinds, later_kinds in _CONFLICTING_KINDS:
        first = np.flatnonzero(earlier.accesses & earlier_kinds)
        second = np.flatnonzero(later.accesses & later_kinds)
        # For each earlier range, only the first later one that ends after its start needs to be tried.
        positions = np.searchsorted(later.ends[second], earlier.starts[first], side="right")
        has_candidate = positions < second.size
        first = first[has_candidate]
        second = second[positions[has_candidate]]
        overlaps = np.flatnonzero(later.starts[second] < earlier.ends[first])
        if overlaps.size:
            one, other = first[overlaps[0]], second[overlaps[0]]
            offset = max(earlier.starts[one], later.starts[other])
            return Conflict(int(offset), int(earlier.accesses[one]), int(later.accesses[other]))
    return None


def declared_footprint(operation: Operation) -> Footprint:
    """Return the footprint of work that is not a kernel."""
    ranges: dict[Allocation, list[Ranges]] = {}
    for allocation, use in operation.uses:
        if use.item_size and 0 not in use.shape:
            ranges.setdefault(allocation, []).append(_strided_ranges(allocation, use))
    return Footprint(ranges)


def traced_footprint(
    launch: KernelLaunch, copies: Mapping[Allocation, np.ndarray], allocations: Allocations, gpu: Gpu
) -> Footprint:
    """Run a launch in copies of its allocations, and return its footprint up to its end or its first fault."""
    contents = dict(copies)

    def find(address: int) -> Allocation | None:
        return next((each for each in copies if 0 <= address - each.address <= each.size), None)

    def place(name: str, allocation: Allocation, is_argument: bool) -> tuple[int, None]:
        if allocation not in contents:
            contents[allocation] = host_bytes(allocation.address, allocation.size).copy()
        return contents[allocation].ctypes.data, None

    memory = LaunchMemory(launch, find, allocations, place)
    for allocation in copies.keys() - memory.names.keys():
        memory.add(allocation)
    in_place = InPlace(memory.addresses, instrumented=False, address_space=memory.address_space)
    loaded = SimulatedProgram(memory.program, gpu, EveryBlock(Observers.FOOTPRINTS), in_place)
    accesses = {allocation: np.zeros(allocation.size, np.uint32) for allocation in copies}
    for allocation, by_byte in accesses.items():
        loaded.regions[memory.names[allocation]].uses = by_byte
    with contextlib.suppress(Fault, Unsupported):  # The launch itself reports these.
        loaded.run()
    return Footprint({allocation: [_runs(by_byte)] for allocation, by_byte in accesses.items()}, is_traced=True)


def plan_footprint(
    program: Program, addresses: Mapping[str, int], variables: dict[Any, Any], allocations: Allocations, gpu: Gpu
) -> Footprint:
    """Run a variant's program in memory of its own, and return its footprint in the storages that have `addresses`.

    `variables` are its `__device__` variables, which the run changes.
    It may have several kernels, so the sites of its accesses cannot be told.
    """
    loaded = SimulatedProgram(program, gpu, EveryBlock(Observers.FOOTPRINTS), InPlace({}, variables=variables))
    loaded.restore_inputs()
    accesses = {name: np.zeros(program.storages[name].nbytes, np.uint32) for name in addresses}
    for name, by_byte in accesses.items():
        loaded.regions[name].uses = by_byte
    loaded.run()
    for op in leaves(program.ops):
        for name, offset, size, kind in _copied_bytes(op):
            if name in accesses:
                accesses[name][offset:][:size] |= kind
    ranges: dict[Allocation, list[Ranges]] = {}
    for name, by_byte in accesses.items():
        if allocation := allocations.containing(addresses[name]):
            ranges.setdefault(allocation, []).append(_runs(by_byte, addresses[name] - allocation.address))
    return Footprint(ranges)


def _copied_bytes(op: Leaf) -> Iterator[tuple[str, int, int, int]]:
    """Yield the storage, the offset, the size and the kind of each access that a step makes outside a kernel."""
    if isinstance(op, FillOp | CopyOp):
        yield op.storage, op.offset, op.nbytes, WRITE
    if isinstance(op, CopyOp):
        yield op.source, op.source_offset, op.nbytes, READ
    for symbol in op.symbols if isinstance(op, KernelOp) else ():
        yield symbol.source.storage, symbol.source.offset, symbol.source.nbytes, READ
        if target := symbol.copy_back:
            yield target.storage, target.offset, target.nbytes, WRITE


def first_conflict(earlier: Footprint, later: Footprint, allocation: Allocation) -> Conflict | None:
    """Return a conflict between two footprints in one allocation, if there is one."""
    pairs = itertools.product(earlier.ranges.get(allocation, []), later.ranges.get(allocation, []))
    return next(filter(None, itertools.starmap(find_conflict, pairs)), None)


def first_new_conflict(
    pair: tuple[Footprint, Footprint], known_pairs: Sequence[tuple[Footprint, Footprint]], allocation: Allocation
) -> Conflict | None:
    """Return a conflict between two footprints, at a byte of an allocation where none of the known pairs has one."""
    footprints = itertools.chain(pair, *known_pairs)
    all_ranges = [ranges for footprint in footprints for ranges in footprint.ranges.get(allocation, [])]
    # No access changes between one of these offsets and the next.
    offsets = np.unique(np.concatenate([edges for ranges in all_ranges for edges in (ranges.starts, ranges.ends)]))

    def accesses_of(footprint: Footprint) -> np.ndarray:
        accesses = np.zeros(offsets.size, np.uint32)
        for ranges in footprint.ranges.get(allocation, []):
            following = np.searchsorted(ranges.ends, offsets, side="right")
            is_inside = np.append(ranges.starts, np.iinfo(np.int64).max)[following] <= offsets
            accesses[is_inside] |= ranges.accesses[following[is_inside]]
        return accesses

    earlier, later = map(accesses_of, pair)
    is_new = _conflicts(earlier, later)
    for known in known_pairs:
        is_new &= ~_conflicts(*map(accesses_of, known))
    first = is_new.argmax()
    return Conflict(int(offsets[first]), int(earlier[first]), int(later[first])) if is_new[first] else None


def _conflicts(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Return a mask of the positions at which two arrays of accesses do not commute."""
    masks = [(earlier & first != 0) & (later & second != 0) for first, second in _CONFLICTING_KINDS]
    return np.logical_or.reduce(masks)


def estimated_footprint(
    launch: KernelLaunch, buffers: Mapping[Allocation, str], changed: Mapping[Allocation, np.ndarray]
) -> Footprint:
    """Return the footprint of a kernel that the PTX executor cannot run, given masks of the bytes that it changed.

    It is taken to read all of each array that it left unchanged. If it has atomics, they may have made every change.
    """
    kind = ATOMIC if _ATOMIC_INSTRUCTION.search(launch.kernel.binary.ptx or "") else WRITE
    ranges = {allocation: [_runs(mask * np.uint8(kind))] for allocation, mask in changed.items() if mask.any()}
    outputs = set(ranges)
    for allocation, use in _arguments_as_reads(launch, buffers):
        if allocation not in outputs:
            ranges.setdefault(allocation, []).append(_strided_ranges(allocation, use))
    return Footprint(ranges)


def source_lines(launch: KernelLaunch, access: int) -> list[str]:
    """Return the `file:line` of a traced access, followed by those of the calls that led to it."""
    binary = launch.kernel.binary
    return list(translate(binary.ptx, binary.symbol).flat.instructions[access >> SITE_SHIFT].lines)


def _arguments_as_reads(launch: KernelLaunch, buffers: Mapping[Allocation, str]) -> Iterator[tuple[Allocation, Use]]:
    """Yield a read of the whole of each array and object that a kernel is given."""
    arrays = [array for array in array_arguments(launch) if 0 not in array.shape]
    for allocation in buffers:
        if allocation.kind == "object":
            yield allocation, Use(allocation.address, False, allocation.size)
        for array in arrays:
            if 0 <= array.address - allocation.address < allocation.size:
                item_size = dtype_from_name(array.dtype).itemsize
                yield allocation, Use(array.address, False, item_size, array.shape, array.strides)


def _strided_ranges(allocation: Allocation, use: Use) -> Ranges:
    """Return the bytes of a strided array. Contiguous axes become one range."""
    length = use.item_size
    starts = np.array([use.address - allocation.address])
    axes = sorted(zip(use.strides, use.shape, strict=True))
    if use.selection:
        starts, axes = starts + np.frombuffer(use.selection, np.int32) * np.int64(use.strides[0]), []
    for stride, count in axes:
        if stride == length:
            length *= count
        elif stride:
            starts = np.add.outer(np.arange(count) * stride, starts).reshape(-1)
    starts.sort()
    return _shared(Ranges(starts, starts + length, np.full(starts.size, WRITE if use.is_write else READ, np.uint32)))


def _runs(accesses: np.ndarray, offset: int = 0) -> Ranges:
    """Return the runs of equal items that are not zero, in an array that has an item for each byte from `offset` on."""
    edges = np.concatenate([[0], np.flatnonzero(accesses[1:] != accesses[:-1]) + 1, [accesses.size]])
    used = np.flatnonzero(accesses[edges[:-1]]) if accesses.size else edges[:0]
    return _shared(Ranges(offset + edges[used], offset + edges[used + 1], accesses[edges[used]].astype(np.uint32)))


def _shared(ranges: Ranges) -> Ranges:
    key = hashlib.sha256(np.stack([ranges.starts, ranges.ends, ranges.accesses]).tobytes()).digest()
    return _shared_ranges.setdefault(key, ranges)
