"""Replays MuJoCo Warp's Newton iteration in float64, with random errors that are much larger than float32's.

The replays of one world show how far rounding can move its answer, and whether it can change a decision.
The first has no errors, and the others come in pairs with opposite errors.
So if a value is nearer to a threshold than its error, one replay of a pair crosses it.
"""

from dataclasses import dataclass

import numpy as np

from variants.mjwarp.solver.line_search import UNIT_ROUNDOFF, Lines, line_search
from variants.mjwarp.solver.problems import Batched, Problems, dot, times

_PAIRS = 3
# The standard deviation of a sum's error, relative to the sum of its terms' magnitudes.
RELATIVE_ERROR = 16 * UNIT_ROUNDOFF


@dataclass
class Replays(Batched):
    """The state of each replay."""

    number: np.ndarray  # Among the replays of its world.
    qacc: np.ndarray
    Ma: np.ndarray
    residual: np.ndarray
    search: np.ndarray  # The Newton step from `qacc`.
    gradient: np.ndarray
    travel: np.ndarray  # The magnitudes of all the terms that have been summed to `qacc`.
    iterations: np.ndarray
    has_converged: np.ndarray
    history: np.ndarray  # A hash of the rows' states in each iteration.
    # These describe its line searches, as `Searches` does.
    is_cut_short: np.ndarray  # Whether any was cut short beyond doubt.
    has_doubt: np.ndarray  # Whether any was in doubt.
    last_cost_error: np.ndarray  # The rounding error of the cost in the last one, if that was in doubt.
    least_improvement: np.ndarray

    @property
    def decrement(self) -> np.ndarray:
        """Twice the cost that the Newton step would gain."""
        return -dot(self.gradient, self.search)


class _Errors:
    """Draws the errors. Replays of the same number share them, so that few have to be drawn."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def of(self, magnitudes: np.ndarray, state: Replays) -> np.ndarray:
        """Return errors for sums whose terms have these magnitudes."""
        half = RELATIVE_ERROR * self.rng.standard_normal((_PAIRS, *magnitudes.shape[1:]))
        return magnitudes * np.concatenate([0 * half[:1], half, -half])[state.number]

    def product(self, matrices: np.ndarray, vectors: np.ndarray, state: Replays) -> np.ndarray:
        """Return each matrix times its vector, with errors."""
        return times(matrices, vectors) + self.of(times(np.abs(matrices), np.abs(vectors)), state)


def replay(problems: Problems, max_iterations: int, max_ls_iterations: int) -> Replays:
    """Return the final states, with the replays along the first axis and the worlds along the second."""
    numbers, worlds = np.indices((1 + 2 * _PAIRS, len(problems.start))).reshape(2, -1)
    errors = _Errors()
    problems = problems[worlds]
    final = _first_state(problems, numbers, errors)
    running = np.flatnonzero(~problems.is_solved)
    problems = problems[running]
    state = final[running]
    _find_direction(problems, state, errors)
    for _ in range(max_iterations):
        if not running.size:
            break
        _iterate(problems, state, errors, max_ls_iterations)
        final[running] = state
        goes_on = ~state.has_converged
        running = running[goes_on]
        problems = problems[goes_on]
        state = state[goes_on]
    return final[np.arange(len(worlds)).reshape(1 + 2 * _PAIRS, -1)]


def _first_state(problems: Problems, numbers: np.ndarray, errors: _Errors) -> Replays:
    """Return the state at the first guess, as yet without a direction."""
    count = len(numbers)
    state = Replays(
        number=numbers,
        qacc=problems.start.copy(),
        Ma=np.zeros_like(problems.start),
        residual=-problems.aref,
        search=np.zeros_like(problems.start),
        gradient=np.zeros_like(problems.start),
        travel=np.abs(problems.start),
        iterations=np.zeros(count, int),
        has_converged=problems.is_solved.copy(),
        history=np.zeros(count, np.int64),
        is_cut_short=np.zeros(count, bool),
        has_doubt=np.zeros(count, bool),
        last_cost_error=np.zeros(count),
        least_improvement=np.full(count, np.inf),
    )
    state.Ma += errors.product(problems.M, state.qacc, state)
    state.residual += errors.product(problems.J, state.qacc, state) + errors.of(problems.aref, state)
    return state


def _find_direction(problems: Problems, state: Replays, errors: _Errors) -> None:
    """Compute the gradient and the Newton step."""
    constraint_force = errors.product(problems.J.transpose(0, 2, 1), problems.rows.force(state.residual), state)
    state.gradient = state.Ma - problems.qfrc_smooth - constraint_force
    state.gradient += errors.of(np.abs(state.Ma) + np.abs(problems.qfrc_smooth), state)
    # The terms that elimination sums into H[i, j] are no larger than sqrt(H[i, i] H[j, j]).
    H = problems.hessian(state.residual)
    scales = np.sqrt(np.einsum("wii->wi", H))
    H += errors.of(scales[:, :, None] * scales[:, None, :], state)
    state.search = -np.linalg.solve(H, state.gradient[..., None])[..., 0]
    zones = problems.rows.zone(state.residual)
    state.history = 1_000_003 * state.history + zones @ np.random.default_rng(0).integers(1 << 40, size=zones.shape[1])


def _iterate(problems: Problems, state: Replays, errors: _Errors, max_ls_iterations: int) -> None:
    """Search along the Newton step, move, find the next direction, and apply the stopping rule."""
    M_search = errors.product(problems.M, state.search, state)
    lines = Lines(
        problems.rows,
        state.residual,
        rate=errors.product(problems.J, state.search, state),
        inertia_slope=dot(state.search, state.Ma - problems.qfrc_smooth),
        inertia_curvature=dot(state.search, M_search),
        decrement=state.decrement,
        max_slope=problems.threshold * problems.ls_tolerance * np.linalg.norm(state.search, axis=1),
    )
    found = line_search(lines, max_ls_iterations)
    step = found.point.step[:, None]
    improvement = -found.point.cost
    state.is_cut_short |= found.is_cut_short & (found.doubt == 0)
    state.has_doubt |= found.doubt != 0
    state.last_cost_error = found.doubt * np.abs(found.point.step)
    state.least_improvement = np.minimum(state.least_improvement, improvement)
    state.iterations += 1
    state.qacc += step * state.search
    state.travel += np.abs(step * state.search)
    state.Ma += step * M_search
    state.residual = state.residual + step * lines.rate

    # While no row changes its state, the gradient and the Newton step only shrink.
    state.gradient *= 1 - step
    state.search *= 1 - step
    has_changed = (problems.rows.zone(state.residual) != problems.rows.zone(lines.residual)).any(axis=1)
    changed = state[has_changed]
    _find_direction(problems[has_changed], changed, errors)
    state[has_changed] = changed

    gains = [
        np.where(improvement > 0, improvement, np.inf),
        np.linalg.norm(state.gradient, axis=1),
        state.decrement / 2,
    ]
    state.has_converged = (found.point.step == 0) | (np.min(gains, axis=0) < problems.threshold)
