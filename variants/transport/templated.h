// The whole engine inside the switch on the destination: every branch has its own copy of the three products.
#include "dense.h"

template <class Track> TRANSPORT_FN void transport_templated(const Track& track)
{
    using namespace transport;
    const Matrix<8, 6> G = bound_to_free(track);
    Matrix<6, 6> J;
    by_shape(track.destination.shape, [&](auto frame) TRANSPORT_INLINE {
        const Surface surface = track.destination.surface();
        const Stop stop(track);
        J = full_jacobian(stop, frame.local(surface, stop), frame.path(surface, stop), track.transport.template matrix<8>(), G);
    });
    deliver(track, J);
}
