// The actuators that add their armature and damping to each dof. problem.py makes the table.
// The kernel's launch defines ACTUATORS_PER_DOF, which is the table's width.
#pragma once

#include "../rigid/spatial.h"
#include "../rigid/world_blocks.h"

struct DofActuators {
    const int* table;  // For each dof, its actuators, and then -1.
    Parameter<Spatial> gear;

    // Calls `function` with each actuator of a dof, and the square of its gear ratio.
    template <class Function> __device__ void for_each(Item dof, Function function) const {
        for (int n = 0; n < ACTUATORS_PER_DOF; n++) {
            const int actuator = table[dof.index * ACTUATORS_PER_DOF + n];
            if (actuator < 0) break;
            const float ratio = gear(dof.world, actuator).angular.x;
            function(actuator, ratio * ratio);
        }
    }
};
