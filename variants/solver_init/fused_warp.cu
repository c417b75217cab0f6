// `fused` for one warp per world, with the model's sizes fixed at compile time. M and then J pass through the same
// shared memory, and there is no tile: Jᵀ force visits only the rows that have a force.
#if DENSE
#include "dense_rows.h"
#else
#include "sparse_rows.h"
#endif

struct __align__(16) Stage {
    float qacc[PITCH];  // Zero past the last dof.
    union {
        float M[NM + 1];  // The last is zero, for the terms that pad a short row.
        Jacobian::Shared rows;
    };
};
static_assert(sizeof(Stage) == STAGE_BYTES);

__device__ float at_byte(const float* array, unsigned offset) { return *(const float*)((const char*)array + offset); }

// A dof's entry of M a. Each term has a byte offset into M in its high half, and one into qacc in the low one.
__device__ float mass_times(const Stage& stage, const uint4* terms)
{
    const auto value = [&](unsigned term) { return at_byte(stage.M, term >> 16) * at_byte(stage.qacc, term & 0xffff); };
    float product = 0;
#pragma unroll 8
    for (unsigned k = 0; k < TERM_QUADS; k++) {
        const uint4 four = terms[k * NV];
        product = product + value(four.x) + value(four.y) + value(four.z) + value(four.w);
    }
    return product;
}

// `terms` is [TERM_QUADS][NV].
extern "C" __global__ void __launch_bounds__(32 * WORLDS) init_by_warp(
    const uint4* __restrict__ terms, const int* __restrict__ done, const int* __restrict__ nefc,
    const int* __restrict__ rownnz, const int* __restrict__ rowadr, const int* __restrict__ colind,
    const float* __restrict__ J, const float* __restrict__ D, const int* __restrict__ ne, const int* __restrict__ nf,
    const float* __restrict__ aref, const float* __restrict__ frictionloss, const float* __restrict__ M,
    const float* qacc_warmstart, const float* __restrict__ qacc_smooth, const float* __restrict__ qfrc_smooth,
    float* qacc, float* __restrict__ Ma, float* __restrict__ Jaref, int* __restrict__ state, float* __restrict__ force,
    float* __restrict__ qfrc_constraint, float* __restrict__ cost, float* __restrict__ grad, int warmstart,
    unsigned worlds, unsigned njmax, unsigned nnz)
{
#include "laws.h"
    extern __shared__ Stage stages[];
    // The shuffle shows the compiler that all lanes agree, so it need not guard the later ones against divergence.
    const unsigned warp = __shfl_sync(ALL, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const unsigned world = blockIdx.x * WORLDS + warp, dof0 = world * NV + lane;
    Stage& stage = stages[warp];
    if (world >= worlds || (done && done[world])) return;
    const int rows = nefc[world], equalities = ne[world], frictions = nf[world];
    const auto mine = [=](unsigned first, unsigned count) { return first + 32 <= count || first + lane < count; };

    M += world * NM + lane;
#pragma unroll
    for (unsigned n = 0; n < NM; n += 32)
        if (mine(n, NM)) stage.M[n + lane] = M[n];
    if (lane == 0) stage.M[NM] = 0;
    const float* start = (warmstart && rows ? qacc_warmstart : qacc_smooth) + dof0;
#pragma unroll
    for (unsigned n = 0; n < PITCH; n += 32)
        if (mine(n, PITCH)) stage.qacc[n + lane] = mine(n, NV) ? start[n] : 0;
    __syncwarp();
    float products[(NV + 31) / 32];
#pragma unroll
    for (unsigned n = 0; n < NV; n += 32)
        if (mine(n, NV)) products[n / 32] = mass_times(stage, terms + n + lane);
    __syncwarp();

#if DENSE
    Jacobian jacobian(J + (size_t)world * njmax * PITCH);
#else
    Jacobian jacobian(
        rownnz + world * njmax, rowadr + world * njmax, colind + world * nnz, J + world * nnz, stage.rows);
#endif
    float total = 0;
#pragma unroll 1
    for (int first = 0, taken; first < rows; first += taken) {
        const int row = first + lane;
        const unsigned slot = world * njmax + min(row, rows - 1);
        const float weight = D[slot], reference = aref[slot];
        taken = jacobian.take(first, rows);
        float own = 0;
        if (lane < taken) {
            const float x = Jaref[slot] = jacobian.own_row_times(stage.qacc) - reference;
            float row_cost;
            state[slot] = row_law(row, equalities, frictions, weight, frictionloss[slot], x, own, row_cost);
            force[slot] = own, total += row_cost;
        }
        jacobian.add_forces(own);
    }

#pragma unroll
    for (unsigned n = 0; n < NV; n += 32) {
        if (!mine(n, NV)) break;
        const unsigned dof = dof0 + n;
        const float a = stage.qacc[n + lane], product = products[n / 32], qfrc = jacobian.force_on(n + lane);
        qacc[dof] = a, Ma[dof] = product, qfrc_constraint[dof] = qfrc;
        total += dof_law(a, product, qfrc, qacc_smooth[dof], qfrc_smooth[dof], grad[dof]);
    }
    for (int apart = 16; apart; apart /= 2) total += __shfl_xor_sync(ALL, total, apart);
    if (lane == 0) cost[world] = total;
}
