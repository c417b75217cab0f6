"""What the solver adds to the pieces of `solver_init` and `jtdaj`: its working memory and the line search."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import warp as wp

from lab import Arguments, Buffer
from variants.jtdaj.hessian import Hessian
from variants.rigid.constraints import QUADRATIC
from variants.rigid.rows import Rows, rows_of
from variants.solver_init.stages import Found, Given, Init, given_of, mass_times, row_law, row_times

MOST_ITERATIONS = 50
_MOST_SEARCH_STEPS = 30
# As shares of the largest acceleration: a step that changes no row's state, and one that is lost in rounding.
_SMALL_STEP = 1e-3
_NO_STEP = 2e-6


@wp.struct
class Search:
    direction: wp.array2d[float]
    along: wp.array2d[float]
    iterations: wp.array[int]
    converged: wp.array[int]


@dataclass
class Solve:
    """`first` starts from the warm start, and `again` from the last iterate, in the worlds that have not converged."""

    first: Init
    again: Init
    hessian: Hessian
    search: dict[str, Any]


def solve_of(a: Arguments, H: Buffer | None = None, by_thread: bool = False) -> Solve:
    """Where a thread has a whole world, a GPU gets the working memory with the world index last."""
    (worlds, njmax), nv = a.D.shape, len(a.M_rowadr)

    def scratch(name: str, *shape: int, dtype: type = np.float32) -> Buffer:
        buffer = a.scratch(name, (worlds, *shape), dtype)
        return a.batch_last(buffer) if by_thread and not a.target.on_host else buffer

    found = {"qacc": a.qacc, "cost": scratch("cost"), "state": scratch("state", njmax, dtype=np.int32)}
    found |= {name: scratch(name, nv) for name in ("Ma", "qfrc_constraint", "grad")}
    found |= {name: scratch(name, njmax) for name in ("Jaref", "force")}
    search = {"direction": scratch("direction", nv), "along": scratch("along", njmax)}
    search |= {name: a.diagnostic(name, worlds) for name in ("iterations", "converged")}
    rows, given = rows_of(a), given_of(a)
    unfinished = rows | {"done": search["converged"]}
    again = Init(unfinished, given | {"warmstart": True, "qacc_warmstart": a.qacc}, found)
    return Solve(
        Init(rows, given, found),
        again,
        Hessian(unfinished, found["state"], scratch("H", nv, nv) if H is None else H),
        search,
    )


@wp.func
def step_world(rows: Rows, given: Given, found: Found, search: Search, world: int) -> bool:
    """Moves qacc to the least cost along the direction, and returns whether the world has converged.

    The cost's slope along the line rises piecewise linearly, so Newton's method within a bracket finds its zero.
    """
    nv, nefc = found.qacc.shape[1], rows.nefc[world]
    smooth_slope, smooth_curvature = float(0.0), float(0.0)
    for dof in range(nv):
        component = search.direction[world, dof]
        smooth_slope += component * (found.Ma[world, dof] - given.qfrc_smooth[world, dof])
        smooth_curvature += component * mass_times(given, search.direction, world, dof)
    for row in range(nefc):
        search.along[world, row] = row_times(rows, given, search.direction, world, row, False)

    alpha, low, high, changes = float(1.0), float(0.0), float(1.0e30), bool(False)
    for attempt in range(_MOST_SEARCH_STEPS):
        slope, curvature = smooth_slope + alpha * smooth_curvature, float(smooth_curvature)
        for row in range(nefc):
            along = search.along[world, row]
            state, force, _cost = row_law(rows, given, world, row, found.Jaref[world, row] + alpha * along)
            slope -= force * along
            if state == QUADRATIC:
                curvature += rows.D[world, row] * along * along
            if attempt == 0 and state != found.state[world, row]:
                changes = True
        if not changes or wp.abs(slope) <= 1.0e-3 * alpha * curvature:  # Without a change, the full step is exact.
            break
        low, high = wp.where(slope < 0.0, alpha, low), wp.where(slope < 0.0, high, alpha)
        alpha -= slope / curvature
        if alpha <= low or alpha >= high:
            alpha = 0.5 * (low + high)

    longest, largest = float(0.0), float(0.0)
    for dof in range(nv):
        component = search.direction[world, dof]
        found.qacc[world, dof] = found.qacc[world, dof] + alpha * component
        longest, largest = wp.max(longest, wp.abs(component)), wp.max(largest, wp.abs(found.qacc[world, dof]))
    search.iterations[world] = search.iterations[world] + 1
    converged = nefc == 0 or longest <= wp.where(changes, _NO_STEP, _SMALL_STEP) * largest
    search.converged[world] = wp.where(converged, 1, 0)
    return converged
