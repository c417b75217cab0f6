// `structured` on the same arrays. A track's matrices are read 16 bytes at a time, and a warp's results pass through
// shared memory, so that neighbouring lanes write neighbouring bytes. The host gains nothing from either.
#include "structured.h"

#ifdef __CUDA_ARCH__
namespace transport {

// A field of a multiple of four entries. The compiler keeps one load of each four that are used.
struct ReadInFours {
    const float* first;

    TRANSPORT_FN float operator[](int k) const
    {
        const float4 four = __ldg((const float4*)first + k / 4);
        const float entries[] = {four.x, four.y, four.z, four.w};
        return entries[k % 4];
    }
    TRANSPORT_FN Vec vec(int k) const { return {(*this)[k], (*this)[k + 1], (*this)[k + 2]}; }
};

// The 6 x 6 results of a warp's first `lanes` lanes, which lie side by side in memory.
struct WrittenTogether {
    static constexpr int QUADS = 9;
    float* first;
    unsigned lanes;

    TRANSPORT_FN void store(const Matrix<6, 6>& m) const
    {
        extern __shared__ float4 results[];
        const unsigned lane = threadIdx.x % 32, present = 0xffffffff >> (32 - lanes);
        const auto entry = [&](int k) { return m.at[k / 6][k % 6]; };
        UNROLLED(k, QUADS) {
            results[QUADS * threadIdx.x + k] = {entry(4 * k), entry(4 * k + 1), entry(4 * k + 2), entry(4 * k + 3)};
        }
        __syncwarp(present);
        const float4* from = results + QUADS * (threadIdx.x - lane);
        float4* to = (float4*)first - QUADS * lane;
        UNROLLED(k, QUADS) to[k * lanes + lane] = from[k * lanes + lane];
        __syncwarp(present);
    }
};

// The last warp of a block or of the batch may be short.
TRANSPORT_FN unsigned lanes_with_tracks(unsigned tracks)
{
    const unsigned in_block = min(blockDim.x, tracks - blockIdx.x * blockDim.x);
    return min(32u, in_block - threadIdx.x / 32 * 32);
}

struct WideTrack : Track<false> {
    ReadInFours covariance, transport, free;
    WrittenTogether jacobian_out, covariance_out;

    TRANSPORT_FN explicit WideTrack(const Track<false>& track)
        : Track<false>(track),
          covariance{track.covariance.first},
          transport{track.transport.first},
          free{track.free.first},
          jacobian_out{track.jacobian_out.first, lanes_with_tracks(track.count)},
          covariance_out{track.covariance_out.first, lanes_with_tracks(track.count)}
    {
    }
};

}  // namespace transport
#endif

TRANSPORT_FN void transport_whole_sectors(const transport::Track<false>& track)
{
#ifdef __CUDA_ARCH__
    transport_structured(transport::WideTrack(track));
#else
    transport_structured(track);
#endif
}
