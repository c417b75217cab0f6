// The covariance transport of structured.h, a tile at a time (see tile.h), from one record per track.
// A record has only the floats that `structured` uses. tiles.py packs it, in the order in which it is unpacked here.
#include "tile.h"

using namespace transport;

constexpr int RECORD_FLOATS = 100;

// Sets the track's float inputs from its record. Those that the record lacks are left alone.
TRANSPORT_FN void unpack(const Values<RECORD_FLOATS>& record, TileTrack& track) {
    int next = 0;
    UNROLLED(k, 4) track.bound_in.at[k] = record[next++];
    UNROLLED(i, 6) UNROLLED(j, i + 1) track.cov_in.at[6 * i + j] = record[next++];
    UNROLLED(i, 7) UNROLLED(j, 8) {
        if (i != 3 && j != 3) track.transport_jacobian.at[8 * i + j] = record[next++];
    }
    track.transport_jacobian.at[63] = record[next++];
    UNROLLED(k, 7) {
        if (k != 3) track.free_dst.at[k] = record[next++];
    }
    UNROLLED(k, 3) track.dtds.at[k] = record[next++];
    track.dqopds.at[0] = record[next++];
    UNROLLED(k, 9) track.departure.rotation.at[k] = record[next++];
    track.departure.radius.at[0] = record[next++];
    UNROLLED(k, 9) track.destination.rotation.at[k] = record[next++];
    UNROLLED(k, 3) track.destination.translation.at[k] = record[next++];
}

extern "C" __global__ void __launch_bounds__(TILE_TRACKS)
    packed(unsigned tracks, const int* __restrict__ dep_frame, const int* __restrict__ dst_frame,
           const float* __restrict__ records, float* __restrict__ full_jacobian, float* __restrict__ cov_out) {
    __shared__ Staged<RECORD_FLOATS> shared;
    const Tile tile = block_tile(tracks);
    shared.fetch(records, tile);
    TileTrack track = {};
    track.departure.frame = dep_frame[tile.first + tile.own];
    track.destination.frame = dst_frame[tile.first + tile.own];
    wait_for_copies();
    __syncwarp();

    unpack(shared.values(tile), track);
    track.full_jacobian = {full_jacobian, shared.quads, tile};
    track.cov_out = {cov_out, shared.quads, tile};
    transport_structured(track);
}
