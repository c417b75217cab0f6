// `fused` for one warp per world, with the model's sizes fixed at compile time, M in shared memory, and the tile
// read 16 bytes at a time.
constexpr unsigned PASSES = (NV + 31) / 32;

struct Stage {
    float4 force[8];
    float4 tile[NV][9];  // The ninth quad puts neighbouring dofs in different banks.
    float qacc[NV];
    float M[NM + 1];  // The last is zero, for the terms that pad a short row.
};
static_assert(sizeof(Stage) <= STAGE_BYTES);

__device__ float at_byte(const float* array, unsigned offset) { return *(const float*)((const char*)array + offset); }

// `terms` is [TERMS][NV]: byte offsets into M in the high half, and into qacc in the low one.
extern "C" __global__ void __launch_bounds__(32) init_by_warp(
    const unsigned* __restrict__ terms, const int* __restrict__ done, const int* __restrict__ nefc,
    const int* __restrict__ rownnz, const int* __restrict__ rowadr, const int* __restrict__ colind,
    const float* __restrict__ J, const float* __restrict__ D, const int* __restrict__ ne, const int* __restrict__ nf,
    const float* __restrict__ aref, const float* __restrict__ frictionloss, const float* __restrict__ M,
    const float* qacc_warmstart, const float* __restrict__ qacc_smooth, const float* __restrict__ qfrc_smooth,
    float* qacc, float* __restrict__ Ma, float* __restrict__ Jaref, int* __restrict__ state, float* __restrict__ force,
    float* __restrict__ qfrc_constraint, float* __restrict__ cost, float* __restrict__ grad, int warmstart,
    unsigned njmax, unsigned nnz)
{
#include "laws.h"
    extern __shared__ float4 memory[];
    Stage& stage = *(Stage*)memory;
    const unsigned world = blockIdx.x, lane = threadIdx.x, dof0 = world * NV + lane;
    if (done && done[world]) return;
    const int rows = nefc[world], equalities = ne[world], frictions = nf[world];
    const auto mine = [=](unsigned first, unsigned count) { return first + 32 <= count || first + lane < count; };

    const float* start = (warmstart && rows ? qacc_warmstart : qacc_smooth) + dof0;
#pragma unroll
    for (unsigned n = 0; n < NV; n += 32)
        if (mine(n, NV)) stage.qacc[n + lane] = qacc[dof0 + n] = start[n];
    M += world * NM + lane;
#pragma unroll
    for (unsigned n = 0; n < NM; n += 32)
        if (mine(n, NM)) stage.M[n + lane] = M[n];
    if (lane == 0) stage.M[NM] = 0;

    float qfrc[PASSES] = {}, total = 0;
    for (int first = 0; first < rows; first += 32) {
#pragma unroll
        for (unsigned n = 0; n < 9 * NV; n += 32)
            if (mine(n, 9 * NV)) (&stage.tile[0][0])[n + lane] = {};
        __syncwarp();
        const int row = first + lane;
        float own = 0;
        if (row < rows) {
            const unsigned slot = world * njmax + row, begin = world * nnz + rowadr[slot];
            const int *column = colind + begin, *end = column + rownnz[slot];
            float Ja = 0, row_cost;
#pragma unroll 1
            for (const float* value = J + begin; column < end; column++, value++) {
                ((float*)stage.tile[*column])[lane] = *value;
                Ja += *value * stage.qacc[*column];
            }
            const float x = Jaref[slot] = Ja - aref[slot];
            state[slot] = row_law(row, equalities, frictions, D[slot], frictionloss[slot], x, own, row_cost);
            force[slot] = own, total += row_cost;
        }
        ((float*)stage.force)[lane] = own;
        __syncwarp();
#pragma unroll
        for (int quad = 0; quad < 8; quad++) {
            if (first + 4 * quad >= rows) break;
            const float4 f = stage.force[quad];
#pragma unroll
            for (unsigned pass = 0; pass < PASSES; pass++) {
                const float4 j = stage.tile[min(32 * pass + lane, NV - 1u)][quad];
                qfrc[pass] = fmaf(j.w, f.w, fmaf(j.z, f.z, fmaf(j.y, f.y, fmaf(j.x, f.x, qfrc[pass]))));
            }
        }
        __syncwarp();
    }
    __syncwarp();

#pragma unroll
    for (unsigned n = 0; n < NV; n += 32) {
        if (!mine(n, NV)) break;
        float product = 0;
#pragma unroll 32
        for (unsigned k = 0; k < TERMS; k++) {
            const unsigned term = (terms + lane)[k * NV + n];
            product += at_byte(stage.M, term >> 16) * at_byte(stage.qacc, term & 0xffff);
        }
        const unsigned dof = dof0 + n;
        Ma[dof] = product, qfrc_constraint[dof] = qfrc[n / 32];
        total += dof_law(stage.qacc[n + lane], product, qfrc[n / 32], qacc_smooth[dof], qfrc_smooth[dof], grad[dof]);
    }
    for (int apart = 16; apart; apart /= 2) total += __shfl_xor_sync(0xffffffff, total, apart);
    if (lane == 0) cost[world] = total;
}
