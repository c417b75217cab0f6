"""Constraint rows as kernels see them."""

import functools
from collections.abc import Callable
from typing import Any

import warp as wp

from lab import Arguments, Buffer
from variants.rigid.constraints import dense_J

MOST_DENSE_DOFS = 32  # Up to here, MuJoCo Warp keeps J dense.


@wp.struct
class Rows:
    """`done` marks the worlds that a solver has finished with. It is empty outside a solver."""

    nefc: wp.array[int]
    rownnz: wp.array2d[int]
    rowadr: wp.array2d[int]
    colind: wp.array2d[int]
    J: wp.array2d[float]
    D: wp.array2d[float]
    ngroup: wp.array[int]
    group_start: wp.array2d[int]
    done: wp.array[int]


_ELEMENT = "return *({}*)((char*)array.data + (long long)i * array.strides[0] + (long long)j * array.strides[1]);"


# For inner loops. `array[i, j]` first tests each index for being negative, which doubles the cost of a load.
@wp.func_native(_ELEMENT.format("float"))
def float_at(array: wp.array2d[float], i: int, j: int) -> float: ...  # type: ignore[empty-body]


@wp.func_native(_ELEMENT.format("int"))
def int_at(array: wp.array2d[int], i: int, j: int) -> int: ...  # type: ignore[empty-body]


@wp.func
def is_done(rows: Rows, world: int) -> bool:
    return rows.done.shape[0] > 0 and rows.done[world] != 0


@wp.func
def group_end(rows: Rows, world: int, group: int) -> int:
    if group + 1 < rows.ngroup[world]:
        return rows.group_start[world, group + 1]
    return rows.nefc[world]


def rows_of(a: Arguments, arrange: Callable[[Buffer], Buffer] = lambda buffer: buffer) -> dict[str, Any]:
    return {name: arrange(getattr(a, name)) for name in Rows.vars if name != "done"}  # type: ignore[attr-defined]


def padded_dense_J(a: Arguments) -> Buffer:
    """J as MuJoCo Warp keeps it for small models."""
    convert = functools.partial(dense_J, nv=-(-len(a.M_rowadr) // 4) * 4)
    return a.layout("dense J, with rows padded to 16 bytes", convert, a.nefc, a.rownnz, a.rowadr, a.colind, a.J)
