"""What a launch does, counted."""

import msgspec


class Counts(msgspec.Struct, omit_defaults=True):
    """docs/ptx.md defines each count."""

    launches: int = 0
    warps: int = 0
    warp_instructions: int = 0
    thread_instructions: int = 0
    longest_warp: int = 0
    load_requests: int = 0
    load_sectors: int = 0
    store_requests: int = 0
    store_sectors: int = 0
    atomic_requests: int = 0
    atomic_sectors: int = 0
    float_atomics: int = 0
    integer_atomics: int = 0
    shared_atomics: int = 0
    contention: int = 0
    bank_conflicts: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        total = Counts(*map(sum, zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)))
        total.contention = max(self.contention, other.contention)
        return total

    @property
    def sectors(self) -> int:
        return self.load_sectors + self.store_sectors + self.atomic_sectors

    @property
    def requests(self) -> int:
        return self.load_requests + self.store_requests + self.atomic_requests

    @property
    def atomics(self) -> int:
        return self.float_atomics + self.integer_atomics

    @property
    def threads_per_warp(self) -> float | None:
        return self.thread_instructions / self.warp_instructions if self.warp_instructions else None


class LineCounts(msgspec.Struct, array_like=True):
    """The counts of one line of source."""

    warp_instructions: int = 0
    thread_instructions: int = 0
    sectors: int = 0
    atomics: int = 0
    bank_conflicts: int = 0

    def __add__(self, other: "LineCounts") -> "LineCounts":
        return LineCounts(*map(sum, zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)))
