"""The platform that a plan is built for, and the hardware limits that decide its occupancy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    """The limits of one multiprocessor (SM), from CUDA's table of compute capabilities."""

    warps: int  # The most resident warps.
    blocks: int  # The most resident blocks.
    shared_kib: int
    multiprocessors: int  # How many a typical card of this architecture has.


_ARCHITECTURES = {
    75: Architecture(32, 16, 64, 40),  # T4
    80: Architecture(64, 32, 164, 108),  # A100
    86: Architecture(48, 16, 100, 84),  # RTX A6000
    87: Architecture(48, 16, 164, 16),  # AGX Orin
    88: Architecture(48, 16, 100, 16),  # The multiprocessors are those of sm_87, for want of a typical card.
    89: Architecture(48, 24, 100, 142),  # L40
    90: Architecture(64, 32, 228, 132),  # H100 SXM
    100: Architecture(64, 32, 228, 148),  # B200
    107: Architecture(32, 16, 228, 148),  # The multiprocessors are those of sm_100, likewise.
    110: Architecture(48, 24, 228, 20),  # AGX Thor
    120: Architecture(48, 24, 100, 188),  # RTX PRO 6000
}
_PARTITIONS = 4
_REGISTERS_PER_LANE = 512  # In one partition: 65,536 registers over 4 partitions of 32 lanes.
_REGISTER_UNIT = 8  # A thread's registers are allocated in multiples of this.
_MAX_BLOCK_THREADS = 1024


@dataclass(frozen=True)
class Gpu:
    """The GPU that code is compiled and sized for. The default is an H100."""

    arch: int = 90
    multiprocessors: int = 132

    @classmethod
    def typical(cls, arch: int) -> "Gpu":
        """Return a common card of an architecture."""
        return cls(arch, cls(arch).limits.multiprocessors)

    @property
    def limits(self) -> Architecture:
        """The limits of this architecture, or of the nearest earlier one if it is not listed."""
        return _ARCHITECTURES[max((known for known in _ARCHITECTURES if known <= self.arch), default=75)]

    @property
    def reserved_shared_bytes(self) -> int:
        """The shared memory that the system reserves for each block."""
        return 1024 if self.arch >= 80 else 0

    @property
    def max_shared_bytes(self) -> int:
        """The most shared memory that one block can use."""
        return 1024 * self.limits.shared_kib - self.reserved_shared_bytes

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """Return how many such blocks fit on a multiprocessor at once. If none does, the kernel cannot launch."""
        return min(self.block_limits(threads, registers, shared_bytes).values())

    def block_limits(self, threads: int, registers: int, shared_bytes: int) -> dict[str, int]:
        """Return how many such blocks each resource of a multiprocessor has room for. `registers` is per thread."""
        warps = -(-threads // 32)
        warps_by_registers = _PARTITIONS * (_REGISTERS_PER_LANE // _rounded_up(max(registers, 1), _REGISTER_UNIT))
        shared_unit = 128 if self.arch >= 80 else 256  # A block's shared memory is a multiple of this many bytes.
        shared = _rounded_up(shared_bytes + self.reserved_shared_bytes, shared_unit)
        return {
            "warps": self.limits.warps // warps if threads <= _MAX_BLOCK_THREADS else 0,
            "blocks": self.limits.blocks,
            "registers": warps_by_registers // warps,
            "shared memory": 1024 * self.limits.shared_kib // max(shared, 1),
        }


def _rounded_up(amount: int, unit: int) -> int:
    return -(-amount // unit) * unit


@dataclass(frozen=True)
class Platform:
    """A kind of device, together with the GPU that code for it is built for."""

    kind: str
    gpu: Gpu = Gpu()
    on_host: bool = False  # The code is compiled for the CPU.
    simulated: bool = False  # The code is compiled for a GPU, and runs on the PTX executor.

    @property
    def simulated_gpu(self) -> Gpu | None:
        """The GPU that the PTX executor stands for, if the code runs on it."""
        return self.gpu if self.simulated else None
