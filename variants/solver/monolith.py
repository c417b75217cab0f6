"""One thread solves a whole world in one launch. A warp runs for as long as its slowest world."""

import warp as wp

from lab import Arguments, Launch, Step
from variants.jtdaj.owner import Mass, mass_of, owned_rows
from variants.rigid.rows import Rows
from variants.solver.cholesky import direction_by_thread
from variants.solver.newton import MOST_ITERATIONS, Search, solve_of, step_world
from variants.solver.problem import family
from variants.solver_init.per_env import whole_world
from variants.solver_init.stages import Found, Given


@wp.kernel
def solve_world(
    rows: Rows, given: Given, found: Found, mass: Mass, search: Search, most: int, H: wp.array3d[float]
) -> None:
    world = wp.tid()
    search.iterations[world] = 0
    current = given
    for _iteration in range(most):
        whole_world(rows, current, found, world, False)
        owned_rows(rows, mass, found.state, world, 0, 1, H)
        direction_by_thread(H[world], found.grad[world], search.direction[world], 0, 1)
        if step_world(rows, given, found, search, world):
            return
        current.warmstart = True
        current.qacc_warmstart = found.qacc


@family.variant(baseline=True, deterministic=True)
def monolith(a: Arguments) -> list[Step]:
    solve = solve_of(a, by_thread=True)
    args = [*solve.first.args, mass_of(a), solve.search, MOST_ITERATIONS, solve.hessian.H]
    return [Launch(solve_world, len(a.nefc), args, block_dim=a.block_dim or 32, name="solve")]
