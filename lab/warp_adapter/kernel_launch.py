"""A launch of a kernel in a captured program, as the lab works with it. This imports no Warp."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from lab.formats.launches import SavedKernel
from lab.model.program import KernelOp, Parameter
from lab.warp_adapter.array_argument import ArrayArgument


@dataclass(frozen=True)
class KernelLaunch:
    """One launch of a compiled kernel. Its parameters are `arguments`, and for Warp's `bounds` comes before those."""

    kernel: SavedKernel
    grid: tuple[int, int, int]
    bounds: bytes  # The parameter that tells the threads which indices the launch covers.
    arguments: list[bytes]  # One for each of `kernel.fields`.

    # The size of the launch as the program gave it. A snapshot stores this, so that a variant can choose its own grid.
    dim: tuple[int, ...]
    max_blocks: int

    is_backward: bool = False  # The second half of the arguments are the adjoints of the first half.
    unsupported_feature: str = ""  # A feature of the kernel that the PTX executor lacks, or an empty string.
    run_on_host: Callable[[], object] | None = None  # Computes the same results with the kernel's host build.
    fingerprint: str = ""  # See `kernel_fingerprint`. Only a kernel that has a replacement gets one.

    # These are for a kernel that is not Warp's.
    block: tuple[int, int, int] | None = None
    shared_bytes: int = 0
    variables: Mapping[str, int] = field(default_factory=dict)  # The address of each that it uses, by symbol.
    arrays: Sequence[ArrayArgument] | None = None  # Those that hold its inputs and its results.
    views: Sequence[ArrayArgument] = ()  # For each pointer into the middle of one of those, the rest of that.
    values: Mapping[str, bytes] | None = None  # Its other inputs, if its library knows them better than `fields` do.
    hidden_array: str = ""  # The path of an array that no argument points to, if there is one.
    is_internal: bool = False  # Its library launches it for its own ends.
    is_trial: bool = False  # It is internal, but its library reads its time.
    scratch: Sequence[int] = ()  # An address in each allocation that holds its library's own state.
    is_cooperative: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """All that the program has chosen of its size."""
        return (*self.dim, *self.block, self.shared_bytes) if self.block else self.dim

    def op(self, arguments: Sequence[Parameter]) -> KernelOp:
        """Return the step that makes this launch with the given arguments."""
        kernel = self.kernel
        if self.block is None:
            parameters = [Parameter(self.bounds), *arguments]
            return KernelOp(kernel.name, kernel.binary.key, self.grid, kernel.block, kernel.shared_bytes, parameters)
        threads = math.prod(self.block)
        return KernelOp(
            kernel.name,
            kernel.binary.key,
            self.grid,
            threads,
            self.shared_bytes,
            [*arguments],
            self.block,
            is_cooperative=self.is_cooperative,
        )
