// A warp per world builds the lower triangle in shared memory, and writes it once, 16 bytes to a lane.
// Groups are taken one after another, so no two lanes ever add to one entry at once.
constexpr unsigned ALL = 0xffffffff;
constexpr int QUADRATIC = 1;
constexpr unsigned ROW_QUADS = (NV + 3) / 4;

// The quads before row i, with every row padded to whole quads.
__device__ constexpr unsigned quads_before(unsigned i) { return (i / 4 + 1) * (2 * (i / 4) + i % 4); }
constexpr unsigned QUADS = quads_before(NV);

// A column of four rows of a group: its entries, those times D, and its offsets in bytes as a row and a column of H.
struct Column {
    float4 plain, weighted;
    unsigned as_row, as_column;
};

struct Stage {
    float4 triangle[QUADS];
    Column columns[NV];
    float weights[NJMAX];
};
static_assert(sizeof(Stage) <= STAGE_BYTES);

// The largest i with i (i + 1) / 2 <= n. The root stays well clear of whole numbers for any NV that fits.
__device__ unsigned triangular_root(unsigned n)
{
    float root;
    asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(2.0f * n + 1));
    return root - 0.5f;
}

__device__ void add_rows(Stage& stage, const int* colind, const float* J, unsigned count, const float* D, int rows)
{
    const unsigned lane = threadIdx.x;
    const float4 d = {D[0], rows > 1 ? D[1] : 0, rows > 2 ? D[2] : 0, rows > 3 ? D[3] : 0};
#pragma unroll 1
    for (unsigned c = lane; c < count; c += 32) {
        const float4 v = {d.x ? J[c] : 0, d.y ? J[c + count] : 0, d.z ? J[c + 2 * count] : 0, d.w ? J[c + 3 * count] : 0};
        const unsigned dof = colind[c];
        stage.columns[c] = {v, {d.x * v.x, d.y * v.y, d.z * v.z, d.w * v.w}, 16 * quads_before(dof), 4 * dof};
    }
    __syncwarp();
#pragma unroll 1
    for (unsigned pair = lane; pair < count * (count + 1) / 2; pair += 32) {
        const unsigned i = triangular_root(pair);
        const Column &p = stage.columns[i], &q = stage.columns[pair - i * (i + 1) / 2];
        const float4 a = p.weighted, b = q.plain;
        *(float*)((char*)stage.triangle + p.as_row + q.as_column) += a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
    }
    __syncwarp();
}

extern "C" __global__ void __launch_bounds__(32) stage_triangle(
    const unsigned short* __restrict__ mass_at, const int* __restrict__ done, const int* __restrict__ nefc,
    const int* __restrict__ ngroup, const int* __restrict__ group_start, const int* __restrict__ rownnz,
    const int* __restrict__ rowadr, const int* __restrict__ colind, const float* __restrict__ J,
    const float* __restrict__ D, const int* __restrict__ state, const float* __restrict__ M, unsigned nnz,
    float4* __restrict__ H)
{
    extern __shared__ float4 memory[];
    Stage& stage = *(Stage*)memory;
    const unsigned world = blockIdx.x, lane = threadIdx.x, row0 = world * NJMAX;
    if (done && done[world]) return;
    const int rows = nefc[world], groups = ngroup[world];

#pragma unroll
    for (unsigned n = 0; n < QUADS; n += 32)
        if (n + 32 <= QUADS || n + lane < QUADS) stage.triangle[n + lane] = {};
#pragma unroll 1
    for (int row = lane; row < rows; row += 32) stage.weights[row] = state[row0 + row] == QUADRATIC ? D[row0 + row] : 0;
    __syncwarp();
    M += world * NM + lane, mass_at += lane;
#pragma unroll
    for (unsigned n = 0; n < NM; n += 32)
        if (n + 32 <= NM || n + lane < NM) ((float*)stage.triangle)[mass_at[n]] = M[n];

    for (int base = 0; base < groups; base += 32) {
        // A lane per group finds out whether it has an active row, and only those that do are visited.
        const int group = base + lane;
        int first = 0, end = 0, count = 0, start = 0;
        bool active = false;
        if (group < groups) {
            first = group_start[row0 + group];
            end = group + 1 < groups ? group_start[row0 + group + 1] : rows;
#pragma unroll 1
            for (int row = first; row < end; row++) active |= stage.weights[row] != 0;
        }
        if (active) count = rownnz[row0 + first], start = rowadr[row0 + first];
        for (unsigned left = __ballot_sync(ALL, active); left; left &= left - 1) {
            const int source = __ffs(left) - 1, stop = __shfl_sync(ALL, end, source);
            const unsigned columns = __shfl_sync(ALL, count, source);
            unsigned at = world * nnz + __shfl_sync(ALL, start, source);
#pragma unroll 1
            for (int row = __shfl_sync(ALL, first, source); row < stop; row += 4, at += 4 * columns)
                add_rows(stage, colind + at, J + at, columns, stage.weights + row, stop - row);
        }
    }
    __syncwarp();

    // Rows 4 b to 4 b + 3 have b + 1 quads each, and 2 b (b + 1) quads lie before them.
    H += (size_t)world * (NV * ROW_QUADS);
#pragma unroll 4
    for (unsigned n = 0; n < QUADS; n += 32) {
        const unsigned quad = n + lane;
        if (quad >= QUADS) break;
        const unsigned band = triangular_root(quad / 4), within = quad - 2 * band * (band + 1), width = band + 1;
        const unsigned row = (within >= width) + (within >= 2 * width) + (within >= 3 * width);
        H[(4 * band + row) * ROW_QUADS + within - row * width] = stage.triangle[quad];
    }
}
