// Two small switches on the destination, and the three products once, where the warp has come together again.
#include "dense.h"

template <class Track> TRANSPORT_FN void transport_split(const Track& track)
{
    using namespace transport;
    const Matrix<8, 6> G = bound_to_free(track);
    const Stop stop(track);
    Local local;
    Path path;
    by_shape(track.destination.shape, [&](auto frame) TRANSPORT_INLINE { local = frame.local(track.destination.surface(), stop); });
    by_shape(track.destination.shape, [&](auto frame) TRANSPORT_INLINE { path = frame.path(track.destination.surface(), stop); });
    deliver(track, full_jacobian(stop, local, path, track.transport.template matrix<8>(), G));
}
