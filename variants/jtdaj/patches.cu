// A warp per world, on a dense J. Each lane keeps a 4 x 4 patch of the triangle in registers, so an active row costs
// it two loads and sixteen products. Other rows are never read.
#include "triangle.h"

constexpr unsigned ROW_QUADS = PITCH / 4, PATCHES = ROW_QUADS * (ROW_QUADS + 1) / 2;
constexpr int AT_ONCE = 2;  // Rows whose loads are in flight together.

// Which quads of a row of J it multiplies, and the triangle's quad for each of its rows, or -1 past the last dof.
struct __align__(16) Patch {
    short down, across, quad[4];
};

__device__ void add_scaled(float4& sum, float scale, float4 v)
{
    sum = {fmaf(scale, v.x, sum.x), fmaf(scale, v.y, sum.y), fmaf(scale, v.z, sum.z), fmaf(scale, v.w, sum.w)};
}

// Each lane brings the weight of one of the 32 rows that start at J.
__device__ void add_rows(float4 (&sums)[4], const Patch& patch, const float4* J, float weight)
{
    for (unsigned left = __ballot_sync(ALL, weight != 0); left;) {
        float4 down[AT_ONCE], across[AT_ONCE];
        float weights[AT_ONCE];
        unsigned row = 0;
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++, left &= left - 1) {
            if (left) row = __ffs(left) - 1;  // Otherwise the last row again, with no weight.
            const float own = __shfl_sync(ALL, weight, row);
            weights[k] = left ? own : 0;
            down[k] = J[row * ROW_QUADS + patch.down], across[k] = J[row * ROW_QUADS + patch.across];
        }
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++) {
            add_scaled(sums[0], weights[k] * down[k].x, across[k]);
            add_scaled(sums[1], weights[k] * down[k].y, across[k]);
            add_scaled(sums[2], weights[k] * down[k].z, across[k]);
            add_scaled(sums[3], weights[k] * down[k].w, across[k]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(WORLDS * THREADS) sum_patches(
    const int* __restrict__ nefc, const float4* __restrict__ J, const float* __restrict__ D,
    const int* __restrict__ state, const Patch* __restrict__ patches, unsigned worlds, const float* __restrict__ M,
    const ushort4* __restrict__ mass_at, const ushort4* __restrict__ quad_at, float4* __restrict__ H)
{
    extern __shared__ Triangle triangles[];
    Triangle& triangle = triangles[threadIdx.x / 32];
    const unsigned world = blockIdx.x * WORLDS + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (world >= worlds) return;
    const unsigned row0 = world * NJMAX, end = row0 + nefc[world];
    triangle.start_from(M + world * NM, mass_at, lane);

    for (unsigned base = 0; base < PATCHES; base += 32) {
        const Patch patch = patches[base + lane];
        float4 sums[4] = {};
        for (int k = 0; k < 4; k++)
            if (patch.quad[k] >= 0) sums[k] = triangle.quads[patch.quad[k]];
#pragma unroll 1
        for (unsigned first = row0; first < end; first += 32) {
            const unsigned row = first + lane;
            const float weight = row < end ? D[row] : 0;
            add_rows(sums, patch, J + (size_t)first * ROW_QUADS, row < end && state[row] == QUADRATIC ? weight : 0);
        }
        for (int k = 0; k < 4; k++)
            if (patch.quad[k] >= 0) triangle.quads[patch.quad[k]] = sums[k];
    }
    __syncwarp();
    triangle.write_to(H + (size_t)world * (PITCH * ROW_QUADS), quad_at, lane);
}
