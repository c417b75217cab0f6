// The rows of the slide and hinge joints that are within their margin of a limit.
#include "joint_rows.h"

extern "C" __global__ void __launch_bounds__(THREADS)
    limit_rows(unsigned worlds, MODEL_FIELD(float, timestep), MODEL_FIELD(float, invweight),
               MODEL_FIELD(float2, solref), MODEL_FIELD(Solimp, solimp), MODEL_FIELD(float2, ranges),
               MODEL_FIELD(float, margins), const float* __restrict__ qvel, const float* __restrict__ qpos, int nq,
               const int* __restrict__ limited_joints, const int* __restrict__ jnt_qposadr,
               const int* __restrict__ jnt_dofadr, Outputs out, RowArrays efc) {
    RowWriter writer(worlds, out, efc);
    const size_t world = writer.world;
    for (int item = writer.lane; item - writer.lane < ITEMS; item += LANES) {
        const int joint = limited_joints[min(item, ITEMS - 1)], dof = jnt_dofadr[joint];
        const float position = qpos[world * nq + jnt_qposadr[joint]], margin = margins.of(world)[joint];
        const float2 range = ranges.of(world)[joint];
        const float above_lower = position - range.x, below_upper = range.y - position;
        const int rows = item < ITEMS ? (above_lower < margin) + (below_upper < margin) : 0;

        // A joint has two rows if it is within the margin of both limits. The lower limit comes first.
#pragma unroll 1
        for (int n = 0; n < 2; n++) {
            writer.append(n < rows, joint, *timestep.of(world), [&](Entries& entries) {
                const bool is_lower = n == 0 && above_lower < margin;
                const float sign = is_lower ? 1 : -1;
                entries = {dof, sign, -1};
                return SoftRow{.type = TYPE,
                               .violation = (is_lower ? above_lower : below_upper) - margin,
                               .margin = margin,
                               .velocity = sign * qvel[world * DOFS + dof],
                               .invweight = invweight.of(world)[dof],
                               .solref = solref.of(world)[joint],
                               .solimp = solimp.of(world)[joint]};
            });
        }
    }
    writer.finish();
}
