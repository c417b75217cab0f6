// One world's upper triangle of H in shared memory, for a team of TEAM warps. triangle.py lays it out.
#pragma once

constexpr unsigned ALL = 0xffffffff;
constexpr int QUADRATIC = 1;
constexpr unsigned THREADS = 32 * TEAM;

// A team of several warps is the whole block.
__device__ void meet()
{
    if (TEAM == 1)
        __syncwarp();
    else
        __syncthreads();
}

// Calls `visit(n, table[n])` for this thread's share of a table, which is dealt out so that one load fetches four.
template <unsigned Size, class Visit> __device__ void for_each_dealt(const ushort4* table, unsigned thread, Visit visit)
{
#pragma unroll
    for (unsigned first = 0; first < Size; first += 4 * THREADS) {
        const ushort4 four = table[first / 4 + thread];
        const unsigned values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (unsigned k = 0; k < 4; k++) {
            const unsigned n = first + k * THREADS;
            if (n + THREADS <= Size || n + thread < Size) visit(n + thread, values[k]);
        }
    }
}

struct Triangle {
    float4 quads[QUADS];

    __device__ float& word(unsigned at) { return ((float*)quads)[at]; }

    __device__ void start_from(const float* M, const ushort4* mass_at, unsigned thread)
    {
#pragma unroll
        for (unsigned n = 0; n < QUADS; n += THREADS)
            if (n + THREADS <= QUADS || n + thread < QUADS) quads[n + thread] = {};
        meet();
        for_each_dealt<NM>(mass_at, thread, [&](unsigned entry, unsigned at) { word(at) = M[entry]; });
        meet();
    }

    __device__ void write_to(float4* H, const ushort4* quad_at, unsigned thread) const
    {
        for_each_dealt<QUADS>(quad_at, thread, [&](unsigned quad, unsigned at) { H[at] = quads[quad]; });
    }
};
