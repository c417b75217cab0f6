"""The contact rows of the constraint Jacobian J in CUDA C++, with one warp per dense block of J and one lane per row.

Each lane turns its contact into a wrench, which is a force with a torque.
So a warp loads 32 contacts at once, and no sum crosses lanes. wrenches.cu has the kernels.
"""

import numpy as np

from lab import Arguments, Launch, Step, Unsupported
from variants.contact_jac.problem import KERNEL, family, has_island_layout, require_pyramidal_launch
from variants.launches import ceil_div, pointer_struct, require_sm_80, specialized_kernel

_MAX_COLUMNS = 64  # `Geom.dofs` has one bit per column. MuJoCo Warp's dense J has at most 60.
_WARPS_PER_BLOCK = 2


def _geom_table(a: Arguments) -> np.ndarray:
    """Return the kernel's `Geom` for each geom: a bit mask of the dofs that move it, their first, and their root."""
    moves = a.body_isdofancestor.host != 0
    first_dof = moves.argmax(axis=1)
    body, dof = np.nonzero(moves)
    bit = dof - first_dof[body]
    fits = bit < _MAX_COLUMNS  # A larger tree is in no dense block.
    masks = np.zeros(len(moves), np.uint64)
    np.bitwise_or.at(masks, body[fits], np.uint64(1) << bit[fits].astype(np.uint64))
    table = np.column_stack([masks[:, None].view(np.int32), first_dof, a.body_rootid.host])
    return table[a.geom_bodyid.host].astype(np.int32)


@family.variant(deterministic=True)
def wrenches(a: Arguments) -> list[Step]:
    """Launch one warp per world, or one per group of islands."""
    require_pyramidal_launch(a)
    require_sm_80(a)
    worlds, rows, columns = a.efc_J_out.shape
    floats_per_world = rows * columns
    if has_island_layout(a):
        name = "island_contact_rows"
        columns = a.replaced_launches[KERNEL].constants["TILE_SIZE"]
        groups = a.group_dense_in.shape[1]
        layout = [a.group_dense_in, a.group_idofadr_in, a.group_island0_in, a.group_nisland_in, a.map_idof2dof_in]
        layout += [a.island_rowadr_in, a.island_iefcadr_in, a.island_nefc_in]
    else:
        name = "contact_rows"
        groups = 1
        layout = [a.ne_in, a.nf_in, a.nl_in, a.nefc_in]
    if not 0 < columns <= _MAX_COLUMNS or columns % 4:
        raise Unsupported(f"A row of J has {columns} columns, and must have a multiple of 4, up to {_MAX_COLUMNS}.")

    kernel = specialized_kernel(
        __file__,
        name,
        WARPS=_WARPS_PER_BLOCK,
        DOFS=a.qvel_in.shape[1],
        BODIES=len(a.body_rootid),
        COLUMNS=columns,
        J_SIZE=floats_per_world,
        NJMAX=a.njmax_in,
        ADDRESSES=a.contact_efc_address_in.shape[1],
        GROUPS=groups,
    )
    per_world = [a.efc_id_in, a.qvel_in, a.subtree_com_in, a.cdof_in]
    per_contact = [a.contact_efc_address_in, a.condim_in, a.geom_in, a.pos_in, a.frame_in, a.friction_in]
    problem = pointer_struct(a.table("geoms", _geom_table(a)), *per_world, *per_contact, a.efc_J_out, a.efc_Jqvel_out)
    blocks = ceil_div(worlds * groups, _WARPS_PER_BLOCK)
    return [Launch(kernel, blocks, [problem, worlds, *layout], tiled=True, block_dim=32 * _WARPS_PER_BLOCK)]
