"""qfrc[i] is the sum, over the bodies that dof i moves, of the dof's motion times the body's wrench."""

from typing import Any

import mujoco
import numpy as np
from hypothesis import strategies as st

from lab import Batch, Family, UsageError
from variants.admission import require, within
from variants.rigid import rollouts
from variants.rigid.forests import forests, subtree_ends, tree_tables

TABLES = ("body_parentid", "body_rootid", "dof_bodyid", "dof_parentid")
_KINEMATICS = ("xipos", "subtree_com", "cdof")


def make(
    rng: np.random.Generator, model: str = "humanoid", worlds: int = 1024, loaded: float = 1.0, mode: str = "overwrite"
) -> Batch:
    if not 0 <= loaded <= 1:
        raise UsageError(f"'loaded' is the share of bodies with a wrench, from 0 to 1, and cannot be {loaded}.")
    if mode not in ("overwrite", "add"):
        raise UsageError(f"'mode' is overwrite or add, and cannot be '{mode}'.")
    m = rollouts.load(model)
    ft = _wrenches(rng, rollouts.STATES, m.nbody, loaded)
    before = rng.standard_normal((rollouts.STATES, m.nv), np.float32) * (mode == "add")
    qfrc, states = before.astype(np.float64), []
    for data, wrenches, out in zip(rollouts.states(model, forward=False), ft.astype(np.float64), qfrc, strict=True):
        states.append([getattr(data, name).astype(np.float32) for name in _KINEMATICS])
        for body in np.flatnonzero(wrenches.any(axis=1)):
            mujoco.mj_applyFT(m, data, wrenches[body, :3], wrenches[body, 3:], data.xipos[body], body, out)
    arrays = dict(zip(_KINEMATICS, map(np.array, zip(*states, strict=True)), strict=True)) | {"ft": ft}
    tables = {name: getattr(m, name).astype(np.int32) for name in TABLES}
    arrays |= {"qfrc": before} if mode == "add" else {}
    return Batch(arrays, worlds, shared={**tables, "add": mode == "add"}, answers={"qfrc": qfrc})


def _wrenches(rng: np.random.Generator, states: int, bodies: int, loaded: float) -> np.ndarray:
    """Each state loads its own choice of bodies. A share that is not a whole number of them holds on average."""
    counts = np.floor(loaded * bodies + rng.random((states, 1)))
    chosen = rng.random((states, bodies)).argsort(axis=1) < counts
    return np.where(chosen[..., None], rng.standard_normal((states, bodies, 6), np.float32), np.float32(0))


def _summed(terms: Any, ft: np.ndarray, cdof: np.ndarray, moment: np.ndarray, **tables: np.ndarray) -> np.ndarray:
    first, bodies = tables["dof_bodyid"][:, None], np.arange(ft.shape[1])
    moves = (first <= bodies) & (bodies < subtree_ends(tables["body_parentid"])[first])
    return np.sum(
        terms(cdof) * (moves @ np.concatenate([moment, terms(ft[..., :3])], axis=2, dtype=np.float64)), axis=2
    )


def reference(xipos: np.ndarray, subtree_com: np.ndarray, add: bool, **given: np.ndarray) -> dict[str, np.ndarray]:
    ft, arm = given["ft"], np.subtract(xipos, subtree_com[:, given["body_rootid"]], dtype=np.float64)
    total = _summed(np.positive, moment=ft[..., 3:] + np.cross(arm, ft[..., :3]), **given)
    return {"qfrc": total + given["qfrc"] if add else total}


def allowance(xipos: np.ndarray, subtree_com: np.ndarray, add: bool, **given: np.ndarray) -> dict[str, np.ndarray]:
    """Rounding error grows with the size of a dof's own terms, so a small wrench next to a large one still counts."""
    ft, reach = (
        np.abs(given["ft"]),
        (np.abs(xipos) + np.abs(subtree_com[:, given["body_rootid"]])).max(axis=2, keepdims=True),
    )
    size = _summed(np.abs, moment=ft[..., 3:] + reach * ft[..., :3].sum(axis=2, keepdims=True), **given)
    return {"qfrc": 1e-6 * (size + add * np.abs(given["qfrc"]))}


def floor(ft: np.ndarray, cdof: np.ndarray, add: bool) -> np.ndarray:
    """All wrenches, the result, and only in a world that has a wrench, the dofs and the loaded bodies' positions."""
    loaded, nv = ft.any(axis=2).sum(axis=1), cdof.shape[1]
    return 24 * ft.shape[1] + 12 * loaded + np.where(loaded, 24 * nv + 4 * nv * (1 + add), 4 * nv * (not add))


def admit(body_parentid: np.ndarray, dof_bodyid: np.ndarray, **given: np.ndarray) -> None:
    bodies = np.arange(len(body_parentid))
    within("body_parentid", body_parentid, 0, np.maximum(bodies - 1, 0))
    ends = subtree_ends(body_parentid)
    sizes = 1 + np.bincount(body_parentid[1:], (ends - bodies)[1:], len(bodies))
    require(sizes == ends - bodies, "body_parentid", body_parentid, "bodies must be numbered depth first")
    within("dof_bodyid", dof_bodyid, np.concatenate([[1], dof_bodyid[:-1]])[: len(dof_bodyid)], len(bodies) - 1)
    implied = tree_tables(body_parentid.tolist(), np.bincount(dof_bodyid, minlength=len(bodies)).tolist())
    for name in ("body_rootid", "dof_parentid"):
        require(
            given[name] == implied[name], name, given[name], "that does not follow from body_parentid and dof_bodyid"
        )


@st.composite
def examples(draw: st.DrawFn) -> Batch:
    """Sizes at the edges of a mask word and a warp, and wrenches that are absent or spread over twelve decades."""
    sizes = st.sampled_from([1, 2, 3, 5, 8, 17, 31, 32, 33, 63])
    tables = draw(forests(sizes, st.sampled_from([[1], [1, 0, 3, 6], [0, 0, 1], [0]])))
    worlds, loaded = draw(st.integers(1, 3)), draw(st.sampled_from([1.0, 0.3, 0.0]))
    decades, add, rng = (
        draw(st.sampled_from([0, 6])),
        draw(st.booleans()),
        np.random.default_rng(draw(st.integers(0, 99))),
    )
    nbody, nv = len(tables["body_parentid"]), len(tables["dof_bodyid"])
    shapes = {"xipos": (nbody, 3), "subtree_com": (nbody, 3), "cdof": (nv, 6)} | ({"qfrc": (nv,)} if add else {})
    states = {name: rng.standard_normal((worlds, *shape), np.float32) for name, shape in shapes.items()}
    scale = 10.0 ** rng.integers(-decades, decades + 1, (worlds, nbody, 1)) * (rng.random((worlds, nbody, 6)) < 0.8)
    states["ft"] = (_wrenches(rng, worlds, nbody, loaded) * scale).astype(np.float32)
    return Batch(states, np.arange(worlds), shared={**tables, "add": add})


family = Family(
    "apply_ft",
    make=make,
    reference=reference,
    allowance=allowance,
    strategy=examples,
    floor=floor,
    admit=admit,
    shapes={
        **{"ft": "worlds nbody 6", "xipos": "worlds nbody 3", "subtree_com": "worlds nbody 3", "cdof": "worlds nv 6"},
        **{
            "qfrc": "worlds nv",
            "body_parentid": "nbody",
            "body_rootid": "nbody",
            "dof_bodyid": "nv",
            "dof_parentid": "nv",
        },
    },
)
