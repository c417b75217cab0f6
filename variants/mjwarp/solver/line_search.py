"""MuJoCo Warp's line search in float64, for many worlds at once. line_search.h explains its steps."""

from dataclasses import dataclass

import numpy as np

from variants.mjwarp.solver.problems import MIN_VALUE, Batched, RowCosts, dot

UNIT_ROUNDOFF = 2.0**-24  # Of float32.
_RELATIVE_NOISE = 16 * UNIT_ROUNDOFF  # MuJoCo Warp's own estimate of a slope's rounding error.
_SLOPE_ROUNDINGS = 4  # How often float32 rounds a row's term of the slope.


@dataclass
class Points(Batched):
    """A step along each line, with the cost there less that at the start, and its first two derivatives."""

    step: np.ndarray
    cost: np.ndarray
    slope: np.ndarray
    curvature: np.ndarray

    def newton_step(self) -> np.ndarray:
        """Return the steps at which the slopes would be zero if the curvatures stayed the same."""
        return self.step - self.slope / np.where(self.curvature != 0, self.curvature, MIN_VALUE)

    def move_to(self, other: "Points", where: np.ndarray) -> np.ndarray:
        """Move some of the points to others, and return `where`."""
        self[where] = other[where]
        return where

    def narrow_to(self, other: "Points") -> np.ndarray:
        """Move to the others whose slopes have the same sign and are nearer to zero. Return which points moved."""
        return self.move_to(other, (self.slope * other.slope > 0) & (np.abs(other.slope) < np.abs(self.slope)))


@dataclass
class Lines(Batched):
    """The cost of each world along its Newton direction."""

    rows: RowCosts
    residual: np.ndarray
    rate: np.ndarray  # J search.
    inertia_slope: np.ndarray
    inertia_curvature: np.ndarray
    decrement: np.ndarray
    max_slope: np.ndarray  # The slope that the tolerances accept.

    def at(self, step: np.ndarray) -> Points:
        """Return a point on each line."""
        change = step[:, None] * self.rate
        residual = self.residual + change
        before = self.rows.clamped(self.residual)
        after = self.rows.clamped(residual)
        rows_cost = dot(self.rows.D, after * change + (after - before) * (self.residual - (after + before) / 2))
        return Points(
            step,
            step * (self.inertia_slope + step * self.inertia_curvature / 2) + rows_cost,
            self.inertia_slope + step * self.inertia_curvature + dot(self.rows.D * self.rate, after),
            self.inertia_curvature + dot(self.rows.curvature(residual), self.rate**2),
        )

    def assumed_noise(self) -> np.ndarray:
        """Return the slope that MuJoCo Warp takes for rounding noise."""
        equality_D = self.rows.D * np.isinf(self.rows.high)
        slope = self.inertia_slope + dot(equality_D * self.rate, self.residual)
        curvature = self.inertia_curvature + dot(equality_D * self.rate, self.rate)
        clamped = self.rows.clamped(self.residual)
        rows_cost = dot(self.rows.D - equality_D, clamped * (self.residual - clamped / 2))
        return _RELATIVE_NOISE * (np.sqrt(2 * rows_cost * np.maximum(self.decrement - curvature, 0)) + np.abs(slope))

    def slope_error(self, step: np.ndarray) -> np.ndarray:
        """Return the rounding error that the slope at a step may really have in float32."""
        change = step[:, None] * self.rate
        residual = self.residual + change
        forces = np.abs(self.rows.force(residual)) + self.rows.curvature(residual) * np.abs(change)
        inertia = np.abs(self.inertia_slope) + np.abs(step) * self.inertia_curvature
        return _SLOPE_ROUNDINGS * UNIT_ROUNDOFF * (np.linalg.norm(forces * self.rate, axis=1) + inertia)


@dataclass
class Searches(Batched):
    """How the search along each line ended."""

    point: Points
    is_cut_short: np.ndarray  # Whether it reached its limit of iterations.
    # The slope's rounding error, if that could keep a search in float32 from ending where this one did, or else 0.
    doubt: np.ndarray


def line_search(lines: Lines, max_iterations: int) -> Searches:
    """Search each line for its least cost."""
    count = len(lines.decrement)
    noise = lines.assumed_noise()
    max_slope = np.maximum(lines.max_slope, noise)
    start = Points(np.zeros(count), np.zeros(count), -lines.decrement, lines.decrement)
    trial = lines.at(np.ones(count))
    best = start[np.arange(count)]
    is_at_minimum = np.abs(lines.decrement) < noise
    is_accepted = best.move_to(trial, ~is_at_minimum & (np.abs(trial.slope) < max_slope) & (trial.cost < 0))

    searching = np.flatnonzero(~is_at_minimum & ~is_accepted)
    low = start[searching]
    high = trial[searching]
    trial_is_low = high.slope < low.slope
    low.move_to(trial[searching], trial_is_low)
    high.move_to(start[searching], trial_is_low)
    iterations = np.zeros(count, int)
    for _ in range(max_iterations):
        if not searching.size:
            break
        found = best[searching]
        goes_on = _narrow_bracket(lines[searching], max_slope[searching], low, high, found)
        best[searching] = found
        iterations[searching] += 1
        searching = searching[goes_on]
        low = low[goes_on]
        high = high[goes_on]

    # A search with iterations to spare fails only if the error hides every acceptable point.
    # One without must hit such a point at once, though its Newton step is rounded like the whole step of 1.
    error = lines.slope_error(best.step)
    has_spare = (iterations < max_iterations) & (np.abs(best.slope) < max_slope)
    last_error = error + _SLOPE_ROUNDINGS * UNIT_ROUNDOFF * best.curvature
    is_cut_short = np.isin(np.arange(count), searching)
    margin = np.where(is_cut_short, 1, -1) * (np.abs(best.slope) - max_slope)
    is_sure = is_at_minimum | np.where(has_spare, error < max_slope, last_error < margin)
    return Searches(best, is_cut_short, np.where(is_sure, 0, error))


def _narrow_bracket(lines: Lines, max_slope: np.ndarray, low: Points, high: Points, best: Points) -> np.ndarray:
    """Make one iteration, which updates `low`, `high` and `best`. Return which searches go on."""
    from_low = lines.at(low.newton_step())
    from_high = lines.at(high.newton_step())
    middle = lines.at((low.step + high.step) / 2)
    has_moved = low.narrow_to(from_low) | low.narrow_to(middle) | low.narrow_to(from_high)
    has_moved |= high.move_to(from_high, (high.slope < 0) & (from_high.slope > 0))
    has_moved |= high.narrow_to(from_high) | high.narrow_to(middle) | high.narrow_to(from_low)
    best.move_to(high, high.cost < 0)
    best.move_to(low, low.cost < np.minimum(high.cost, 0))

    is_accepted = np.zeros_like(has_moved)
    for point in (from_low, from_high, middle):
        is_better = point.cost < np.where(is_accepted, best.cost, 0)
        is_accepted |= best.move_to(point, is_better & (np.abs(point.slope) < max_slope))
    return has_moved & ~is_accepted
