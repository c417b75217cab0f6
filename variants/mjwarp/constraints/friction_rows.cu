// The rows of the dofs that have dry friction.
#include "joint_rows.h"

extern "C" __global__ void __launch_bounds__(THREADS)
    friction_rows(unsigned worlds, MODEL_FIELD(float, timestep), MODEL_FIELD(float, invweight),
                  MODEL_FIELD(float2, solref), MODEL_FIELD(Solimp, solimp), MODEL_FIELD(float, frictionloss),
                  const float* __restrict__ qvel, int* __restrict__ dof_frictionadr, Outputs out, RowArrays efc) {
    RowWriter writer(worlds, out, efc);
    const size_t world = writer.world;
    for (int dof = writer.lane; dof - writer.lane < DOFS; dof += LANES) {
        const float loss = dof < DOFS ? frictionloss.of(world)[dof] : 0;
        const int row = writer.append(loss > 0, dof, *timestep.of(world), [&](Entries& entries) {
            entries = {dof, 1, -1};
            return SoftRow{.type = TYPE,
                           .velocity = qvel[world * DOFS + dof],
                           .frictionloss = loss,
                           .invweight = invweight.of(world)[dof],
                           .solref = solref.of(world)[dof],
                           .solimp = solimp.of(world)[dof]};
        });
        if (writer.has_world && dof < DOFS) dof_frictionadr[world * DOFS + dof] = row;
    }
    writer.finish();
}
