// Computes each body's velocity `cvel`, and the rate `cdof_dot` at which each dof's motion changes.
//
// velocities.py defines the macros BODIES, DOFS and DOF_PARENTS.
#include "../../rigid/spatial.h"
#include "tree_sums.h"

extern "C" __global__ void body_velocities(
    unsigned worlds,
    const int* __restrict__ last_dofs,     // For each body, the last dof that moves it, or -1.
    const int* __restrict__ carrier_dofs,  // For each dof, the last dof that moves its axis, or -1.
    const float (*__restrict__ qvel)[DOFS], const Spatial (*__restrict__ cdof)[DOFS], Spatial (*cvel)[BODIES],
    Spatial (*cdof_dot)[DOFS]) {
    __shared__ Staged<Spatial, DOFS> sums, rates;
    __shared__ Staged<Spatial, BODIES> velocities;
    const Block block(worlds);

    block.for_each<DOFS>([&](Item dof) { sums[dof] = qvel[dof.world][dof.index] * cdof[dof.world][dof.index]; });
    __syncthreads();
    sum_ancestors<DOF_PARENTS>(block, sums.rows, sums.rows);
    __syncthreads();

    const auto velocity_after = [&](unsigned slot, int dof) { return dof < 0 ? Spatial{} : sums.rows[slot][dof]; };
    block.for_each<BODIES>([&](Item body) { velocities[body] = velocity_after(body.slot, last_dofs[body.index]); });
    block.for_each<DOFS>([&](Item dof) {
        rates[dof] = cross_motion(velocity_after(dof.slot, carrier_dofs[dof.index]), cdof[dof.world][dof.index]);
    });
    __syncthreads();
    block.store(cvel, velocities);
    block.store(cdof_dot, rates);
}
