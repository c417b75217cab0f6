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
#include "newton.h"

using Vector = DofVector<DOFS>;
using Matrix = SymmetricMatrix<DOFS>;

// Two bits of MuJoCo Warp's OverflowType.
constexpr int ITERATIONS_OVERFLOW = 1 << 9, LS_ITERATIONS_OVERFLOW = 1 << 10;

// For one lane, where each entry of `Matrix::row` and then of `Matrix::corner` lies in the sparse M.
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

// Prints MuJoCo Warp's warnings for one world's overflow flags.
__device__ void print_warnings(int flags, int cut_line_searches, int iterations, int ls_iterations) {
#pragma unroll 1
    for (int n = 0; flags & LS_ITERATIONS_OVERFLOW && n < cut_line_searches; n++) {
        printf(
            "linesearch iterations limit reached - please increase ls_iterations beyond %u\n"
            "To disable the print warning: m.opt.warn_overflow &= ~mjw.OverflowType.LS_ITERATIONS (or = 0 for all)\n",
            ls_iterations);
    }
    if (flags & ITERATIONS_OVERFLOW) {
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
    __shared__ union {
        float sparse_M[M_ENTRIES + 1];  // A zero follows the entries.
        NewtonWorkspace<DOFS> workspace;
    } shared;
    const size_t world = blockIdx.x;
    const int lane = lane_id();

    // Request all inputs before waiting for any.
    const int row_count = min(nefc[world], NJMAX);
    const int equalities_end = ne[world], frictions_end = equalities_end + nf[world];
#pragma unroll
    for (int first = 0; first < M_ENTRIES; first += 32) {
        const float* source = sparse_M + world * M_ENTRIES + lane;
        if (first + lane < M_ENTRIES) start_copy(shared.sparse_M + lane, first, source + first);
    }
    if (lane == 0) shared.sparse_M[M_ENTRIES] = 0;
    const MatrixOffsets offsets(M_offsets);
    const float tolerance = tolerances[tolerance_count == 1 ? 0 : blockIdx.x % tolerance_count];
    const float ls_tolerance = ls_tolerances[ls_tolerance_count == 1 ? 0 : blockIdx.x % ls_tolerance_count];
    const Vector smooth_force = Vector::load(qfrc_smooth + world * DOFS);
    Vector guess = Vector::load(qacc_start + world * DOFS);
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
        row = {};
        if (index >= row_count) return;
        row.D = efc_D[world * PADDED_ROWS + index];
        row.residual = efc_aref[world * NJMAX + index];
        if (index >= equalities_end && index < frictions_end) row.high = efc_frictionloss[world * NJMAX + index];
    });
    finish_copies();

    // Turn the values that the rows have loaded into their bounds and residuals.
    rows.for_each([&](Row& row, int index) {
        row.residual = -row.residual;
        if (index < min(equalities_end, row_count)) {
            row.make_equality();
        } else if (index < min(frictions_end, row_count)) {
            row.make_friction(row.high);
        }
    });
    const bool is_solved = row_count == 0 && qacc_without_rows;
    if (is_solved) guess = Vector::load(qacc_without_rows + world * DOFS);

    NewtonSolver<DOFS, decltype(J), decltype(rows)> solver = {offsets.gather(shared.sparse_M), smooth_force, J, rows,
                                                              (float*)&shared.workspace};
    solver.start_at(guess);
    NewtonOutcome outcome;
    if (!is_solved) outcome = solver.iterate({tolerance, ls_tolerance, iterations, ls_iterations});

    solver.qacc.store(qacc_out + world * DOFS);
    solver.Ma.store(efc_Ma + world * DOFS);
    solver.constraint_force.store(qfrc_constraint + world * DOFS);
    rows.for_each([&](const Row& row, int index) {
        if (index >= row_count) return;
        efc_force[world * NJMAX + index] = row.force();
        efc_state[world * PADDED_ROWS + index] = row.state();
    });
    if (lane != 0) return;
    solver_niter[world] = outcome.iterations;
    int flags = outcome.has_converged ? 0 : ITERATIONS_OVERFLOW;
    if (outcome.cut_line_searches) flags |= LS_ITERATIONS_OVERFLOW;
    if (flags == 0) return;
    overflow[world] |= flags;
    print_warnings(flags & warn_overflow, outcome.cut_line_searches, iterations, ls_iterations);
}
