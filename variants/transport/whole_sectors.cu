// The covariance transport of structured.h on the family's own arrays, a tile at a time (see tile.h).
// It reads only the arrays that `structured` uses, and leaves out the row of T for time.
#include "tile.h"

using namespace transport;

constexpr unsigned TIME_ROW_QUADS = 0b11000000;  // Row 3 of T is its quads 6 and 7, which are one sector.

extern "C" __global__ void __launch_bounds__(TILE_TRACKS)
    whole_sectors(unsigned tracks, const int* __restrict__ dep_frame, const int* __restrict__ dst_frame,
                  const float* __restrict__ bound_in, const float* __restrict__ cov_in,
                  const float* __restrict__ transport_jacobian, const float* __restrict__ free_dst,
                  const float* __restrict__ dtds, const float* __restrict__ dqopds,
                  const float* __restrict__ dep_rotation, const float* __restrict__ dep_radius,
                  const float* __restrict__ dst_rotation, const float* __restrict__ dst_translation,
                  float* __restrict__ full_jacobian, float* __restrict__ cov_out) {
    __shared__ struct {
        Staged<64> transport_jacobian;
        Staged<36> cov_in;
        Staged<9> dep_rotation, dst_rotation;
        Staged<8> free_dst;
        Staged<6> bound_in;
        Staged<3> dst_translation, dtds;
    } shared;
    const Tile tile = block_tile(tracks);
    shared.transport_jacobian.fetch(transport_jacobian, tile, TIME_ROW_QUADS);
    shared.cov_in.fetch(cov_in, tile);
    shared.dep_rotation.fetch(dep_rotation, tile);
    shared.dst_rotation.fetch(dst_rotation, tile);
    shared.free_dst.fetch(free_dst, tile);
    shared.bound_in.fetch(bound_in, tile);
    shared.dst_translation.fetch(dst_translation, tile);
    shared.dtds.fetch(dtds, tile);

    // Arrays with one value per track are coalesced as they are.
    const size_t own = tile.first + tile.own;
    TileTrack track = {};
    track.departure.frame = dep_frame[own];
    track.destination.frame = dst_frame[own];
    track.departure.radius = {dep_radius[own]};
    track.dqopds = {dqopds[own]};
    wait_for_copies();
    __syncwarp();

    track.transport_jacobian = shared.transport_jacobian.values(tile);
    track.cov_in = shared.cov_in.values(tile);
    track.departure.rotation = shared.dep_rotation.values(tile);
    track.destination.rotation = shared.dst_rotation.values(tile);
    track.free_dst = shared.free_dst.values(tile);
    track.bound_in = shared.bound_in.values(tile);
    track.destination.translation = shared.dst_translation.values(tile);
    track.dtds = shared.dtds.values(tile);
    track.full_jacobian = {full_jacobian, shared.transport_jacobian.quads, tile};
    track.cov_out = {cov_out, shared.transport_jacobian.quads, tile};
    transport_structured(track);
}
