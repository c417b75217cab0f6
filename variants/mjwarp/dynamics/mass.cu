// Sums the bodies' inertias over their subtrees, and fills the mass matrix from those sums in shared memory.
//
// mass.py defines the macros of by_entry.h, and BODY_PARENTS, in which the world body has no children.
#include "../../inertia/by_entry.h"
#include "tree_sums.h"

extern "C" __global__ void composite_mass(unsigned worlds, MassMatrix matrix,
                                          const Inertia (*__restrict__ cinert)[BODIES], Inertia (*crb)[BODIES]) {
    __shared__ Staged<Inertia, BODIES> composites;
    const Block block(worlds);

    sum_subtrees<BODY_PARENTS>(block, cinert + block.first_world, composites.rows);
    __syncthreads();
    matrix.fill(block, composites.rows);
    block.store(crb, composites);
}
