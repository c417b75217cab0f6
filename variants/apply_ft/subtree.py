"""A block per world sums wrenches from the leaves to the root in shared memory, then takes one product per dof.

A tree's wrenches share one reference point, so they simply add: the work is bodies + dofs, not their pairs.
"""

import numpy as np
import warp as wp

from lab import Arguments, Step
from variants.apply_ft.problem import family
from variants.apply_ft.wrench import Bodies, about_root, bodies_of, deliver, is_loaded
from variants.rigid.blocks import block_per_world, share, shared, sync, sync_any


@wp.func
def held(body: int) -> wp.spatial_vector:
    wrench = wp.spatial_vector()
    for k in range(6):
        wrench[k] = shared(6 * body + k)
    return wrench


@wp.func
def hold(body: int, wrench: wp.spatial_vector) -> None:
    for k in range(6):
        share(6 * body + k, wrench[k])


@wp.kernel(grid_stride=False)
def sum_subtrees(
    round_start: wp.array[int],
    joins: wp.array[wp.vec2i],
    dof_bodyid: wp.array[int],
    bodies: Bodies,
    add: bool,
    qfrc: wp.array2d[float],
) -> None:
    world, lane = wp.tid()
    lanes, size = wp.block_dim(), wp.spatial_vector()
    for body in range(lane, bodies.ft.shape[1], lanes):
        size += wp.abs(bodies.ft[world, body])
    if not sync_any(is_loaded(size)):
        if not add:
            for dof in range(lane, qfrc.shape[1], lanes):
                qfrc[world, dof] = 0.0
        return
    for body in range(lane, bodies.ft.shape[1], lanes):
        hold(body, about_root(bodies, world, body, bodies.rootid[body], bodies.ft[world, body]))
    sync()
    for each in range(round_start.shape[0] - 1):
        for n in range(round_start[each] + lane, round_start[each + 1], lanes):
            join = joins[n]
            hold(join[0], held(join[0]) + held(join[1]))
        sync()
    for dof in range(lane, qfrc.shape[1], lanes):
        deliver(qfrc, world, dof, wp.dot(bodies.cdof[world, dof], held(dof_bodyid[dof])), add)


def join_rounds(parents: np.ndarray, moved: np.ndarray) -> list[list[tuple[int, int]]]:
    """Pairs (parent, child) in rounds: a parent takes one finished child a round. Static bodies take none."""
    rounds: list[list[tuple[int, int]]] = []
    finished = np.zeros(len(parents), int)
    for parent in np.flatnonzero(moved)[::-1]:
        for child in sorted(np.flatnonzero(parents == parent), key=finished.__getitem__):
            turn = max(finished[parent], finished[child])
            rounds += [[]] if turn == len(rounds) else []
            rounds[turn].append((parent, child))
            finished[parent] = turn + 1
    return rounds


def moved_bodies(a: Arguments) -> np.ndarray:
    moved = np.isin(np.arange(len(a.body_parentid)), a.dof_bodyid.host)
    for body, parent in enumerate(a.body_parentid.host):
        moved[body] |= moved[parent]
    return moved


@family.variant(deterministic=True)
def subtree(a: Arguments) -> list[Step]:
    rounds = join_rounds(a.body_parentid.host, moved_bodies(a))
    starts = a.table("round_start", np.cumsum([0, *map(len, rounds)]), np.int32)
    joins = a.table("joins", np.reshape([join for joins in rounds for join in joins], (-1, 2)), np.int32)
    worlds, bodies, _ = a.ft.shape
    return [
        block_per_world(a, sum_subtrees, worlds, [starts, joins, a.dof_bodyid, bodies_of(a), a.add, a.qfrc], 6 * bodies)
    ]
