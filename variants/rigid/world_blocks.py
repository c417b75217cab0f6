"""Launches kernels in which a thread block works on a few consecutive worlds. world_blocks.h has their side of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lab import Arguments, Buffer, Launch, Unsupported
from variants.launches import ceil_div, require_cuda, round_up, specialized_kernel

_MAX_THREADS = 256
_WORLDS_PER_BLOCK = (32, 16, 8, 4, 2)  # From four on, every block's rows begin at a multiple of 16 bytes.
_PREFERRED_SHARED_BYTES = 24 * 1024  # Four such blocks fit on an SM of any GPU since Ampere.
_MAX_SHARED_BYTES = 47 * 1024  # The limit on static shared memory, less some room for alignment.


@dataclass(frozen=True)
class Parameter:
    """A kernel's argument for a field of the model, whose first axis has one row or a row for each of some worlds."""

    values: Buffer | None


Struct = tuple[Buffer | Parameter | None, ...]
"""A kernel's argument that is a struct of pointers and parameters. Those of a nested struct are listed in line."""

KernelArgument = Buffer | Parameter | Struct | None


def require_rows(shape: tuple[int, ...], *arrays: Buffer) -> None:
    """Decline unless each array has `shape[0]` worlds of `shape[1]` elements, since kernels compile that length in."""
    for array in arrays:
        if array.shape[:2] != shape:
            raise Unsupported(f"'{array.storage.name}' has the shape {array.shape[:2]}, and the launch needs {shape}.")


def launch_world_blocks(
    a: Arguments,
    python_file: str,
    name: str,
    args: Sequence[KernelArgument],
    *,
    worlds: int,
    threads_per_world: int,
    shared_bytes_per_world: int = 0,
    **macros: int | str,
) -> Launch:
    """Return the launch of a kernel from the `.cu` file that is named like `python_file`.

    The kernel takes the number of worlds, and then `args`. A world gets `threads_per_world` if a block has that many.
    `shared_bytes_per_world` is the size of one row of each of the kernel's `Staged` arrays, added up.
    """
    require_cuda(a)
    if shared_bytes_per_world > _MAX_SHARED_BYTES:
        raise Unsupported(f"A world needs {shared_bytes_per_world:,} bytes of shared memory, and a block has fewer.")
    most_worlds = min(_MAX_THREADS // threads_per_world, _PREFERRED_SHARED_BYTES // max(shared_bytes_per_world, 1))
    block_worlds = next((count for count in _WORLDS_PER_BLOCK if count <= most_worlds), 1)
    threads = min(round_up(block_worlds * threads_per_world, 32), _MAX_THREADS)
    is_batched = any(map(_is_batched, args))
    kernel = specialized_kernel(
        python_file, name, THREADS=threads, WORLDS=block_worlds, BATCHED=int(is_batched), **macros
    )
    packed = [worlds, *map(_packed, args)]
    return Launch(kernel, ceil_div(worlds, block_worlds), packed, tiled=True, block_dim=threads)


def _is_batched(argument: KernelArgument) -> bool:
    """Return whether an argument is, or holds, a parameter that differs between worlds."""
    if isinstance(argument, tuple):
        return any(map(_is_batched, argument))
    return isinstance(argument, Parameter) and argument.values is not None and len(argument.values) > 1


def _packed(argument: KernelArgument) -> Any:
    """Return an argument in the form that `Launch` takes."""
    if isinstance(argument, Parameter):
        argument = (argument,)
    if not isinstance(argument, tuple):
        return argument
    fields: list[Buffer | int | None] = []
    for member in argument:
        if not isinstance(member, Parameter):
            fields.append(member)
        elif member.values is None:
            fields += [None, 1, 0]
        else:
            fields += [member.values, len(member.values), member.values.strides[0]]
    dtype = np.dtype([("", np.uint32 if isinstance(field, int) else object) for field in fields], align=True)
    return np.array(tuple(fields), dtype)
