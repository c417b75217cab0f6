"""Address spaces. Every buffer sits alone in a wide slot of addresses, so a stray access can be traced to it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lab.ptx.counts import Tally
from lab.ptx.threads import Group, Subgroup

Array = np.ndarray
_SLOT_BITS = 40


class Trap(Exception):
    """A thread did what would end the kernel on a GPU."""


def slot_address(slot: int) -> int:
    return (slot << _SLOT_BITS) + (1 << _SLOT_BITS - 1)


WINDOWS = {"shared": slot_address(1), "local": slot_address(2)}
PARAMETERS = slot_address(3)


class Region:
    """`size` bytes, or as many for each of several owners: blocks for shared memory, threads for local."""

    def __init__(self, name: str, address: int, size: int, owners: int = 1, space: str = "global") -> None:
        self.name, self.address, self.size, self.space = name, address, size, space
        self.stride = -(-size // 32) * 32
        self.words = np.zeros(self.stride * owners // 4, np.uint32)
        self.views = {n: self.words.view(f"u{n}") for n in (1, 2, 4, 8)}
        self.bytes = self.views[1][:size]


class Memory:
    def __init__(self, poison: int) -> None:
        self.poison = poison
        self.slots: dict[int, Region] = {}
        self.named: dict[Any, Region] = {}
        self.tally: Tally | None = None

    def allocate(self, key: Any, name: str, size: int, space: str = "global") -> Region:
        slot = 16 + len(self.named)
        region = self.slots[slot] = self.named[key] = Region(name, slot_address(slot), size, space=space)
        return region

    def begin(self, parameters: bytes, shared: int, local: int, blocks: int, threads: int) -> None:
        self.slots[1] = Region("shared memory", WINDOWS["shared"], shared, blocks, "shared")
        self.slots[2] = Region("local memory", WINDOWS["local"], local, threads, "local")
        self.slots[3] = Region("the kernel's parameters", PARAMETERS, len(parameters), space="const")
        self.slots[1].words[:] = self.slots[2].words[:] = self.poison
        self.slots[3].bytes[:] = np.frombuffer(parameters, np.uint8)

    def locate(self, kind: str, size: int, group: Group, addresses: Array) -> tuple[Region, Array] | None:
        """The region and byte offsets of a checked and counted access. None if threads are in different regions."""
        first = int(addresses[0])
        region = self.slots.get(first >> _SLOT_BITS)
        if region is None:
            raise Trap(f"{group.threads.describe(group.index[0])} {_VERBS[kind]} address {first:#x}, in no buffer")
        offsets = addresses - np.uint64(region.address)
        bits = int(np.bitwise_or.reduce(offsets))  # No offset is larger, and any misalignment shows in it.
        if bits & size - 1 or (bits > region.size - size and int(offsets.max()) > region.size - size):
            if np.any(addresses >> _SLOT_BITS != first >> _SLOT_BITS):
                return None
            raise Trap(_complaint(kind, size, group, region, offsets.view(np.int64)))
        offsets = offsets.view(np.int64)
        if region.space == "const":
            if kind != "load":
                raise Trap(f"{group.threads.describe(group.index[0])} writes to {region.name}, which is constant")
        elif region.space == "global":
            offsets = group.spread(offsets)
            if self.tally:
                self.tally.access(kind, size, group, region, offsets)
        else:
            offsets = offsets + region.stride * (
                group.index if region.space == "local" else group.threads.block[group.index]
            )
        return region, offsets


def by_region(group: Group, addresses: Array) -> Iterator[Subgroup]:
    slots = addresses >> _SLOT_BITS
    return (Subgroup(group, slots == slot) for slot in np.unique(slots))


_VERBS = {"load": "reads", "store": "writes", "atomic": "updates"}


def _complaint(kind: str, size: int, group: Group, region: Region, offsets: Array) -> str:
    outside = (offsets < 0) | (offsets > region.size - size)
    at = np.argmax(outside if outside.any() else offsets % size != 0)
    what = (
        f"{group.threads.describe(group.index[at])} {_VERBS[kind]} {size} bytes at byte {offsets[at]} of {region.name}"
    )
    return f"out of bounds: {what}, which has {region.size} bytes" if outside.any() else f"misaligned: {what}"
