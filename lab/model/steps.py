"""The steps that a variant returns. A step's `name` labels its time, its counts and its NVTX range."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from lab.model.buffers import Buffer


@dataclass(frozen=True)
class CudaKernel:
    """The `__global__` function `name`, from CUDA C++ text or from a `.cu`, `.cuh`, `.ptx` or `.cubin` file.

    Relative paths start at the file that defines the variant. `options` go to the compiler.
    """

    source: str | Path
    name: str
    _: KW_ONLY
    include: Sequence[str | Path] = ()
    options: Sequence[str] = ()


class TritonKernel:
    """A `@triton.jit` function. The keywords are its constants and Triton's own options, such as `num_warps`."""

    def __init__(self, function: Any, /, **keywords: Any) -> None:
        self.function, self.keywords = function, keywords


@dataclass(frozen=True)
class Launch:
    """Run a kernel on `dim` threads, or on `dim` blocks if it is `tiled` or Triton's.

    `symbols` fills `__constant__` and `__device__` variables by name. A `block_dim` given here is fixed, and for C++
    may have two or three axes; otherwise the axis of that name sets it. `any_block` promises that a
    cooperating kernel is right at every block size, so the host may run it with one thread per block.
    """

    kernel: Any
    dim: int | Sequence[int]
    args: Sequence[Any] = ()
    _: KW_ONLY
    block_dim: int | Sequence[int] | None = None
    symbols: Mapping[str, Any] = field(default_factory=dict)
    tiled: bool = False
    any_block: bool = False
    max_blocks: int = 0
    shared_bytes: int = 0
    name: str | None = None


@dataclass(frozen=True)
class Fill:
    """Set every element of a contiguous buffer to one value."""

    buffer: Buffer
    value: Any = 0
    _: KW_ONLY
    name: str | None = None


@dataclass(frozen=True)
class Copy:
    """Copy one contiguous buffer into another of the same size."""

    destination: Buffer
    source: Buffer
    _: KW_ONLY
    name: str | None = None


@dataclass(frozen=True)
class Repeat:
    """Run `steps`, then again while the first element of `flag` is not zero, at most `limit` times in all."""

    steps: Sequence["Step"]
    flag: Buffer | None = None
    limit: int = 100


@dataclass(frozen=True)
class Call:
    """Call any Python function. Buffers among `args` arrive as CuPy arrays on a GPU and NumPy arrays on the host."""

    function: Callable[..., Any]
    args: Sequence[Any] = ()
    _: KW_ONLY
    name: str | None = None


@dataclass(frozen=True)
class Record:
    """Stand for the launches, fills and copies of existing Warp code. Buffers among `args` arrive as `wp.array`.

    `any_block` is passed on to every launch.
    """

    function: Callable[..., Any]
    args: Sequence[Any] = ()
    _: KW_ONLY
    any_block: bool = False


Step = Launch | Fill | Copy | Repeat | Call | Record
