"""The `contact_jac` problem: fill the contact rows of the dense constraint Jacobian J, and compute Jqvel = J · qvel.

A contact has one row for each edge of its friction pyramid. J[row, dof] is the relative velocity of the two geoms along
that edge, for a unit velocity of the dof. Other rows of J must be left as they are.

The inputs have the names of the arguments of MuJoCo Warp's kernel. The contacts of all worlds are in one list.
"""

from typing import Any

import mujoco
import numpy as np
from hypothesis import strategies as st

from lab import Arguments, Batch, Family, Unsupported
from variants.contact_jac.rows import dense_rows, fill_rows, is_contact_row, island_rows, row_allowances
from variants.input_checks import require_range
from variants.launches import as_32_bit, round_up
from variants.rigid import rollouts
from variants.rigid.constraints import MAX_DENSE_DOFS, Arrays, is_elliptic
from variants.rigid.replacing import decline_if_set, require_known_launch
from variants.rigid.trees import dof_moves_body, random_trees

KERNEL = "efc_contact_jac_dense"

# For each input with a value per contact, its field in `MjData.contact`.
_CONTACT_FIELDS = {
    "condim_in": "dim",
    "geom_in": "geom",
    "pos_in": "pos",
    "frame_in": "frame",
    "friction_in": "friction",
    "contact_efc_address_in": "efc_address",
}
_WORLD_FIELDS = ("ne", "nf", "nl", "nefc", "qvel", "subtree_com", "cdof")
_UNTOUCHED = 7.0  # The outputs start with this value, so that a write to a row of another kind shows.


def make(rng: np.random.Generator, model: str = "humanoid", worlds: int = 1024) -> Batch:
    """Return the contacts of the model's rollout states, with pyramidal cones."""
    m = rollouts.with_options(model, cone=mujoco.mjtCone.mjCONE_PYRAMIDAL)
    states = [
        {f"{name}_in": np.copy(getattr(data, name)) for name in (*_WORLD_FIELDS, "efc_id")}
        | {name: getattr(data.contact, field).copy() for name, field in _CONTACT_FIELDS.items()}
        for data in rollouts.states(model, m)
    ]
    tables = {name: getattr(m, name) for name in ("body_parentid", "body_rootid", "dof_bodyid", "geom_bodyid")}
    njmax = round_up(max(1, *(int(state["nefc_in"]) for state in states)), 64)
    notes = []
    if is_elliptic(model):
        notes.append(f"{model} has elliptic cones, converted here to pyramidal ones.")
    if m.nv > MAX_DENSE_DOFS:
        notes.append(f"By default MuJoCo Warp gives {m.nv} dofs a sparse J, so a step does not do this.")
    return _batch(states, tables, njmax, worlds, notes)


def _batch(states: list[Arrays], tables: Arrays, njmax: int, worlds: int, notes: list[str]) -> Batch:
    """Return the states in MuJoCo Warp's layout. Worlds that are in the same state share its contacts."""
    # Turn each state's own contact numbers into positions in the one list.
    efc_id = np.zeros((len(states), njmax), int)
    first_contact = 0
    for ids, state in zip(efc_id, states, strict=True):
        local_ids = state["efc_id_in"][:njmax]
        ids[: len(local_ids)] = np.where(local_ids < 0, local_ids, local_ids + first_contact)
        first_contact += len(state["condim_in"])

    # MuJoCo Warp pads J to a multiple of 16 rows and of 4 columns. It does not pad Jqvel.
    nv = len(tables["dof_bodyid"])
    columns = round_up(nv, 4)
    per_state = {f"{name}_in": np.array([state[f"{name}_in"] for state in states]) for name in _WORLD_FIELDS} | {
        "efc_id_in": efc_id,
        "efc_Jqvel_out": np.full(efc_id.shape, _UNTOUCHED),
        "efc_J_out": np.full((len(states), round_up(njmax, 16), columns), _UNTOUCHED),
    }
    moves = dof_moves_body(tables["body_parentid"], tables["dof_bodyid"])
    shared = {
        "body_rootid": tables["body_rootid"],
        "geom_bodyid": tables["geom_bodyid"],
        "body_isdofancestor": np.ascontiguousarray(np.pad(moves.T, [(0, 0), (0, columns - nv)])),
    }
    for name in _CONTACT_FIELDS:
        spare_contact = np.zeros((1, *states[0][name].shape[1:]), int)  # With this, the list is never empty.
        shared[name] = np.concatenate([*(state[name] for state in states), spare_contact])
    shared["frame_in"] = shared["frame_in"].reshape(-1, 3, 3)
    shared["contact_efc_address_in"] = shared["contact_efc_address_in"][:, None]
    return Batch(
        {name: as_32_bit(array) for name, array in per_state.items()},
        worlds,
        shared={name: as_32_bit(array) for name, array in shared.items()} | {"njmax_in": njmax},
        notes=notes,
    )


def require_pyramidal_launch(a: Arguments) -> None:
    """Decline a captured launch that is not this problem, or that has no room for a contact row."""
    require_known_launch(a, {KERNEL: "b4112305"})
    decline_if_set(a, KERNEL, "IS_ELLIPTIC", "elliptic cones")
    if not (a.efc_Jqvel_out.size and a.condim_in.size):
        raise Unsupported("There is no room for contacts or for their rows.")


def has_island_layout(a: Arguments) -> bool:
    """Return whether J is stored by islands.

    For a large model, MuJoCo Warp launches a kernel of the same name that writes dense blocks into a sparse J.
    """
    return KERNEL in a.replaced_launches and a.replaced_launches[KERNEL].constants["ISLAND"]


def require_world_layout(a: Arguments) -> None:
    """Decline what `require_pyramidal_launch` does, and also a J that is stored by islands."""
    require_pyramidal_launch(a)
    if has_island_layout(a):
        raise Unsupported("This J is stored by islands, and the variant needs one dense J per world.")


def reference(efc_J_out: np.ndarray, efc_Jqvel_out: np.ndarray, **inputs: Any) -> Arrays:
    """Return the expected J and Jqvel in float64. A row whose contact is -1 gets zeros in J, and keeps its Jqvel."""
    J = efc_J_out.astype(float)
    Jqvel = efc_Jqvel_out.astype(float)
    J[np.nonzero(is_contact_row(inputs))] = 0
    fill_rows(inputs, dense_rows(inputs, J.shape[2]), J, Jqvel, magnitudes=False)
    return {"efc_J_out": J, "efc_Jqvel_out": Jqvel}


def allowance(**inputs: Any) -> Arrays:
    """Allow each element of a contact row 1e-6 of the summed magnitudes of its own terms, and other rows nothing."""
    has_islands = inputs.get("group_dense_in") is not None
    rows = island_rows(inputs) if has_islands else dense_rows(inputs, inputs["efc_J_out"].shape[2])
    return row_allowances(inputs, rows)


def floor(efc_J_out: np.ndarray, cdof_in: np.ndarray, **inputs: Any) -> np.ndarray:
    """Return the bytes that any kernel must move: each contact row with its id and Jqvel, and `cdof` and `qvel`."""
    return 4 * (is_contact_row(inputs).sum(axis=1) * (efc_J_out.shape[2] + 2) + 7 * cdof_in.shape[1])


def validate(**inputs: Any) -> None:
    """Raise ValueError if the id of a contact, a geom or a body is out of range."""
    require_range("efc_id_in", inputs["efc_id_in"], -1, len(inputs["geom_in"]) - 1, where=is_contact_row(inputs))
    require_range("geom_in", inputs["geom_in"], 0, len(inputs["geom_bodyid"]) - 1)
    for name in ("geom_bodyid", "body_rootid"):
        require_range(name, inputs[name], 0, len(inputs["body_rootid"]) - 1)


def _random_state(rng: np.random.Generator, contacts: int, nbody: int, nv: int) -> Arrays:
    """Return one state with contacts of any dimension. Its last row may have the contact -1."""
    condim = rng.choice([1, 3, 3, 4, 6], contacts)
    ne, nf, nl = rng.integers(0, 3, 3)
    edges = np.maximum(2 * condim - 2, 1)
    efc_id = np.concatenate([np.zeros(ne + nf + nl), np.repeat(np.arange(contacts), edges), [-1] * rng.integers(2)])
    return {
        "ne_in": ne,
        "nf_in": nf,
        "nl_in": nl,
        "nefc_in": np.array(len(efc_id)),
        "efc_id_in": efc_id.astype(int),
        "qvel_in": rng.standard_normal(nv),
        "subtree_com_in": rng.standard_normal((nbody, 3)),
        "cdof_in": rng.standard_normal((nv, 6)),
        "pos_in": rng.standard_normal((contacts, 3)),
        "frame_in": rng.standard_normal((contacts, 9)),
        "friction_in": rng.standard_normal((contacts, 5)),
        "condim_in": condim,
        "geom_in": rng.integers(0, nbody, (contacts, 2)),
        "contact_efc_address_in": ne + nf + nl + np.cumsum(edges) - edges,
    }


@st.composite
def examples(draw: st.DrawFn) -> Batch:
    """Generate contacts within and between trees. A world may have more rows than `njmax` has room for."""
    tables = draw(random_trees(st.sampled_from([2, 3, 5, 9, 11]), st.sampled_from([[1], [1, 1, 3, 6]])))
    worlds = draw(st.integers(1, 5))
    max_contacts = draw(st.sampled_from([1, 3, 20]))
    njmax = draw(st.sampled_from([80, 33, 7]))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    nbody, nv = len(tables["body_parentid"]), len(tables["dof_bodyid"])
    states = [_random_state(rng, contacts, nbody, nv) for contacts in rng.integers(0, max_contacts + 1, worlds)]
    return _batch(states, tables | {"geom_bodyid": rng.permutation(nbody)}, njmax, worlds, notes=[])


family = Family(
    "contact_jac",
    make=make,
    reference=reference,
    allowance=allowance,
    strategy=examples,
    floor=floor,
    admit=validate,
    replaces=f"{KERNEL}.*",
)
