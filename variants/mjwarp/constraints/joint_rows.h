// Appends the rows of a dense J that act on one or two joints: those of equalities, friction and limits.
//
// A few neighbouring lanes serve one world, and each lane looks at one constraint. They count their rows with a vote
// instead of atomics, and write the rows of J together, in whole sectors.
//
// joint_rows.py defines these macros, and those of soft_rows.h:
//   THREADS, LANES    threads per block and per world
//   ITEMS             the constraints per world that may have rows
//   TYPE              MuJoCo's type of those rows
//   DOFS, COLUMNS     the model's nv, and the padded width of J
#pragma once
#include "soft_rows.h"

constexpr unsigned ALL_LANES = 0xffffffff;
constexpr int QUADS = COLUMNS / 4;  // float4s per row.

// The entries of a row that are not zero. If both have the same dof, the second counts.
struct __align__(16) Entries {
    int dof;
    float value;
    int second_dof;
    float second_value;

    __device__ float at(int column) const { return column == second_dof ? second_value : column == dof ? value : 0; }
};

struct Outputs {
    int* count;  // ne, nf or nl.
    int* nefc;
    float4* J;
};

// Appends rows to one world. All lanes of a warp must call its functions together.
struct RowWriter {
    const Outputs out;
    const RowArrays efc;
    const unsigned lane = threadIdx.x % LANES;
    unsigned world = (blockIdx.x * THREADS + threadIdx.x) / LANES;
    bool has_world;  // Spare lanes read the last world, and write nothing.
    int count, first_row, next_row;

    __device__ RowWriter(unsigned worlds, Outputs out, RowArrays efc) : out(out), efc(efc), has_world(world < worlds) {
        world = min(world, worlds - 1);
        count = has_world ? out.count[world] : 0;
        first_row = next_row = has_world ? out.nefc[world] : 0;
    }

    // Appends a row for each lane that `is_active`, and returns its number, or -1 if it has none or that does not fit.
    // `describe(entries)` sets the row's entries and returns its `SoftRow`.
    template <class Describe>
    __device__ __forceinline__ int append(bool is_active, int id, float timestep, Describe describe) {
        __shared__ Entries block_entries[THREADS];
        Entries* entries = block_entries + threadIdx.x - lane;
        is_active &= has_world;
        const unsigned votes = __ballot_sync(ALL_LANES, is_active);
        if (!votes) return -1;
        const unsigned own_votes = votes >> (threadIdx.x % 32 - lane) & ALL_LANES >> (32 - LANES);
        const int rank = __popc(own_votes & ((1u << lane) - 1)), start = next_row;
        next_row += __popc(own_votes);

        const bool fits = is_active && start + rank < NJMAX;
        if (fits) {
            write_row(efc, world, start + rank, describe(entries[rank]), timestep);
            efc.id[size_t(world) * NJMAX + start + rank] = id;
        }
        __syncwarp();
        for (int n = lane; n < (min(next_row, NJMAX) - start) * QUADS; n += LANES) {
            const Entries row = entries[n / QUADS];
            const int column = n % QUADS * 4;
            out.J[(size_t(world) * PADDED_NJMAX + start) * QUADS + n] = {row.at(column), row.at(column + 1),
                                                                         row.at(column + 2), row.at(column + 3)};
        }
        __syncwarp();
        return fits ? start + rank : -1;
    }

    // The counts include the rows that do not fit, which is how MuJoCo Warp detects an overflow.
    __device__ void finish() {
        if (lane || next_row == first_row) return;
        out.count[world] = count + next_row - first_row;
        out.nefc[world] = next_row;
    }
};
