"""Replaces the kernel that fills the contact rows of a sparse J, in which each lane walks up the tree of dofs.

Here a table lists each geom's dofs, so no load waits for the one before. sparse_contacts.cu has the kernel.
"""

from typing import Any

import numpy as np

from lab import Arguments, Family, Launch, Step, Unsupported
from variants.contact_jac.rows import ContactRows, padded_slices, row_allowances
from variants.launches import ceil_div, require_sm_80, specialized_kernel
from variants.rigid.replacing import decline_if_set, require_known_launch

_KERNEL = "efc_contact_jac_sparse"
_MAX_DOFS = 4096  # The table of chains can grow with the square of this.
_WARPS_PER_BLOCK = 2
_BLOCKS_PER_SM = 32  # The number of contacts is known only on the GPU, so each warp loops over its share.


def _dofs_of_bodies(
    dof_parentid: np.ndarray, body_weldid: np.ndarray, body_dofadr: np.ndarray, body_dofnum: np.ndarray
) -> np.ndarray:
    """Return whether each dof moves each body. The shape is (bodies, dofs)."""
    is_ancestor = np.eye(len(dof_parentid) + 1, len(dof_parentid), dtype=bool)  # The last row stands for no dof.
    for dof, parent in enumerate(dof_parentid):
        is_ancestor[dof] |= is_ancestor[parent]
    last_dof = np.where(body_dofnum > 0, body_dofadr + body_dofnum - 1, -1)
    return is_ancestor[last_dof[body_weldid]]


def allowance(original_outputs: dict[str, np.ndarray], **inputs: Any) -> dict[str, np.ndarray]:
    """Allow each entry of a contact row the rounding of its own terms, and the rest of J and Jqvel nothing."""
    addresses = inputs["contact_efc_address_in"][: inputs["nacon_in"][0]]
    contact, edge = np.nonzero(addresses >= 0)
    rows = np.array([inputs["worldid_in"][contact], addresses[contact, edge], contact])
    world, row, contact = rows[:, inputs["efc_J_rownnz_in"][rows[0], rows[1]] > 0]
    start = inputs["efc_J_rowadr_in"][world, row]
    dofs = padded_slices(
        original_outputs["efc_J_colind_out"][:, 0], world, start, inputs["efc_J_rownnz_in"][world, row]
    )
    moves = _dofs_of_bodies(*(inputs[name] for name in ("dof_parentid", "body_weldid", "body_dofadr", "body_dofnum")))
    return row_allowances(inputs | {"body_isdofancestor": moves}, ContactRows(world, row, contact, start, dofs))


family = Family("sparse_contacts", replaces=f"{_KERNEL}.*", allowance=allowance)


def _tables(a: Arguments) -> tuple[np.ndarray, np.ndarray]:
    """Return the kernel's `Geom` for each geom, and the dofs of every body in descending order."""
    moves = _dofs_of_bodies(a.dof_parentid.host, a.body_weldid.host, a.body_dofadr.host, a.body_dofnum.host)
    dofs = np.arange(moves.shape[1])
    depth = moves.sum(axis=1)
    last_dof = np.where(moves, dofs, -1).max(axis=1)
    bodies = np.column_stack([np.cumsum(depth) - depth, depth, last_dof, a.body_rootid.host])
    return bodies[a.geom_bodyid.host], dofs[::-1][np.nonzero(moves[:, ::-1])[1]]


@family.variant(deterministic=True)
def sparse_wrenches(a: Arguments) -> list[Step]:
    """Launch one lane for each row that a contact can have."""
    require_known_launch(a, {_KERNEL: "ad9f6e37"})
    decline_if_set(a, _KERNEL, "IS_ELLIPTIC", "elliptic cones")
    require_sm_80(a)
    dofs = len(a.dof_parentid)
    if not 0 < dofs <= _MAX_DOFS:
        raise Unsupported(f"The model has {dofs:,} dofs, and must have from 1 to {_MAX_DOFS:,}.")
    if not (a.efc_J_out.size and a.efc_Jqvel_out.size and a.naconmax_in):
        raise Unsupported("There is no room for contacts or for their rows.")

    edges = a.contact_efc_address_in.shape[1]
    kernel = specialized_kernel(
        __file__,
        "sparse_contact_rows",
        WARPS=_WARPS_PER_BLOCK,
        DOFS=dofs,
        BODIES=len(a.body_rootid),
        NJMAX=a.efc_Jqvel_out.shape[1],
        J_SIZE=a.efc_J_out.shape[2],
        EDGES=edges,
    )
    geoms, chains = _tables(a)
    args = [a.table("geoms", geoms, np.int32), a.table("chains", chains, np.int32), a.nacon_in, a.naconmax_in]
    args += [a.efc_J_rownnz_in, a.efc_J_rowadr_in, a.qvel_in, a.subtree_com_in, a.cdof_in]
    args += [a.worldid_in, a.contact_efc_address_in, a.condim_in, a.geom_in, a.pos_in, a.frame_in, a.friction_in]
    args += [a.efc_J_colind_out, a.efc_J_out, a.efc_Jqvel_out]
    block_dim = 32 * _WARPS_PER_BLOCK
    blocks = min(ceil_div(a.naconmax_in * edges, block_dim), _BLOCKS_PER_SM * a.target.multiprocessors)
    return [Launch(kernel, blocks, args, tiled=True, block_dim=block_dim)]
