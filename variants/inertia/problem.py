"""The `inertia` problem: fill the mass matrix M from the composite rigid-body inertias `crb`.

    M[i, j] = cdof[j] · (crb[body of dof i] × cdof[i]), where dof j is dof i or one of its ancestors

The diagonal also has the dof's armature, and the armature of each actuator on its joint times the squared gear ratio.

The inputs have the names of the arguments of MuJoCo Warp's kernel. The armatures and gears may differ between worlds:
a world uses row `world % len(array)`.
"""

from typing import Any

import mujoco
import numpy as np
from hypothesis import strategies as st

from lab import Arguments, Batch, Buffer, Family
from variants.input_checks import require, require_range
from variants.rigid import rollouts
from variants.rigid.replacing import decline_if_set, require_known_launch
from variants.rigid.trees import mass_entries, mass_rows, random_trees
from variants.rigid.world_blocks import require_rows

SOURCE_HASHES = {"M": "77114384"}
_ACTUATOR_TABLES = ("jnt_actuatorid", "dof_jntid", "actuator_trntype", "actuator_trnid")
_TREE_TABLES = ("dof_bodyid", "dof_parentid", "M_rownnz", "M_rowadr")
_PARAMETERS = ("dof_armature", "actuator_armature", "actuator_gear")
_JOINT_TRANSMISSIONS = [int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT)]
_SEVERAL_ACTUATORS = -2  # The value of `jnt_actuatorid` for a joint that has more than one.


def make(rng: np.random.Generator, model: str = "humanoid", worlds: int = 1024) -> Batch:
    """Return `cdof` and `crb` of the model's rollout states."""
    m = rollouts.load(model)
    states = {f"{name}_in": array for name, array in rollouts.stacked_fields(model, ("cdof", "crb")).items()}
    tables = {name: getattr(m, name).astype(np.int32) for name in (*_ACTUATOR_TABLES, *_TREE_TABLES)}
    parameters = {name: getattr(m, name)[None].astype(np.float32) for name in _PARAMETERS}
    return Batch(states, worlds, shared=tables | parameters)


def _adds_armature(
    jnt_actuatorid: np.ndarray, dof_jntid: np.ndarray, actuator_trntype: np.ndarray, actuator_trnid: np.ndarray
) -> np.ndarray:
    """Return a boolean matrix of shape (nv, nu) that says whether each actuator adds to each dof's armature."""
    actuator_id = jnt_actuatorid[dof_jntid, None]
    acts_on_joint = np.isin(actuator_trntype, _JOINT_TRANSMISSIONS) & (actuator_trnid[:, 0] == dof_jntid[:, None])
    return np.where(actuator_id <= _SEVERAL_ACTUATORS, acts_on_joint, actuator_id == np.arange(len(actuator_trntype)))


def require_supported_launch(a: Arguments) -> None:
    """Decline a captured launch that does anything other than this problem."""
    require_known_launch(a, SOURCE_HASHES)
    decline_if_set(a, "M", "enable_sleep", "sleeping trees")
    for launch in a.replaced_launches.values():
        require_rows(launch.dim, a.cdof_in)


def dof_actuator_table(a: Arguments, m: Any) -> Buffer:
    """Return a table with one row per dof: the actuators that add to its armature and damping, padded with -1.

    `m` has the arguments of a kernel of MuJoCo Warp.
    """
    adds = _adds_armature(*(getattr(m, name).host for name in _ACTUATOR_TABLES))
    descending_ids = np.sort(np.where(adds, np.arange(adds.shape[1]), -1))[:, ::-1]
    return a.table("actuators", descending_ids[:, : adds.sum(axis=1).max(initial=0)], np.int32)


def _mass_matrix(inputs: dict[str, Any], term: Any) -> np.ndarray:
    """Return the stored entries of M in float64.

    `term` is applied to every factor. With `np.positive` the result is M, and with `np.abs` it is the sum of the
    magnitudes of each entry's terms.
    """

    def cross(u: np.ndarray, v: np.ndarray) -> np.ndarray:
        return np.roll(u, -1, 2) * np.roll(v, 1, 2) + term(-1) * np.roll(u, 1, 2) * np.roll(v, -1, 2)

    cdof = term(inputs["cdof_in"].astype(np.float64))
    angular, linear = np.split(cdof, 2, axis=2)
    crb = term(inputs["crb_in"].astype(np.float64))[:, inputs["dof_bodyid"]]
    tensor = crb[..., [[0, 3, 4], [3, 1, 5], [4, 5, 2]]]
    _, mass_com, mass = np.split(crb, [6, 9], axis=2)
    momentum = np.concatenate(
        [np.matvec(tensor, angular) + cross(mass_com, linear), mass * linear + cross(angular, mass_com)], axis=2
    )
    dof_armature, actuator_armature, gear = (
        inputs[name][np.arange(len(cdof)) % len(inputs[name])].astype(np.float64) for name in _PARAMETERS
    )
    adds = _adds_armature(*(inputs[name] for name in _ACTUATOR_TABLES))
    armature = term(dof_armature) + term(actuator_armature * gear[..., 0] ** 2) @ adds.T
    rows, columns = mass_entries(inputs["dof_parentid"], inputs["M_rowadr"], inputs["M_rownnz"]).T
    return (momentum @ cdof.mT)[:, rows, columns] + np.where(rows == columns, armature[:, rows], 0)


def reference(**inputs: Any) -> dict[str, np.ndarray]:
    """Return the expected M."""
    return {"M_out": _mass_matrix(inputs, np.positive)}


def allowance(**inputs: Any) -> dict[str, np.ndarray]:
    """Allow each entry 1e-6 of the summed magnitudes of its own terms."""
    return {"M_out": 1e-6 * _mass_matrix(inputs, np.abs)}


def validate(crb_in: np.ndarray, dof_parentid: np.ndarray, M_rownnz: np.ndarray, **inputs: np.ndarray) -> None:
    """Raise ValueError if an id is out of range, or if the rows of M do not fit the tree."""
    require_range("dof_parentid", dof_parentid, -1, np.arange(len(dof_parentid)) - 1)
    require_range("dof_bodyid", inputs["dof_bodyid"], 0, crb_in.shape[1] - 1)
    require_range("dof_jntid", inputs["dof_jntid"], 0, len(inputs["jnt_actuatorid"]) - 1)
    require_range("jnt_actuatorid", inputs["jnt_actuatorid"], _SEVERAL_ACTUATORS, len(inputs["actuator_trntype"]) - 1)
    require_range("M_rownnz", M_rownnz, 1, mass_rows(dof_parentid)[1])
    require(
        inputs["M_rowadr"] == np.cumsum(M_rownnz) - M_rownnz, "M_rowadr", inputs["M_rowadr"], "rows of M must be packed"
    )


@st.composite
def examples(draw: st.DrawFn) -> Batch:
    """Generate joints with no actuator, one or several, and armatures and gears that differ between worlds."""
    tables = draw(random_trees(st.sampled_from([2, 3, 5, 17, 34]), st.sampled_from([[1], [1, 1, 3, 6]])))
    worlds = draw(st.integers(1, 9))
    nu = draw(st.sampled_from([12, 0, 1]))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    nbody, nv = len(tables["body_parentid"]), len(tables["dof_bodyid"])
    njnt = nbody - 1  # Each body but the world body has one joint.
    shared = {
        "dof_bodyid": tables["dof_bodyid"],
        "dof_parentid": tables["dof_parentid"],
        "dof_jntid": tables["dof_bodyid"] - 1,
        "jnt_actuatorid": rng.integers(-1, nu, njnt, np.int32),
    }
    shared["M_rowadr"], shared["M_rownnz"] = mass_rows(tables["dof_parentid"])
    shared["jnt_actuatorid"][rng.random(njnt) < 0.5] = _SEVERAL_ACTUATORS
    shared["actuator_trntype"] = rng.integers(0, 4, nu, np.int32)
    shared["actuator_trnid"] = rng.integers(0, min(njnt, 3), (nu, 2), np.int32)
    for name, shape in zip(_PARAMETERS, [(nv,), (nu,), (nu, 6)], strict=True):
        shared[name] = rng.random((draw(st.sampled_from([1, 2, worlds])), *shape), np.float32)
    states = {
        "cdof_in": rng.standard_normal((worlds, nv, 6), np.float32),
        "crb_in": rng.standard_normal((worlds, nbody, 10), np.float32),
    }
    return Batch(states, np.arange(worlds), shared=shared)


family = Family(
    "inertia", make=make, reference=reference, allowance=allowance, strategy=examples, admit=validate, replaces="M.*"
)
