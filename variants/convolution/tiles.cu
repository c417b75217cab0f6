// Each thread sums TILE_X by TILE_Y outputs, a block's width and height apart. With STAGED, the block first copies the
// patch that it needs into shared memory. All sizes are macros.
constexpr int BORDER = TAPS - 1, INPUT = SIZE + BORDER;
constexpr int WIDTH = BLOCK_X * TILE_X, HEIGHT = BLOCK_Y * TILE_Y;
constexpr bool FITS = SIZE % WIDTH == 0 && SIZE % HEIGHT == 0;
// With PADDED, the rows of a warp that spans several fall on different banks.
constexpr int PITCH = WIDTH + BORDER + (PADDED ? (32 - (WIDTH + BORDER - BLOCK_X) % 32) % 32 : 0);

__constant__ float weights[TAPS * TAPS];

__device__ __forceinline__ bool within(int y, int x, int size) { return FITS || (y < size && x < size); }

__device__ __forceinline__ float pixel(float* image, int y, int x) {
    return READ_ONLY ? __ldg(&image[y * INPUT + x]) : image[y * INPUT + x];
}

extern "C" __global__ void convolve(float* image, float* filtered) {
    const int top = blockIdx.y * HEIGHT, left = blockIdx.x * WIDTH, y = threadIdx.y, x = threadIdx.x;
#if STAGED
    __shared__ float patch[HEIGHT + BORDER][PITCH];
#pragma unroll
    for (int row = y; row < HEIGHT + BORDER; row += BLOCK_Y)
#pragma unroll
        for (int column = x; column < WIDTH + BORDER; column += BLOCK_X)
            if (within(top + row, left + column, INPUT)) patch[row][column] = pixel(image, top + row, left + column);
    __syncthreads();
#endif
    float sums[TILE_Y][TILE_X] = {};
#pragma unroll
    for (int down = 0; down < TAPS; down++)
#pragma unroll
        for (int across = 0; across < TAPS; across++)
#pragma unroll
            for (int j = 0; j < TILE_Y; j++)
#pragma unroll
                for (int i = 0; i < TILE_X; i++) {
                    int row = y + j * BLOCK_Y + down, column = x + i * BLOCK_X + across;
#if STAGED
                    sums[j][i] += patch[row][column] * weights[down * TAPS + across];
#else
                    if (within(top + row, left + column, INPUT))
                        sums[j][i] += pixel(image, top + row, left + column) * weights[down * TAPS + across];
#endif
                }
#pragma unroll
    for (int j = 0; j < TILE_Y; j++)
#pragma unroll
        for (int i = 0; i < TILE_X; i++) {
            int row = top + y + j * BLOCK_Y, column = left + x + i * BLOCK_X;
            if (within(row, column, SIZE)) filtered[row * SIZE + column] = sums[j][i];
        }
}
