// What the lanes of a warp do together: sums, and asynchronous copies to shared memory.
// In this folder's headers, all 32 lanes must call a function that shuffles, votes or uses shared memory.
#pragma once

constexpr unsigned FULL_MASK = 0xffffffff;

__device__ inline int lane_id() { return threadIdx.x % 32; }

// Returns the lane's number in a way that the compiler cannot see through. It would otherwise move dozens of
// comparisons and addresses out of the solver's loop, and then run out of registers.
__device__ inline int opaque_lane_id() {
    int lane = lane_id();
    asm volatile("" : "+r"(lane));
    return lane;
}

// Returns to lane n the warp's sum of `values[n]`. The other lanes get one of those sums too.
// In each round a lane hands half of its values to another, so N sums take about N + 3 shuffles instead of 5 N.
template <int N, int DISTANCE = 1> __device__ float sum_to_lanes(const float (&values)[N]) {
    if constexpr (DISTANCE == 32) {
        return values[0];
    } else {
        const bool keeps_odd = lane_id() & DISTANCE;
        float kept[(N + 1) / 2];
#pragma unroll
        for (int n = 0; n < N; n += 2) {
            const float even = values[n], odd = values[min(n + 1, N - 1)];
            kept[n / 2] = (keeps_odd ? odd : even) + __shfl_xor_sync(FULL_MASK, keeps_odd ? even : odd, DISTANCE);
        }
        return sum_to_lanes<(N + 1) / 2, 2 * DISTANCE>(kept);
    }
}

// Replaces each of the values by its sum over the warp. All lanes get the same bits.
template <int N> __device__ void sum_over_warp(float (&values)[N]) {
    const float sum = sum_to_lanes(values);
#pragma unroll
    for (int n = 0; n < N; n++) values[n] = __shfl_sync(FULL_MASK, sum, n);
}

// Starts to copy one float or float4 from global memory to `shared[index]`. Any subset of the lanes may call it.
// The index is separate so that a constant one becomes part of the instruction.
template <typename T> __device__ void start_copy(T* shared, int index, const T* global) {
    const unsigned address = (unsigned)__cvta_generic_to_shared(shared) + index * (unsigned)sizeof(T);
    if constexpr (sizeof(T) == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global) : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address), "l"(global) : "memory");
    }
}

// Waits until every lane can read what the warp has copied.
__device__ inline void finish_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
}

// These two are off by at most one unit in the last place, and take one instruction. Subnormal numbers count as zero.
__device__ inline float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ inline float fast_sqrt(float x) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
