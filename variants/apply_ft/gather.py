"""A thread per dof sums its subtree in body order. No atomics, but each wrench is read once per dof above it."""

import warp as wp

from lab import Arguments, Launch, Step
from variants.apply_ft.problem import family
from variants.apply_ft.wrench import Bodies, about_root, bodies_of, deliver, ends_of, is_loaded


@wp.kernel
def gather_down(
    dof_bodyid: wp.array[int], subtree_end: wp.array[int], bodies: Bodies, add: bool, qfrc: wp.array2d[float]
) -> None:
    world, dof = wp.tid()
    first = dof_bodyid[dof]
    root, motion, total = bodies.rootid[first], bodies.cdof[world, dof], float(0.0)
    for body in range(first, subtree_end[first]):
        ft = bodies.ft[world, body]
        if is_loaded(ft):
            total += wp.dot(motion, about_root(bodies, world, body, root, ft))
    deliver(qfrc, world, dof, total, add)


@family.variant(deterministic=True)
def gather(a: Arguments) -> list[Step]:
    return [Launch(gather_down, a.qfrc.shape, [a.dof_bodyid, ends_of(a), bodies_of(a), a.add, a.qfrc])]
