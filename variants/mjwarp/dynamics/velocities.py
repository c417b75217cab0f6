"""The bodies' velocities in one launch, in place of `mjw.com_vel`. velocities.cu has the kernel."""

import itertools

import mujoco
import numpy as np

from lab import Arguments, Family, Step
from variants.mjwarp.dynamics import chains, rounding
from variants.rigid.world_blocks import launch_world_blocks, require_rows

_SOURCE_HASHES = {"comvel_root": "ed32ba0c", "comvel_branch": "e1c2b0f1"}
_TREE_ARRAYS = ("body_branches", "body_branch_start", "body_jntnum", "jnt_type")
# A joint's dofs come in groups. The axes of a group move with the velocity from before that group.
_DOF_GROUPS = {int(mujoco.mjtJoint.mjJNT_FREE): [3, 3], int(mujoco.mjtJoint.mjJNT_BALL): [3]}


def _dof_tables(
    branches: np.ndarray, branch_starts: np.ndarray, body_jntnum: np.ndarray, jnt_type: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each dof's parent, the last dof that moves each body, and the last dof that moves each dof's axis."""
    parents = np.zeros(len(body_jntnum), int)
    for start, end in itertools.pairwise(branch_starts):
        parents[branches[start + 1 : end]] = branches[start : end - 1]
    joint_groups = [_DOF_GROUPS.get(kind, [1]) for kind in jnt_type.tolist()]
    joint_bodies = np.repeat(np.arange(len(parents)), body_jntnum)
    dof_counts = np.bincount(np.repeat(joint_bodies, [sum(groups) for groups in joint_groups]), minlength=len(parents))
    dof_parents, last_dofs = chains.dof_tree(parents, dof_counts)
    sizes = np.array([size for groups in joint_groups for size in groups])
    return dof_parents, last_dofs, np.repeat(dof_parents[np.cumsum(sizes) - sizes], sizes)


@rounding.despite_overflow
def allowance(original_outputs: dict[str, np.ndarray]) -> rounding.Allowances:
    """Bound a velocity's terms by the summed speeds of the dofs that contribute to it."""
    m = chains.chain_arrays(original_outputs)
    dof_parents, last_dofs, carrier_dofs = _dof_tables(*(getattr(m, name) for name in _TREE_ARRAYS))
    motions = rounding.spatial_magnitudes(m.cdof_in)
    errors = rounding.relative_error(len(dof_parents)) * motions * np.abs(m.qvel_in)
    angular, linear = errors @ rounding.ancestor_matrix(dof_parents, carrier_dofs)
    rate_errors = np.stack([angular * motions[0], angular * motions[1] + linear * motions[0]])
    return {
        "comvel_branch.cvel_out": rounding.by_component(errors @ rounding.ancestor_matrix(dof_parents, last_dofs)),
        "comvel_branch.cdof_dot_out": rounding.by_component(rate_errors),
    }


family = Family("velocities", replaces=chains.kernel_patterns(_SOURCE_HASHES), allowance=allowance)


@family.variant(deterministic=True)
def body_velocities(a: Arguments) -> list[Step]:
    """Sum the dofs' velocities down the tree, with one thread per component."""
    m = chains.chain_arguments(a, _SOURCE_HASHES)
    worlds = a.replaced_launches["comvel_branch"].dim[0]
    nbody = len(m.body_jntnum)
    nv = m.cdof_in.shape[1]
    chains.require_tree_size(nv, "dofs")
    dof_parents, last_dofs, carrier_dofs = _dof_tables(*(getattr(m, name).host for name in _TREE_ARRAYS))
    require_rows((worlds, nbody), m.cvel_out)
    require_rows((worlds, len(dof_parents)), m.qvel_in, m.cdof_in, m.cdof_dot_out)
    tables = [a.table("last_dofs", last_dofs, np.int32), a.table("carrier_dofs", carrier_dofs, np.int32)]
    launch = launch_world_blocks(
        a,
        __file__,
        "body_velocities",
        [*tables, m.qvel_in, m.cdof_in, m.cvel_out, m.cdof_dot_out],
        worlds=worlds,
        threads_per_world=max(nv, nbody),
        shared_bytes_per_world=24 * (2 * nv + nbody),
        BODIES=nbody,
        DOFS=nv,
        DOF_PARENTS=chains.tree_macro(dof_parents, "dofs"),
    )
    return [launch]
