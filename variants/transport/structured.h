// No matrix but J is formed. Time passes through untouched, the path correction has rank one, and C is symmetric.
// Row 4 of J is computed, not taken to be that of the identity, which it is not when the track loses energy.
#include "frames.h"

template <class T> TRANSPORT_FN T five_terms(const float* a, const T* b)
{
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3] + a[4] * b[4];
}

template <class Track> TRANSPORT_FN void transport_structured(const Track& track)
{
    using namespace transport;
    const Start start(track);
    const Stop stop(track);
    const Surface from = track.departure.surface(), to = track.destination.surface();
    Leaving leaving;
    Local local;
    Path path;
    by_frame(track.departure.frame, [&](auto frame) TRANSPORT_INLINE { leaving = frame.leaving(from, start); });
    by_frame(track.destination.frame, [&](auto frame) TRANSPORT_INLINE {
        local = frame.local(to, stop);
        path = frame.path(to, stop);
    });

    // The first four columns of G, and then of T G, go together. The fifth is T's last, and time stays apart.
    const Vec *by_local = leaving.by_local, *by_angle = leaving.by_angle;
    Quad G[6];
    UNROLLED(k, 3) {
        G[k] = Quad{by_local[0][k], by_local[1][k], by_angle[0][k], by_angle[1][k]};
        G[3 + k] = Quad{0, 0, start.turn[0][k], start.turn[1][k]};
    }
    Quad first[6];
    float fifth[6];
    UNROLLED(i, 6) {
        const int row = 8 * (i < 3 ? i : i + 1);
        first[i] = dot(track.transport.vec(row), G) + dot(track.transport.vec(row + 4), G + 3);
        fifth[i] = track.transport[row + 7];
    }

    Vec phi, theta;
    stop.angles(phi, theta);
    const auto arrive = [&](auto* moved, auto* bound) TRANSPORT_INLINE {
        const auto further = dot(path.by_position, moved) + dot(path.by_direction, moved + 3);
        UNROLLED(k, 3) {
            moved[k] = moved[k] + stop.direction[k] * further;
            moved[3 + k] = moved[3 + k] + stop.bending[k] * further;
        }
        UNROLLED(k, 2) bound[k] = dot(local.by_position[k], moved);
        bound[2] = dot(phi, moved + 3);
        bound[3] = dot(theta, moved + 3);
        bound[4] = stop.loss * further;
    };
    Quad left[5];
    float right[5];
    arrive(first, left);
    arrive(fifth, right);
    right[4] += track.transport[63];
    Matrix<6, 6> J = {};
    UNROLLED(i, 5) {
        UNROLLED(j, 4) J.at[i][j] = left[i][j];
        J.at[i][4] = right[i];
    }
    J.at[5][5] = 1;

    // One triangle of the result is mirrored, so a GPU drops the lanes of a Quad that lie outside it.
    Matrix<6, 6> C, result;
    UNROLLED(i, 6) UNROLLED(j, i + 1) C.at[i][j] = C.at[j][i] = track.covariance[6 * i + j];
    Quad column[5], product[6];
    float last[6];
    UNROLLED(k, 5) column[k] = Quad{J.at[0][k], J.at[1][k], J.at[2][k], J.at[3][k]};
    UNROLLED(j, 6) {  // Column j of J C.
        product[j] = five_terms(C.at[j], column);
        last[j] = five_terms(C.at[j], J.at[4]);
    }
    UNROLLED(j, 5) {
        const Quad upper = five_terms(J.at[j], product);
        UNROLLED(i, j < 4 ? j + 1 : 4) result.at[i][j] = result.at[j][i] = upper[i];
        result.at[j][5] = result.at[5][j] = j < 4 ? product[5][j] : last[5];
    }
    result.at[4][4] = five_terms(J.at[4], last);
    result.at[5][5] = C.at[5][5];
    track.jacobian_out.store(J);
    track.covariance_out.store(result);
}
