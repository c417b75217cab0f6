// The starting point of the island solver: each row's residual, force and state, and each group's H = M + J' D J.
//
// A group is a set of whole trees that are solved together. A small group has its rows of J as one dense block, and any
// other has sparse rows. A group's H is a square of 32 x 32 tiles in its world's pool. Only its upper triangle counts,
// and it is padded with the identity.
//
// A residual is summed in the order of its columns, as in MuJoCo Warp. So it has the same bits, and a row that lies on
// the border between two states gets the same one.
//
// start.py defines these macros:
//   DENSE_WARPS, SPARSE_THREADS  the sizes of the two kernels' blocks
//   WARPS_PER_WORLD              warps that share the dense groups of a world
//   WIDTH                        the most dofs in a dense group, which is a multiple of 4
//   ELLIPTIC                     1 for elliptic friction cones
//   IMPRATIOS, ADDRESSES         the length of impratio_invsqrt, and the columns of efc_address
//   and what each world has room for:
//   GROUPS, DOFS, PADDED_DOFS    groups, dofs, and entries of the vectors that are ordered by group
//   NJMAX, PADDED_NJMAX          rows, and entries of D and of the states
//   NONZEROS, ENTRIES            entries of J, and entries of M
//   TILES                        tiles in the pool
#include "row_forces.h"

constexpr unsigned ALL_LANES = 0xffffffff;
constexpr int TILE = 32;
constexpr int MAX_CONDIM = 6;

// A group's dense block of J. Its rows are padded with zeros to whole float4s.
struct __align__(16) DenseBlock {
    int dofs;  // Zero if the group has no dense block.
    int address, rows, first_row;
};

// The arrays that are indexed by world and group.
struct Groups {
    const DenseBlock (*dense)[GROUPS];
    const int (*dofs)[GROUPS];
    const int (*tiles_per_side)[GROUPS];  // Zero if the group is asleep, or does not exist.
    const int (*first_tile)[GROUPS], (*first_padded_dof)[GROUPS];
};

// Each warp takes one dense group at a time. It passes the group's rows through shared memory, 32 at a time.
// A lane first computes one row's residual and state, and then adds all the quadratic rows to one column of H.
extern "C" __global__ void __launch_bounds__(32 * DENSE_WARPS)
    dense_groups(Groups groups, Rows rows, Cones cones, const float* __restrict__ padded_qacc,
                 const float* __restrict__ M, float* __restrict__ H, unsigned worlds,
                 const int* __restrict__ dof_of_padded, const float* __restrict__ J,
                 const int* __restrict__ M_row_address, const int* __restrict__ M_row_length,
                 const int* __restrict__ M_columns) {
    constexpr int QUADS = WIDTH / 4;  // float4s per row.
    constexpr int PITCH = QUADS | 1;  // An odd pitch in shared memory avoids bank conflicts between rows.
    // An elliptic contact's state depends on all of its rows, so the last rows of a pass are left to the next one.
    constexpr int ROWS_PER_PASS = ELLIPTIC ? 32 - (MAX_CONDIM - 1) : 32;
    constexpr int STORED = WIDTH > TILE / 2 ? TILE : TILE / 2;  // A small group's factorisation reads only a corner.
    __shared__ float4 block_J[DENSE_WARPS][32][PITCH], block_qacc[DENSE_WARPS][QUADS];

    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const unsigned grid_warp = blockIdx.x * DENSE_WARPS + warp;
    const size_t world = grid_warp / WARPS_PER_WORLD;
    if (world >= worlds) return;
    auto& staged = block_J[warp];
    auto& qacc = block_qacc[warp];

    for (int group = grid_warp % WARPS_PER_WORLD; group < GROUPS; group += WARPS_PER_WORLD) {
        const DenseBlock block = groups.dense[world][group];
        const size_t padded_dof = world * PADDED_DOFS + groups.first_padded_dof[world][group] + lane;
        const size_t tile = world * TILES + groups.first_tile[world][group];
        if (block.dofs == 0) continue;
        const bool has_dof = lane < block.dofs;
        if (lane < WIDTH) reinterpret_cast<float*>(qacc)[lane] = has_dof ? padded_qacc[padded_dof] : 0;

        // A dof's row of M is its column of the upper triangle, since a tree's dofs keep their order in a group.
        const int dof = has_dof ? dof_of_padded[padded_dof] : 0;
        const int mass_address = M_row_address[dof], mass_length = has_dof ? M_row_length[dof] : 0;
        unsigned mass_mask = 0;
        for (int k = 0; k < mass_length; k++) mass_mask |= 1u << (M_columns[mass_address + k] - dof + lane);
        const float* mass = M + world * ENTRIES + mass_address;
        float column[WIDTH];
#pragma unroll
        for (int i = 0; i < WIDTH; i++) column[i] = mass_mask >> i & 1 ? *mass++ : 0;

        const int quads = (block.dofs + 3) / 4;
        const float4* source = reinterpret_cast<const float4*>(J + world * NONZEROS + block.address);
        for (int first = 0; first < block.rows; first += ROWS_PER_PASS) {
            const int count = block.rows - first;
            const int own_row = block.first_row + first + lane;
            const float aref = lane < count ? rows.aref[world][own_row] : 0;
#pragma unroll
            for (int k = 0; k < QUADS; k++) {
                const int row = (32 * k + lane) / QUADS, quad = (32 * k + lane) % QUADS;
                staged[row][quad] = row < count && quad < quads ? source[(first + row) * quads + quad] : float4{};
            }
            __syncwarp();

            float product = 0;
#pragma unroll
            for (int quad = 0; quad < QUADS; quad++) {
                const float4 a = staged[lane][quad], b = qacc[quad];
                product = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, product))));
            }
            const float jaref = product - aref;
            if (lane < count) rows.jaref[world][own_row] = jaref;
            if (ELLIPTIC) __syncwarp();
            const float weight = lane < min(count, ROWS_PER_PASS) ? update_row(rows, cones, world, own_row, jaref) : 0;

            for (unsigned left = __ballot_sync(ALL_LANES, weight != 0); left; left &= left - 1) {
                const int row = __ffs(left) - 1;
                const float own = reinterpret_cast<const float*>(staged[row])[min(lane, WIDTH - 1)];
                const float scale = __shfl_sync(ALL_LANES, weight, row) * own;
#pragma unroll
                for (int quad = 0; quad < QUADS; quad++) {
                    const float4 entries = staged[row][quad];
                    column[4 * quad] += scale * entries.x;
                    column[4 * quad + 1] += scale * entries.y;
                    column[4 * quad + 2] += scale * entries.z;
                    column[4 * quad + 3] += scale * entries.w;
                }
            }
            __syncwarp();
        }

        if (lane < STORED) {
#pragma unroll
            for (int i = 0; i < STORED; i++)
                H[(tile * TILE + i) * TILE + lane] = has_dof && i < WIDTH ? column[i] : i == lane;
        }
    }
}

// Where a dof's row and column of H are. Entry (i, j) of a group's upper triangle is at i.row + j.column in the pool.
struct __align__(8) Place {
    int row, column;  // `row` is negative unless the dof is in a sparse group.
};

// Adds to the entry of H for two dofs of one group, which may come in either order.
__device__ void add_entry(float* pool, Place i, Place j, float value) {
    if (value == 0 || i.row < 0 || j.row < 0) return;
    atomicAdd(pool + min(i.row, j.row) + max(i.column, j.column), value);
}

// Sets the tiles of a group's upper triangle to zero, with ones on the diagonal past its last dof.
__device__ void clear_tiles(float* tiles, int tiles_per_side, int dofs) {
    const int stored = dofs > TILE / 2 ? TILE : TILE / 2, lane = threadIdx.x % 32;
    if (lane >= stored) return;
    for (int down = 0; down < tiles_per_side; down++) {
        for (int across = down; across < tiles_per_side; across++) {
            float* tile = tiles + (down * tiles_per_side + across) * TILE * TILE;
            const bool is_padding = across == down && down * TILE + lane >= dofs;
            for (int i = threadIdx.x / 32; i < stored; i += SPARSE_THREADS / 32)
                tile[i * TILE + lane] = is_padding && i == lane;
        }
    }
}

// J in compressed rows. A run is the consecutive rows of one constraint, which have the same columns.
struct SparseJ {
    const int (*row_length)[NJMAX], (*row_address)[NJMAX], (*columns)[NONZEROS];
    const float (*values)[NONZEROS];
    const int *run_count, (*run_first_row)[NJMAX], (*run_length)[NJMAX];
};

// Each block takes all the sparse groups of one world. In most scenes few worlds have any, and a block's latency
// counts. So the whole block shares each phase, with one thread per row or entry of M, and then with one warp per run.
extern "C" __global__ void __launch_bounds__(SPARSE_THREADS)
    sparse_groups(Groups groups, Rows rows, Cones cones, const float* __restrict__ padded_qacc,
                  const float* __restrict__ M, float* __restrict__ H, SparseJ J, const int* __restrict__ nefc,
                  const int* __restrict__ group_of_row, const int* __restrict__ padded_of_dof,
                  const int* __restrict__ M_rows, const int* __restrict__ M_columns) {
    __shared__ float qacc[DOFS];
    __shared__ Place places[DOFS];
    const size_t world = blockIdx.x;
    const auto is_sparse = [&](int group) {
        return groups.tiles_per_side[world][group] > 0 & groups.dense[world][group].dofs == 0;
    };
    bool has_work = false;
    for (int group = threadIdx.x; group < GROUPS; group += SPARSE_THREADS) has_work |= is_sparse(group);
    if (!__syncthreads_or(has_work)) return;

    // Clear the groups' tiles, and find each dof's place in them. A thread has one dof.
    float* pool = H + world * TILES * TILE * TILE;
    const int padded_dof = threadIdx.x < DOFS ? padded_of_dof[world * DOFS + threadIdx.x] : -1;
    Place place = {-1, 0};
    for (int group = 0; group < GROUPS; group++) {
        if (!is_sparse(group)) continue;
        const int tiles_per_side = groups.tiles_per_side[world][group],
                  start = groups.first_tile[world][group] * TILE * TILE;
        clear_tiles(pool + start, tiles_per_side, groups.dofs[world][group]);
        const int k = padded_dof - groups.first_padded_dof[world][group];
        if (0 <= k && k < groups.dofs[world][group])
            place = {start + (k / TILE * tiles_per_side * TILE + k % TILE) * TILE, k / TILE * TILE * TILE + k % TILE};
    }
    if (threadIdx.x < DOFS) {
        places[threadIdx.x] = place;
        qacc[threadIdx.x] = padded_qacc[world * PADDED_DOFS + padded_dof];
    }
    __syncthreads();

    for (int entry = threadIdx.x; entry < ENTRIES; entry += SPARSE_THREADS)
        add_entry(pool, places[M_rows[entry]], places[M_columns[entry]], M[world * ENTRIES + entry]);

    const int* columns = J.columns[world];
    const float* values = J.values[world];
    const int row_count = min(nefc[world], NJMAX);
    for (int row = threadIdx.x; row < row_count; row += SPARSE_THREADS) {
        if (!is_sparse(group_of_row[world * NJMAX + row])) continue;
        const int begin = J.row_address[world][row], end = begin + J.row_length[world][row];
        float product = 0;
#pragma unroll 8
        for (int k = begin; k < end; k++) product = fmaf(values[k], qacc[columns[k]], product);
        rows.jaref[world][row] = product - rows.aref[world][row];
    }
    if (ELLIPTIC) __syncthreads();
    for (int row = threadIdx.x; row < row_count; row += SPARSE_THREADS) {
        if (!is_sparse(group_of_row[world * NJMAX + row])) continue;
        const float weight = update_row(rows, cones, world, row, rows.jaref[world][row]);
        // A dof's friction is in no run. Its row of J is a single 1, unless J had no room for that.
        if (rows.type[world][row] == FRICTION_DOF && J.row_length[world][row] > 0) {
            const Place diagonal = places[columns[J.row_address[world][row]]];
            add_entry(pool, diagonal, diagonal, weight);
        }
    }
    __syncthreads();

    // The lanes share the pairs of a run's columns, and each pair is summed over the run's rows.
    const int lane = threadIdx.x % 32;
    for (int run = threadIdx.x / 32; run < J.run_count[world]; run += SPARSE_THREADS / 32) {
        const int row = J.run_first_row[world][run];
        const int length = J.run_length[world][run];
        const int width = J.row_length[world][row], address = J.row_address[world][row];
        const float weight =
            lane < length && rows.state[world][row + lane] == QUADRATIC ? rows.D[world][row + lane] : 0;
        const unsigned quadratic_rows = __ballot_sync(ALL_LANES, weight != 0);
        const int pairs = quadratic_rows ? width * (width + 1) / 2 : 0;
        for (int first = 0; first < pairs; first += 32) {
            // The root is exact enough for far more than DOFS columns.
            const int pair = min(first + lane, pairs - 1);
            const int i = (sqrtf(8 * pair + 1) - 1) / 2, j = pair - i * (i + 1) / 2;
            const Place place_i = places[columns[address + i]], place_j = places[columns[address + j]];
            float sum = 0;
            for (unsigned left = quadratic_rows; left; left &= left - 1) {
                const int k = __ffs(left) - 1;
                const float* entries = values + address + k * width;
                sum += entries[i] * __shfl_sync(ALL_LANES, weight, k) * entries[j];
            }
            if (first + lane < pairs) add_entry(pool, place_i, place_j, sum);
        }
    }
}
