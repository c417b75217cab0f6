"""A block per world, in which each row of H has one thread that writes it. No atomics, and a fixed order."""

from typing import Any

import warp as wp

from lab import Arguments, Step
from variants.jtdaj.hessian import Hessian, hessian_of, is_active, weight
from variants.jtdaj.problem import family
from variants.rigid.blocks import block_per_world
from variants.rigid.rows import Rows, group_end, is_done


@wp.struct
class Mass:
    rowadr: wp.array[int]
    rownnz: wp.array[int]
    colind: wp.array[int]
    M: wp.array2d[float]


def mass_of(a: Arguments) -> dict[str, Any]:
    return {"rowadr": a.M_rowadr, "rownnz": a.M_rownnz, "colind": a.M_colind, "M": a.M}


@wp.func
def next_owned(rows: Rows, world: int, start: int, count: int, begin: int, lane: int, lanes: int) -> int:
    """This lane's first column of a row from `begin` on. Lanes search apart, so that they can then add together."""
    p = begin
    while p < count and rows.colind[world, start + p] % lanes != lane:
        p += 1
    return p


@wp.func
def owned_rows(
    rows: Rows, mass: Mass, state: wp.array2d[int], world: int, lane: int, lanes: int, H: wp.array3d[float]
) -> None:
    """Rows lane, lane + lanes and so on of one world's H."""
    for i in range(lane, H.shape[1], lanes):
        for j in range(i + 1):
            H[world, i, j] = 0.0
        for entry in range(mass.rowadr[i], mass.rowadr[i] + mass.rownnz[i]):
            H[world, i, mass.colind[entry]] = mass.M[world, entry]
    for group in range(rows.ngroup[world]):
        first, end = rows.group_start[world, group], group_end(rows, world, group)
        if not is_active(rows, state, world, first, end):
            continue
        start, count = rows.rowadr[world, first], rows.rownnz[world, first]
        p = next_owned(rows, world, start, count, 0, lane, lanes)
        while p < count:
            i = rows.colind[world, start + p]
            for row in range(first, end):
                at = start + (row - first) * count
                weighted = weight(rows, state, world, row) * rows.J[world, at + p]
                if weighted != 0.0:
                    for q in range(p + 1):
                        j = rows.colind[world, start + q]
                        H[world, i, j] = H[world, i, j] + weighted * rows.J[world, at + q]
            p = next_owned(rows, world, start, count, p + 1, lane, lanes)


@wp.kernel(grid_stride=False)
def own_rows(rows: Rows, mass: Mass, state: wp.array2d[int], H: wp.array3d[float]) -> None:
    world, lane = wp.tid()
    if not is_done(rows, world):
        owned_rows(rows, mass, state, world, lane, wp.block_dim(), H)


def owner_steps(a: Arguments, h: Hessian) -> list[Step]:
    return [block_per_world(a, own_rows, len(h.H), [h.rows, mass_of(a), h.state, h.H])]


@family.variant(deterministic=True)
def owner(a: Arguments) -> list[Step]:
    return owner_steps(a, hessian_of(a))
