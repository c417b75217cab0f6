// One world's constraint Jacobian J, as dense chunks of 32 rows in shared memory, whichever way it is stored.
#pragma once
#include "rows.h"
#include "symmetric_matrix.h"

template <int NV> struct JacobianChunk {
    static constexpr int QUADS = (NV + 3) / 4;  // The float4s that a row needs.
    static constexpr int PITCH = QUADS | 1;     // An odd pitch avoids bank conflicts, both along rows and across them.
    float4 quads[32 * PITCH];

    __device__ float* row(int index) { return (float*)(quads + index * PITCH); }

    // Zeroes the rows from `first` on, up to the end of the group of eight that holds row `count - 1`.
    __device__ void clear(int first, int count) {
#pragma unroll 1
        for (int n = first * PITCH + lane_id(); n < (count + 7) / 8 * 8 * PITCH; n += 32) quads[n] = {};
    }
};

// A J in global memory whose rows are padded to whole float4s.
template <int NV> struct DenseJacobian {
    const float* values;

    // Starts to copy `count` rows from row `first` on, and pads them with rows of zeros to a multiple of eight.
    __device__ void start_loading(JacobianChunk<NV>& chunk, int first, int count) const {
        constexpr int QUADS = JacobianChunk<NV>::QUADS, ROWS_AT_ONCE = 32 / QUADS;
        const unsigned lane = opaque_lane_id();
        const int own_row = lane / QUADS;
        const float4* source = (const float4*)values + first * QUADS + lane;
        float4* destination = (float4*)chunk.row(own_row) + lane % QUADS;
        const int rows_left = own_row < ROWS_AT_ONCE ? count - own_row : 0;
#pragma unroll
        for (int row = 0; row < 32; row += ROWS_AT_ONCE) {
            if (row < rows_left) start_copy(destination, row * chunk.PITCH, source + row * QUADS);
        }
        chunk.clear(count, count);
    }
};

// A J in global memory in compressed sparse rows.
template <int NV> struct SparseJacobian {
    const float* values;
    const int* columns;
    const int* row_starts;
    const int* row_lengths;

    // Does what `DenseJacobian::start_loading` does.
    // Four lanes share a row, and a lane has four rows. It loads 16 columns at once, so that their latencies overlap.
    __device__ void start_loading(JacobianChunk<NV>& chunk, int first, int count) const {
        const unsigned lane = opaque_lane_id();
        const int own_row = lane / 4;
        int starts[4], lengths[4], longest = 0;
#pragma unroll
        for (int group = 0; group < 4; group++) {
            const int row = 8 * group + own_row;
            starts[group] = row < count ? row_starts[first + row] : 0;
            lengths[group] = row < count ? row_lengths[first + row] : 0;
            longest = max(longest, lengths[group]);
        }
        chunk.clear(0, count);
        __syncwarp();
#pragma unroll 1
        for (int entry = lane % 4; entry < longest; entry += 16) {
            int loaded[4][4];
#pragma unroll
            for (int group = 0; group < 4; group++) {
                const int* source = columns + starts[group] + entry;
#pragma unroll
                for (int n = 0; n < 4; n++) loaded[group][n] = 4 * n < lengths[group] - entry ? source[4 * n] : -1;
            }
#pragma unroll
            for (int group = 0; group < 4; group++) {
                const float* source = values + starts[group] + entry;
                float* row = chunk.row(8 * group + own_row);
#pragma unroll
                for (int n = 0; n < 4; n++) {
                    if (loaded[group][n] >= 0) start_copy(row, loaded[group][n], source + 4 * n);
                }
            }
        }
    }
};

// Keeps the first SLOTS chunks of a J in shared memory. If there are more, they take turns in the last slot.
template <int NV, int MAX_ROWS, int SLOTS, typename Source> class JacobianCache {
  public:
    // Starts to load the first chunks. Call `finish_copies` before using them.
    __device__ JacobianCache(Source source, int rows, JacobianChunk<NV>* slots)
        : source(source), rows(rows), slots(slots) {
#pragma unroll 1
        for (int index = 0; index < SLOTS && 32 * index < rows; index++) start_loading(slots[index], index);
    }

    __device__ JacobianChunk<NV>& chunk(int index) {
        if (MAX_ROWS > 32 * SLOTS && index >= SLOTS - 1 && index != in_last_slot) {
            __syncwarp();
            start_loading(slots[SLOTS - 1], index);
            finish_copies();
            in_last_slot = index;
        }
        return slots[min(index, SLOTS - 1)];
    }

    // Sets each row's rate to its product with a vector.
    __device__ void multiply(const WholeVector<NV>& vector, Rows<MAX_ROWS>& products) {
#pragma unroll 1
        for (int index = 0; 32 * index < rows; index++) {
            const float* row = chunk(index).row(lane_id());
            float product = 0;
            if (32 * index + lane_id() < rows) product = vector.dot(WholeVector<NV>::read(row).entry);
            products.set_rate(index, product);
        }
    }

  private:
    const Source source;
    const int rows;
    JacobianChunk<NV>* const slots;
    int in_last_slot = SLOTS - 1;

    __device__ void start_loading(JacobianChunk<NV>& slot, int index) const {
        source.start_loading(slot, 32 * index, min(rows - 32 * index, 32));
    }
};
