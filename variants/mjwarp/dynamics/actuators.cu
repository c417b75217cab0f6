// Computes the forces of actuators that have no state, and whose gain and bias are affine in length and velocity.
//
// actuators.py defines the macros ACTUATORS and CONTROLS, and CLAMPS_CONTROLS, which is 0 if the model disables that.
#include "../../rigid/world_blocks.h"

struct alignas(8) Actuator {
    short control;  // Its index in `ctrl`, or -1.
    short has_affine_gain, has_bias;
    short is_on_tendon;  // A later kernel then limits its force.
};

// The first three of an actuator's ten parameters.
struct alignas(8) Affine {
    float constant, per_length, per_velocity, unused[7];

    __device__ float at(float length, float velocity) const {
        return constant + per_length * length + per_velocity * velocity;
    }
};

struct Limits {
    const bool* is_limited;
    Parameter<float2> ranges;

    __device__ float clamp(float value, unsigned world, unsigned index) const {
        const float2 range = ranges(world, index);
        return is_limited[index] ? fminf(fmaxf(value, range.x), range.y) : value;
    }
};

extern "C" __global__ void affine_actuators(unsigned worlds, const Actuator* actuators, Parameter<Affine> gains,
                                            Parameter<Affine> biases, Limits control_limits, Limits force_limits,
                                            const float* ctrl, const float (*lengths)[ACTUATORS],
                                            const float (*velocities)[ACTUATORS], float (*forces)[ACTUATORS]) {
    Block(worlds).for_each<ACTUATORS>([&](Item item) {
        const Actuator actuator = actuators[item.index];
        const float length = lengths[item.world][item.index];
        const float velocity = velocities[item.world][item.index];
        const Affine gain = gains(item.world, item.index);
        const Affine bias = biases(item.world, item.index);

        float control = 0;
        if (actuator.control >= 0) {
            control = ctrl[size_t{item.world} * CONTROLS + actuator.control];
            if (CLAMPS_CONTROLS) control = control_limits.clamp(control, item.world, actuator.control);
        }
        float force = control * (actuator.has_affine_gain ? gain.at(length, velocity) : gain.constant);
        if (actuator.has_bias) force += bias.at(length, velocity);
        forces[item.world][item.index] =
            actuator.is_on_tendon ? force : force_limits.clamp(force, item.world, item.index);
    });
}
