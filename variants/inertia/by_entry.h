// Fills the mass matrix M of a block's worlds, in two phases:
//   1. One thread per (world, dof) puts the dof's motion, momentum and armature in shared memory.
//   2. One thread per (world, entry of M) takes the dot product of one momentum and one motion.
// Neighbouring threads write neighbouring entries, so M is written in whole 32-byte sectors.
//
// by_entry.py defines the macros DOFS, BODIES and ENTRIES, which are the model's nv, nbody and nM.
#pragma once

#include "dof_actuators.h"

struct MassMatrix {
    const ushort2* entries;  // The (row, column) of each entry of M.
    const int* dof_bodyid;
    DofActuators actuators;
    Parameter<float> dof_armature, actuator_armature;
    const Spatial (*cdof)[DOFS];
    float (*M)[ENTRIES];

    // `crb` has the composite inertias of the block's worlds, in global or in shared memory.
    __device__ void fill(Block block, const Inertia (*crb)[BODIES]) const {
        __shared__ Staged<Spatial, DOFS> motions, momenta;
        __shared__ Staged<float, DOFS> armatures;

        block.for_each<DOFS>([&](Item dof) {
            const Spatial motion = cdof[dof.world][dof.index];
            float armature = dof_armature(dof.world, dof.index);
            actuators.for_each(dof, [&](int actuator, float squared_ratio) {
                armature += actuator_armature(dof.world, actuator) * squared_ratio;
            });
            momenta[dof] = crb[dof.slot][__ldg(dof_bodyid + dof.index)] * motion;
            motions[dof] = motion;
            armatures[dof] = armature;
        });
        __syncthreads();

        // A thread keeps its entry from one world to the next, so that all its addresses differ only by constants.
        constexpr unsigned WORLDS_AT_ONCE = THREADS > ENTRIES ? THREADS / ENTRIES : 1;
        for (unsigned n = threadIdx.x; n < WORLDS_AT_ONCE * ENTRIES; n += THREADS) {
            const ushort2 entry = entries[n % ENTRIES];
#pragma unroll 4
            for (unsigned slot = n / ENTRIES; slot < block.world_count; slot += WORLDS_AT_ONCE) {
                const float armature = entry.x == entry.y ? armatures.rows[slot][entry.x] : 0;
                const float product = dot(momenta.rows[slot][entry.x], motions.rows[slot][entry.y]);
                M[block.first_world + slot][n % ENTRIES] = product + armature;
            }
        }
    }
};
