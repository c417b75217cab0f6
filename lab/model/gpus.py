"""A GPU as the model of time sees it. docs/predicting.md describes each figure."""

from typing import Annotated

from msgspec import Meta, Struct

from lab.model.platform import Gpu

Amount = Annotated[float, Meta(ge=1e-3, le=1e7)]
Share = Annotated[float, Meta(ge=1e-3, le=1)]


class GpuDescription(Struct, forbid_unknown_fields=True, frozen=True):
    """Cycles are those of a multiprocessor, and lanes are results a cycle on one. `sources` credit the figures."""

    name: str
    arch: Annotated[int, Meta(ge=75, le=999)]
    multiprocessors: Annotated[int, Meta(ge=1, le=4096)]
    sm_clock_mhz: Amount
    fp32_lanes: Amount
    fp64_lanes: Amount
    tensor_lanes: Amount
    load_store_lanes: Amount
    l1_kib: Amount
    l2_mib: Amount
    l2_useful_share: Share
    l2_bytes_per_cycle: Amount
    dram_gb_per_s: Amount
    dram_reading_share: Share
    dram_copying_share: Share
    l1_cycles: Amount
    l2_cycles: Amount
    dram_ns: Amount
    sharpness: Annotated[float, Meta(ge=1, le=16)]
    atomic_share: Share
    atomic_cycles: Amount
    same_word_cycles: Amount
    block_cycles: Amount
    block_start_cycles: Amount
    launch_us: Amount
    sources: dict[str, str] = {}

    @property
    def gpu(self) -> Gpu:
        return Gpu(self.arch, self.multiprocessors)

    @property
    def dram_cycles(self) -> float:
        """A load that misses L2 takes `dram_ns` longer than one that hits."""
        return self.l2_cycles + self.dram_ns * self.sm_clock_mhz / 1e3
