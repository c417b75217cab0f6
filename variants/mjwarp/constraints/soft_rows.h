// Turns a constraint's violation and velocity into the parameters of its row, by MuJoCo's model of soft constraints.
// See "Solver parameters" in the chapter "Modeling" of MuJoCo's manual.
//
// soft_rows.py defines these macros:
//   NJMAX, PADDED_NJMAX  row slots per world; D and J have the padded number
//   REFSAFE              whether a time constant is raised to two time steps
#pragma once
#include "../model_field.h"

constexpr float MIN_VALUE = 1e-15f, MIN_IMPEDANCE = 0.0001f, MAX_IMPEDANCE = 0.9999f;

struct Solimp {
    float at_zero, at_width;  // The impedances at no violation, and from `width` on.
    float width, midpoint, power;
};

struct SoftRow {
    int type;
    float violation;  // The distance less the margin.
    float margin, velocity, frictionloss, invweight;
    float2 solref;
    Solimp solimp;
};

// The arrays of `Data.efc` that have one number per row.
struct RowArrays {
    int *type, *id;
    float *pos, *margin, *D, *vel, *aref, *frictionloss;
};

__device__ inline float clamp(float x, float low, float high) { return fminf(fmaxf(x, low), high); }
__device__ inline float clamp_impedance(float x) { return clamp(x, MIN_IMPEDANCE, MAX_IMPEDANCE); }

__device__ inline float impedance_at(float violation, const Solimp& solimp) {
    const float low = clamp_impedance(solimp.at_zero), high = clamp_impedance(solimp.at_width);
    if (low == high || solimp.width <= MIN_VALUE) return 0.5f * (low + high);
    const float x = fabsf(violation) / solimp.width;
    if (x <= 0) return low;
    if (x >= 1) return high;
    if (solimp.power <= 1) return low + x * (high - low);

    // Two power curves, one from each end, meet at the midpoint.
    const float midpoint = clamp_impedance(solimp.midpoint);
    const bool is_first_curve = x <= midpoint;
    const float span = is_first_curve ? midpoint : 1 - midpoint;
    const float share = (is_first_curve ? x : 1 - x) / span;
    const float rise = span * (solimp.power == 2 ? share * share : powf(share, solimp.power));
    return clamp(low + (is_first_curve ? rise : 1 - rise) * (high - low), low, high);
}

// Writes all of a row but its id and its part of J.
__device__ inline void write_row(const RowArrays& efc, size_t world, int row, const SoftRow& soft, float timestep) {
    // A positive solref is a time constant and a damping ratio. A negative one is a stiffness and a damping.
    const auto [first, second] = soft.solref;
    const float time = REFSAFE ? fmaxf(first, 2 * timestep) : first;
    const float high = clamp_impedance(soft.solimp.at_width);
    const float squared_period = first <= 0 ? 1 : time * time * second * second;
    const float stiffness = __fdividef(first <= 0 ? -first : 1, fmaxf(high * high * squared_period, MIN_VALUE));
    const float damping = __fdividef(second <= 0 ? -second : 2, fmaxf(second <= 0 ? high : high * time, MIN_VALUE));
    const float impedance = impedance_at(soft.violation, soft.solimp);

    const size_t at = world * NJMAX + row;
    efc.type[at] = soft.type;
    efc.pos[at] = soft.violation + soft.margin;
    efc.margin[at] = soft.margin;
    efc.vel[at] = soft.velocity;
    efc.frictionloss[at] = soft.frictionloss;
    efc.aref[at] = -stiffness * impedance * soft.violation - damping * soft.velocity;
    const float compliance = __fdividef(soft.invweight * (1 - impedance), impedance);
    efc.D[world * PADDED_NJMAX + row] = __fdividef(1, fmaxf(compliance, MIN_VALUE));
}
