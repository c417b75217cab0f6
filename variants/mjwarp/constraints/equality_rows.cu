// The rows of the equalities that tie a joint to a polynomial of another joint, or to a constant.
#include "joint_rows.h"

struct EqualityData {
    float coefficients[5], unused[7];
};

extern "C" __global__ void __launch_bounds__(THREADS)
    equality_rows(unsigned worlds, MODEL_FIELD(float, timestep), MODEL_FIELD(float, invweight),
                  MODEL_FIELD(float2, solref), MODEL_FIELD(Solimp, solimp), MODEL_FIELD(EqualityData, eq_data),
                  MODEL_FIELD(float, qpos0), const float* __restrict__ qvel, const float* __restrict__ qpos,
                  const bool* __restrict__ is_active, const int* __restrict__ equalities,
                  const int* __restrict__ first_joints, const int* __restrict__ second_joints,
                  const int* __restrict__ jnt_qposadr, const int* __restrict__ jnt_dofadr, Outputs out, RowArrays efc) {
    RowWriter writer(worlds, out, efc);
    const size_t world = writer.world;
    const auto displacement = [&](int joint) {
        return qpos[world * qpos0_LENGTH + jnt_qposadr[joint]] - qpos0.of(world)[jnt_qposadr[joint]];
    };
    for (int item = writer.lane; item - writer.lane < ITEMS; item += LANES) {
        const int id = equalities[min(item, ITEMS - 1)];
        const int first = first_joints[id], second = second_joints[id];
        writer.append(
            item < ITEMS && is_active[world * eq_data_LENGTH + id], id, *timestep.of(world), [&](Entries& entries) {
                // Without a second joint, the first is held at the constant coefficient.
                const bool has_second = second >= 0;
                const int other = has_second ? second : first;
                const int dof = jnt_dofadr[first], other_dof = jnt_dofadr[other];
                const float* c = eq_data.of(world)[id].coefficients;
                const float x = displacement(other);
                const float target = has_second ? c[0] + x * (c[1] + x * (c[2] + x * (c[3] + x * c[4]))) : c[0];
                const float slope = has_second ? c[1] + x * (2 * c[2] + x * (3 * c[3] + x * 4 * c[4])) : 0;
                const float other_invweight = invweight.of(world)[other_dof];
                entries = {dof, 1, has_second ? other_dof : -1, -slope};
                return SoftRow{.type = TYPE,
                               .violation = displacement(first) - target,
                               .velocity = qvel[world * DOFS + dof] - qvel[world * DOFS + other_dof] * slope,
                               .invweight = invweight.of(world)[dof] + (has_second ? other_invweight : 0),
                               .solref = solref.of(world)[id],
                               .solimp = solimp.of(world)[id]};
            });
    }
    writer.finish();
}
