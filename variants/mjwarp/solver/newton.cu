// MuJoCo Warp's Newton solver for pyramidal cones, with one warp per world. A block is one warp, so a world that needs
// many iterations holds up no other.
//
// newton.py defines these macros:
//   DOFS, NJMAX    the model's nv, and the most rows that a world can have
//   M_ENTRIES      the floats in one world's sparse M
//   IS_SPARSE      whether J is sparse
//   J_ENTRIES      the floats in one world's J
//   PADDED_ROWS    the row slots per world in efc_D and efc_state. The other arrays of rows have NJMAX.
//   CACHED_CHUNKS  how many chunks of J stay in shared memory
//   MIN_BLOCKS     the blocks that must fit an SM, which limits the registers
#include "line_search.h"
#include "row_sums.h"

using Vector = DofVector<DOFS>;
using Matrix = SymmetricMatrix<DOFS>;

// Two bits of MuJoCo Warp's OverflowType.
constexpr int ITERATIONS_OVERFLOW = 1 << 9, LS_ITERATIONS_OVERFLOW = 1 << 10;

// Shared memory that each phase uses in its own way.
union __align__(16) Workspace {
    float sparse_M[M_ENTRIES + 1];  // A zero follows the entries.
    float for_matrix[Matrix::WORKSPACE_FLOATS];
    float for_sums[RowSums<DOFS>::WORKSPACE_FLOATS];
};

// For one lane, where each entry of `Matrix::row` and then of `Matrix::corner` lies in `Workspace::sparse_M`.
// An offset counts bytes and has 16 bits, so a uint4 holds eight.
struct MatrixOffsets {
    static constexpr int QUADS = (DOFS + Matrix::EXTRA + 7) / 8;
    uint4 quads[QUADS];

    __device__ explicit MatrixOffsets(const uint4* table) {
#pragma unroll
        for (int n = 0; n < QUADS; n++) quads[n] = table[32 * n + lane_id()];
    }

    __device__ Matrix gather(const float* sparse_M) const {
        Matrix M;
#pragma unroll
        for (int n = 0; n < DOFS + Matrix::EXTRA; n++) {
            const uint4 quad = quads[n / 8];
            const unsigned words[] = {quad.x, quad.y, quad.z, quad.w};
            const unsigned offset = words[n / 2 % 4] >> n % 2 * 16 & 0xffff;
            (n < DOFS ? M.row[n] : M.corner[n - DOFS]) = *(const float*)((const char*)sparse_M + offset);
        }
        return M;
    }
};

// Returns whether the Newton decrement g' H^-1 g is sure to exceed a limit. It is at least g[i]^2 / H[i][i] for any i.
__device__ bool decrement_exceeds(float limit, const Matrix& H, const Vector& gradient) {
    const float own = gradient.slot[0];
    return __any_sync(FULL_MASK, own * own > limit * H.diagonal().slot[0]);
}

// Prints MuJoCo Warp's warnings for one world.
__device__ void print_warnings(int cut_line_searches, int ls_iterations, bool is_cut_short, int iterations) {
#pragma unroll 1
    for (int n = 0; n < cut_line_searches; n++) {
        printf(
            "linesearch iterations limit reached - please increase ls_iterations beyond %u\n"
            "To disable the print warning: m.opt.warn_overflow &= ~mjw.OverflowType.LS_ITERATIONS (or = 0 for all)\n",
            ls_iterations);
    }
    if (is_cut_short) {
        printf(
            "solver iterations limit reached - please increase iterations beyond %u\n"
            "To disable the print warning: m.opt.warn_overflow &= ~mjw.OverflowType.ITERATIONS (or = 0 for all)\n",
            iterations);
    }
}

extern "C" __global__ void __launch_bounds__(32, MIN_BLOCKS) newton_solve(
    const uint4* __restrict__ M_offsets, int iterations, int ls_iterations, int warn_overflow,
    // Options that repeat over the worlds, each with its length:
    const float* __restrict__ tolerances, unsigned tolerance_count, const float* __restrict__ ls_tolerances,
    unsigned ls_tolerance_count,
    // The first guess, and the answer for a world without rows. If that is null, such a world is solved like any other.
    const float* qacc_start, const float* qacc_without_rows,
    // The problem:
    const int* __restrict__ ne, const int* __restrict__ nf, const int* __restrict__ nefc,
    const float* __restrict__ sparse_M, const float* __restrict__ qfrc_smooth, const float* __restrict__ J_values,
    const int* __restrict__ J_colind, const int* __restrict__ J_rowadr, const int* __restrict__ J_rownnz,
    const float* __restrict__ efc_D, const float* __restrict__ efc_aref, const float* __restrict__ efc_frictionloss,
    // Outputs:
    int* solver_niter, float* qacc_out, float* qfrc_constraint, float* efc_force, int* efc_state, float* efc_Ma,
    int* overflow) {
    __shared__ JacobianChunk<DOFS> cached_chunks[CACHED_CHUNKS];
    __shared__ Workspace shared;
    float* const workspace = (float*)&shared;
    const size_t world = blockIdx.x;
    const int lane = lane_id();

    // Request all inputs before waiting for any.
    const int row_count = min(nefc[world], NJMAX);
    const int equalities_end = ne[world], frictions_end = equalities_end + nf[world];
#pragma unroll
    for (int first = 0; first < M_ENTRIES; first += 32) {
        const int n = first + lane;
        if (n < M_ENTRIES) start_copy(shared.sparse_M + n, sparse_M + world * M_ENTRIES + n);
    }
    if (lane == 0) shared.sparse_M[M_ENTRIES] = 0;
    const MatrixOffsets offsets(M_offsets);
    const float tolerance = tolerances[tolerance_count == 1 ? 0 : blockIdx.x % tolerance_count];
    const float ls_tolerance = ls_tolerances[ls_tolerance_count == 1 ? 0 : blockIdx.x % ls_tolerance_count];
    const Vector smooth_force = Vector::load(qfrc_smooth + world * DOFS);
    const bool is_solved = row_count == 0 && qacc_without_rows;
    Vector qacc = Vector::load((is_solved ? qacc_without_rows : qacc_start) + world * DOFS);
#if IS_SPARSE
    const SparseJacobian<DOFS> source = {J_values + world * J_ENTRIES, J_colind + world * J_ENTRIES,
                                         J_rowadr + world * NJMAX, J_rownnz + world * NJMAX};
#else
    const DenseJacobian<DOFS> source = {J_values + world * J_ENTRIES};
#endif
    JacobianCache<DOFS, NJMAX, CACHED_CHUNKS, decltype(source)> J(source, row_count, cached_chunks);
    Rows<NJMAX>::Others other_rows;
    Rows<NJMAX> rows = {row_count, other_rows};
    rows.for_each([&](Row& row, int index) {
        const bool exists = index < row_count;
        const bool is_equality = exists && index < equalities_end;
        const bool is_friction = exists && !is_equality && index < frictions_end;
        const float D = exists ? efc_D[world * PADDED_ROWS + index] : 0;
        const float aref = exists ? efc_aref[world * NJMAX + index] : 0;
        const float loss = is_friction ? efc_frictionloss[world * NJMAX + index] : 0;
        row = is_equality ? Row::equality(D) : is_friction ? Row::friction(D, loss) : Row::one_sided(D);
        row.residual = -aref;
    });
    finish_copies();
    const Matrix M = offsets.gather(shared.sparse_M);

    // Returns M times a vector, and sets the rows' rates to J times it.
    const auto multiply = [&](const Vector& vector) {
        const auto whole = WholeVector<DOFS>::gather(vector, workspace);
        J.multiply(whole, rows);
        return M.times(vector, whole);
    };
    Vector Ma = multiply(qacc);
    rows.for_each([](Row& row, int) { row.residual += row.rate; });

    // The tolerance is relative to the trace of M.
    float trace[] = {M.diagonal().sum_terms()};
    sum_over_warp(trace);
    const float threshold = tolerance * fmaxf(trace[0], 1e-15f);

    // While no row changes its state, the cost is one quadratic, and the search direction stays the same.
    // The true gradient is then `remaining` times `gradient`, and the Newton step is `remaining` times `search`.
    Vector gradient = {}, search = {}, M_search = {};
    float remaining = 1, gradient_norm = 0, search_norm = 0, decrement = 0;
    bool needs_direction = true, has_stalled = false, has_converged = is_solved;
    int iteration = 0, cut_line_searches = 0;
#pragma unroll 1
    while (!is_solved) {
        const bool is_last = iteration == iterations;
        if (needs_direction) {
            RowSums<DOFS> sums;
#pragma unroll 1
            for (int chunk = 0; 32 * chunk < row_count; chunk++) {
                sums.add(J.chunk(chunk), min(row_count - 32 * chunk, 32), rows.in_chunk(chunk), workspace);
            }
            gradient = Ma.plus(-1, smooth_force).plus(-1, sums.constraint_force(workspace));
            Matrix H = sums.hessian(M, workspace);
            // After the last step, the direction would serve only the stopping test, which may be decided without it.
            const bool is_decided = has_stalled || (is_last && decrement_exceeds(2 * threshold, H, gradient));
            if (!is_decided) search = H.solve(Vector{}.plus(-1, gradient), workspace);
            float products[] = {gradient.dot_terms(gradient), search.dot_terms(search), -gradient.dot_terms(search)};
            sum_over_warp(products);
            remaining = 1;
            gradient_norm = fast_sqrt(products[0]);
            search_norm = fast_sqrt(products[1]);
            decrement = is_decided ? UNBOUNDED : products[2];
        }
        const float remaining_decrement = remaining * remaining * decrement;
        has_converged =
            has_stalled || fabsf(remaining) * gradient_norm < threshold || 0.5f * remaining_decrement < threshold;
        if (is_last || (iteration > 0 && has_converged)) break;

        if (needs_direction) M_search = multiply(search);
        const Parabola inertia = {search.dot_terms(Ma.plus(-1, smooth_force)), search.dot_terms(M_search)};
        const float max_slope = threshold * ls_tolerance * search_norm;
        const auto found = line_search(rows, inertia, remaining, remaining_decrement, max_slope, ls_iterations);
        qacc = qacc.plus(found.step, search);
        Ma = Ma.plus(found.step, M_search);
        remaining -= found.step;
        needs_direction = rows.advance(found.step) || found.is_only_noise;
        has_stalled = found.step == 0 || (found.improvement > 0 && found.improvement < threshold);
        cut_line_searches += found.is_cut_short;
        iteration++;
    }

    qacc.store(qacc_out + world * DOFS);
    Ma.store(efc_Ma + world * DOFS);
    const Vector constraint_force = Ma.plus(-1, smooth_force).plus(-remaining, gradient);
    (row_count ? constraint_force : Vector{}).store(qfrc_constraint + world * DOFS);
    rows.for_each([&](const Row& row, int index) {
        if (index >= row_count) return;
        efc_force[world * NJMAX + index] = row.force();
        efc_state[world * PADDED_ROWS + index] = row.state();
    });
    if (lane != 0) return;
    solver_niter[world] = iteration;
    const int flags = (has_converged ? 0 : ITERATIONS_OVERFLOW) | (cut_line_searches ? LS_ITERATIONS_OVERFLOW : 0);
    if (flags == 0) return;
    overflow[world] |= flags;
    print_warnings(warn_overflow & LS_ITERATIONS_OVERFLOW ? cut_line_searches : 0, ls_iterations,
                   warn_overflow & flags & ITERATIONS_OVERFLOW, iterations);
}
