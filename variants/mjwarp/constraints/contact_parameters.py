"""Replaces the kernel that computes D, aref and the other parameters of the contact rows.

This one needs few registers, so more warps hide its chain of loads. contact_parameters.cu has the kernel.
"""

from typing import Any

import mujoco
import numpy as np

from lab import Arguments, Family, Launch, Step
from variants.contact_jac.rows import contact_rows_of_islands, is_contact_row
from variants.launches import ceil_div, specialized_kernel
from variants.mjwarp.constraints.soft_rows import require_soft_rows, row_arrays, row_macros, soft_allowances
from variants.mjwarp.model_field import field_macros
from variants.mjwarp.small_batches import parts_per_world
from variants.rigid.replacing import decline_if_set

_KERNEL = "efc_contact_update"
_WARPS_PER_BLOCK = 4
_FRICTIONLESS = int(mujoco.mjtConstraint.mjCNSTR_CONTACT_FRICTIONLESS)
_PYRAMIDAL = int(mujoco.mjtConstraint.mjCNSTR_CONTACT_PYRAMIDAL)


def _contact_rows(inputs: dict[str, Any]) -> np.ndarray:
    """Return the world and the number of each row that is set aside for a contact."""
    if inputs["island_rowadr_in"] is None:
        return np.array(np.nonzero(is_contact_row(inputs)))
    world, island = np.nonzero(np.arange(inputs["island_nefc_in"].shape[1]) < inputs["nisland_in"][:, None])
    which, row = contact_rows_of_islands(inputs, world, island)
    return np.array([world[which], row])


def allowance(**inputs: Any) -> dict[str, np.ndarray]:
    """Allow the rounding of each contact row's own terms, and other rows nothing."""
    slots = _contact_rows(inputs)
    rows = tuple(slots[:, inputs["efc_id_out"][*slots] >= 0])
    contact = inputs["efc_id_out"][rows]
    speed = np.abs(inputs["efc_Jqvel_in"][rows])
    return soft_allowances(inputs, rows, inputs["solref_in"][contact], inputs["solimp_in"][contact], speed)


family = Family("contact_parameters", replaces=f"{_KERNEL}.*", allowance=allowance)


@family.variant(deterministic=True)
def contact_parameters(a: Arguments) -> list[Step]:
    """Launch one warp per world, or several if there are few worlds."""
    require_soft_rows(a, _KERNEL, "8db758b6")
    decline_if_set(a, _KERNEL, "IS_ELLIPTIC", "elliptic cones")
    decline_if_set(a, _KERNEL, "flg_adhesion", "adhesive contacts")
    fields = {
        "timestep": a.opt_timestep,
        "impratio_invsqrt": a.opt_impratio_invsqrt,
        "body_invweight": a.body_invweight0,
    }
    worlds = len(a.nefc_in)
    shares = min(parts_per_world(worlds), ceil_div(a.njmax_in, 32))
    kernel = specialized_kernel(
        __file__,
        "contact_parameters",
        WARPS=_WARPS_PER_BLOCK,
        SHARES=shares,
        ISLANDS=0 if a.island_rowadr_in is None else a.island_nefc_in.shape[1],
        FRICTIONLESS=_FRICTIONLESS,
        PYRAMIDAL=_PYRAMIDAL,
        **row_macros(a),
        **field_macros(fields),
    )
    args = [worlds, a.geom_bodyid, *fields.values(), a.ne_in, a.nf_in, a.nl_in, a.nefc_in]
    args += [a.nisland_in, a.island_rowadr_in, a.island_iefcadr_in, a.island_nefc_in, a.efc_Jqvel_in]
    args += [a.dist_in, a.includemargin_in, a.condim_in, a.geom_in, a.friction_in, a.solref_in, a.solimp_in]
    blocks = (ceil_div(worlds, _WARPS_PER_BLOCK), shares)
    return [Launch(kernel, blocks, [*args, row_arrays(a)], tiled=True, block_dim=32 * _WARPS_PER_BLOCK)]
