"""A thread per row adds the row's products atomically: to both triangles, or only to the one that is read."""

import functools
from typing import Any

import warp as wp

from lab import Arguments, Launch, Step
from variants.jtdaj.hessian import Hessian, around_atomics, hessian_of, weight
from variants.jtdaj.problem import family
from variants.rigid.rows import Rows, is_done


@functools.cache
def row_kernel(mirror: bool) -> Any:
    @wp.kernel(module="unique", enable_backward=False)
    def add_rows(rows: Rows, state: wp.array2d[int], H: wp.array3d[float]) -> None:
        world, row = wp.tid()
        if is_done(rows, world) or row >= rows.nefc[world]:
            return
        D = weight(rows, state, world, row)
        if D == 0.0:
            return
        start = rows.rowadr[world, row]
        for p in range(start, start + rows.rownnz[world, row]):
            i, weighted = rows.colind[world, p], D * rows.J[world, p]
            for q in range(start, p + 1):
                j, product = rows.colind[world, q], weighted * rows.J[world, q]
                wp.atomic_add(H, world, i, j, product)
                if wp.static(mirror):  # noqa: SIM102
                    if q != p:
                        wp.atomic_add(H, world, j, i, product)

    return add_rows


def by_row_steps(a: Arguments, h: Hessian, mirror: bool = False) -> list[Step]:
    return around_atomics(a, h, Launch(row_kernel(mirror), h.state.shape, [h.rows, h.state, h.H]), mirror)


@family.variant(baseline=True)
def full(a: Arguments) -> list[Step]:
    return by_row_steps(a, hessian_of(a), mirror=True)


@family.variant
def lower(a: Arguments) -> list[Step]:
    return by_row_steps(a, hessian_of(a))
