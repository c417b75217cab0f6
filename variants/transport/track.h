// One track's view of the input and output arrays. Nothing is loaded until it is asked for.
#pragma once
#include "algebra.h"

namespace transport {

// A track's entries lie side by side or, with TrackLast, a whole batch apart.
template <bool TrackLast, int Size> struct Field {
    float* first;
    unsigned stride;

    template <class Array> TRANSPORT_FN Field(const Array& array, unsigned track)
        : first(array.data + (TrackLast ? track : (unsigned long long)track * Size)), stride(array.strides[1]) {}
    TRANSPORT_FN float& operator[](int k) const
    {
        return TrackLast ? *(float*)((char*)first + (unsigned long long)stride * k) : first[k];
    }
    TRANSPORT_FN Vec vec(int k, int step = 1) const { return {(*this)[k], (*this)[k + step], (*this)[k + 2 * step]}; }
    template <int N> TRANSPORT_FN Matrix<N, N> matrix() const
    {
        Matrix<N, N> m;
        UNROLLED(i, N) UNROLLED(j, N) m.at[i][j] = (*this)[N * i + j];
        return m;
    }
    template <int N> TRANSPORT_FN void store(const Matrix<N, N>& m) const
    {
        UNROLLED(i, N) UNROLLED(j, N) (*this)[N * i + j] = m.at[i][j];
    }
};

struct Surface {
    Vec u, v, w, origin;
    float radius;
};

template <bool TrackLast> struct End {
    const int &shape, &frame;
    Field<TrackLast, 9> rotation;
    Field<TrackLast, 3> translation;
    Field<TrackLast, 1> radius;

    template <class Arrays> TRANSPORT_FN End(const Arrays& a, unsigned i)
        : shape(a.shape.data[i]), frame(a.frame.data[i]), rotation(a.rotation, i), translation(a.translation, i),
          radius(a.radius, i) {}
    TRANSPORT_FN Surface surface() const
    {
        return {rotation.vec(0, 3), rotation.vec(1, 3), rotation.vec(2, 3), translation.vec(0), radius[0]};
    }
};

template <bool TrackLast> struct Track {
    End<TrackLast> departure, destination;
    Field<TrackLast, 6> bound;
    Field<TrackLast, 36> covariance, jacobian_out, covariance_out;
    Field<TrackLast, 64> transport;
    Field<TrackLast, 8> free;
    Field<TrackLast, 3> bending;
    Field<TrackLast, 1> loss;
    unsigned count;  // Of the tracks in the batch.

    template <class Arrays> TRANSPORT_FN Track(const Arrays& a, unsigned i)
        : departure(a.dep, i), destination(a.dst, i), bound(a.bound_in, i), covariance(a.cov_in, i),
          jacobian_out(a.full_jacobian, i), covariance_out(a.cov_out, i), transport(a.transport_jacobian, i),
          free(a.free_dst, i), bending(a.dtds, i), loss(a.dqopds, i), count(a.dqopds.shape[0]) {}
};

}  // namespace transport
