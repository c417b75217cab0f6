"""M[i, j] is the motion of dof j, times the momentum of all that dof i moves. The diagonal also has the armature.

The inputs are the arguments of MuJoCo Warp's kernel, by its names. A model's floats have a first axis, which the worlds
take in turn.
"""

from typing import Any

import mujoco
import numpy as np
from hypothesis import strategies as st

from lab import Arguments, Batch, Family
from variants.admission import require, within
from variants.rigid import rollouts
from variants.rigid.forests import forests
from variants.rigid.mass import mass_entries, mass_rows

_JOINTS = ("jnt_actuatorid", "dof_jntid", "actuator_trntype", "actuator_trnid")
_TABLES = (*_JOINTS, "dof_bodyid", "dof_parentid", "M_rownnz", "M_rowadr")
_FLOATS = ("dof_armature", "actuator_armature", "actuator_gear")
_ON_A_JOINT = [int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT)]
_SEVERAL = -2  # In jnt_actuatorid.


def make(rng: np.random.Generator, model: str = "humanoid", worlds: int = 1024) -> Batch:
    m = rollouts.load(model)
    cdof, crb = zip(*((data.cdof.copy(), data.crb.copy()) for data in rollouts.states(model)), strict=True)
    shared = {name: getattr(m, name).astype(np.int32) for name in _TABLES}
    shared |= {name: getattr(m, name)[None].astype(np.float32) for name in _FLOATS}
    return Batch({"cdof_in": np.array(cdof, np.float32), "crb_in": np.array(crb, np.float32)}, worlds, shared=shared)


def _drives(jnt_actuatorid: np.ndarray, dof_jntid: np.ndarray, kinds: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """For each dof and actuator, whether the actuator adds to the dof's armature."""
    named, joints = jnt_actuatorid[dof_jntid][:, None], dof_jntid[:, None]
    return (named == np.arange(len(kinds))) | (named <= _SEVERAL) & np.isin(kinds, _ON_A_JOINT) & (ids[:, 0] == joints)


def actuators_of(a: Arguments) -> np.ndarray:
    """A row for each dof, of the actuators that add to its armature, and then -1."""
    drives = _drives(*(getattr(a, name).host for name in _JOINTS))
    return np.sort(np.where(drives, np.arange(drives.shape[1]), -1))[:, ::-1][:, : drives.sum(axis=1).max(initial=0)]


def _matrix(given: dict[str, Any], term: Any) -> np.ndarray:
    cdof, crb = (term(given[name].astype(np.float64)) for name in ("cdof_in", "crb_in"))
    crb, turn, slide = crb[:, given["dof_bodyid"]], cdof[..., :3], cdof[..., 3:]

    def cross(u: np.ndarray, v: np.ndarray) -> np.ndarray:
        return np.roll(u, -1, 2) * np.roll(v, 1, 2) + term(-1) * np.roll(u, 1, 2) * np.roll(v, -1, 2)

    tensor = crb[..., [[0, 3, 4], [3, 1, 5], [4, 5, 2]]]
    angular = np.einsum("wdij,wdj->wdi", tensor, turn) + cross(crb[..., 6:9], slide)
    momentum = np.concatenate([angular, crb[..., 9:] * slide + cross(turn, crb[..., 6:9])], axis=2)
    own, motors, gear = (given[name][np.arange(len(cdof)) % len(given[name])].astype(np.float64) for name in _FLOATS)
    armature = term(own) + term(motors * gear[..., 0] ** 2) @ _drives(*(given[name] for name in _JOINTS)).T
    rows, columns = mass_entries(given["dof_parentid"], given["M_rowadr"], given["M_rownnz"]).T
    return (momentum @ cdof.mT)[:, rows, columns] + (rows == columns) * armature[:, rows]


def reference(**given: Any) -> dict[str, np.ndarray]:
    return {"M_out": _matrix(given, np.positive)}


def allowance(**given: Any) -> dict[str, np.ndarray]:
    """Rounding error grows with the size of an entry's own terms."""
    return {"M_out": 1e-6 * _matrix(given, np.abs)}


def admit(crb_in: np.ndarray, dof_parentid: np.ndarray, M_rownnz: np.ndarray, **given: np.ndarray) -> None:
    within("dof_parentid", dof_parentid, -1, np.arange(len(dof_parentid)) - 1)
    within("dof_bodyid", given["dof_bodyid"], 0, crb_in.shape[1] - 1)
    within("dof_jntid", given["dof_jntid"], 0, len(given["jnt_actuatorid"]) - 1)
    within("jnt_actuatorid", given["jnt_actuatorid"], _SEVERAL, len(given["actuator_trntype"]) - 1)
    within("M_rownnz", M_rownnz, 1, mass_rows(dof_parentid)[1])
    require(given["M_rowadr"] == np.cumsum(M_rownnz) - M_rownnz, "M_rowadr", given["M_rowadr"], "rows leave no gaps")


@st.composite
def examples(draw: st.DrawFn) -> Batch:
    """Joints with no actuator, one or several, and models that differ between worlds."""
    tables = draw(forests(st.sampled_from([2, 3, 5, 17, 34]), st.sampled_from([[1], [1, 1, 3, 6]])))
    worlds, nu = draw(st.integers(1, 9)), draw(st.sampled_from([12, 0, 1]))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    nbody, nv = len(tables["body_parentid"]), len(tables["dof_bodyid"])
    shared = {name: tables[name] for name in ("dof_bodyid", "dof_parentid")} | {"dof_jntid": tables["dof_bodyid"] - 1}
    shared["M_rowadr"], shared["M_rownnz"] = mass_rows(tables["dof_parentid"])
    shared["jnt_actuatorid"] = rng.integers(-1, nu, nbody - 1, np.int32)
    shared["jnt_actuatorid"][rng.random(nbody - 1) < 0.5] = _SEVERAL
    shared["actuator_trntype"] = rng.integers(0, 4, nu, np.int32)
    shared["actuator_trnid"] = rng.integers(0, min(nbody - 1, 3), (nu, 2), np.int32)
    for name, shape in zip(_FLOATS, [(nv,), (nu,), (nu, 6)], strict=True):
        shared[name] = rng.random((draw(st.sampled_from([1, 2, worlds])), *shape), np.float32)
    shapes = {"cdof_in": (worlds, nv, 6), "crb_in": (worlds, nbody, 10)}
    states = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return Batch(states, np.arange(worlds), shared=shared)


family = Family(
    "inertia", make=make, reference=reference, allowance=allowance, strategy=examples, admit=admit, replaces="M"
)
