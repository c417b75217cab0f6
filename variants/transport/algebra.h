// Vectors and dense matrices, for the host and the GPU.
#pragma once

#ifdef __CUDACC__
#define TRANSPORT_FN __device__ __forceinline__
#else
#define TRANSPORT_FN inline __attribute__((always_inline))
#endif
#define TRANSPORT_INLINE __attribute__((always_inline))
#define UNROLLED(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)

namespace transport {

struct Vec {
    float c[3];
    TRANSPORT_FN float operator[](int i) const { return c[i]; }
};

TRANSPORT_FN Vec operator+(Vec a, Vec b) { return {a[0] + b[0], a[1] + b[1], a[2] + b[2]}; }
TRANSPORT_FN Vec operator-(Vec a, Vec b) { return {a[0] - b[0], a[1] - b[1], a[2] - b[2]}; }
TRANSPORT_FN Vec operator*(float s, Vec a) { return {s * a[0], s * a[1], s * a[2]}; }
TRANSPORT_FN float dot(Vec a, Vec b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]; }
TRANSPORT_FN Vec cross(Vec a, Vec b)
{
    return {a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]};
}

// Four floats that the host works on at once.
#ifdef __CUDACC__
struct Quad {
    float c[4];
    TRANSPORT_FN float operator[](int i) const { return c[i]; }
};
TRANSPORT_FN Quad operator+(Quad a, Quad b) { return {a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]}; }
TRANSPORT_FN Quad operator*(float s, Quad a) { return {s * a[0], s * a[1], s * a[2], s * a[3]}; }
#else
using Quad = float __attribute__((vector_size(16)));
#endif

template <class T> TRANSPORT_FN T dot(Vec a, const T* b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]; }

struct Angle {
    float cos, sin;
};

TRANSPORT_FN Angle angle_of(float radians)
{
#ifdef __CUDA_ARCH__
    Angle angle;
    sincosf(radians, &angle.sin, &angle.cos);
    return angle;
#else
    return {cosf(radians), sinf(radians)};
#endif
}

template <int Rows, int Columns> struct Matrix {
    float at[Rows][Columns];

    TRANSPORT_FN void set_row(int row, int first, Vec v) { UNROLLED(k, 3) at[row][first + k] = v[k]; }
    TRANSPORT_FN void set_column(int first, int column, Vec v) { UNROLLED(k, 3) at[first + k][column] = v[k]; }
};

template <int R, int K, int C> TRANSPORT_FN Matrix<R, C> operator*(const Matrix<R, K>& a, const Matrix<K, C>& b)
{
    Matrix<R, C> product;
    UNROLLED(i, R) UNROLLED(j, C) {
        product.at[i][j] = a.at[i][0] * b.at[0][j];
        UNROLLED(k, K - 1) product.at[i][j] += a.at[i][k + 1] * b.at[k + 1][j];
    }
    return product;
}

template <int R, int C> TRANSPORT_FN Matrix<C, R> transposed(const Matrix<R, C>& a)
{
    Matrix<C, R> result;
    UNROLLED(i, R) UNROLLED(j, C) result.at[j][i] = a.at[i][j];
    return result;
}

}  // namespace transport
