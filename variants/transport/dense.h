// The Jacobian as full matrices, J = F (I + P) T G, for `templated` and `split`.
#pragma once
#include "frames.h"

namespace transport {

// All of G is built inside one switch, both before and after the split.
template <class Track> TRANSPORT_FN Matrix<8, 6> bound_to_free(const Track& track)
{
    Matrix<8, 6> G = {};
    by_shape(track.departure.shape, [&](auto frame) TRANSPORT_INLINE {
        const Start start(track);
        const Leaving leaving = frame.leaving(track.departure.surface(), start);
        UNROLLED(k, 2) {
            G.set_column(0, k, leaving.by_local[k]);
            G.set_column(0, 2 + k, leaving.by_angle[k]);
            G.set_column(4, 2 + k, start.turn[k]);
        }
        G.at[3][5] = G.at[7][4] = 1;
    });
    return G;
}

TRANSPORT_FN Matrix<6, 6> full_jacobian(
    const Stop& stop, const Local& local, const Path& path, const Matrix<8, 8>& T, const Matrix<8, 6>& G)
{
    Vec phi, theta;
    stop.angles(phi, theta);
    Matrix<6, 8> F = {};
    UNROLLED(k, 2) F.set_row(k, 0, local.by_position[k]);
    F.set_row(2, 4, phi);
    F.set_row(3, 4, theta);
    F.at[4][7] = F.at[5][3] = 1;

    Matrix<8, 1> along = {};
    along.set_column(0, 0, stop.direction);
    along.set_column(4, 0, stop.bending);
    along.at[7][0] = stop.loss;
    Matrix<1, 8> further = {};
    further.set_row(0, 0, path.by_position);
    further.set_row(0, 4, path.by_direction);
    Matrix<8, 8> corrected = along * further;
    UNROLLED(k, 8) corrected.at[k][k] += 1;
    return F * (corrected * (T * G));
}

template <class Track> TRANSPORT_FN void deliver(const Track& track, const Matrix<6, 6>& J)
{
    track.covariance_out.store(J * track.covariance.template matrix<6>() * transposed(J));
    track.jacobian_out.store(J);
}

}  // namespace transport
