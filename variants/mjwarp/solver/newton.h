// MuJoCo Warp's Newton iteration and stopping rule, for one problem that one warp holds on the chip.
#pragma once
#include "line_search.h"
#include "row_sums.h"

// The shared memory that each phase uses in its own way.
template <int NV> union __align__(16) NewtonWorkspace {
    float for_matrix[SymmetricMatrix<NV>::WORKSPACE_FLOATS];
    float for_sums[RowSums<NV>::WORKSPACE_FLOATS];
};

struct NewtonOptions {
    float tolerance, ls_tolerance;
    int iterations, ls_iterations;
};

struct NewtonOutcome {
    int iterations = 0;
    bool has_converged = true;
    int cut_line_searches = 0;  // How many reached their limit of iterations.
};

template <int NV, typename Jacobian, typename Rows> struct NewtonSolver {
    using Vector = DofVector<NV>;
    using Matrix = SymmetricMatrix<NV>;

    const Matrix M;
    const Vector smooth_force;
    Jacobian& J;
    Rows& rows;
    float* const workspace;  // A `NewtonWorkspace`.
    Vector qacc, Ma, constraint_force;

    // Moves from zero, where the rows' residuals are -aref, to the first guess.
    __device__ void start_at(const Vector& guess) {
        qacc = guess;
        Ma = multiply(guess);
        constraint_force = {};
        rows.for_each([](Row& row, int) { row.residual += row.rate; });
    }

    // Makes at least one iteration, and goes on until the stopping rule holds or the limit is reached.
    __device__ NewtonOutcome iterate(const NewtonOptions& options) {
        // The tolerance is relative to the trace of M.
        float trace[] = {M.diagonal().sum_terms()};
        sum_over_warp(trace);
        const float threshold = options.tolerance * fmaxf(trace[0], 1e-15f);

        // While no row changes its state, the cost is one quadratic, and the direction stays the same.
        // The true gradient and Newton step are then `remaining` times those of `direction`.
        Direction direction = {};
        Vector M_search = {};
        float remaining = 1;
        bool needs_direction = true, has_stalled = false;
        NewtonOutcome outcome;
#pragma unroll 1
        for (;; outcome.iterations++) {
            const bool is_last = outcome.iterations == options.iterations;
            if (needs_direction) {
                direction = find_direction(has_stalled, is_last, threshold);
                remaining = 1;
            }
            const float decrement = remaining * remaining * direction.decrement;
            const float gradient_norm = fabsf(remaining) * direction.gradient_norm;
            outcome.has_converged = has_stalled || gradient_norm < threshold || 0.5f * decrement < threshold;
            if (is_last || (outcome.iterations > 0 && outcome.has_converged)) break;

            const Vector& search = direction.search;
            if (needs_direction) M_search = multiply(search);
            const Parabola inertia = {search.dot_terms(Ma.plus(-1, smooth_force)), search.dot_terms(M_search)};
            const float max_slope = threshold * options.ls_tolerance * direction.search_norm;
            const auto found = line_search(rows, inertia, remaining, decrement, max_slope, options.ls_iterations);
            qacc = qacc.plus(found.step, search);
            Ma = Ma.plus(found.step, M_search);
            remaining -= found.step;
            needs_direction = rows.advance(found.step) || found.is_only_noise;
            has_stalled = found.step == 0 || (found.improvement > 0 && found.improvement < threshold);
            outcome.cut_line_searches += found.is_cut_short;
        }
        if (rows.count > 0) constraint_force = Ma.plus(-1, smooth_force).plus(-remaining, direction.gradient);
        return outcome;
    }

  private:
    struct Direction {
        Vector gradient, search;
        float gradient_norm, search_norm;
        float decrement;  // gradient' H^-1 gradient
    };

    // Returns M times a vector, and sets the rows' rates to J times it.
    __device__ Vector multiply(const Vector& vector) {
        const auto whole = WholeVector<NV>::gather(vector, workspace);
        J.multiply(whole, rows);
        return M.times(vector, whole);
    }

    // Returns the gradient and the Newton step.
    // After the last iteration, the step serves only the stopping rule. It is left out if that is decided without it.
    __device__ Direction find_direction(bool has_stalled, bool is_last, float threshold) {
        RowSums<NV> sums;
#pragma unroll 1
        for (int chunk = 0; 32 * chunk < rows.count; chunk++) {
            sums.add(J.chunk(chunk), min(rows.count - 32 * chunk, 32), rows.in_chunk(chunk), workspace);
        }
        const Vector gradient = Ma.plus(-1, smooth_force).plus(-1, sums.constraint_force(workspace));
        Matrix H = sums.hessian(M, workspace);

        const bool is_decided = has_stalled || (is_last && decrement_exceeds(2 * threshold, H, gradient));
        Vector search = {};
        if (!is_decided) search = H.solve(Vector{}.plus(-1, gradient), workspace);
        float products[] = {gradient.dot_terms(gradient), search.dot_terms(search), -gradient.dot_terms(search)};
        sum_over_warp(products);
        return {gradient, search, fast_sqrt(products[0]), fast_sqrt(products[1]), is_decided ? UNBOUNDED : products[2]};
    }

    // Returns whether the decrement is sure to exceed a limit. It is at least gradient[i]^2 / H[i][i] for any dof i.
    __device__ static bool decrement_exceeds(float limit, const Matrix& H, const Vector& gradient) {
        const float own = gradient.slot[0];
        return __any_sync(FULL_MASK, own * own > limit * H.diagonal().slot[0]);
    }
};
