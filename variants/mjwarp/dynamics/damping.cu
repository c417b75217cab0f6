// Forms the matrix M - h D of the implicit integrators. D is the derivative of the forces by the velocities: what
// `partial` has from the actuators, less each dof's damping on the diagonal.
//
// damping.py defines the macros DOFS, ENTRIES and ACTUATORS_PER_DOF, and DAMPED, which is 0 if the model disables that.
#include "../../inertia/dof_actuators.h"

// A damping force is -v (linear + polynomial.x |v| + polynomial.y v^2).
struct Damping {
    Parameter<float> linear;
    Parameter<float2> polynomial;

    // Returns the derivative of the force's magnitude by the speed.
    __device__ float slope(unsigned world, unsigned index, float speed) const {
        const float2 higher = polynomial(world, index);
        return linear(world, index) + 2 * higher.x * speed + 3 * higher.y * speed * speed;
    }
};

// `result` may be `partial`.
extern "C" __global__ void damped_mass(unsigned worlds,
                                       const int* __restrict__ diagonal_dofs,  // For each entry, its dof or -1.
                                       Parameter<float> timestep, DofActuators actuators, Damping dof_damping,
                                       Damping actuator_damping, const float (*qvel)[DOFS], const float (*M)[ENTRIES],
                                       const float (*partial)[ENTRIES], float (*result)[ENTRIES]) {
    __shared__ Staged<float, DOFS> slopes;
    const Block block(worlds);

    if (DAMPED) {
        block.for_each<DOFS>([&](Item dof) {
            const float speed = fabsf(qvel[dof.world][dof.index]);
            float slope = dof_damping.slope(dof.world, dof.index, speed);
            actuators.for_each(dof, [&](int actuator, float squared_ratio) {
                slope += actuator_damping.slope(dof.world, actuator, speed) * squared_ratio;
            });
            slopes[dof] = slope;
        });
        __syncthreads();
    }

    block.for_each<ENTRIES>([&](Item entry) {
        const int dof = diagonal_dofs[entry.index];
        float derivative = partial[entry.world][entry.index];
        if (DAMPED && dof >= 0) derivative -= slopes.rows[entry.slot][dof];
        result[entry.world][entry.index] = M[entry.world][entry.index] - timestep(entry.world) * derivative;
    });
}
