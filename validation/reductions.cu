// Sums, written from the descriptions of two published studies.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cub/block/block_reduce.cuh>

using T = ELEMENT;
constexpr int BLOCK = THREADS;

#define KERNEL(name) extern "C" __global__ void name(const T* __restrict__ x, T* __restrict__ out, int n)

__device__ __forceinline__ int position() { return blockIdx.x * BLOCK + threadIdx.x; }
__device__ __forceinline__ T element(const T* x, int at, int n) { return at < n ? x[at] : T(0); }

// Halves the block's values until `left` remain. With a width known only at run time, the loop stays a loop.
__device__ __forceinline__ void halve(T* sums, T own, int width, int left) {
    sums[threadIdx.x] = own;
    __syncthreads();
    for (int step = width / 2; step >= left; step >>= 1) {
        if (threadIdx.x < step) sums[threadIdx.x] += sums[threadIdx.x + step];
        __syncthreads();
    }
}

__device__ __forceinline__ T summed_with_warp_syncs(T own) {
    __shared__ T sums[BLOCK];
    halve(sums, own, BLOCK, 64);
#pragma unroll
    for (int step = 32; step; step >>= 1) {
        if (threadIdx.x < step) sums[threadIdx.x] += sums[threadIdx.x + step];
        __syncwarp();
    }
    return threadIdx.x ? T(0) : sums[0];
}

__device__ __forceinline__ T strided(const T* x, int n) {
    T own = 0;
    for (int at = position(); at < n; at += gridDim.x * BLOCK) own += x[at];
    return own;
}

__device__ __forceinline__ void add_once(T* out, T sum) {
    if (threadIdx.x == 0) atomicAdd(out, sum);
}

KERNEL(two_pass) {
    __shared__ T sums[BLOCK];
    halve(sums, strided(x, n), blockDim.x, 1);
    if (threadIdx.x == 0) out[blockIdx.x] = sums[0];
}

KERNEL(two_pass_warp) {
    T sum = summed_with_warp_syncs(strided(x, n));
    if (threadIdx.x == 0) out[blockIdx.x] = sum;
}

KERNEL(atomic) { add_once(out, summed_with_warp_syncs(element(x, position(), n))); }

KERNEL(batch12) {
    T own = 0;
#pragma unroll
    for (int k = 0; k < 12; k++) own += element(x, 12 * position() + k, n);
    add_once(out, summed_with_warp_syncs(own));
}

KERNEL(batch12_vec) {
    struct __align__(16) Four {
        T a, b, c, d;
    };
    T own = 0;
#pragma unroll
    for (int k = 0; k < 3; k++)
        if (int at = 3 * position() + k; at < n / 4) {
            Four four = reinterpret_cast<const Four*>(x)[at];
            own += four.a + four.b + four.c + four.d;
        }
    add_once(out, summed_with_warp_syncs(own));
}

KERNEL(atomic_global) {
    if (position() < n) atomicAdd(out, x[position()]);
}

KERNEL(atomic_shared) {
    __shared__ T sum;
    if (threadIdx.x == 0) sum = 0;
    __syncthreads();
    if (position() < n) atomicAdd(&sum, x[position()]);
    __syncthreads();
    if (threadIdx.x == 0) atomicAdd(out, sum);
}

KERNEL(tree) {
    __shared__ T sums[BLOCK];
    halve(sums, element(x, position(), n), blockDim.x, 1);
    if (threadIdx.x == 0) atomicAdd(out, sums[0]);
}

KERNEL(tree_shuffle) {
    __shared__ T sums[BLOCK];
    halve(sums, element(x, position(), n), blockDim.x, 32);
    if (threadIdx.x >= 32) return;
    T sum = sums[threadIdx.x];
    for (int step = 16; step; step >>= 1) sum += __shfl_down_sync(~0u, sum, step);
    add_once(out, sum);
}

// As published, it counts on a warp's lanes moving together, which the lab reports as a race.
KERNEL(tree_volatile) {
    __shared__ T sums[BLOCK];
    halve(sums, element(x, position(), n), blockDim.x, 64);
    if (threadIdx.x >= 32) return;
    volatile T* shared = sums;
#pragma unroll
    for (int step = 32; step; step >>= 1) shared[threadIdx.x] += shared[threadIdx.x + step];
    if (threadIdx.x == 0) atomicAdd(out, shared[0]);
}

__device__ __forceinline__ void finish_in_a_group(T own, T* out) {
    namespace groups = cooperative_groups;
    __shared__ T sums[BLOCK];
    halve(sums, own, blockDim.x, 64);
    auto warp = groups::tiled_partition<32>(groups::this_thread_block());
    if (threadIdx.x < 32) add_once(out, groups::reduce(warp, sums[threadIdx.x] + sums[threadIdx.x + 32], groups::plus<T>()));
}

KERNEL(tree_cg) { finish_in_a_group(element(x, position(), n), out); }

KERNEL(tree_cg_x2) { finish_in_a_group(position() < n / 2 ? x[position()] + x[position() + n / 2] : T(0), out); }

KERNEL(cub_block) {
    using Reduce = cub::BlockReduce<T, BLOCK>;
    __shared__ typename Reduce::TempStorage storage;
    add_once(out, Reduce(storage).Sum(element(x, position(), n)));
}
