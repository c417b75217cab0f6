"""A warp takes one constraint's rows, shares out their triangle, and issues one atomic per entry for all of them."""

import warp as wp

from lab import Arguments, Launch, Step
from variants.jtdaj.hessian import Hessian, around_atomics, group_entry, hessian_of, is_active, unpacked
from variants.jtdaj.problem import family
from variants.rigid.rows import Rows, group_end, is_done

_WARPS_PER_WORLD = 4


@wp.kernel
def add_groups(rows: Rows, state: wp.array2d[int], warps: int, lanes: int, H: wp.array3d[float]) -> None:
    world, warp, lane = wp.tid()
    if is_done(rows, world):
        return
    for group in range(warp, rows.ngroup[world], warps):
        first, end = rows.group_start[world, group], group_end(rows, world, group)
        if is_active(rows, state, world, first, end):
            start, count = rows.rowadr[world, first], rows.rownnz[world, first]
            for pair in range(lane, count * (count + 1) // 2, lanes):
                i, j = unpacked(pair)
                total = group_entry(rows, state, world, first, end, i, j)
                wp.atomic_add(H, world, rows.colind[world, start + i], rows.colind[world, start + j], total)


def grouped_steps(a: Arguments, h: Hessian) -> list[Step]:
    threads = (1, 1) if a.target.on_host else (_WARPS_PER_WORLD, 32)
    return around_atomics(a, h, Launch(add_groups, (len(h.H), *threads), [h.rows, h.state, *threads, h.H]))


@family.variant
def grouped(a: Arguments) -> list[Step]:
    return grouped_steps(a, hessian_of(a))
