"""The part of the protocol by which the lab gets the code of a Warp kernel.

Only the program's own Warp can generate and compile that code. So a kernel is described by data and by callbacks.
The lab decides what to compile, and keeps the results in its cache.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


class CompileError(RuntimeError):
    """A kernel does not compile. The message quotes the compiler."""


@dataclass(frozen=True, eq=False)
class GeneratedSource:
    """The C++ that Warp has generated for a module."""

    subject: str  # The module and its target, for the log.
    text: str
    settings: str  # Stands for all that affects the compiler's output, apart from the text and its headers.
    include_folders: tuple[str, ...]  # Absolute paths.
    compile: Callable[[str], bytes]  # Compiles the text, or an edited copy of it, to PTX or to object code.


@dataclass(frozen=True, eq=False)
class GpuSource:
    """The code of one kernel for a GPU, and how it is assembled and launched."""

    source: GeneratedSource
    warp_folder: str  # Warp's package, whose implementation is not the user's code.
    symbol: str
    fuses_multiply_add: bool
    optimization_level: int | None
    shared_bytes: int  # The dynamic shared memory that its tiles need.
    fields: tuple[dict[str, Any], ...]  # The layout of each argument, with the keys of the lab's `Field`.
    axes: int  # The number of indices that its `wp.tid()` returns.
    grid_stride: bool  # Its threads loop over the launch's indices, so the grid may be smaller than the launch.


@dataclass(frozen=True, eq=False)
class HostSource:
    """The code of one kernel for the host."""

    source: GeneratedSource
    # Loads object code, and returns the kernel's function, which is valid while this record exists.
    # That takes the bytes of C structs: the launch bounds, the arguments, and for a backward pass their adjoints.
    load: Callable[[bytes], Callable[..., object]]


@dataclass(frozen=True)
class PythonFunction:
    """A `@wp.kernel`, or a `@wp.func` that it calls."""

    file: str
    name: str  # Its qualified name.
    text: str  # Its source, or an empty string if Python cannot find that.
    snippet: str  # Its C++, if it is a native function.


@dataclass(frozen=True, eq=False)
class WarpKernel:
    """The forward or the backward pass of a `@wp.kernel`. Its callbacks raise `CompileError`."""

    name: str
    location: str  # The `file:line` of its definition.
    text: str  # Its Python source.
    functions: tuple[PythonFunction, ...]  # The kernel itself, and the user's functions that it reaches.
    # The values of the closures' variables and of the globals that those use, if they are numbers, flags or strings.
    constants: dict[str, Any]
    is_backward: bool
    unsupported_feature: str  # A feature that only Warp's own launcher supports, or an empty string.

    # The user's C++ that comes before the generated code, and the folders of its headers.
    gpu_preamble: str
    host_preamble: str
    include_folders: tuple[str, ...]

    # Each of these takes the threads per block.
    statements: Callable[[int], str]  # Returns the C++ bodies of the kernel and of every function that it calls.
    for_gpu: Callable[[int, int], GpuSource]  # It also takes the architecture, such as 90.
    for_host: Callable[[int], HostSource]


RECORDS = (CompileError, GeneratedSource, GpuSource, HostSource, PythonFunction, WarpKernel)
