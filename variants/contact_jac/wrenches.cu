// The contact rows of a dense block of J, and Jqvel = J qvel, with one warp per block and one lane per row.
// A block is a world's whole J, or the part of a sparse J that belongs to one group of islands.
//
// A lane turns its row into a wrench, and multiplies that with each column's motion. The warp collects 32 rows in
// shared memory, and writes them to J as one contiguous range, in whole 32-byte sectors.
//
// wrenches.py defines these macros:
//   WARPS          warps per thread block
//   DOFS, BODIES   the model's nv and nbody
//   COLUMNS        the padded width of the widest block of J
//   J_SIZE         floats per world in J
//   NJMAX          row slots per world in efc_id and Jqvel
//   ADDRESSES      columns of efc_address
//   GROUPS         slots per world for islands, and for groups of them
#include "wrench.h"

constexpr int QUADS = COLUMNS / 4;  // float4s per row.
constexpr int PITCH = QUADS | 1;    // An odd pitch in shared memory avoids bank conflicts between rows.
constexpr unsigned ALL_LANES = 0xffffffff;

#if COLUMNS <= 32
using Mask = unsigned;
#else
using Mask = unsigned long long;
#endif

struct __align__(16) Geom {
    unsigned long long dofs;  // Bit i is set if the dof `first_dof + i` moves the geom.
    int first_dof;            // The first dof of the geom's tree.
    int root;                 // The root body of that tree.
};

struct __align__(16) Column {
    float angular[3], linear[3];  // The motion of the column's dof.
    float qvel;
    int dof;  // It is -1 in the padding.
};

// The arguments that both kernels have.
struct Problem {
    const Geom* geoms;
    // Per world:
    const int* efc_id;
    const float* qvel;
    const float3* subtree_com;
    const float2* cdof;
    // Per contact:
    const int* efc_address;
    const int* condim;
    const int2* geom;
    const float3* pos;
    const float3* frame;
    const float* friction;
    // Outputs:
    float* J;
    float* Jqvel;
};

// The shared memory of one warp.
struct Workspace {
    Column columns[COLUMNS];
    float4 rows[32 * PITCH];
};

__device__ Column load_column(const Problem& p, size_t world, int dof) {
    if (dof < 0) return {{}, {}, 0, -1};
    const float2* motion = p.cdof + (world * DOFS + dof) * 3;
    const float2 a = motion[0], b = motion[1], c = motion[2];
    return {{a.x, a.y, b.x}, {b.y, c.x, c.y}, p.qvel[world * DOFS + dof], dof};
}

// Returns the union of all lanes' masks.
__device__ Mask warp_union(Mask mask) {
    unsigned long long all = __reduce_or_sync(ALL_LANES, unsigned(mask));
    if (COLUMNS > 32) all |= (unsigned long long)__reduce_or_sync(ALL_LANES, (unsigned long long)mask >> 32) << 32;
    return all;
}

// Writes the rows from `begin` to `end`, which start at `out` and have `quads` float4s each.
// `columns_of(geom)` returns a mask of the columns whose dofs move a geom.
template <class ColumnsOf>
__device__ __forceinline__ void fill_rows(const Problem& p, Workspace& shared, size_t world, int begin, int end,
                                          float4* out, unsigned quads, ColumnsOf columns_of) {
    const int lane = threadIdx.x % 32;
    for (int first_row = begin; first_row < end; first_row += 32, out += 32 * quads) {
        const int row = first_row + lane;
        const int contact = row < end ? p.efc_id[world * NJMAX + row] : -1;
        __syncwarp();

        Wrench wrench = {};
        Mask only1 = 0, only2 = 0;  // The columns that move only geom 1, and only geom 2.
        if (contact >= 0) {
            const int2 pair = p.geom[contact];
            const Geom geom1 = p.geoms[pair.x], geom2 = p.geoms[pair.y];
            const float3* centres = p.subtree_com + world * BODIES;
            const int edge = row - p.efc_address[1ull * contact * ADDRESSES];
            wrench = edge_wrench(edge, p.condim[contact], p.pos[contact], p.frame + 3ull * contact,
                                 p.friction + 5ull * contact, centres[geom1.root], centres[geom2.root]);
            // A dof that moves both geoms gives them no relative velocity.
            const Mask moves1 = columns_of(geom1), moves2 = columns_of(geom2);
            only1 = moves1 & ~moves2;
            only2 = moves2 & ~moves1;
        }

        // Compute the row, four entries at a time. Skip the columns that are zero in all 32 rows.
        const Mask used = warp_union(only1 | only2);
        float velocity = 0;
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) {
            float entries[4] = {};
            if (used >> 4 * quad & 15) {
#pragma unroll
                for (int i = 4 * quad; i < min(4 * quad + 4, DOFS); i++) {
                    const Column c = shared.columns[i];
                    const float linear = add_dot(0, wrench.force, c.linear[0], c.linear[1], c.linear[2]);
                    float& entry = entries[i % 4];
                    if (only1 >> i & 1)
                        entry = -add_dot(linear, wrench.torque1, c.angular[0], c.angular[1], c.angular[2]);
                    if (only2 >> i & 1)
                        entry = add_dot(linear, wrench.torque2, c.angular[0], c.angular[1], c.angular[2]);
                    velocity += entry * c.qvel;
                }
            }
            shared.rows[lane * PITCH + quad] = {entries[0], entries[1], entries[2], entries[3]};
        }
        if (contact >= 0) p.Jqvel[world * NJMAX + row] = velocity;
        __syncwarp();

        const unsigned count = min(end - first_row, 32) * quads;
#pragma unroll
        for (unsigned i = 0; i < QUADS; i++) {
            const unsigned n = 32 * i + lane;
            if (n < count) out[n] = shared.rows[n + n / quads * (PITCH - quads)];
        }
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    contact_rows(const Problem p, unsigned worlds, const int* ne, const int* nf, const int* nl, const int* nefc) {
    __shared__ Workspace workspaces[WARPS];
    Workspace& shared = workspaces[threadIdx.x / 32];
    const size_t world = blockIdx.x * WARPS + threadIdx.x / 32;
    if (world >= worlds) return;
    // Contact rows follow the equality, friction and limit rows.
    const int begin = ne[world] + nf[world] + nl[world], end = min(nefc[world], NJMAX);
    if (begin >= end) return;

    for (int dof = threadIdx.x % 32; dof < DOFS; dof += 32) shared.columns[dof] = load_column(p, world, dof);
    float4* out = (float4*)(p.J + world * J_SIZE) + begin * QUADS;
    fill_rows(p, shared, world, begin, end, out, QUADS, [](Geom geom) { return Mask(geom.dofs) << geom.first_dof; });
}

// Where a group's rows are in its world's J. A group whose rows are sparse has no dofs here.
struct __align__(16) DenseBlock {
    int dofs, address, rows, first_row;
};

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    island_contact_rows(const Problem p, unsigned worlds, const DenseBlock* blocks, const int* group_idofadr,
                        const int* group_island0, const int* group_nisland, const int* map_idof2dof,
                        const int2* island_rowadr, const int* island_iefcadr, const int* island_nefc) {
    __shared__ Workspace workspaces[WARPS];
    Workspace& shared = workspaces[threadIdx.x / 32];
    const int lane = threadIdx.x % 32;
    const unsigned group = blockIdx.x * WARPS + threadIdx.x / 32;
    const size_t world = group / GROUPS;
    if (world >= worlds) return;
    const DenseBlock block = blocks[group];
    if (!block.dofs) return;
    const size_t first_island = world * GROUPS + group_island0[group];
    const int islands = group_nisland[group];

    // The columns are runs of consecutive dofs, and each tree lies within one run.
    const int dof = lane < block.dofs ? map_idof2dof[world * DOFS + group_idofadr[group] + lane] : -1;
    if (lane < COLUMNS) shared.columns[lane] = load_column(p, world, dof);
    const int previous_dof = __shfl_up_sync(ALL_LANES, dof, 1);
    const unsigned run_starts = __ballot_sync(ALL_LANES, dof >= 0 && dof != previous_dof + 1);
    const auto columns_of = [&](Geom geom) {
        Mask columns = 0;  // It stays empty for a tree outside the group, such as one that sleeps.
        for (unsigned starts = run_starts; starts; starts &= starts - 1) {
            const int start = __ffs(starts) - 1;
            const unsigned column = start + geom.first_dof - shared.columns[start].dof;
            if (column < COLUMNS && shared.columns[column].dof == geom.first_dof) columns = Mask(geom.dofs) << column;
        }
        return columns;
    };

    const unsigned quads = (block.dofs + 3) / 4;
    for (size_t island = first_island; island < first_island + islands; island++) {
        // An island's contact rows follow its other rows.
        const int begin = island_rowadr[island].y, end = min(island_iefcadr[island] + island_nefc[island], NJMAX);
        float4* out = (float4*)(p.J + world * J_SIZE + block.address) + (begin - block.first_row) * quads;
        fill_rows(p, shared, world, begin, end, out, quads, columns_of);
    }
}
