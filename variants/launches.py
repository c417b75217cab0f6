"""Helpers for building a launch: its sizes, the types of its arrays, and CUDA C++ that is compiled for those sizes."""

from pathlib import Path

import numpy as np

from lab import Arguments, Buffer, CudaKernel, Unsupported


def ceil_div(count: int, divisor: int) -> int:
    """Return `count / divisor`, rounded up."""
    return (count + divisor - 1) // divisor


def round_up(count: int, multiple: int) -> int:
    """Return `count`, rounded up to a multiple of `multiple`."""
    return ceil_div(count, multiple) * multiple


def as_32_bit(array: np.ndarray) -> np.ndarray:
    """Return the array in the type that kernels take: float32 for floats, and int32 for anything else."""
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int32)


def require_cuda(a: Arguments) -> None:
    """Skip the case if the device is the host, which cannot run CUDA C++."""
    if a.target.on_host:
        raise Unsupported("CUDA C++ does not run on the host. Use --device ptx, or a GPU.")


def require_sm_80(a: Arguments) -> None:
    """Skip the case on the host, and on a GPU that lacks `cp.async`, warp reductions and TF32."""
    require_cuda(a)
    if a.target.arch < 80:
        raise Unsupported(f"It needs sm_80 or later, and the GPU is sm_{a.target.arch}.")


def specialized_kernel(python_file: str, name: str, **macros: int | str) -> CudaKernel:
    """Return the kernel `name` from the `.cu` file that is named like `python_file`, with `macros` defined."""
    options = [f"-D{macro}={value}" for macro, value in macros.items()]
    return CudaKernel(Path(python_file).with_suffix(".cu"), name, options=options)


def pointer_struct(*buffers: Buffer | None) -> np.ndarray:
    """Return the argument for a C++ struct whose members are pointers to these buffers."""
    return np.array(buffers, [(f"pointer{n}", object) for n in range(len(buffers))])
