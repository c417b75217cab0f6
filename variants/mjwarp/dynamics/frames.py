"""Everything from `qpos` to `cdof` in one launch, in place of `mjw.kinematics` and `mjw.com_pos`.

frames.cu has the kernel, and says what a link is.
"""

from typing import Any

import numpy as np

from lab import Arguments, Family, Step, Unsupported
from variants.mjwarp.dynamics import chains, rounding
from variants.rigid.world_blocks import Parameter, Struct, launch_world_blocks, require_rows

_SOURCE_HASHES = {
    "kinematics_lanes": "119a0eb1",
    "compute_body_inertial_frames": "93415f92",
    "geom_local_to_global": "13a0bee4",
    "site_local_to_global": "8aec8068",
    "subtree_com": "c7839857",
    "subtree_com_world": "b335fc9f",
    "cinert": "e7d23f7c",
    "cdof": "b52bd622",
}
_ATTACHMENT_KERNELS = {"geom": "geom_local_to_global", "site": "site_local_to_global"}
_POSITIONS = ("xpos_out", "xanchor_out", "xipos_out", "subtree_com_out", "geom_xpos_out", "site_xpos_out")
_DIRECTIONS = ("xquat_out", "xaxis_out", "xiquat_out", "geom_xquat_out", "site_xquat_out")


@rounding.despite_overflow
def allowance(original_outputs: dict[str, np.ndarray]) -> rounding.Allowances:
    """Allow directions a few roundings per link, and positions that fraction of the extent of their world.

    The inertias and motions may move as far as such errors take them.
    """
    m = chains.chain_arrays(original_outputs)
    worlds = len(m.xpos_out)
    error = rounding.relative_error(len(m.lane_in))
    extent = np.zeros(worlds, np.float32)
    for points in (m.body_pos, m.xpos_out, m.xanchor_out, m.xipos_out, m.subtree_com_out):
        extent = np.maximum(extent, rounding.by_world(rounding.magnitude(points).max(axis=1), worlds))
    shift = error * extent[:, None]

    allowances = {}
    for path, array in original_outputs.items():
        name = path.partition(".")[2]
        if name in _POSITIONS:
            allowances[path] = (shift + error * rounding.magnitude(array))[..., None]
        elif name in _DIRECTIONS:
            allowances[path] = error * rounding.magnitude(array)[..., None]

    trace = rounding.magnitude(m.cinert_out[..., :3])
    moment = rounding.magnitude(m.cinert_out[..., 6:9])
    mass = np.abs(m.cinert_out[..., 9])
    inertia_errors = [error * trace + (2 * moment + mass * shift) * shift, mass * shift, np.zeros_like(mass)]
    allowances["cinert.cinert_out"] = rounding.by_component(np.stack(inertia_errors), [6, 3, 1])
    angular, linear = rounding.spatial_magnitudes(m.cdof_out)
    allowances["cdof.cdof_out"] = rounding.by_component(np.stack([error * angular, error * linear + shift * angular]))
    return allowances


family = Family("frames", replaces=chains.kernel_patterns(_SOURCE_HASHES), allowance=allowance)


@family.variant(deterministic=True)
def body_frames(a: Arguments) -> list[Step]:
    """Launch one thread per (world, link), which keeps its pose in registers from the joints to the inertias."""
    m = chains.chain_arguments(a, _SOURCE_HASHES, optional=_ATTACHMENT_KERNELS.values())
    worlds, nbody = a.replaced_launches["compute_body_inertial_frames"].dim
    njnt = len(m.jnt_type)
    nv = m.cdof_out.shape[1]
    nq = m.qpos_in.shape[1]
    nmocap = m.mocap_pos_in.shape[1]
    body_outputs = (m.xpos_out, m.xquat_out, m.xipos_out, m.xiquat_out, m.subtree_com_out, m.cinert_out)
    require_rows((worlds, nbody), *body_outputs)
    require_rows(a.replaced_launches["cdof"].dim, m.xanchor_out, m.xaxis_out)
    require_rows((worlds, nv), m.cdof_out)
    require_rows((worlds, nq), m.qpos_in)
    require_rows((worlds, nmocap), m.mocap_pos_in, m.mocap_quat_in)

    parents = chains.body_parents(m.body_subtreenum.host)
    parents[parents == 0] = -1
    links, link_parents, last_links = _link_tables(m, parents)
    ancestors = [link_parents]
    while np.any((higher := np.append(ancestors[-1], -1)[ancestors[-1]]) >= 0):
        ancestors.append(higher)
    geoms, ngeom, moving_geoms = _attachments(a, m, "geom", last_links)
    sites, nsite, _ = _attachments(a, m, "site", last_links)

    body_fields = (m.body_pos, m.body_ipos, m.body_inertia, m.body_quat, m.body_iquat, m.body_mass, m.body_subtreemass)
    bodies = (m.body_rootid, *map(Parameter, body_fields), m.mocap_pos_in, m.mocap_quat_in, *body_outputs)
    joints = (*map(Parameter, (m.qpos0, m.jnt_pos, m.jnt_axis)), m.qpos_in, m.xanchor_out, m.xaxis_out, m.cdof_out)
    launch = launch_world_blocks(
        a,
        __file__,
        "body_frames",
        [a.table("links", links, np.int16), a.table("ancestors", ancestors, np.int16), bodies, joints, geoms, sites],
        worlds=worlds,
        threads_per_world=len(links),
        shared_bytes_per_world=28 * len(links) + 76 * nbody + 24 * (njnt + nv) + 12 * (moving_geoms + nsite),
        BODIES=nbody,
        JOINTS=njnt,
        DOFS=nv,
        QPOS=nq,
        MOCAPS=nmocap,
        GEOMS=ngeom,
        MOVING_GEOMS=moving_geoms,
        SITES=nsite,
        BODY_PARENTS=chains.tree_macro(parents, "bodies"),
        LINKS=len(links),
        ROUNDS=len(ancestors),
    )
    return [launch]


def _link_tables(m: Any, parents: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows of the kernel's `Link`, each link's parent, and each body's last link.

    MuJoCo Warp's lanes are the same links in another order, without the world body's.
    """
    lanes = m.lane_in.host[:, :2]
    bodies, joints = np.unique([(0, -1), *lanes[lanes[:, 0] > 0]], axis=0).T
    counts = np.bincount(bodies, minlength=len(parents))
    if not counts.all():
        raise Unsupported("MuJoCo Warp splits the kinematics of so large a tree into several launches.")
    chains.require_tree_size(len(bodies), "joints and bodies without a joint")
    last_links = np.cumsum(counts) - 1
    first_links = last_links + 1 - counts
    link_parents = np.arange(len(bodies)) - 1
    link_parents[first_links] = np.where(parents < 0, -1, last_links[parents])
    body_columns = [column[bodies] for column in (m.body_mocapid.host, first_links, last_links)]
    joint_columns = [np.append(column.host, -1)[joints] for column in (m.jnt_type, m.jnt_qposadr, m.jnt_dofadr)]
    return np.column_stack([bodies, *body_columns, joints, *joint_columns]), link_parents, last_links


def _attachments(a: Arguments, m: Any, kind: str, last_links: np.ndarray) -> tuple[Struct, int, int]:
    """Return the kernel's `Attachments` for the geoms or the sites, their number, and the number of those that move."""
    launch = a.replaced_launches.get(_ATTACHMENT_KERNELS[kind])
    if launch is None:
        return (None, Parameter(None), Parameter(None), None, None), 0, 0
    bodyid, pos, quat, xpos, xquat = (
        getattr(m, f"{kind}_{field}") for field in ("bodyid", "pos", "quat", "xpos_out", "xquat_out")
    )
    require_rows(launch.dim, xpos, xquat)
    moving = np.column_stack([np.arange(len(bodyid)), last_links[bodyid.host]])
    if kind == "geom":  # MuJoCo Warp places static geoms only once, and users may then move them.
        is_static = (m.body_weldid.host == 0) & (m.body_mocapid.host[m.body_rootid.host] == -1)
        moving = moving[~is_static[bodyid.host]]
    table = a.table(f"moving_{kind}s", moving, np.int32)
    return (table, Parameter(pos), Parameter(quat), xpos, xquat), len(bodyid), len(moving)
