"""The contact rows of J in NumPy, for any of MuJoCo Warp's layouts of J. `inputs` has its kernels' arguments."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from variants.launches import round_up

_ROWS_PER_CHUNK = 9999  # This limits the memory that a computation takes.
_ROUNDING = 1e-6  # The error allowed, as a fraction of the summed magnitudes of an element's terms.


@dataclass
class ContactRows:
    """A list of contact rows, with their places in J."""

    world: np.ndarray
    row: np.ndarray
    contact: np.ndarray
    address: np.ndarray  # Of the row's first entry, within its world's J.
    dofs: np.ndarray  # The dof of each of the row's entries, padded with -1.


def is_contact_row(inputs: dict[str, Any]) -> np.ndarray:
    """Return whether each (world, row) of a dense J belongs to a contact."""
    rows = np.arange(inputs["njmax_in"])
    first_contact_row = inputs["ne_in"] + inputs["nf_in"] + inputs["nl_in"]
    return (first_contact_row[:, None] <= rows) & (rows < inputs["nefc_in"][:, None])


def dense_rows(inputs: dict[str, Any], columns: int) -> ContactRows:
    """Return the rows of a dense J that have a contact."""
    world, row = np.nonzero(is_contact_row(inputs) & (inputs["efc_id_in"] >= 0))
    nv = inputs["qvel_in"].shape[1]
    dofs = np.broadcast_to(np.arange(nv), (len(row), nv))
    return ContactRows(world, row, inputs["efc_id_in"][world, row], row * columns, dofs)


def island_rows(inputs: dict[str, Any]) -> ContactRows:
    """Return the rows that have a contact, in the dense blocks that groups of islands have in a sparse J."""
    blocks = inputs["group_dense_in"]
    world, group = np.nonzero(blocks[..., 0])
    which, nth = _ranges(inputs["group_nisland_in"][world, group])
    world = world[which]
    group = group[which]
    island = inputs["group_island0_in"][world, group] + nth

    which, row = contact_rows_of_islands(inputs, world, island)
    rows = np.array([world[which], group[which], row])
    world, group, row = rows[:, inputs["efc_id_in"][rows[0], rows[2]] >= 0]

    width, address, _, first_row = blocks[world, group].T
    dofs = padded_slices(inputs["map_idof2dof_in"], world, inputs["group_idofadr_in"][world, group], width)
    address = address + (row - first_row) * round_up(width, 4)
    return ContactRows(world, row, inputs["efc_id_in"][world, row], address, dofs)


def contact_rows_of_islands(
    inputs: dict[str, Any], world: np.ndarray, island: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the contact rows of a list of islands, which follow their other rows: each one's island, and its number.

    The world's `nefc` does not bound them, since the other rows are still being counted on another stream.
    """
    begin = inputs["island_rowadr_in"][world, 2 * island + 1]
    end = inputs["island_iefcadr_in"][world, island] + inputs["island_nefc_in"][world, island]
    which, nth = _ranges(np.maximum(np.minimum(end, inputs["njmax_in"]) - begin, 0))
    return which, begin[which] + nth


def _ranges(lengths: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return every pair (i, n) with n < lengths[i], as two arrays."""
    return np.nonzero(np.arange(lengths.max(initial=0)) < lengths[:, None])


def padded_slices(table: np.ndarray, world: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
    """Return `table[world, start : start + length]` for each item, padded with -1."""
    offsets = np.arange(length.max(initial=0), dtype=np.int32)
    is_inside = offsets < length[:, None]
    return np.where(is_inside, table[world[:, None], (start[:, None] + offsets) * is_inside], -1)


def _edge_coefficients(inputs: dict[str, Any], contact: np.ndarray, row: np.ndarray) -> np.ndarray:
    """Return each row's pyramid edge in its contact's frame. The shape is (rows, 2, 3): a force, then a torque."""
    has_friction = inputs["condim_in"][contact] > 1
    edge = np.where(has_friction, row - inputs["contact_efc_address_in"][contact, 0], 0)
    signed_friction = (-1.0) ** edge * inputs["friction_in"][contact, edge // 2]
    coefficients = np.zeros((len(row), 6))
    coefficients[:, 0] = 1  # The normal.
    coefficients[np.arange(len(row)), 1 + edge // 2] = np.where(has_friction, signed_friction, 0)
    return coefficients.reshape(-1, 2, 3)


def _entries(inputs: dict[str, Any], rows: ContactRows, magnitudes: bool) -> np.ndarray:
    """Return the rows' entries, or with `magnitudes`, a bound on the summed magnitudes of each entry's terms."""
    term: Any = np.abs if magnitudes else np.positive
    contact = rows.contact
    edge = term(_edge_coefficients(inputs, contact, rows.row)) @ term(inputs["frame_in"][contact])
    force, torque = edge.transpose(1, 0, 2)
    cdof = term(inputs["cdof_in"][rows.world[:, None], rows.dofs])
    entries = np.zeros(rows.dofs.shape)
    for sign, body in zip((-1, 1), inputs["geom_bodyid"][inputs["geom_in"][contact]].T, strict=True):
        centre = inputs["subtree_com_in"][rows.world, inputs["body_rootid"][body]]
        arm = inputs["pos_in"][contact].astype(float) - centre
        moment = (np.abs(arm).max(axis=1) * force.sum(axis=1))[:, None] if magnitudes else np.cross(arm, force)
        velocities = np.matvec(cdof, np.hstack([torque + moment, force]))
        entries += term(sign) * inputs["body_isdofancestor"][body[:, None], rows.dofs] * velocities
    return np.where(rows.dofs >= 0, entries, 0)


def fill_rows(inputs: dict[str, Any], rows: ContactRows, J: np.ndarray, Jqvel: np.ndarray, magnitudes: bool) -> None:
    """Write the rows into J and Jqvel, or with `magnitudes`, the summed magnitudes of each element's terms."""
    qvel = np.abs(inputs["qvel_in"]) if magnitudes else inputs["qvel_in"]
    for start in range(0, len(rows.row), _ROWS_PER_CHUNK):
        chunk = ContactRows(*(field[start : start + _ROWS_PER_CHUNK] for field in vars(rows).values()))
        entries = _entries(inputs, chunk, magnitudes)
        which, column = np.nonzero(chunk.dofs >= 0)
        J.reshape(len(J), -1)[chunk.world[which], chunk.address[which] + column] = entries[which, column]
        Jqvel[chunk.world, chunk.row] = np.vecdot(entries, qvel[chunk.world[:, None], chunk.dofs])


def row_allowances(inputs: dict[str, Any], rows: ContactRows) -> dict[str, np.ndarray]:
    """Allow each element of these rows the rounding of its own terms, and the rest of J and Jqvel nothing."""
    allowances = {name: np.zeros(inputs[name].shape, np.float32) for name in ("efc_J_out", "efc_Jqvel_out")}
    fill_rows(inputs, rows, allowances["efc_J_out"], allowances["efc_Jqvel_out"], magnitudes=True)
    for allowance in allowances.values():
        allowance *= _ROUNDING
        allowance[np.isnan(allowance)] = 0  # A diverged world must be reproduced as it is.
    return allowances
