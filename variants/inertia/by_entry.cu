// Fills the mass matrix from composite inertias in global memory. by_entry.h has the method.
#include "by_entry.h"

extern "C" __global__ void mass_entries(unsigned worlds, MassMatrix matrix, const Inertia (*__restrict__ crb)[BODIES]) {
    const Block block(worlds);
    matrix.fill(block, crb + block.first_world);
}
