// The solver's parameters of the contact rows of pyramidal cones, with one warp per world and one lane per row.
//
// contact_parameters.py defines these macros, and those of soft_rows.h:
//   WARPS                     warps, and so worlds, per block
//   SHARES                    warps that take turns at a world's rows; blockIdx.y selects one
//   ISLANDS                   slots per world for islands, or 0 if the rows are not ordered by island
//   FRICTIONLESS, PYRAMIDAL   MuJoCo's types of a contact's row
#include "soft_rows.h"

// Each row waits for a chain of four loads, so the kernel is limited to the registers that allow full occupancy.
extern "C" __global__ void __maxnreg__(32)
    contact_parameters(unsigned worlds, const int* __restrict__ geom_bodyid, MODEL_FIELD(float, timestep),
                       MODEL_FIELD(float, impratio_invsqrt), MODEL_FIELD(float2, body_invweight),
                       // Per world:
                       const int* __restrict__ ne, const int* __restrict__ nf, const int* __restrict__ nl,
                       const int* __restrict__ nefc, const int* __restrict__ nisland,
                       const int2* __restrict__ island_rowadr, const int* __restrict__ island_iefcadr,
                       const int* __restrict__ island_nefc, const float* __restrict__ Jqvel,
                       // Per contact:
                       const float* __restrict__ dist, const float* __restrict__ includemargin,
                       const int* __restrict__ condim, const int2* __restrict__ geom,
                       const float* __restrict__ friction, const float2* __restrict__ solref,
                       const Solimp* __restrict__ solimp, const RowArrays efc) {
    const size_t world = blockIdx.x * WARPS + threadIdx.x / 32;
    if (world >= worlds) return;
    const float2* invweights = body_invweight.of(world);
    const float friction_scale = *impratio_invsqrt.of(world), step = *timestep.of(world);
    const int first = threadIdx.x % 32 + (SHARES > 1 ? 32 * blockIdx.y : 0);

    // Contact rows are the last rows of their world, or of their island.
    const int parts = ISLANDS ? nisland[world] : 1;
    for (int part = 0; part < parts; part++) {
        const size_t island = world * ISLANDS + part;
        const int begin = ISLANDS ? island_rowadr[island].y : ne[world] + nf[world] + nl[world];
        const int end = min(ISLANDS ? island_iefcadr[island] + island_nefc[island] : nefc[world], NJMAX);
        for (int row = begin + first; row < end; row += 32 * SHARES) {
            const int contact = efc.id[world * NJMAX + row];
            if (contact < 0) continue;
            const bool has_friction = condim[contact] > 1;
            const float mu = friction[5ull * contact], margin = includemargin[contact];
            const int2 pair = geom[contact];
            const float invweight = invweights[geom_bodyid[pair.x]].x + invweights[geom_bodyid[pair.y]].x;
            const float edge_scale = (1 + mu * mu) * 2 * mu * mu * friction_scale * friction_scale;
            const SoftRow soft = {.type = has_friction ? PYRAMIDAL : FRICTIONLESS,
                                  .violation = dist[contact] - margin,
                                  .margin = margin,
                                  .velocity = Jqvel[world * NJMAX + row],
                                  .invweight = has_friction ? invweight * edge_scale : invweight,
                                  .solref = solref[contact],
                                  .solimp = solimp[contact]};
            write_row(efc, world, row, soft, step);
        }
    }
}
