"""A launch per stage, with a thread for each (row, world) or (dof, world). Threads past a world's rows leave."""

import functools
from typing import Any

import warp as wp

from lab import Arguments, Launch, Step
from variants.rigid.rows import Rows, is_done
from variants.solver_init.problem import family
from variants.solver_init.stages import (
    Found,
    Given,
    Init,
    column_times_force,
    init_of,
    mass_times,
    row_times,
    settle_dof,
    settle_row,
    start,
)


@wp.func
def world_and_item(slow: int, fast: int, world_last: bool) -> tuple[int, int]:
    """Neighbouring threads differ in whichever index is last in memory."""
    return wp.where(world_last, fast, slow), wp.where(world_last, slow, fast)


@wp.kernel
def start_by_dof(rows: Rows, given: Given, found: Found, world_last: bool) -> None:
    slow, fast = wp.tid()
    world, dof = world_and_item(slow, fast, world_last)
    if not is_done(rows, world):
        start(rows, given, found, world, dof)


@functools.cache
def _kernels(dense: bool) -> tuple[Any, Any]:
    @wp.kernel(module="unique", enable_backward=False)
    def by_row(rows: Rows, given: Given, found: Found, world_last: bool, costs: wp.array2d[float]) -> None:
        slow, fast = wp.tid()
        world, row = world_and_item(slow, fast, world_last)
        if not is_done(rows, world) and row < rows.nefc[world]:
            _force, cost = settle_row(
                rows, given, found, world, row, row_times(rows, given, found.qacc, world, row, dense)
            )
            costs[world, found.qacc.shape[1] + row] = cost

    @wp.kernel(module="unique", enable_backward=False)
    def by_dof(rows: Rows, given: Given, found: Found, world_last: bool, costs: wp.array2d[float]) -> None:
        slow, fast = wp.tid()
        world, dof = world_and_item(slow, fast, world_last)
        if not is_done(rows, world):
            Ma, qfrc = (
                mass_times(given, found.qacc, world, dof),
                column_times_force(rows, given, found, world, dof, dense),
            )
            costs[world, dof] = settle_dof(given, found, world, dof, found.qacc[world, dof], Ma, qfrc)

    return by_row, by_dof


@wp.kernel
def sum_costs(rows: Rows, found: Found, costs: wp.array2d[float]) -> None:
    world = wp.tid()
    if not is_done(rows, world):
        total = float(0.0)
        for n in range(found.qacc.shape[1] + rows.nefc[world]):
            total += costs[world, n]
        found.cost[world] = total


def per_constraint_steps(a: Arguments, init: Init) -> list[Step]:
    (worlds, njmax), nv = a.D.shape, len(a.M_rowadr)
    costs = a.scratch("costs", (worlds, nv + njmax))
    costs, order = (a.batch_last(costs), -1) if init.world_last else (costs, 1)
    by_row, by_dof = _kernels("dense" in init.given)
    return [
        Launch(start_by_dof, (worlds, nv)[::order], [*init.args, init.world_last]),
        Launch(by_row, (worlds, njmax)[::order], [*init.args, init.world_last, costs]),
        Launch(by_dof, (worlds, nv)[::order], [*init.args, init.world_last, costs]),
        Launch(sum_costs, worlds, [init.rows, init.found, costs]),
    ]


@family.variant(deterministic=True)
def per_constraint(a: Arguments) -> list[Step]:
    return per_constraint_steps(a, init_of(a))


@family.variant(deterministic=True)
def per_constraint_dense(a: Arguments) -> list[Step]:
    return per_constraint_steps(a, init_of(a, dense=True))
