"""The bodies' accelerations and forces in one launch. forces.cu has the kernel.

The chain is the part that `mjw.rne` and `mjw.rne_postconstraint` have in common.
"""

from typing import Any

import numpy as np

from lab import Arguments, Family, Step
from variants.mjwarp.dynamics import chains, rounding
from variants.rigid.world_blocks import Parameter, launch_world_blocks, require_rows

_SOURCE_HASHES = {
    "cacc_world": "2da9905b",
    "cacc_branch": "dc0c82ce",
    "cfrc": "2ca139e8",
    "cfrc_subtree": "3babd9b9",
    "cfrc_world": "d437cefd",
}


@rounding.despite_overflow
def allowance(
    original_outputs: dict[str, np.ndarray], cacc_branch: dict[str, Any], cfrc: dict[str, Any]
) -> rounding.Allowances:
    """Repeat the algorithm with the magnitudes of its terms, so that nothing cancels."""
    m = chains.chain_arrays(original_outputs)
    worlds, nbody, _ = m.cacc_out.shape
    parents = chains.body_parents(m.body_subtreenum)
    dof_parents, last_dofs = chains.dof_tree(parents, m.body_dofnum)
    terms = rounding.spatial_magnitudes(m.cdof_dot_in) * np.abs(m.qvel_in)
    if cacc_branch["flg_acc"]:
        terms += rounding.spatial_magnitudes(m.cdof_in) * np.abs(m.qacc_in)
    accelerations = terms @ rounding.ancestor_matrix(dof_parents, last_dofs)
    accelerations[1] += rounding.by_world(rounding.magnitude(m.gravity), worlds)[:, None]

    roots = rounding.inertia_roots(m.cinert_in)
    velocities = rounding.spatial_magnitudes(m.cvel_in)
    momenta = roots * (roots * velocities).sum(axis=0)
    forces = roots * (roots * accelerations).sum(axis=0) + velocities[0] * momenta
    forces[0] += velocities[1] * momenta[1]
    if cfrc["flg_cfrc_ext"]:
        forces += rounding.spatial_magnitudes(m.cfrc_ext_in)
    subtree_forces = forces @ rounding.ancestor_matrix(parents, np.arange(nbody)).T

    error = rounding.relative_error(nbody + len(dof_parents))
    return {
        "cacc_branch.cacc_out": rounding.by_component(error * accelerations),
        "cfrc.cfrc_body_out": rounding.by_component(error * forces),
        "cfrc_subtree.cfrc_int_out": rounding.by_component(error * subtree_forces),
    }


family = Family("forces", replaces=chains.kernel_patterns(_SOURCE_HASHES), allowance=allowance)


@family.variant(deterministic=True)
def body_forces(a: Arguments) -> list[Step]:
    """Sum the accelerations down the tree and the forces up it, with one thread per component."""
    m = chains.chain_arguments(a, _SOURCE_HASHES)
    worlds, nbody = a.replaced_launches["cfrc"].dim
    parents = chains.body_parents(m.body_subtreenum.host)
    dof_parents, last_dofs = chains.dof_tree(parents, m.body_dofnum.host)
    nv = len(dof_parents)
    dof_arrays = [m.qvel_in, m.qacc_in, m.cdof_in, m.cdof_dot_in]
    body_arrays = [m.cinert_in, m.cvel_in, m.cfrc_ext_in, m.cacc_out, m.cfrc_body_out, m.cfrc_int_out]
    require_rows((worlds, nv), *dof_arrays)
    require_rows((worlds, nbody), *body_arrays)
    launch = launch_world_blocks(
        a,
        __file__,
        "body_forces",
        [a.table("last_dofs", last_dofs, np.int32), Parameter(m.gravity), *dof_arrays, *body_arrays],
        worlds=worlds,
        threads_per_world=max(nv, nbody),
        shared_bytes_per_world=24 * (nv + 3 * nbody),
        BODIES=nbody,
        DOFS=nv,
        BODY_PARENTS=chains.tree_macro(parents, "bodies"),
        DOF_PARENTS=chains.tree_macro(dof_parents, "dofs"),
        WITH_QACC=int(m.flg_acc),
        WITH_EXTERNAL=int(m.flg_cfrc_ext),
    )
    return [launch]
