"""Replaces the kernels for the rows of joint equalities, joint friction and joint limits, if J is dense.

In the originals each thread clears a whole row of J, one word at a time. joint_rows.h has what the three kernels share.
"""

import functools
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from lab import Arguments, Buffer, Family, Launch, Step, Unsupported
from variants.launches import ceil_div, pointer_struct, specialized_kernel
from variants.mjwarp.constraints.soft_rows import (
    ROUNDING,
    ROW_ARRAYS,
    require_soft_rows,
    row_arrays,
    row_macros,
    soft_allowances,
)
from variants.mjwarp.model_field import field_macros
from variants.rigid.replacing import decline_if_set

_THREADS_PER_BLOCK = 128
_MIN_LANES_PER_WORLD = 4

_UNORDERED = {(*ROW_ARRAYS, "efc_J_out"): 1}  # A world's rows come in the order of the original's atomics.


def _allowance(kind: str, **inputs: Any) -> dict[str, np.ndarray]:
    """Allow the rounding of each row's own terms. `kind` is the prefix of the rows' solref and solimp."""
    outputs = inputs["original_outputs"]
    slots = np.arange(inputs["njmax_in"])
    rows = np.nonzero((inputs["nefc_out"][:, None] <= slots) & (slots < outputs["nefc_out"][:, None]))
    world, row = rows
    ids = outputs["efc_id_out"][rows]
    solref, solimp = (field[world % len(field), ids] for field in (inputs[f"{kind}_solref"], inputs[f"{kind}_solimp"]))
    J = outputs["efc_J_out"][rows]
    magnitudes = np.where(J != 0, np.fmax(np.abs(J), 1), 0)
    speed = np.vecdot(magnitudes[:, : inputs["nv"]], np.nan_to_num(np.abs(inputs["qvel_in"][world])))

    allowances = {name: np.zeros(outputs[name].shape) for name in (*ROW_ARRAYS, "efc_J_out")}
    allowances["efc_J_out"][rows] = ROUNDING * magnitudes
    allowances["efc_pos_out"][rows] = ROUNDING * np.nan_to_num(np.abs(outputs["efc_pos_out"][rows]))
    allowances |= soft_allowances(inputs, rows, solref, solimp, speed)

    # If only some of a world's rows fit, the order of the original's atomics decides which.
    overflows = outputs["nefc_out"] > inputs["njmax_in"]
    for allowance in allowances.values():
        allowance[world[overflows[world]], row[overflows[world]]] = np.inf
    if "dof_frictionadr_out" in outputs:
        # A dof's row number depends on that order too. Only the solvers for a sparse J read it.
        may_have_row = (outputs["dof_frictionadr_out"] >= 0) | overflows[:, None]
        allowances["dof_frictionadr_out"] = np.where(may_have_row, np.inf, 0)
    return allowances


def _family(kernel: str, kind: str) -> Family:
    return Family(kernel, replaces=f"{kernel}.*", allowance=functools.partial(_allowance, kind), unordered=_UNORDERED)


equality_family = _family("equality_joint", "eq")
friction_family = _family("friction_dof", "dof")
limit_family = _family("limit_slide_hinge", "jnt")


def _require_supported(a: Arguments, kernel: str, source_hash: str) -> None:
    require_soft_rows(a, kernel, source_hash)
    decline_if_set(a, kernel, "enable_sleep", "sleeping")
    decline_if_set(a, kernel, "is_sparse", "a sparse J")
    if a.efc_J_out.shape[2] % 4:
        raise Unsupported(f"A row of J has {a.efc_J_out.shape[2]} columns, and must have a multiple of 4.")


def _launch(
    a: Arguments, name: str, row_type: mujoco.mjtConstraint, count: Buffer, fields: dict[str, Buffer], args: list[Any]
) -> Launch:
    """Return the launch of the kernel `name`, which is in the file of that name. It adds its rows to `count`."""
    (launch,) = a.replaced_launches.values()
    worlds, items = launch.dim
    lanes = min(max(1 << (items - 1).bit_length(), _MIN_LANES_PER_WORLD), 32)
    fields = {"timestep": a.opt_timestep, "invweight": a.dof_invweight0, **fields}
    kernel = specialized_kernel(
        str(Path(__file__).with_name(name)),
        name,
        THREADS=_THREADS_PER_BLOCK,
        LANES=lanes,
        ITEMS=items,
        TYPE=int(row_type),
        DOFS=a.nv,
        COLUMNS=a.efc_J_out.shape[2],
        **row_macros(a),
        **field_macros(fields),
    )
    outputs = [pointer_struct(count, a.nefc_out, a.efc_J_out), row_arrays(a)]
    blocks = ceil_div(worlds * lanes, _THREADS_PER_BLOCK)
    args = [worlds, *fields.values(), a.qvel_in, *args, *outputs]
    return Launch(kernel, blocks, args, tiled=True, block_dim=_THREADS_PER_BLOCK)


@equality_family.variant(deterministic=True)
def equality_rows(a: Arguments) -> list[Step]:
    """Launch one lane for each joint equality of each world."""
    _require_supported(a, "equality_joint", "c8f272b4")
    fields = {"solref": a.eq_solref, "solimp": a.eq_solimp, "eq_data": a.eq_data, "qpos0": a.qpos0}
    args = [a.qpos_in, a.eq_active_in, a.eq_jnt_adr, a.eq_obj1id, a.eq_obj2id, a.jnt_qposadr, a.jnt_dofadr]
    return [_launch(a, "equality_rows", mujoco.mjtConstraint.mjCNSTR_EQUALITY, a.ne_out, fields, args)]


@friction_family.variant(deterministic=True)
def friction_rows(a: Arguments) -> list[Step]:
    """Launch one lane for each dof of each world."""
    _require_supported(a, "friction_dof", "b79b9965")
    fields = {"solref": a.dof_solref, "solimp": a.dof_solimp, "frictionloss": a.dof_frictionloss}
    args = [a.dof_frictionadr_out]
    return [_launch(a, "friction_rows", mujoco.mjtConstraint.mjCNSTR_FRICTION_DOF, a.nf_out, fields, args)]


@limit_family.variant(deterministic=True)
def limit_rows(a: Arguments) -> list[Step]:
    """Launch one lane for each limited slide or hinge joint of each world."""
    _require_supported(a, "limit_slide_hinge", "6aa2cbfe")
    fields = {"solref": a.jnt_solref, "solimp": a.jnt_solimp, "ranges": a.jnt_range, "margins": a.jnt_margin}
    args = [a.qpos_in, a.qpos_in.shape[1], a.jnt_limited_slide_hinge_adr, a.jnt_qposadr, a.jnt_dofadr]
    return [_launch(a, "limit_rows", mujoco.mjtConstraint.mjCNSTR_LIMIT_JOINT, a.nl_out, fields, args)]
