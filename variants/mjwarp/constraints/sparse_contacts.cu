// The contact rows of a sparse J, and Jqvel = J qvel, with one lane per row.
//
// A row has the dofs that move exactly one of its two geoms, in descending order. Dofs are numbered depth first, so
// all those of one geom come before all those of the other, and a table of each geom's dofs gives any entry at once.
// The warp collects CHUNK entries of each row in shared memory, and writes them with neighbouring lanes.
//
// sparse_contacts.py defines these macros:
//   WARPS           warps per block
//   DOFS, BODIES    the model's nv and nbody
//   NJMAX, J_SIZE   row slots and entries per world
//   EDGES           the most rows that a contact has, which are the columns of efc_address
#include "../../contact_jac/wrench.h"

constexpr unsigned ALL_LANES = 0xffffffff;
constexpr int CHUNK = 16;

struct __align__(16) Geom {
    int chain;  // Where its dofs start in `chains`. They are in descending order.
    int depth;  // Their number.
    int last_dof;
    int root;  // The root body of its tree.
};

struct __align__(8) Entry {
    float value;
    int dof;
};

struct __align__(16) Destination {
    size_t address;
    int length;
};

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    sparse_contact_rows(const Geom* __restrict__ geoms, const int* __restrict__ chains, const int* __restrict__ nacon,
                        int naconmax,
                        // Per world:
                        const int* __restrict__ rownnz, const int* __restrict__ rowadr, const float* __restrict__ qvel,
                        const float3* __restrict__ subtree_com, const float2* __restrict__ cdof,
                        // Per contact:
                        const int* __restrict__ worldid, const int* __restrict__ efc_address,
                        const int* __restrict__ condim, const int2* __restrict__ geom, const float3* __restrict__ pos,
                        const float3* __restrict__ frame, const float* __restrict__ friction,
                        // Outputs:
                        int* __restrict__ colind, float* __restrict__ J, float* __restrict__ Jqvel) {
    __shared__ Entry block_entries[WARPS][32][CHUNK + 1];  // The odd pitch avoids bank conflicts between rows.
    __shared__ Destination block_destinations[WARPS][32];
    auto& entries = block_entries[threadIdx.x / 32];
    auto& destinations = block_destinations[threadIdx.x / 32];
    const int lane = threadIdx.x % 32;
    const size_t slots = size_t(min(*nacon, naconmax)) * EDGES;

    for (size_t slot = blockIdx.x * 32 * WARPS + threadIdx.x; slot - lane < slots; slot += gridDim.x * 32 * WARPS) {
        const size_t contact = min(slot, slots - 1) / EDGES;
        const int row = slot < slots ? efc_address[slot] : -1;
        const size_t world = worldid[contact];
        const int2 pair = geom[contact];
        // A row that is stored in a dense block has no entries here.
        const int length = row >= 0 ? rownnz[world * NJMAX + row] : 0;
        const int longest = __reduce_max_sync(ALL_LANES, length);
        if (!longest) continue;

        Geom geom1 = {}, geom2 = {};
        Wrench wrench = {};
        Destination destination = {};
        float velocity = 0;
        if (length) {
            geom1 = geoms[pair.x];
            geom2 = geoms[pair.y];
            const float3* centres = subtree_com + world * BODIES;
            wrench = edge_wrench(slot % EDGES, condim[contact], pos[contact], frame + 3 * contact,
                                 friction + 5 * contact, centres[geom1.root], centres[geom2.root]);
            destination = {world * J_SIZE + rowadr[world * NJMAX + row], length};
            velocity = Jqvel[world * NJMAX + row];
        }
        destinations[lane] = destination;

        // The chains end in the same number of shared dofs, so the row's length says how many each has of its own.
        const bool starts_with_geom1 = geom1.last_dof > geom2.last_dof;
        const Geom first = starts_with_geom1 ? geom1 : geom2, second = starts_with_geom1 ? geom2 : geom1;
        const int from_first = (length + first.depth - second.depth) / 2;

        for (int start = 0; start < longest; start += CHUNK) {
            for (int group = 0; group < min(length - start, CHUNK); group += 4) {
#pragma unroll
                for (int i = group; i < group + 4; i++) {
                    // An entry past the end repeats the last one, so that all four can load at once.
                    const int n = min(start + i, length - 1);
                    const int dof = chains[n < from_first ? first.chain + n : second.chain + n - from_first];
                    const float2* motion = cdof + (world * DOFS + dof) * 3;
                    const float2 a = motion[0], b = motion[1], c = motion[2];
                    const float speed = qvel[world * DOFS + dof];
                    const float linear = add_dot(0, wrench.force, b.y, c.x, c.y);
                    const float value = (n < from_first) == starts_with_geom1
                                            ? -add_dot(linear, wrench.torque1, a.x, a.y, b.x)
                                            : add_dot(linear, wrench.torque2, a.x, a.y, b.x);
                    entries[lane][i] = {value, dof};
                    velocity += start + i < length ? value * speed : 0;
                }
            }
            __syncwarp();

            const int i = lane % CHUNK;
#pragma unroll 4
            for (int owner = lane / CHUNK; owner < 32; owner += 32 / CHUNK) {
                const Destination to = destinations[owner];
                if (start + i < to.length) {
                    const Entry entry = entries[owner][i];
                    J[to.address + start + i] = entry.value;
                    colind[to.address + start + i] = entry.dof;
                }
            }
            __syncwarp();
        }
        if (length) Jqvel[world * NJMAX + row] = velocity;
    }
}
