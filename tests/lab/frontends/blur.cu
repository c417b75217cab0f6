// A whole program, as its author would keep it. The tests launch its kernels without editing it.
#include <assert.h>
#include <cuda_runtime.h>
#include <stdio.h>
#include <cooperative_groups.h>
#include <vector>

#ifndef HALO
#define HALO 1
#endif

constexpr int TILE = 8;
__constant__ float taps[9];
__constant__ float offsets[2] = {0, 0};
__device__ unsigned blocks_done;

struct Image {
    int width, height;
    const float* pixels;
};

static __device__ float pixel(const Image& image, int x, int y) {
    return x < 0 || y < 0 || x >= image.width || y >= image.height ? 0.f : image.pixels[y * image.width + x];
}

__global__ void blur(Image image, float* out) {
    __shared__ float tile[TILE + 2][TILE + 2];
    assert(blockDim.x == TILE);
    const int left = blockIdx.x * TILE, top = blockIdx.y * TILE;
    for (int y = threadIdx.y; y < TILE + 2 * HALO; y += TILE)
        for (int x = threadIdx.x; x < TILE + 2; x += TILE) tile[y][x] = pixel(image, left + x - 1, top + y - 1);
    cooperative_groups::this_thread_block().sync();
    float sum = offsets[threadIdx.x % 2];
    for (int n = 0; n < 9; n++) sum += taps[n] * tile[threadIdx.y + n / 3][threadIdx.x + n % 3];
    const int x = left + threadIdx.x, y = top + threadIdx.y;
    if (x < image.width && y < image.height) out[y * image.width + x] = sum;
    if (threadIdx.x + threadIdx.y == 0) atomicAdd(&blocks_done, 1);
}

__global__ void report(unsigned* blocks) { *blocks = blocks_done; }

int main() {
    std::vector<float> weights(9, 1.f / 9);
    float *in, *out;
    cudaMalloc(&in, 4 * 64 * 64);
    cudaMalloc(&out, 4 * 64 * 64);
    cudaMemcpyToSymbol(taps, weights.data(), sizeof taps);
    blur<<<dim3(8, 8), dim3(TILE, TILE)>>>({64, 64, in}, out);
    printf("%s\n", cudaGetErrorString(cudaDeviceSynchronize()));
}
