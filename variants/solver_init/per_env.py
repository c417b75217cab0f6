"""One thread does all of a world. With the world index last, neighbouring threads read neighbouring words."""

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
def whole_world(rows: Rows, given: Given, found: Found, world: int, dense: bool) -> None:
    nv, cost = found.qacc.shape[1], float(0.0)
    for dof in range(nv):
        start(rows, given, found, world, dof)
        found.qfrc_constraint[world, dof] = 0.0
    for row in range(rows.nefc[world]):
        force, own = settle_row(rows, given, found, world, row, row_times(rows, given, found.qacc, world, row, dense))
        cost += own
        if force != 0.0 and not dense:  # A thread that has the whole world can scatter, and need not search.
            first = rows.rowadr[world, row]
            for at in range(first, first + rows.rownnz[world, row]):
                column = rows.colind[world, at]
                found.qfrc_constraint[world, column] = found.qfrc_constraint[world, column] + rows.J[world, at] * force
    for dof in range(nv):
        qfrc = found.qfrc_constraint[world, dof]
        if dense:
            qfrc = column_times_force(rows, given, found, world, dof, dense)
        cost += settle_dof(
            given, found, world, dof, found.qacc[world, dof], mass_times(given, found.qacc, world, dof), qfrc
        )
    found.cost[world] = cost


@functools.cache
def _kernel(dense: bool) -> Any:
    @wp.kernel(module="unique", enable_backward=False)
    def init_by_world(rows: Rows, given: Given, found: Found) -> None:
        world = wp.tid()
        if not is_done(rows, world):
            whole_world(rows, given, found, world, dense)

    return init_by_world


def per_env_steps(a: Arguments, init: Init) -> list[Step]:
    return [Launch(_kernel("dense" in init.given), len(a.nefc), init.args)]


@family.variant(baseline=True, deterministic=True)
def per_env(a: Arguments) -> list[Step]:
    return per_env_steps(a, init_of(a))


@family.variant(deterministic=True)
def per_env_dense(a: Arguments) -> list[Step]:
    return per_env_steps(a, init_of(a, dense=True))
