"""The mathematics that the variants share."""

from typing import Any

import warp as wp

from lab import Arguments, Buffer
from variants.rigid.forests import subtree_ends


@wp.struct
class Bodies:
    """`ft` is force then torque, at the body's centre of mass. `cdof` is angular then linear."""

    rootid: wp.array[int]
    xipos: wp.array2d[wp.vec3]
    subtree_com: wp.array2d[wp.vec3]
    cdof: wp.array2d[wp.spatial_vector]
    ft: wp.array2d[wp.spatial_vector]


def bodies_of(a: Arguments) -> dict[str, Any]:
    return {"rootid": a.body_rootid, "xipos": a.xipos, "subtree_com": a.subtree_com, "cdof": a.cdof, "ft": a.ft}


def ends_of(a: Arguments) -> Buffer:
    return a.table("subtree_end", subtree_ends(a.body_parentid.host))


@wp.func
def is_loaded(ft: wp.spatial_vector) -> bool:
    return not ft == wp.spatial_vector()  # noqa: SIM201  Warp has no != for vectors.


@wp.func
def about_root(bodies: Bodies, world: int, body: int, root: int, ft: wp.spatial_vector) -> wp.spatial_vector:
    """The wrench as torque then force about its tree's centre of mass, so that its dot with `cdof` is a joint force."""
    arm = bodies.xipos[world, body] - bodies.subtree_com[world, root]
    force = wp.spatial_top(ft)
    return wp.spatial_vector(wp.spatial_bottom(ft) + wp.cross(arm, force), force)


@wp.func
def deliver(qfrc: wp.array2d[float], world: int, dof: int, value: float, add: bool) -> None:
    if add:
        qfrc[world, dof] = qfrc[world, dof] + value
    else:
        qfrc[world, dof] = value
