"""A row of J is how fast each dof opens one edge of a contact's friction pyramid, and Jqvel is how fast they all do.

The inputs are the arguments of MuJoCo Warp's kernel, by its names. The contacts of all worlds are in one list.
"""

from typing import Any

import mujoco
import numpy as np
from hypothesis import strategies as st

from lab import Arguments, Batch, Family, Unsupported
from variants.admission import within
from variants.rigid import constraints, rollouts
from variants.rigid.forests import forests, subtree_ends

Arrays = dict[str, np.ndarray]
_OF_CONTACTS = {
    "condim_in": "dim",
    "geom_in": "geom",
    "pos_in": "pos",
    "frame_in": "frame",
    "friction_in": "friction",
    "contact_efc_address_in": "efc_address",
}
_OF_WORLDS = ("ne", "nf", "nl", "nefc", "qvel", "subtree_com", "cdof")
_ROWS_TILE = 16  # The peer pads the rows of J to a multiple of this, and not those of Jqvel.
_MOST_DENSE_DOFS = 32


def make(rng: np.random.Generator, model: str = "humanoid", worlds: int = 1024) -> Batch:
    m, states = rollouts.variation(model, cone=mujoco.mjtCone.mjCONE_PYRAMIDAL), []
    for data in rollouts.states(model, m):
        state = {f"{name}_in": np.copy(getattr(data, name)) for name in _OF_WORLDS}
        state |= {name: getattr(data.contact, field).copy() for name, field in _OF_CONTACTS.items()}
        states.append(state | {"efc_id_in": data.efc_id.copy()})
    tables = {name: getattr(m, name) for name in ("body_parentid", "body_rootid", "dof_bodyid", "geom_bodyid")}
    batch = _batch(states, tables, -(-max(1, *(state["nefc_in"] for state in states)) // 64) * 64, worlds)
    notes = {
        f"{model} has elliptic cones, converted here to pyramidal ones.": constraints.is_elliptic(model),
        f"By default MuJoCo Warp gives {m.nv} dofs a sparse J, so a step does not do this.": m.nv > _MOST_DENSE_DOFS,
    }
    batch.notes = [note for note, applies in notes.items() if applies]
    return batch


def _batch(states: list[Arrays], tables: Arrays, njmax: int, worlds: int) -> Batch:
    """Worlds in the same state share its contacts. The list ends with a spare one, so that it is never empty."""
    own = {f"{name}_in": np.array([state[f"{name}_in"] for state in states]) for name in _OF_WORLDS}
    ids, listed = np.zeros((len(states), njmax), int), 0
    for row, state in zip(ids, states, strict=True):
        given = state["efc_id_in"][:njmax]
        row[: len(given)] = np.where(given < 0, given, given + listed)
        listed += len(state["condim_in"])
    first, bodies = tables["dof_bodyid"], np.arange(len(tables["body_parentid"]))[:, None]
    moves = np.pad((first <= bodies) & (bodies < subtree_ends(tables["body_parentid"])[first]), [(0, 0), (0, 3)])
    width = moves.shape[1] // 4 * 4
    J = np.full((len(states), -(-njmax // _ROWS_TILE) * _ROWS_TILE, width), 7.0)
    own |= {"efc_id_in": ids, "efc_Jqvel_out": np.full(ids.shape, 7.0), "efc_J_out": J}
    shared = {name: tables[name] for name in ("body_rootid", "geom_bodyid")} | {"body_isdofancestor": moves[:, :width]}
    for name in _OF_CONTACTS:
        shared[name] = np.concatenate([*(state[name] for state in states), [np.zeros(states[0][name].shape[1:], int)]])
    shared["frame_in"] = shared["frame_in"].reshape(-1, 3, 3)
    shared["contact_efc_address_in"] = shared["contact_efc_address_in"][:, None]
    return Batch(_narrowed(own), worlds, shared={**_narrowed(shared), "njmax_in": njmax})


def _narrowed(arrays: Arrays) -> Arrays:
    return {name: array.astype(np.float32 if array.dtype.kind == "f" else np.int32) for name, array in arrays.items()}


def refuse_islands(a: Arguments) -> None:
    """For a large model, the peer's kernel of the same name writes a block for each island into a sparse J."""
    if a.efc_J_out.shape[1] < a.njmax_in:
        raise Unsupported("This J is stored by islands.")


def _is_contact(ne_in: np.ndarray, nf_in: np.ndarray, nl_in: np.ndarray, njmax_in: int, **given: Any) -> np.ndarray:
    rows = np.arange(njmax_in)
    return ((ne_in + nf_in + nl_in)[:, None] <= rows) & (rows < given["nefc_in"][:, None])


def _rows(given: dict[str, Any], world: np.ndarray, row: np.ndarray, sizes: bool) -> np.ndarray:
    """Those rows of J. With `sizes`, the sums of their terms' magnitudes."""
    contact = given["efc_id_in"][world, row]
    edge = (row - given["contact_efc_address_in"][contact, 0]) * (has_edges := given["condim_in"][contact] > 1)
    weights = np.zeros((len(row), 2, 3))
    weights.reshape(-1, 6)[np.arange(len(row)), 1 + edge // 2] = given["friction_in"][contact, edge // 2]
    weights *= (has_edges * (-1.0) ** edge)[:, None, None]
    weights[:, 0, 0] = 1
    term: Any = np.abs if sizes else np.positive
    force, torque = (term(weights) @ term(given["frame_in"][contact])).transpose(1, 0, 2)
    found, cdof = 0.0, term(given["cdof_in"])
    for sign, body in zip((-1, 1), given["geom_bodyid"][given["geom_in"][contact]].T, strict=True):
        at, centre = given["pos_in"][contact].astype(float), given["subtree_com_in"][world, given["body_rootid"][body]]
        moment = (np.abs(at - centre).max(1) * force.sum(1))[:, None] if sizes else np.cross(at - centre, force)
        speeds = np.einsum("rdk,rk->rd", cdof[world], np.hstack([torque + moment, force]))
        found = found + term(sign) * given["body_isdofancestor"][body, : cdof.shape[1]] * speeds
    return np.asarray(found)


def _filled(given: dict[str, Any], J: np.ndarray, Jqvel: np.ndarray, sizes: bool) -> Arrays:
    """A row whose contact is -1 gets zeros in J, and keeps its Jqvel."""
    worlds, rows = np.nonzero(_is_contact(**given))
    J[worlds, rows] = 0
    has_contact = given["efc_id_in"][worlds, rows] >= 0
    for world, row in np.array_split(np.array([worlds[has_contact], rows[has_contact]]), 1 + len(rows) // 9999, axis=1):
        found, qvel = _rows(given, world, row, sizes), given["qvel_in"][world]
        J[world, row, : qvel.shape[1]], Jqvel[world, row] = found, (found * (np.abs(qvel) if sizes else qvel)).sum(1)
    return {"efc_J_out": J, "efc_Jqvel_out": Jqvel}


def reference(efc_J_out: np.ndarray, efc_Jqvel_out: np.ndarray, **given: Any) -> Arrays:
    return _filled(given, efc_J_out.astype(float), efc_Jqvel_out.astype(float), sizes=False)


def allowance(efc_J_out: np.ndarray, efc_Jqvel_out: np.ndarray, **given: Any) -> Arrays:
    """Rounding error grows with the size of an element's own terms. Other rows must stay as they are."""
    if efc_J_out.shape[1] < given["njmax_in"]:  # The rows of islands, which every variant declines.
        return {}
    sizes = _filled(given, np.zeros(efc_J_out.shape), np.zeros(efc_Jqvel_out.shape), sizes=True)
    return {name: 1e-6 * size for name, size in sizes.items()}


def floor(efc_J_out: np.ndarray, cdof_in: np.ndarray, **given: Any) -> np.ndarray:
    """The contacts' rows, and each dof's motion and speed."""
    return _is_contact(**given).sum(axis=1) * 4 * (efc_J_out.shape[2] + 2) + 28 * cdof_in.shape[1]


def admit(**given: Any) -> None:
    within("efc_id_in", given["efc_id_in"], -1, len(given["geom_in"]) - 1, where=_is_contact(**given))
    within("geom_in", given["geom_in"], 0, len(given["geom_bodyid"]) - 1)
    for name in ("geom_bodyid", "body_rootid"):
        within(name, given[name], 0, len(given["body_rootid"]) - 1)


@st.composite
def examples(draw: st.DrawFn) -> Batch:
    """Contacts of every dimension, within and between trees, with more rows than fit and rows that have no contact."""
    tables = draw(forests(st.sampled_from([2, 3, 5, 9, 11]), st.sampled_from([[1], [1, 1, 3, 6]])))
    worlds, most, njmax = draw(st.integers(1, 5)), draw(st.sampled_from([1, 3, 20])), draw(st.sampled_from([80, 33, 7]))
    rng, states = np.random.default_rng(draw(st.integers(0, 99))), []
    nbody, nv = len(tables["body_parentid"]), len(tables["dof_bodyid"])
    for count in rng.integers(0, most + 1, worlds):
        dims, (ne, nf, nl) = rng.choice([1, 3, 3, 4, 6], count), rng.integers(0, 3, 3)
        rows, before = np.maximum(2 * dims - 2, 1), ne + nf + nl
        ids = np.concatenate([np.zeros(before, int), np.repeat(np.arange(count), rows), [-1] * rng.integers(2)])
        shapes = {"qvel": (nv,), "subtree_com": (nbody, 3), "cdof": (nv, 6)}
        shapes |= {"pos": (count, 3), "frame": (count, 9), "friction": (count, 5)}
        state: Arrays = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
        state |= {"ne": ne, "nf": nf, "nl": nl, "nefc": np.array(len(ids)), "efc_id": ids.astype(int), "condim": dims}
        state |= {"geom": rng.integers(0, nbody, (count, 2)), "contact_efc_address": before + np.cumsum(rows) - rows}
        states.append({f"{name}_in": value for name, value in state.items()})
    return _batch(states, tables | {"geom_bodyid": rng.permutation(nbody)}, njmax, worlds)


family = Family(
    "contact_jac",
    make=make,
    reference=reference,
    allowance=allowance,
    strategy=examples,
    floor=floor,
    admit=admit,
    replaces="efc_contact_jac_dense",
)
