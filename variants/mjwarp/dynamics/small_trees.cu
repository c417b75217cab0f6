// Factorises M = U' U and solves M x = y for trees of at most six dofs, with one thread per (world, tree).
// The factor stays in registers until it is complete, so no step waits for global memory.
//
// small_trees.py defines these macros:
//   SIZE, TREES                  dofs per tree, and trees per world
//   M_WIDTH, FACTOR_WIDTH, DOFS  the lengths of a world's M, of its factors, and of its x
#include "../../rigid/world_blocks.h"

struct Tree {
    int first_dof, first_entry;
    int first_factor;  // It is negative if M stores only the tree's diagonal. Otherwise M stores a full triangle.
};

// A diagonal tree's factor is the reciprocal of its diagonal. Any other's is the upper triangle of a square.
extern "C" __global__ void solve_small_trees(unsigned worlds, const Tree* trees, const float (*M)[M_WIDTH],
                                             const float (*y)[DOFS], float (*x)[DOFS], float (*reciprocals)[DOFS],
                                             float* factors) {
    Block(worlds).for_each<TREES>([&](Item item) {
        const Tree tree = trees[item.index];
        const float* entries = M[item.world] + tree.first_entry;
        float values[SIZE], inverses[SIZE];
#pragma unroll
        for (int i = 0; i < SIZE; i++) values[i] = y[item.world][tree.first_dof + i];

        if (tree.first_factor < 0) {
#pragma unroll
            for (int i = 0; i < SIZE; i++) inverses[i] = entries[i];
#pragma unroll
            for (int i = 0; i < SIZE; i++) {
                inverses[i] = 1 / inverses[i];
                reciprocals[item.world][tree.first_dof + i] = inverses[i];
                x[item.world][tree.first_dof + i] = inverses[i] * values[i];
            }
            return;
        }

        float U[SIZE][SIZE];
#pragma unroll
        for (int j = 0; j < SIZE; j++)
#pragma unroll
            for (int i = 0; i <= j; i++) U[i][j] = *entries++;

        // Finish row i of U and element i of U'^-1 y, and subtract their share from the rest.
        float* factor = factors + size_t{item.world} * FACTOR_WIDTH + tree.first_factor;
#pragma unroll
        for (int i = 0; i < SIZE; i++) {
            U[i][i] = sqrtf(U[i][i]);
            inverses[i] = 1 / U[i][i];
            values[i] *= inverses[i];
#pragma unroll
            for (int j = i + 1; j < SIZE; j++) {
                U[i][j] *= inverses[i];
                values[j] -= U[i][j] * values[i];
#pragma unroll
                for (int k = i + 1; k <= j; k++) U[k][j] -= U[i][k] * U[i][j];
            }
#pragma unroll
            for (int j = i; j < SIZE; j++) factor[i * SIZE + j] = U[i][j];
        }

#pragma unroll
        for (int i = SIZE - 1; i >= 0; i--) {
#pragma unroll
            for (int j = i + 1; j < SIZE; j++) values[i] -= U[i][j] * values[j];
            values[i] *= inverses[i];
            x[item.world][tree.first_dof + i] = values[i];
        }
    });
}
