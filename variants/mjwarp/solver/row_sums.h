// The two sums over constraint rows that a Newton iteration needs: J' force, and J' D J over the quadratic rows.
//
// J' D J is computed on tensor cores, eight rows at a time, with the accuracy of float32. Each entry of sqrt(D) J is
// split into two TF32 numbers, and three of their four products are kept. Tensor cores truncate their sums, so the
// running totals are added outside them (Ootomo and Yokota, 2022).
//
// The dofs form tiles of eight. As `mma.m16n8k8` has it, lanes 4 n to 4 n + 3 serve dof n of each tile.
// Of eight rows, each of these four lanes takes two.
#pragma once
#include "jacobian.h"

template <int NV> class RowSums {
    static constexpr int TILES = (NV + 7) / 8;
    static constexpr int STRIP_PITCH = 8 * TILES + 4;

  public:
    static constexpr int WORKSPACE_FLOATS = 8 * STRIP_PITCH;

    // Adds the first `count` rows of a chunk. Each lane passes its own row.
    __device__ void add(JacobianChunk<NV>& chunk, int count, const Row& row, float* workspace) {
        __syncwarp();
        ((float2*)workspace)[lane_id()] = {row.is_quadratic(row.residual) ? fast_sqrt(row.D) : 0, row.force()};
        __syncwarp();
#pragma unroll 1
        for (int first = 0; first < count; first += 8) {
            const float4 both = ((const float4*)workspace)[first / 2 + pair()];
            const float scales[] = {both.x, both.z}, forces[] = {both.y, both.w};
            float high[TILES + 1][2] = {}, low[TILES + 1][2] = {};  // A tile of zeros completes the last 16 dofs.
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
                for (int n = 0; n < 2; n++) {
                    const int dof = tile < NV / 8 ? 8 * tile + dof_in_tile() : min(8 * tile + dof_in_tile(), NV - 1);
                    const float entry = chunk.row(first + 2 * pair() + n)[dof];
                    force_terms[tile] += entry * forces[n];
                    split(entry * scales[n], high[tile][n], low[tile][n]);
                }
            }
#pragma unroll
            for (int top = 0; top < TILES; top += 2) {
#pragma unroll
                for (int column = 0; column < TILES; column++) {
                    if (column < top) continue;
                    float product[4] = {};
                    multiply_add(low[top], low[top + 1], high[column], product);
                    multiply_add(high[top], high[top + 1], low[column], product);
                    multiply_add(high[top], high[top + 1], high[column], product);
#pragma unroll
                    for (int n = 0; n < 4; n++) blocks[top + n / 2][column][n % 2] += product[n];
                }
            }
        }
    }

    // Returns J' force.
    __device__ DofVector<NV> constraint_force(float* workspace) const {
        __syncwarp();
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) workspace[32 * tile + lane_id()] = force_terms[tile];
        __syncwarp();
        DofVector<NV> force = {};
#pragma unroll
        for (int s = 0; s < force.SLOTS; s++) {
            if (32 * s + lane_id() >= NV) continue;
            const float4 terms = ((const float4*)workspace)[32 * s + lane_id()];
            force.slot[s] = (terms.x + terms.y) + (terms.z + terms.w);
        }
        return force;
    }

    // Returns M + J' D J. The sums reach the lanes that own their rows through shared memory, eight columns at a time.
    // A lane without a dof gets a copy of the last dof's sums, which `solve` ignores.
    __device__ SymmetricMatrix<NV> hessian(SymmetricMatrix<NV> M, float* workspace) const {
        const auto strip = (float (*)[STRIP_PITCH])workspace;
#pragma unroll
        for (int column = 0; column < TILES; column++) {
            __syncwarp();
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                if (column >= tile / 2 * 2) {
                    strip[2 * pair()][8 * tile + dof_in_tile()] = blocks[tile][column][0];
                    strip[2 * pair() + 1][8 * tile + dof_in_tile()] = blocks[tile][column][1];
                } else {
                    const float* mirrored = blocks[column][tile];
                    *(float2*)&strip[dof_in_tile()][8 * tile + 2 * pair()] = {mirrored[0], mirrored[1]};
                }
            }
            __syncwarp();
#pragma unroll
            for (int n = 0; n < 8; n++) {
                const int dof = 8 * column + n;
                if (dof < NV) M.row[dof] += strip[n][min(lane_id(), NV - 1)];
                if (dof < NV && dof >= 32) M.corner[dof % 32] += strip[n][min(32 + lane_id(), NV - 1)];
            }
        }
        return M;
    }

  private:
    float force_terms[TILES] = {};
    // This lane's two entries of each 8 x 8 block of J' D J. Blocks that lie wholly below the diagonal's 16 x 16
    // blocks are not computed.
    float blocks[TILES + 1][TILES][2] = {};

    __device__ static int dof_in_tile() { return lane_id() / 4; }
    __device__ static int pair() { return lane_id() % 4; }

    // Splits x into its leading 11 bits, rounded to nearest, and the rest (Veltkamp's method).
    __device__ static void split(float x, float& high, float& low) {
        high = __fmaf_rn(-8192, x, __fmaf_rn(8192, x, x));
        low = __fsub_rn(x, high);
    }

    // Adds to a 16 x 8 block the product of two tiles of dofs with a third, over eight rows.
    __device__ static void multiply_add(const float* top, const float* bottom, const float* column, float* block) {
        asm volatile(
            "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(block[0]), "+f"(block[1]), "+f"(block[2]), "+f"(block[3])
            : "r"(__float_as_uint(top[0])), "r"(__float_as_uint(bottom[0])), "r"(__float_as_uint(top[1])),
              "r"(__float_as_uint(bottom[1])), "r"(__float_as_uint(column[0])), "r"(__float_as_uint(column[1])));
    }
};
