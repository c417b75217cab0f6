"""MuJoCo Warp's own `apply_ft`, on both of its paths."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import warp as wp

from lab import Arguments, Record, Step
from variants.apply_ft.problem import family
from variants.rigid import peer
from variants.rigid.forests import subtree_ends


def _recorded(a: Arguments, sparse: bool) -> list[Step]:
    support, parents = peer.module("support"), a.body_parentid.host
    bodies, counts = np.arange(len(parents)), np.bincount(a.dof_bodyid.host, minlength=len(parents))
    weld = bodies.copy()
    for body in bodies[counts == 0]:
        weld[body] = weld[parents[body]]
    derived = {
        "weldid": weld,
        "dofnum": counts,
        "dofadr": np.cumsum(counts) - counts,
        "subtreenum": subtree_ends(parents) - bodies,
    }
    tables = {f"body_{name}": a.table(f"body_{name}", values, np.int32) for name, values in derived.items()}
    tables |= {"body_rootid": a.body_rootid, "dof_bodyid": a.dof_bodyid, "dof_parentid": a.dof_parentid}

    def apply_ft(
        model: dict[str, Any],
        xipos: wp.array2d[wp.vec3],
        subtree_com: wp.array2d[wp.vec3],
        cdof: wp.array2d[wp.spatial_vector],
        ft: wp.array2d[wp.spatial_vector],
        qfrc: wp.array2d[float],
    ) -> None:
        m = SimpleNamespace(**model, nv=qfrc.shape[1], nbody=len(parents), opt=SimpleNamespace(deterministic=0))
        d = SimpleNamespace(nworld=qfrc.shape[0], xipos=xipos, subtree_com=subtree_com, cdof=cdof)
        support.apply_ft(m, d, ft, qfrc, a.add, sparse=sparse)

    return [Record(apply_ft, [tables, a.xipos, a.subtree_com, a.cdof, a.ft, a.qfrc])]


@family.variant
def mjwarp_scatter(a: Arguments) -> list[Step]:
    return _recorded(a, sparse=True)


@family.variant(deterministic=True)
def mjwarp_gather(a: Arguments) -> list[Step]:
    return _recorded(a, sparse=False)
