"""A launch or more per stage, repeated until every world has converged.

`decomposed` is the monolith cut at its stages. The others factorise with a block per world, and each swaps in one
of the Hessians of `jtdaj` or the inits of `solver_init`.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import warp as wp

from lab import Arguments, Fill, Launch, Repeat, Step
from variants.jtdaj.by_row import by_row_steps
from variants.jtdaj.grouped import grouped_steps
from variants.jtdaj.hessian import Hessian
from variants.jtdaj.owner import Mass, mass_of, owned_rows, owner_steps
from variants.jtdaj.staged import padded_hessian, staged_steps
from variants.rigid.blocks import block_per_world
from variants.rigid.rows import Rows, is_done
from variants.solver.cholesky import direction_by_block, direction_by_thread
from variants.solver.newton import MOST_ITERATIONS, Search, Solve, solve_of, step_world
from variants.solver.problem import family
from variants.solver_init.fused import fused_steps
from variants.solver_init.fused_warp import fused_warp_steps
from variants.solver_init.per_constraint import per_constraint_steps
from variants.solver_init.per_env import per_env_steps
from variants.solver_init.stages import Found, Given, Init

InitSteps = Callable[[Arguments, Init], list[Step]]
HessianSteps = Callable[[Arguments, Hessian], list[Step]]


@wp.kernel
def hessian_by_thread(rows: Rows, mass: Mass, state: wp.array2d[int], H: wp.array3d[float]) -> None:
    world = wp.tid()
    if not is_done(rows, world):
        owned_rows(rows, mass, state, world, 0, 1, H)


@wp.kernel
def factor_by_thread(rows: Rows, H: wp.array3d[float], grad: wp.array2d[float], direction: wp.array2d[float]) -> None:
    world = wp.tid()
    if not is_done(rows, world):
        direction_by_thread(H[world], grad[world], direction[world], 0, 1)


@wp.kernel(grid_stride=False)
def factor_by_block(rows: Rows, H: wp.array3d[float], grad: wp.array2d[float], direction: wp.array2d[float]) -> None:
    world, lane = wp.tid()
    if not is_done(rows, world):
        direction_by_block(H[world], grad[world], direction[world], lane, wp.block_dim())


@wp.kernel
def line_search(rows: Rows, given: Given, found: Found, search: Search) -> None:
    world = wp.tid()
    if not is_done(rows, world):
        step_world(rows, given, found, search, world)


@wp.kernel
def flag_unfinished(converged: wp.array[int], unfinished: wp.array[int]) -> None:
    if converged[wp.tid()] == 0:
        unfinished[0] = 1


def newton_steps(
    a: Arguments, solve: Solve, init: InitSteps, hessian: HessianSteps, by_thread: bool = False
) -> list[Step]:
    """Any init with any Hessian. The steps of a stage have its name, so the report gives each stage's share."""
    worlds, search, unfinished = len(a.nefc), solve.search, a.scratch("unfinished", 1, np.int32)

    def stage(name: str, *steps: Any) -> list[Step]:
        """Launches with a thread per world get blocks of 32, so that they spread over the multiprocessors."""
        size = {"block_dim": a.block_dim or 32}
        return [
            replace(s, name=name, **(size if getattr(s, "dim", 0) == worlds and not s.tiled else {})) for s in steps
        ]

    factors = [solve.again.rows, solve.hessian.H, solve.again.found["grad"], search["direction"]]
    factor = (
        Launch(factor_by_thread, worlds, factors) if by_thread else block_per_world(a, factor_by_block, worlds, factors)
    )
    iteration = [
        *stage("hessian", *hessian(a, solve.hessian)),
        *stage("cholesky", factor),
        *stage("line_search", Launch(line_search, worlds, [*solve.again.args, search])),
        *stage("flags", Fill(unfinished, 0), Launch(flag_unfinished, worlds, [search["converged"], unfinished])),
        *stage("update", *init(a, solve.again)),
    ]
    cleared = stage("flags", Fill(search["iterations"], 0), Fill(search["converged"], 0))
    return [*cleared, *stage("init", *init(a, solve.first)), Repeat(iteration, unfinished, MOST_ITERATIONS)]


def _by_thread_steps(a: Arguments, h: Hessian) -> list[Step]:
    return [Launch(hessian_by_thread, len(h.H), [h.rows, mass_of(a), h.state, h.H])]


@family.variant(deterministic=True)
def decomposed(a: Arguments) -> list[Step]:
    return newton_steps(a, solve_of(a, by_thread=True), per_env_steps, _by_thread_steps, by_thread=True)


@family.variant
def decomposed_full(a: Arguments) -> list[Step]:
    return newton_steps(a, solve_of(a), per_env_steps, functools.partial(by_row_steps, mirror=True))


@family.variant
def decomposed_lower(a: Arguments) -> list[Step]:
    return newton_steps(a, solve_of(a), per_env_steps, by_row_steps)


@family.variant
def decomposed_grouped(a: Arguments) -> list[Step]:
    return newton_steps(a, solve_of(a), per_env_steps, grouped_steps)


@family.variant(deterministic=True)
def decomposed_owner(a: Arguments) -> list[Step]:
    return newton_steps(a, solve_of(a), per_env_steps, owner_steps)


@family.variant(deterministic=True)
def decomposed_per_constraint(a: Arguments) -> list[Step]:
    return newton_steps(a, solve_of(a), per_constraint_steps, owner_steps)


@family.variant(deterministic=True)
def decomposed_fused(a: Arguments) -> list[Step]:
    return newton_steps(a, solve_of(a), fused_steps, owner_steps)


@family.variant(deterministic=True)
def decomposed_staged(a: Arguments) -> list[Step]:
    """With the two pieces in CUDA C++."""
    return newton_steps(a, solve_of(a, padded_hessian(a)), fused_warp_steps, staged_steps)
