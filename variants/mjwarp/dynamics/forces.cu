// The recursive Newton-Euler algorithm: computes each body's acceleration `cacc`, the force `cfrc_body` that it takes,
// and the sum `cfrc_int` of those forces over its subtree.
//
// forces.py defines these macros:
//   BODIES, DOFS, BODY_PARENTS, DOF_PARENTS  the tree
//   WITH_QACC                                whether the joints' accelerations count
//   WITH_EXTERNAL                            whether the external forces count
#include "../../rigid/spatial.h"
#include "tree_sums.h"

extern "C" __global__ void body_forces(
    unsigned worlds,
    const int* __restrict__ last_dofs,  // For each body, the last dof that moves it, or -1.
    Parameter<Vec3> gravity, const float (*__restrict__ qvel)[DOFS], const float (*__restrict__ qacc)[DOFS],
    const Spatial (*__restrict__ cdof)[DOFS], const Spatial (*__restrict__ cdof_dot)[DOFS],
    const Inertia (*__restrict__ cinert)[BODIES], const Spatial (*__restrict__ cvel)[BODIES],
    const Spatial (*__restrict__ cfrc_ext)[BODIES], Spatial (*cacc)[BODIES], Spatial (*cfrc_body)[BODIES],
    Spatial (*cfrc_int)[BODIES]) {
    __shared__ Staged<Spatial, DOFS> sums;
    __shared__ Staged<Spatial, BODIES> accelerations, forces, subtree_forces;
    const Block block(worlds);

    block.for_each<DOFS>([&](Item dof) {
        Spatial term = qvel[dof.world][dof.index] * cdof_dot[dof.world][dof.index];
        if (WITH_QACC) term = term + qacc[dof.world][dof.index] * cdof[dof.world][dof.index];
        sums[dof] = term;
    });
    __syncthreads();
    sum_ancestors<DOF_PARENTS>(block, sums.rows, sums.rows);
    __syncthreads();

    block.for_each<BODIES>([&](Item body) {
        const Inertia inertia = cinert[body.world][body.index];
        const Spatial velocity = cvel[body.world][body.index];
        const int dof = last_dofs[body.index];
        Spatial acceleration = dof < 0 ? Spatial{} : sums.rows[body.slot][dof];
        acceleration.linear = acceleration.linear - gravity(body.world);
        Spatial force = inertia * acceleration + cross_force(velocity, inertia * velocity);
        if (WITH_EXTERNAL) force = force - cfrc_ext[body.world][body.index];
        accelerations[body] = acceleration;
        forces[body] = body.index ? force : Spatial{};
    });
    __syncthreads();
    sum_subtrees<BODY_PARENTS>(block, forces.rows, subtree_forces.rows);
    block.store(cacc, accelerations);
    block.store(cfrc_body, forces);
    __syncthreads();
    block.store(cfrc_int, subtree_forces);
}
