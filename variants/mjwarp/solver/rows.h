// The constraint rows of one world, with their costs and forces. Lane n owns rows n, 32 + n, 64 + n and so on.
// A chunk is 32 consecutive rows, one for each lane.
#pragma once
#include "warp.h"

// The values of MuJoCo's mjtConstraintState.
enum RowState { SATISFIED, QUADRATIC, LINEAR_NEGATIVE, LINEAR_POSITIVE };

constexpr float UNBOUNDED = __builtin_huge_valf();

// Divides as MuJoCo Warp does, which puts mjMINVAL in the place of a zero.
__device__ inline float safe_divide(float x, float y) { return __fdividef(x, y != 0 ? y : 1e-15f); }

// A row's cost is D x^2 / 2 while its residual x = J qacc - aref lies between two bounds, and goes on along its
// tangent beyond them. That one form covers equalities, friction loss, limits and pyramidal contacts without a branch.
// The default bounds are those of a limit or a contact, and with the default D a row has no effect.
struct Row {
    float D = 0;
    float low = -UNBOUNDED, high = 0;
    float residual = 0;
    float rate = 0;  // J search, which is how fast the residual changes along the search direction.

    __device__ void make_equality() { high = UNBOUNDED; }

    __device__ void make_friction(float loss) {
        high = safe_divide(loss, D);
        low = -high;
    }

    __device__ bool is_equality() const { return high == UNBOUNDED; }

    // Unlike fminf and fmaxf, these pass a NaN on, so that it reaches qacc and the world is reported as diverged.
    __device__ bool is_quadratic(float x) const { return !(x <= low) && !(x >= high); }
    __device__ float clamped(float x) const {
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(low));
        asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(high));
        return x;
    }

    __device__ float force() const { return 0 - D * clamped(residual); }
    __device__ float cost() const { return D * clamped(residual) * (residual - 0.5f * clamped(residual)); }

    __device__ RowState state() const {
        RowState state = QUADRATIC;
        if (residual >= high) state = low == -UNBOUNDED ? SATISFIED : LINEAR_POSITIVE;
        if (residual <= low) state = LINEAR_NEGATIVE;
        return state;
    }
};

// The first two chunks are in registers. Most worlds have no more, and any others are in local memory.
template <int MAX_ROWS> struct Rows {
    static constexpr int MAX_CHUNKS = (MAX_ROWS + 31) / 32;
    // The caller declares this array. As a member, it would take the whole struct to local memory.
    using Others = float[MAX_CHUNKS > 2 ? MAX_CHUNKS - 2 : 1][sizeof(Row) / sizeof(float)];

    int count;
    Others& others;
    Row first, second;

    // Calls `visit(row, index)` for this lane's row in each chunk. In the last chunk, the index may be past `count`.
    template <typename Visit> __device__ void for_each(Visit visit) {
        visit(first, lane_id());
        if (MAX_CHUNKS > 1 && count > 32) {
            visit(second, 32 + lane_id());
#pragma unroll 1
            for (int chunk = 2; MAX_CHUNKS > 2 && 32 * chunk < count; chunk++) {
                visit(other(chunk), 32 * chunk + lane_id());
            }
        }
    }

    // These two serve loops over chunks whose body is too long to be repeated as `for_each` does.
    __device__ Row in_chunk(int chunk) {
        Row row = chunk == 0 ? first : second;
        if (MAX_CHUNKS > 2 && chunk >= 2) row = other(chunk);
        return row;
    }

    __device__ void set_rate(int chunk, float rate) {
        first.rate = chunk == 0 ? rate : first.rate;
        second.rate = chunk == 1 ? rate : second.rate;
        if (MAX_CHUNKS > 2 && chunk >= 2) other(chunk).rate = rate;
    }

    // Moves the residuals by a step along the search direction. Returns whether that changed the state of any row.
    __device__ bool advance(float step) {
        bool has_changed = false;
        for_each([&](Row& row, int) {
            const float before = row.residual;
            row.residual += step * row.rate;
            has_changed |= (before <= row.low) != (row.residual <= row.low);
            has_changed |= (before >= row.high) != (row.residual >= row.high);
        });
        return __any_sync(FULL_MASK, has_changed);
    }

  private:
    __device__ Row& other(int chunk) { return *(Row*)others[chunk - 2]; }
};
