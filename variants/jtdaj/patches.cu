// H = M + J' D J for a dense J, with one warp per world. Each lane sums a 4 x 4 patch of the upper triangle of H in
// registers, so an active row of J costs it two float4 loads and sixteen multiply-adds.
//
// The warp takes the rows 32 at a time, and copies the active ones to shared memory, with all those loads in flight
// together. Inactive rows are never read. Besides those of triangle.h, patches.py defines these macros:
//   SPLITS        parts of the warp (1, 2 or 4) that each have all patches, and take the active rows in turn
//   LANE_PATCHES  patches per lane, which is 2 if there are more than 32
//   SHARED_BYTES  shared memory per world
#include "../async_copy.h"
#include "triangle.h"

constexpr unsigned ROW_QUADS = PITCH / 4;  // Quads per row of J, and of H.

struct __align__(16) Patch {
    short row_quad;        // The patch has the four rows of H from 4 * row_quad on,
    short column_quad;     // and the four columns from 4 * column_quad on.
    short shared_quad[4];  // For each of its rows, the quad in the triangle, or -1 past the last dof.
};

// The active ones among 32 rows of J, without gaps.
struct ActiveRows {
    float4 quads[32 * ROW_QUADS];
    float weights[32];
    unsigned numbers[32];  // Which of the 32 rows each one is.

    // Starts to copy from the rows at J, and returns how many are active. Lane n passes the weight of row n, or zero.
    __device__ unsigned fetch(const float4* J, float weight, unsigned lane) {
        const unsigned active = __ballot_sync(FULL_MASK, weight != 0);
        const unsigned count = __popc(active), position = __popc(active & ((1u << lane) - 1));
        if (weight != 0) {
            weights[position] = weight;
            numbers[position] = lane;
        }
        __syncwarp();
        // A lane keeps to one quad of a row, so the warp copies as many whole rows at a time as it has lanes for.
        constexpr unsigned ROWS_AT_ONCE = 32 / ROW_QUADS;
        const unsigned first_row = lane / ROW_QUADS, quad = lane % ROW_QUADS;
#pragma unroll
        for (unsigned n = 0; n < 32; n += ROWS_AT_ONCE) {
            const unsigned row = first_row + n;
            if (first_row < ROWS_AT_ONCE && row < count)
                start_copy(quads + row * ROW_QUADS + quad, J + (numbers[row] * ROW_QUADS + quad));
        }
        return count;
    }
};

// The triangle is in registers while the rows are summed, so both use the same memory.
// Some of their values remain below the diagonal of H, which is never read.
union WorldShared {
    Triangle triangle;
    ActiveRows rows;
};
static_assert(sizeof(Triangle) <= sizeof(ActiveRows::quads), "`fetch` writes the rest before its barrier");
static_assert(sizeof(WorldShared) == SHARED_BYTES);

// Returns the part of the warp that this lane is in.
__device__ unsigned own_split() { return threadIdx.x % 32 / (32 / SPLITS); }

// sum += scale * v
__device__ void add_scaled(float4& sum, float scale, float4 v) {
    sum = {fmaf(scale, v.x, sum.x), fmaf(scale, v.y, sum.y), fmaf(scale, v.z, sum.z), fmaf(scale, v.w, sum.w)};
}

// Adds this lane's share of the first `count` rows to its patch.
__device__ void add_rows(float4 (&sums)[4], const Patch& patch, const ActiveRows& rows, unsigned count) {
#pragma unroll 2
    for (unsigned row = own_split(); row < count; row += SPLITS) {
        const float4 row_values = rows.quads[row * ROW_QUADS + patch.row_quad];
        const float4 column_values = rows.quads[row * ROW_QUADS + patch.column_quad];
        const float weight = rows.weights[row];
        add_scaled(sums[0], weight * row_values.x, column_values);
        add_scaled(sums[1], weight * row_values.y, column_values);
        add_scaled(sums[2], weight * row_values.z, column_values);
        add_scaled(sums[3], weight * row_values.w, column_values);
    }
}

// Calls `visit(sum, quad)` for each row of the lane's patches, if the lane is in the first part of the warp.
template <class Visit>
__device__ void for_each_quad(float4 (&sums)[LANE_PATCHES][4], const Patch (&patches)[LANE_PATCHES], Triangle& triangle,
                              Visit visit) {
    if (own_split() != 0) return;
    for (int p = 0; p < LANE_PATCHES; p++)
        for (int k = 0; k < 4; k++)
            if (patches[p].shared_quad[k] >= 0) visit(sums[p][k], triangle.quads[patches[p].shared_quad[k]]);
}

extern "C" __global__ void __launch_bounds__(32 * WORLDS)
    sum_patches(const int* __restrict__ nefc, const float4* __restrict__ J, const float* __restrict__ D,
                const int* __restrict__ state, const Patch* __restrict__ patch_table, unsigned worlds,
                const float* __restrict__ M, const ushort4* __restrict__ mass_words,
                const ushort4* __restrict__ global_quads, float4* __restrict__ H) {
    extern __shared__ WorldShared block_shared[];
    // This shuffle shows the compiler that all lanes agree on the warp, so it need not guard votes for divergence.
    const unsigned warp = __shfl_sync(FULL_MASK, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const unsigned world = blockIdx.x * WORLDS + warp;
    if (world >= worlds) return;
    Triangle& triangle = block_shared[warp].triangle;
    ActiveRows& rows = block_shared[warp].rows;
    const unsigned begin = world * NJMAX, end = begin + nefc[world];  // The world's rows, counted over all worlds.
    Patch patches[LANE_PATCHES];
    for (int p = 0; p < LANE_PATCHES; p++) patches[p] = patch_table[32 * p + lane];

    // The weights are loaded one turn of the loop ahead, so that the warp never waits for them alone.
    float row_D;
    int row_state;
    const auto load_weight = [&](unsigned row) {
        row_D = row < end ? D[row] : 0;
        row_state = row < end ? state[row] : 0;
    };
    load_weight(begin + lane);

    triangle.load_mass(M + world * NM, mass_words, lane);
    float4 sums[LANE_PATCHES][4] = {};
    for_each_quad(sums, patches, triangle, [](float4& sum, float4& quad) { sum = quad; });
#pragma unroll 1
    for (unsigned first_row = begin; first_row < end; first_row += 32) {
        const unsigned count = rows.fetch(J + (size_t)first_row * ROW_QUADS, row_state == QUADRATIC ? row_D : 0, lane);
        load_weight(first_row + 32 + lane);
        wait_for_copies();
        __syncwarp();
        for (int p = 0; p < LANE_PATCHES; p++) add_rows(sums[p], patches[p], rows, count);
        __syncwarp();
    }

    // Add up the parts of the warp. If there are several, a lane has only one patch.
    for (int offset = 16; offset >= 32 / SPLITS; offset /= 2) {
        const auto other = [=](float value) { return __shfl_xor_sync(FULL_MASK, value, offset); };
        for (float4& sum : sums[0]) add_scaled(sum, 1, {other(sum.x), other(sum.y), other(sum.z), other(sum.w)});
    }
    for_each_quad(sums, patches, triangle, [](float4& sum, float4& quad) { quad = sum; });
    __syncwarp();
    triangle.store(H + (size_t)world * (PITCH * ROW_QUADS), global_quads, lane);
}
