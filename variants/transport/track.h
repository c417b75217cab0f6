// One thread's view of its track in the arrays of `Tracks` (per_track.py). Nothing is loaded until it is used.
#pragma once
#include "algebra.h"

namespace transport {

// One track's `Size` floats of an array. They are adjacent, unless TrackLast lays memory out as [element][track].
template <bool TrackLast, int Size> struct Field {
    float* first;
    unsigned stride;  // In bytes.

    template <class Array>
    TRANSPORT_FN Field(const Array& array, unsigned track)
        : first(array.data + (TrackLast ? track : (unsigned long long)track * Size)), stride(array.strides[1]) {}

    TRANSPORT_FN float& operator[](int k) const {
        return TrackLast ? *(float*)((char*)first + (unsigned long long)stride * k) : first[k];
    }

    // Loads elements k, k + step and k + 2 * step.
    TRANSPORT_FN Vec vec(int k, int step = 1) const { return {(*this)[k], (*this)[k + step], (*this)[k + 2 * step]}; }

    // Loads the field as a row-major matrix.
    template <int N> TRANSPORT_FN Matrix<N, N> matrix() const {
        Matrix<N, N> m;
        UNROLLED(i, N) UNROLLED(j, N) m.at[i][j] = (*this)[N * i + j];
        return m;
    }

    // Stores a matrix in the field, in row-major order.
    template <int N> TRANSPORT_FN void store(const Matrix<N, N>& m) const {
        UNROLLED(i, N) UNROLLED(j, N) (*this)[N * i + j] = m.at[i][j];
    }
};

// A surface in registers.
struct Surface {
    Vec u, v, w;  // The local axes in global coordinates, which are the columns of the rotation.
    Vec origin;
    float radius;  // Only cylinders have one.
};

// Returns the surface that the fields `rotation`, `translation` and `radius` describe.
template <class Fields> TRANSPORT_FN Surface surface_from(const Fields& s) {
    return {s.rotation.vec(0, 3), s.rotation.vec(1, 3), s.rotation.vec(2, 3), s.translation.vec(0), s.radius[0]};
}

// A surface in memory.
template <bool TrackLast> struct SurfaceView {
    const int &shape, &frame;
    Field<TrackLast, 9> rotation;
    Field<TrackLast, 3> translation;
    Field<TrackLast, 1> radius;

    template <class Arrays>
    TRANSPORT_FN SurfaceView(const Arrays& a, unsigned i)
        : shape(a.shape.data[i]),
          frame(a.frame.data[i]),
          rotation(a.rotation, i),
          translation(a.translation, i),
          radius(a.radius, i) {}

    // Loads the surface.
    TRANSPORT_FN Surface surface() const { return surface_from(*this); }
};

// A track's inputs and outputs. problem.py describes them under the same names.
template <bool TrackLast> struct Track {
    SurfaceView<TrackLast> departure, destination;
    Field<TrackLast, 6> bound_in;
    Field<TrackLast, 36> cov_in, full_jacobian, cov_out;
    Field<TrackLast, 64> transport_jacobian;
    Field<TrackLast, 8> free_dst;
    Field<TrackLast, 3> dtds;
    Field<TrackLast, 1> dqopds;

    template <class Arrays>
    TRANSPORT_FN Track(const Arrays& a, unsigned i)
        : departure(a.dep, i),
          destination(a.dst, i),
          bound_in(a.bound_in, i),
          cov_in(a.cov_in, i),
          full_jacobian(a.full_jacobian, i),
          cov_out(a.cov_out, i),
          transport_jacobian(a.transport_jacobian, i),
          free_dst(a.free_dst, i),
          dtds(a.dtds, i),
          dqopds(a.dqopds, i) {}
};

}  // namespace transport
