// No matrix but J is formed. Time passes through untouched, the path correction has rank one, and C is symmetric.
// Row 4 of J is computed, not taken to be that of the identity, which it is not when the track loses energy.
#include "frames.h"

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

    // T G, for the position and the direction, by each parameter but the time.
    Vec moved[5], turned[5];
    UNROLLED(i, 6) {
        const int row = 8 * (i < 3 ? i : i + 1);
        const Vec by_position = track.transport.vec(row), by_direction = track.transport.vec(row + 4);
        Vec* into = i < 3 ? moved : turned;
        UNROLLED(k, 2) {
            into[k].c[i % 3] = dot(by_position, leaving.by_local[k]);
            into[2 + k].c[i % 3] = dot(by_position, leaving.by_angle[k]) + dot(by_direction, start.turn[k]);
        }
        into[4].c[i % 3] = track.transport[row + 7];
    }

    Vec phi, theta;
    stop.angles(phi, theta);
    Matrix<6, 6> J = {};
    UNROLLED(j, 5) {
        const float further = dot(path.by_position, moved[j]) + dot(path.by_direction, turned[j]);
        const Vec position = moved[j] + further * stop.direction, direction = turned[j] + further * stop.bending;
        UNROLLED(k, 2) J.at[k][j] = dot(local.by_position[k], position);
        J.at[2][j] = dot(phi, direction);
        J.at[3][j] = dot(theta, direction);
        J.at[4][j] = further * stop.loss;
    }
    J.at[4][4] += track.transport[63];
    J.at[5][5] = 1;

    Matrix<6, 6> C, result;
    UNROLLED(i, 6) UNROLLED(j, i + 1) C.at[i][j] = C.at[j][i] = track.covariance[6 * i + j];
    UNROLLED(i, 5) {
        float row[6];
        UNROLLED(j, 6) {
            row[j] = J.at[i][0] * C.at[0][j];
            UNROLLED(k, 4) row[j] += J.at[i][k + 1] * C.at[k + 1][j];
        }
        UNROLLED(j, i + 1) {
            float sum = row[0] * J.at[j][0];
            UNROLLED(k, 4) sum += row[k + 1] * J.at[j][k + 1];
            result.at[i][j] = result.at[j][i] = sum;
        }
        result.at[i][5] = result.at[5][i] = row[5];
    }
    result.at[5][5] = C.at[5][5];
    track.jacobian_out.store(J);
    track.covariance_out.store(result);
}
