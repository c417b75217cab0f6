"""First a bit for each loaded body, then a gather that reads only those. The sum is `gather`'s, bit for bit.

A world's word 0 says whether it has any wrench. Each later word holds 31 bodies.
"""

import numpy as np
import warp as wp

from lab import Arguments, Buffer, Fill, Launch, Step
from variants.apply_ft.problem import family
from variants.apply_ft.wrench import Bodies, about_root, bodies_of, deliver, ends_of, is_loaded

PER_WORD = 31


@wp.func
def is_marked(mask: wp.array2d[int], world: int, body: int) -> bool:
    return (mask[world, 1 + body // PER_WORD] & (1 << (body % PER_WORD))) != 0


@wp.kernel
def mark_by_body(ft: wp.array2d[wp.spatial_vector], mask: wp.array2d[int]) -> None:
    world, body = wp.tid()
    if is_loaded(ft[world, body]):
        wp.atomic_or(mask, world, 0, 1)
        wp.atomic_or(mask, world, 1 + body // PER_WORD, 1 << (body % PER_WORD))


@wp.func
def marked_sum(
    dof_bodyid: wp.array[int], subtree_end: wp.array[int], bodies: Bodies, mask: wp.array2d[int], world: int, dof: int
) -> float:
    first = dof_bodyid[dof]
    root, motion, total = bodies.rootid[first], bodies.cdof[world, dof], float(0.0)
    for body in range(first, subtree_end[first]):
        if is_marked(mask, world, body):
            total += wp.dot(motion, about_root(bodies, world, body, root, bodies.ft[world, body]))
    return total


@wp.kernel
def gather_marked(
    dof_bodyid: wp.array[int],
    subtree_end: wp.array[int],
    bodies: Bodies,
    mask: wp.array2d[int],
    add: bool,
    qfrc: wp.array2d[float],
) -> None:
    world, dof = wp.tid()
    if mask[world, 0] != 0:
        deliver(qfrc, world, dof, marked_sum(dof_bodyid, subtree_end, bodies, mask, world, dof), add)
    elif not add:
        qfrc[world, dof] = 0.0


def mask_of(a: Arguments) -> Buffer:
    worlds, bodies, _ = a.ft.shape
    return a.scratch("mask", (worlds, 1 + -(-bodies // PER_WORD)), np.int32)


def marking(a: Arguments, mask: Buffer) -> list[Step]:
    return [Fill(mask, 0), Launch(mark_by_body, a.ft.shape[:2], [a.ft, mask])]


def gathering(a: Arguments, mask: Buffer) -> Launch:
    return Launch(gather_marked, a.qfrc.shape, [a.dof_bodyid, ends_of(a), bodies_of(a), mask, a.add, a.qfrc])


@family.variant(deterministic=True)
def mask_gather(a: Arguments) -> list[Step]:
    mask = mask_of(a)
    return [*marking(a, mask), gathering(a, mask)]
