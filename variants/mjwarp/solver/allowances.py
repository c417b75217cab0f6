"""How far a correct solver's results may be from those of MuJoCo Warp's, in each world.

Each world gets a radius in the norm |x|² = x' H x, in which the solver's stopping rule is stated too.
The radius covers the world's replays, whose errors are much larger than float32's. It holds whether or not the solver
has converged. An output that is v' qacc may then be off by the radius times sqrt(v' H⁻¹ v), and by its own rounding.

In a few worlds, the replays disagree on a row's state or on when to stop. A correct solver may then take either path,
and stop anywhere within the stopping rule's distance from the minimum. So the radius grows by that distance, and the
count of iterations and the overflow flags have no expected values. Nor have the flags where rounding can make a line
search run to its limit.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from variants.mjwarp.solver.problems import Problems, dot, problems_of, times
from variants.mjwarp.solver.replay import RELATIVE_ERROR, Replays, replay

KERNEL = "solve_megakernel_onchip"

_OUTPUTS = (
    "qacc_out",
    "efc_Ma_out",
    "qfrc_constraint_out",
    "efc_force_out",
    "efc_state_out",
    "solver_niter_out",
    "overflow_out",
)
# The original keeps the rows that do not fit its shared memory here. Nothing reads them after it.
_SCRATCH = ("ctx_Jaref_out", "ctx_jv_out")
_ITERATIONS_OVERFLOW = 1 << 9
_LS_ITERATIONS_OVERFLOW = 1 << 10
_LARGEST_STATE = 3

_WORLDS_AT_ONCE = 64
_SPREAD_FACTOR = 2  # The radius, in units of the distance to the farthest replay.
_OVERFLOWING_COST = 1e30  # Beyond this, products in the line search may overflow float32.


def allowance(original_outputs: Mapping[str, np.ndarray], **inputs: Any) -> dict[str, np.ndarray]:
    """Return the absolute error that each element of the solver's outputs may have."""
    launch = inputs["replaced_launches"][KERNEL]
    allowances = {name: np.zeros_like(original_outputs[name], np.float32) for name in _OUTPUTS}
    by_row_count = np.argsort(inputs["nefc_in"][: launch.dim[0]], kind="stable")
    for first in range(0, len(by_row_count), _WORLDS_AT_ONCE):
        worlds = by_row_count[first : first + _WORLDS_AT_ONCE]
        original = {name: original_outputs[name][worlds] for name in allowances}
        with np.errstate(all="ignore"):  # A world that has diverged must not stop the check of the others.
            problems = problems_of(inputs, launch.constants, worlds)
            replays = replay(problems, inputs["opt_iterations"], launch.constants["LS_ITERATIONS"])
            found = _allowances_of(problems, replays, original, inputs["overflow_out"][worlds])
            for name, values in found.items():
                index: Any = (worlds, *map(slice, values.shape[1:]))  # The arrays of rows have unused columns.
                allowances[name][index] = values
    for name in ("efc_force_out", "efc_state_out"):
        counts = np.minimum(inputs["nefc_in"], inputs["njmax_in"])
        allowances[name][np.arange(allowances[name].shape[1]) >= counts[:, None]] = 0
    return allowances | {name: np.array(np.inf) for name in _SCRATCH if original_outputs[name].size}


def _allowances_of(
    problems: Problems, replays: Replays, original: Mapping[str, np.ndarray], earlier_flags: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the allowances of some worlds."""
    qacc = original["qacc_out"].astype(float)
    residual = times(problems.J, qacc) - problems.aref
    H = problems.hessian(replays.residual[0])
    H_inverse = np.linalg.inv(H)

    # The outputs' own rounding errors, and the distance by which those can move the minimum.
    travel = replays.travel.max(axis=0)
    residual_error = RELATIVE_ERROR * (times(np.abs(problems.J), travel) + np.abs(problems.aref))
    Ma_error = RELATIVE_ERROR * times(np.abs(problems.M), travel)
    forces = np.abs(problems.rows.force(residual))
    force_terms = np.abs(problems.qfrc_smooth) + times(np.abs(problems.J).transpose(0, 2, 1), forces)
    gradient_error = Ma_error + RELATIVE_ERROR * force_terms
    compliance = np.einsum("wii->wi", H_inverse)
    rounding = dot(problems.rows.curvature(residual), residual_error**2) + dot(compliance, gradient_error**2)

    offsets = replays.qacc - qacc
    spread = np.sqrt(dot(offsets, times(H, offsets)).max(axis=0))
    radius = _SPREAD_FACTOR * spread + np.sqrt(rounding)
    flags = (
        earlier_flags | _ITERATIONS_OVERFLOW * ~replays.has_converged | _LS_ITERATIONS_OVERFLOW * replays.is_cut_short
    )
    is_path_sure = (replays.history == replays.history[0]).all(axis=0)
    is_path_sure &= (replays.iterations == original["solver_niter_out"]).all(axis=0)
    # Rounding can also prolong a line search, above all one along a direction that is itself only rounding noise.
    has_doubt = replays.has_doubt.any(axis=0) | (replays.least_improvement[0] < rounding)
    are_flags_sure = is_path_sure & (flags == original["overflow_out"]).all(axis=0)
    are_flags_sure &= ~has_doubt | (flags[0] & _LS_ITERATIONS_OVERFLOW != 0)

    # Such a search may end at any step whose cost it cannot tell from the least.
    radius += np.sqrt(2 * replays.last_cost_error.max(axis=0))
    to_minimum = np.sqrt(np.maximum(2 * problems.threshold, replays.decrement.max(axis=0)))
    radius = np.where(problems.is_solved, 0, radius + 2 * to_minimum * ~is_path_sure)[:, None]

    reach = residual_error + radius * np.sqrt(dot(problems.J @ H_inverse, problems.J))
    lowest = residual - reach
    highest = residual + reach
    force_range = problems.rows.force(lowest) - problems.rows.force(highest)
    allowances = {
        "qacc_out": (RELATIVE_ERROR * travel + radius * np.sqrt(compliance)) * ~problems.is_solved[:, None],
        "efc_Ma_out": Ma_error + radius * np.sqrt(dot(problems.M @ H_inverse, problems.M)),
        "qfrc_constraint_out": gradient_error + radius * np.sqrt(np.einsum("wii->wi", H)),
        "efc_force_out": force_range + RELATIVE_ERROR * forces,
        "efc_state_out": _LARGEST_STATE * (problems.rows.zone(lowest) != problems.rows.zone(highest)),
        "solver_niter_out": np.where(is_path_sure, 0, np.inf),
        "overflow_out": np.where(are_flags_sure, 0, np.inf),
    }

    # A world with NaN among its inputs must get NaN in qacc, by which MuJoCo Warp finds it. The rest is meaningless.
    has_diverged = ~(dot(travel, times(np.abs(H), travel)) + radius[:, 0] ** 2 < _OVERFLOWING_COST)
    allowances = {name: np.where(has_diverged, np.inf, values.T).T for name, values in allowances.items()}
    allowances["qacc_out"][np.isnan(qacc) & np.isnan(replays.qacc[0])] = 0
    return allowances
