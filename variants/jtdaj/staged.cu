// A team of warps adds a world's groups to its triangle in shared memory. Each warp owns a band of the rows of H and
// takes the groups that reach it one after another, so no two lanes ever add to one entry at once.
#include "triangle.h"

constexpr unsigned BAND = (NV + TEAM - 1) / TEAM;

// Up to four rows of a group, with `count` columns, from entry `start` of J on. A row of weight zero is not read.
struct Rows {
    float weight[4];
    unsigned start, count;

    __device__ Rows of_lane(int lane) const
    {
        const auto take = [=](auto value) { return __shfl_sync(ALL, value, lane); };
        return {{take(weight[0]), take(weight[1]), take(weight[2]), take(weight[3])}, take(start), take(count)};
    }
    __device__ float entry(const float* J, unsigned row, unsigned column) const
    {
        return weight[row] ? J[start + row * count + column] : 0;
    }
};

// For small numbers. The half keeps the product clear of whole numbers.
__device__ unsigned quotient(unsigned n, unsigned by) { return __fdividef(n + 0.5f, by); }

// A lane keeps one column in registers, and pairs it with those that follow it, round the end, for half a turn. That
// meets each pair once. Where the columns are few, several lanes share one and take turns.
__device__ void add_rows(
    Triangle& triangle, const Rows& rows, const int* colind, const float* J, const int* row_at, unsigned band)
{
    const unsigned count = rows.count, pairs = count * (count + 1) / 2, sharing = max(quotient(32, count), 1u);
#pragma unroll 1
    for (unsigned slot = threadIdx.x % 32; slot < sharing * count; slot += 32) {
        const unsigned turn = quotient(slot, count), own = slot - turn * count, dof = colind[rows.start + own];
        float weighted[4];
        for (int k = 0; k < 4; k++) weighted[k] = rows.weight[k] * rows.entry(J, k, own);
#pragma unroll 1
        for (unsigned apart = turn; apart * count + own < pairs; apart += sharing) {
            const unsigned other = own + apart < count ? own + apart : own + apart - count;
            const unsigned other_dof = colind[rows.start + other], i = min(dof, other_dof), j = max(dof, other_dof);
            float sum = 0;
            for (int k = 0; k < 4; k++) sum += weighted[k] * rows.entry(J, k, other);
            if (TEAM == 1 || i - band < BAND) triangle.word(row_at[i] + j) += sum;
        }
    }
    __syncwarp();
}

// Each lane brings the rows of one group, or none.
__device__ void add_groups(
    Triangle& triangle, const Rows& rows, const int* colind, const float* J, const int* row_at, unsigned band)
{
    const bool has_several = rows.weight[1] || rows.weight[2] || rows.weight[3];
    bool waits = rows.count && (rows.weight[0] || has_several);
    const unsigned dof = waits ? colind[rows.start] : 0;
    if (TEAM > 1 && waits) waits = dof < band + BAND && colind[rows.start + rows.count - 1] >= band;

    // Limits and friction add to one diagonal entry each. The first on each dof go together.
    const bool is_single = waits && rows.count == 1 && !has_several;
    const unsigned rivals = __match_any_sync(ALL, is_single ? dof : NV);
    if (is_single && __ffs(rivals) - 1 == threadIdx.x % 32) {
        triangle.word(row_at[dof] + dof) += rows.weight[0] * J[rows.start] * J[rows.start];
        waits = false;
    }
    __syncwarp();
    for (unsigned left = __ballot_sync(ALL, waits); left; left &= left - 1)
        add_rows(triangle, rows.of_lane(__ffs(left) - 1), colind, J, row_at, band);
}

extern "C" __global__ void __launch_bounds__(WORLDS * THREADS) stage_triangle(
    const int* __restrict__ done, const int* __restrict__ nefc, const int* __restrict__ ngroup,
    const int* __restrict__ group_start, const int* __restrict__ rownnz, const int* __restrict__ rowadr,
    const int* __restrict__ colind, const float* __restrict__ J, const float* __restrict__ D,
    const int* __restrict__ state, const int* __restrict__ row_at, unsigned nnz, unsigned worlds,
    const float* __restrict__ M, const ushort4* __restrict__ mass_at, const ushort4* __restrict__ quad_at,
    float4* __restrict__ H)
{
    extern __shared__ Triangle triangles[];
    Triangle& triangle = triangles[threadIdx.x / THREADS];
    const unsigned world = blockIdx.x * WORLDS + threadIdx.x / THREADS, thread = threadIdx.x % THREADS;
    if (world >= worlds || (done && done[world])) return;
    const unsigned row_count = nefc[world], groups = ngroup[world], row0 = world * NJMAX;
    triangle.start_from(M + world * NM, mass_at, thread);

    for (unsigned base = 0; base < groups; base += 32) {
        const unsigned group = base + thread % 32;
        unsigned row = 0, end = 0;
        Rows rows = {};
        if (group < groups) {
            row = row0 + group_start[row0 + group];
            end = row0 + (group + 1 < groups ? group_start[row0 + group + 1] : row_count);
            rows.start = world * nnz + rowadr[row], rows.count = rownnz[row];
        }
        for (; __any_sync(ALL, row < end); row += 4, rows.start += 4 * rows.count) {
            for (int k = 0; k < 4; k++) {
                const float weight = row + k < end ? D[row + k] : 0;
                rows.weight[k] = row + k < end && state[row + k] == QUADRATIC ? weight : 0;
            }
            add_groups(triangle, rows, colind, J, row_at, thread / 32 * BAND);
        }
    }
    if (TEAM > 1) __syncthreads();
    triangle.write_to(H + (size_t)world * (PITCH * PITCH / 4), quad_at, thread);
}
