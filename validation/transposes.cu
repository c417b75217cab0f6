// Transposes of an n by n matrix of 16-bit elements, written from the description of a published study.
#define KERNEL(name) extern "C" __global__ void name(const short* x, short* out, long long n)

__device__ __forceinline__ long long position() { return (long long)blockIdx.x * blockDim.x + threadIdx.x; }

KERNEL(copy) {
    if (long long at = position(); at < n * n) out[at / n * n + at % n] = x[at / n * n + at % n];
}

KERNEL(row) {
    if (long long at = position(); at < n * n) out[at % n * n + at / n] = x[at];
}

KERNEL(col) {
    if (long long at = position(); at < n * n) out[at] = x[at % n * n + at / n];
}

KERNEL(col_x4) {
#pragma unroll
    for (int k = 0; k < 4; k++)
        if (long long at = 4 * position() + k; at < n * n) out[at] = x[at % n * n + at / n];
}

KERNEL(tile16) {
    __shared__ short tile[16][16];
    long long left = 16ll * blockIdx.x, top = 16ll * blockIdx.y, i = threadIdx.x, j = threadIdx.y;
    if (top + j < n && left + i < n) tile[j][i] = x[(top + j) * n + left + i];
    __syncthreads();
    if (left + j < n && top + i < n) out[(left + j) * n + top + i] = tile[i][j];
}
