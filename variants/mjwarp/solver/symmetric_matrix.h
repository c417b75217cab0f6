// Vectors and symmetric matrices over up to 64 dofs, in the registers of one warp, with their product and a solver.
// Lane n owns dof n. If there are more than 32 dofs, it also owns dof 32 + n, which is called an extra dof.
#pragma once
#include "warp.h"

template <int NV> struct DofVector {
    static constexpr int SLOTS = (NV + 31) / 32;
    float slot[SLOTS];  // The entries of this lane's dofs. They are zero past the last dof.

    __device__ static DofVector load(const float* source) {
        DofVector vector;
#pragma unroll
        for (int s = 0; s < SLOTS; s++) vector.slot[s] = 32 * s + lane_id() < NV ? source[32 * s + lane_id()] : 0;
        return vector;
    }

    __device__ void store(float* destination) const {
#pragma unroll
        for (int s = 0; s < SLOTS; s++) {
            if (32 * s + lane_id() < NV) destination[32 * s + lane_id()] = slot[s];
        }
    }

    // Returns this vector plus a multiple of another.
    __device__ DofVector plus(float factor, const DofVector& other) const {
        DofVector sum;
#pragma unroll
        for (int s = 0; s < SLOTS; s++) sum.slot[s] = slot[s] + factor * other.slot[s];
        return sum;
    }

    // These return this lane's terms of the entries' sum and of a dot product, to be summed over the warp.
    __device__ float sum_terms() const { return SLOTS > 1 ? slot[0] + slot[SLOTS - 1] : slot[0]; }

    __device__ float dot_terms(const DofVector& other) const {
        float sum = slot[0] * other.slot[0];
        if constexpr (SLOTS > 1) sum += slot[1] * other.slot[1];
        return sum;
    }
};

// A vector of which a lane has every entry.
template <int NV> struct WholeVector {
    float entry[(NV + 3) / 4 * 4];

    // Reads the entries from `first` on, four at a time, from shared memory that is aligned to 16 bytes.
    __device__ static WholeVector read(const float* shared, int first = 0) {
        WholeVector vector;
#pragma unroll
        for (int dof = 0; dof < NV; dof += 4) {
            if (dof + 4 <= first) continue;
            const float4 quad = *(const float4*)(shared + dof);
            vector.entry[dof] = quad.x;
            vector.entry[dof + 1] = quad.y;
            vector.entry[dof + 2] = quad.z;
            vector.entry[dof + 3] = quad.w;
        }
        return vector;
    }

    // Gives every lane the whole of a vector, through 64 floats of shared memory.
    __device__ static WholeVector gather(const DofVector<NV>& vector, float* workspace) {
        __syncwarp();
#pragma unroll
        for (int s = 0; s < vector.SLOTS; s++) workspace[32 * s + lane_id()] = vector.slot[s];
        __syncwarp();
        return read(workspace);
    }

    // Returns the dot product with the first NV of `others`. Two sums halve the chain of dependent instructions.
    __device__ float dot(const float* others) const {
        float sums[2] = {};
#pragma unroll
        for (int dof = 0; dof < NV; dof++) sums[dof % 2] += entry[dof] * others[dof];
        return sums[0] + sums[1];
    }
};

template <int NV> struct SymmetricMatrix {
    static constexpr int EXTRA = NV > 32 ? NV - 32 : 0;
    static constexpr int WORKSPACE_FLOATS = 128;

    float row[NV];  // The row of this lane's dof. For `times`, it must be zero if the lane has none.
    // The row of this lane's extra dof from column 32 on. By symmetry, `row` has the columns before that.
    float corner[EXTRA ? EXTRA : 1];

    __device__ DofVector<NV> diagonal() const {
        const int lane = opaque_lane_id();
        DofVector<NV> result = {};
#pragma unroll
        for (int dof = 0; dof < NV; dof++) {
            if (dof % 32 == lane) result.slot[dof / 32] = dof < 32 ? row[dof] : corner[dof % 32];
        }
        return result;
    }

    // Returns the product with a vector, which is given in both forms.
    __device__ DofVector<NV> times(const DofVector<NV>& vector, const WholeVector<NV>& whole) const {
        DofVector<NV> product = {whole.dot(row)};
        if constexpr (EXTRA > 0) {
            float terms[EXTRA];
#pragma unroll
            for (int e = 0; e < EXTRA; e++) terms[e] = row[32 + e] * vector.slot[0];
            float sum = sum_to_lanes(terms);
#pragma unroll
            for (int e = 0; e < EXTRA; e++) sum += corner[e] * whole.entry[32 + e];
            product.slot[1] = lane_id() < EXTRA ? sum : 0;
        }
        return product;
    }

    // Returns the solution x of A x = b, and overwrites this matrix A, which must be positive definite.
    //
    // It uses Gaussian elimination, with b as a further column, and then back substitution.
    // The rows below a pivot stay symmetric, so the lanes publish the pivot's row with a single store of its column.
    __device__ DofVector<NV> solve(DofVector<NV> b, float* workspace) {
        const int lane = opaque_lane_id();
        DofVector<NV> inverse_pivots = {};
        __syncwarp();
#pragma unroll
        for (int k = 0; k < NV; k++) {
            // Publish the pivot's row, with b[k] in the place of the pivot. Two buffers in turn save a barrier.
            const int slot = k / 32;
            const bool owns_pivot = lane == k % 32;
            const float in_column = slot == 0 ? row[k] : corner[k % 32];
            float* published = workspace + k % 2 * 64;
            published[32 * slot + lane] = owns_pivot ? b.slot[slot] : in_column;
            if (slot == 0 && owns_pivot) {
#pragma unroll
                for (int j = 32; j < NV; j++) published[j] = row[j];
            }
            const float inverse_pivot = fast_reciprocal(__shfl_sync(FULL_MASK, in_column, k % 32));
            if (owns_pivot) inverse_pivots.slot[slot] = inverse_pivot;
            __syncwarp();
            const auto pivot_row = WholeVector<NV>::read(published, k);

            const float factor = (lane <= k ? 0 : row[k]) * inverse_pivot;
#pragma unroll
            for (int j = 0; j < NV; j++) {
                if (j > k) row[j] -= factor * pivot_row.entry[j];
            }
            b.slot[0] -= factor * pivot_row.entry[k];

            if constexpr (EXTRA > 0) {
                const float in_extra_row = slot == 0 ? published[32 + min(lane, EXTRA - 1)] : in_column;
                const float extra_factor = (32 + lane <= k ? 0 : in_extra_row) * inverse_pivot;
#pragma unroll
                for (int j = 32; j < NV; j++) {
                    if (j > k) corner[j - 32] -= extra_factor * pivot_row.entry[j];
                }
                b.slot[1] -= extra_factor * pivot_row.entry[k];
            }
        }
#pragma unroll
        for (int k = NV - 1; k > 0; k--) {
            const float x = __shfl_sync(FULL_MASK, b.slot[k / 32] * inverse_pivots.slot[k / 32], k % 32);
            if (lane < k) b.slot[0] -= row[k] * x;
            if constexpr (EXTRA > 0) {
                if (k > 32 && 32 + lane < k) b.slot[1] -= corner[k % 32] * x;
            }
        }
#pragma unroll
        for (int s = 0; s < b.SLOTS; s++) b.slot[s] = 32 * s + lane < NV ? b.slot[s] * inverse_pivots.slot[s] : 0;
        return b;
    }
};
