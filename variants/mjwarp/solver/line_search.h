// MuJoCo Warp's line search along a Newton direction, for rows whose costs are piecewise quadratic.
// It tries the whole Newton step first. Then it narrows a bracket, by a Newton step from each end and by bisection.
#pragma once
#include "rows.h"

// MuJoCo Warp takes a sum's rounding error to be this fraction of its terms: eight times the epsilon of float32.
constexpr float RELATIVE_NOISE = 8 * 1.1920929e-07f;

// The cost at a step along the line, less that at the start, and its first two derivatives.
struct LinePoint {
    float step, cost, slope, curvature;

    __device__ float newton_step() const { return step - safe_divide(slope, curvature); }
    __device__ bool is_acceptable(float max_slope) const { return fabsf(slope) < max_slope && cost < 0; }

    // Moves to `other` if its slope lies between this one's and zero.
    __device__ void narrow_to(const LinePoint& other) {
        const float lower = fminf(slope, 0), upper = fmaxf(slope, 0);
        if (lower < other.slope && other.slope < upper) *this = other;
    }
};

// The part of the cost that is one parabola along the whole line: that of the inertia and of the equalities.
struct Parabola {
    float slope, curvature;  // At the start.

    // Returns the point at a step, given the other rows' cost, slope and curvature there.
    __device__ LinePoint point(float step, const float* rows) const {
        const float cost = step * (slope + 0.5f * step * curvature);
        return {step, cost + rows[0], slope + step * curvature + rows[1], curvature + rows[2]};
    }
};

struct LineSearchResult {
    float step = 0;
    float improvement = 0;       // How much the step lowers the cost.
    bool is_cut_short = false;   // Whether the search reached its limit of iterations.
    bool is_only_noise = false;  // Whether the step is so short that rounding could have caused it.
};

// Adds to three sums a row's change of cost, its slope and its curvature at a step. An equality adds nothing.
__device__ inline void add_row_at(const Row& row, float step, float* sums) {
    const float D = row.is_equality() ? 0 : row.D;
    const float change = step * row.rate;
    const float before = row.clamped(row.residual), after = row.clamped(row.residual + change);
    // In this form, the change of cost is no difference of two large costs.
    sums[0] += D * (after * change + (after - before) * (row.residual - before - 0.5f * (after - before)));
    sums[1] += D * row.rate * after;
    if (row.is_quadratic(row.residual + change)) sums[2] += D * row.rate * row.rate;
}

// Narrows the bracket between two points until a point is acceptable, or until neither end moves.
template <typename Rows>
__device__ LineSearchResult search_bracket(Rows& rows, Parabola parabola, LinePoint low, LinePoint high,
                                           float max_slope, int max_iterations) {
    LineSearchResult result;
#pragma unroll 1
    for (int iteration = 0; iteration < max_iterations; iteration++) {
        const float steps[] = {low.newton_step(), high.newton_step(), 0.5f * (low.step + high.step)};
        float sums[9] = {};
        rows.for_each([&](const Row& row, int) {
#pragma unroll
            for (int n = 0; n < 3; n++) add_row_at(row, steps[n], sums + 3 * n);
        });
        sum_over_warp(sums);
        const LinePoint from_low = parabola.point(steps[0], sums);
        const LinePoint from_high = parabola.point(steps[1], sums + 3);
        const LinePoint middle = parabola.point(steps[2], sums + 6);

        LinePoint best = {};
        if (from_low.is_acceptable(max_slope)) best = from_low;
        if (from_high.is_acceptable(max_slope) && from_high.cost < best.cost) best = from_high;
        if (middle.is_acceptable(max_slope) && middle.cost < best.cost) best = middle;
        if (best.cost < 0) return {best.step, -best.cost};

        const float low_slope = low.slope, high_slope = high.slope;
        low.narrow_to(from_low);
        low.narrow_to(middle);
        low.narrow_to(from_high);
        // While both ends lie before the minimum, the high one may also jump past it.
        if (high.slope < 0 && from_high.slope > 0) high = from_high;
        high.narrow_to(from_high);
        high.narrow_to(middle);
        high.narrow_to(from_low);
        const bool has_moved = fabsf(low.slope - low_slope) > 0 || fabsf(high.slope - high_slope) > 0;

        best = low.cost < high.cost ? low : high;
        if (low.cost < 0 || high.cost < 0) result = {best.step, -best.cost};
        if (!has_moved) return result;
    }
    result.is_cut_short = true;
    return result;
}

// Returns the step along the rows' rates that minimises the cost.
//   inertia       this lane's terms of the inertia's parabola
//   newton_step   the step at which the cost is least if no row changes its state
//   decrement     twice what that step would then gain
//   max_slope     the slope below which a point is accepted, unless rounding errors are larger
template <typename Rows>
__device__ LineSearchResult line_search(Rows& rows, Parabola inertia, float newton_step, float decrement,
                                        float max_slope, int max_iterations) {
    enum { SLOPE = 3, CURVATURE, ROWS_COST };  // The first three sums are those of `add_row_at`.
    float sums[] = {0, 0, 0, inertia.slope, inertia.curvature, 0};
    rows.for_each([&](const Row& row, int) {
        add_row_at(row, newton_step, sums);
        const float equality_rate = row.is_equality() ? row.D * row.rate : 0;
        sums[SLOPE] += equality_rate * row.residual;
        sums[CURVATURE] += equality_rate * row.rate;
        sums[ROWS_COST] += row.is_equality() ? 0 : row.cost();
    });
    sum_over_warp(sums);
    const Parabola parabola = {sums[SLOPE], sums[CURVATURE]};
    const LinePoint start = {0, 0, -safe_divide(decrement, newton_step),
                             safe_divide(decrement, newton_step * newton_step)};
    const LinePoint trial = parabola.point(newton_step, sums);

    // The Cauchy-Schwarz inequality bounds the rows' terms of the slope.
    const float rows_curvature = fmaxf(start.curvature - parabola.curvature, 0);
    const float slope_terms = fast_sqrt(2 * fmaxf(sums[ROWS_COST], 0) * rows_curvature) + fabsf(parabola.slope);
    const float slope_noise = RELATIVE_NOISE * slope_terms;
    max_slope = fmaxf(max_slope, slope_noise);

    LineSearchResult result;
    if (fabsf(start.slope) < slope_noise) {
        result = {};
    } else if (trial.is_acceptable(max_slope)) {
        result = {trial.step, -trial.cost};
    } else {
        const bool trial_is_low = trial.slope < start.slope;
        const LinePoint low = trial_is_low ? trial : start, high = trial_is_low ? start : trial;
        result = search_bracket(rows, parabola, low, high, max_slope, max_iterations);
    }
    result.is_only_noise = fabsf(result.step) < fmaxf(RELATIVE_NOISE, safe_divide(slope_noise, start.curvature));
    return result;
}
