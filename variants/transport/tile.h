// Moves a tile of 32 tracks between global memory and registers, for whole_sectors.cu and packed.cu.
//
// A block is one warp, and a lane computes one track. With the track index first, a tile is one contiguous range of
// each array. So the warp copies that range to or from shared memory in whole sectors, and a lane finds its track
// there.
#pragma once
#include "../async_copy.h"
#include "structured.h"

namespace transport {

constexpr unsigned TILE_TRACKS = 32;

// The tracks of this block.
struct Tile {
    size_t first;
    unsigned count;  // The last tile may be short.
    unsigned own;    // This lane's track within the tile. Spare lanes repeat the last one.
};

// Returns this block's tile of a batch.
TRANSPORT_FN Tile block_tile(unsigned tracks) {
    const unsigned first = blockIdx.x * TILE_TRACKS;
    const unsigned count = min(tracks - first, TILE_TRACKS);
    __builtin_assume(threadIdx.x < TILE_TRACKS);
    return {first, count, min(threadIdx.x, count - 1)};
}

// One track's `Size` floats of an array, in registers. It stands in for an input `Field`.
template <int Size> struct Values {
    float at[Size];

    __device__ float operator[](int k) const { return at[k]; }
    __device__ Vec vec(int k, int step = 1) const { return {at[k], at[k + step], at[k + 2 * step]}; }
};

// A tile's part of an array with `Size` floats per track, in shared memory. A "quad" is one float4.
template <int Size> struct Staged {
    static constexpr unsigned QUADS = TILE_TRACKS * Size / 4;
    // If each track has an even number of quads, one more after each keeps the lanes' loads in different banks.
    static constexpr bool IS_PADDED = Size % 8 == 0;
    float4 quads[QUADS + IS_PADDED * TILE_TRACKS];

    // Starts the warp's copy from `array`. Bit k of `unused_quads` leaves out quad k of each track.
    __device__ void fetch(const float* array, const Tile& tile, unsigned unused_quads = 0) {
        const float4* source = (const float4*)(array + tile.first * Size);
        const auto copy = [&](unsigned n, unsigned bytes) {
            const bool is_unused = unused_quads >> (4 * n % Size / 4) & 1;
            if (!is_unused) start_copy(quads + n + (IS_PADDED ? 4 * n / Size : 0), source + n, bytes);
        };
        if (tile.count == TILE_TRACKS) {
            UNROLLED(k, QUADS / 32) copy(32 * k + threadIdx.x, 16);
            if (threadIdx.x < QUADS % 32) copy(QUADS / 32 * 32 + threadIdx.x, 16);
            return;
        }
        const unsigned bytes = 4 * Size * tile.count;  // The array may end within a quad.
#pragma unroll 1
        for (unsigned n = threadIdx.x; 16 * n < bytes; n += 32) copy(n, min(bytes - 16 * n, 16u));
    }

    // Returns this lane's track. The compiler drops the loads of values that are never used.
    __device__ Values<Size> values(const Tile& tile) const {
        Values<Size> track;
        if constexpr (Size % 4) {
            UNROLLED(k, Size) track.at[k] = ((const float*)quads)[tile.own * Size + k];
        } else {
            UNROLLED(k, Size / 4) {
                const float4 quad = quads[tile.own * (Size / 4 + IS_PADDED) + k];
                const float elements[] = {quad.x, quad.y, quad.z, quad.w};
                UNROLLED(i, 4) track.at[4 * k + i] = elements[i];
            }
        }
        return track;
    }
};

// Stands in for a 6 x 6 output `Field`. All lanes of the warp must call `store` together.
struct TileOutput {
    static constexpr unsigned QUADS = 9;  // Per matrix.
    float* array;
    float4* shared;  // Room for the tile's matrices. It may hold inputs, once every lane has read its own.
    Tile tile;

    __device__ void store(const Matrix<6, 6>& m) const {
        const auto entry = [&](int k) { return m.at[k / 6][k % 6]; };
        __syncwarp();
        UNROLLED(k, QUADS) {
            shared[QUADS * threadIdx.x + k] = {entry(4 * k), entry(4 * k + 1), entry(4 * k + 2), entry(4 * k + 3)};
        }
        __syncwarp();
        float4* destination = (float4*)array + QUADS * tile.first;
        UNROLLED(k, QUADS) {
            const unsigned n = 32 * k + threadIdx.x;
            if (n < QUADS * tile.count) destination[n] = shared[n];
        }
    }
};

// Stands in for a `SurfaceView`.
struct SurfaceValues {
    int frame;
    Values<9> rotation;
    Values<3> translation;
    Values<1> radius;

    __device__ Surface surface() const { return surface_from(*this); }
};

// Stands in for a `Track`.
struct TileTrack {
    SurfaceValues departure, destination;
    Values<6> bound_in;
    Values<36> cov_in;
    Values<64> transport_jacobian;
    Values<8> free_dst;
    Values<3> dtds;
    Values<1> dqopds;
    TileOutput full_jacobian, cov_out;
};

}  // namespace transport
