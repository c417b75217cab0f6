"""A block per world does every stage in one launch, and reads J once.

A thread per row copies its row into a dense tile in shared memory while it forms J a. A thread per dof then reads
its column of the tile for Jᵀ force, so there is neither a search nor an atomic.
"""

import warp as wp

from lab import Arguments, Step
from variants.rigid.blocks import MOST_SHARED_WORDS, block_per_world, block_sum, lanes_of, share, shared, sync
from variants.rigid.rows import Rows, float_at, int_at, is_done
from variants.solver_init.per_constraint import per_constraint_steps
from variants.solver_init.problem import family
from variants.solver_init.stages import Found, Given, Init, init_of, mass_times, settle_dof, settle_row, start


@wp.kernel(grid_stride=False)
def init_by_block(rows: Rows, given: Given, found: Found) -> None:
    world, lane = wp.tid()
    if is_done(rows, world):
        return
    lanes, nv, nefc, cost = wp.block_dim(), found.qacc.shape[1], rows.nefc[world], float(0.0)
    # Shared memory holds a force per lane, qacc, the constraint force, and for each dof a column of the tile.
    qacc, qfrc, tile, stride = lanes, lanes + nv, lanes + 2 * nv, lanes | 1
    for dof in range(lane, nv, lanes):
        share(qacc + dof, start(rows, given, found, world, dof))
        share(qfrc + dof, 0.0)
    for first in range(0, nefc, lanes):
        for dof in range(lane, nv, lanes):
            for slot in range(lanes):
                share(tile + dof * stride + slot, 0.0)
        sync()
        row, force = first + lane, float(0.0)
        if row < nefc:
            Ja, begin = float(0.0), rows.rowadr[world, row]
            for at in range(begin, begin + rows.rownnz[world, row]):
                column, value = int_at(rows.colind, world, at), float_at(rows.J, world, at)
                share(tile + column * stride + lane, value)
                Ja += value * shared(qacc + column)
            force, own = settle_row(rows, given, found, world, row, Ja)
            cost += own
        share(lane, force)
        sync()
        for dof in range(lane, nv, lanes):
            total = shared(qfrc + dof)
            for slot in range(lanes):
                total += shared(tile + dof * stride + slot) * shared(slot)
            share(qfrc + dof, total)
    sync()
    for dof in range(lane, nv, lanes):
        Ma = mass_times(given, found.qacc, world, dof)
        cost += settle_dof(given, found, world, dof, shared(qacc + dof), Ma, shared(qfrc + dof))
    cost = block_sum(cost, lane)
    if lane == 0:
        found.cost[world] = cost


def fused_steps(a: Arguments, init: Init) -> list[Step]:
    words = lanes_of(a) + len(a.M_rowadr) * (2 + (lanes_of(a) | 1))
    if words > MOST_SHARED_WORDS:
        a.note("the tile does not fit in shared memory, so the plan is that of `per_constraint`")
        return per_constraint_steps(a, init)
    return [block_per_world(a, init_by_block, len(a.nefc), init.args, words)]


@family.variant(deterministic=True)
def fused(a: Arguments) -> list[Step]:
    return fused_steps(a, init_of(a))
