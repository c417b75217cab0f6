"""What the replacements that use soft_rows.h share: their macros, their outputs and their allowances."""

from typing import Any

import mujoco
import numpy as np

from lab import Arguments, Unsupported
from variants.launches import pointer_struct, require_cuda
from variants.rigid.replacing import decline_if_set, require_known_launch

ROW_ARRAYS = tuple(f"efc_{name}_out" for name in ("type", "id", "pos", "margin", "D", "vel", "aref", "frictionloss"))
ROUNDING = 1e-6  # The relative error of a dozen operations in float32.


def require_soft_rows(a: Arguments, kernel: str, source_hash: str) -> None:
    """Decline a launch whose rows are not those of soft_rows.h."""
    require_known_launch(a, {kernel: source_hash})
    decline_if_set(a, kernel, "is_discrete", "the discrete integrator")
    if not a.njmax_in:
        raise Unsupported("There is no room for constraint rows.")
    require_cuda(a)


def row_macros(a: Arguments) -> dict[str, int]:
    """Return the macros of soft_rows.h."""
    return {"NJMAX": a.njmax_in, "PADDED_NJMAX": a.efc_D_out.shape[1], "REFSAFE": int(_is_refsafe(a.opt_disableflags))}


def row_arrays(a: Arguments) -> np.ndarray:
    """Return the `RowArrays` of soft_rows.h."""
    return pointer_struct(*(getattr(a, name) for name in ROW_ARRAYS))


def _is_refsafe(disableflags: int) -> bool:
    return not disableflags & int(mujoco.mjtDisableBit.mjDSBL_REFSAFE)


def soft_allowances(
    inputs: dict[str, Any], rows: tuple[np.ndarray, ...], solref: np.ndarray, solimp: np.ndarray, speed: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the allowances of D, vel and aref. Only `rows`, which is a pair of worlds and rows, may differ.

    The other arguments have a value for each of those. `speed` bounds the summed magnitudes of its velocity's terms.
    """
    low, high, _, midpoint, _ = np.clip(solimp, mujoco.mjMINIMP, mujoco.mjMAXIMP).T
    time = solref[:, 0]
    if _is_refsafe(inputs["opt_disableflags"]):
        time = np.maximum(time, 2 * inputs["opt_timestep"][rows[0] % len(inputs["opt_timestep"])])
    damping = np.where(solref[:, 1] <= 0, -solref[:, 1], 2 / np.maximum(time, mujoco.mjMINVAL)) / high

    # The impedance can be as small as the midpoint's, and D divides by its distance from 1.
    # The spring's term in aref is at most aref plus the damper's term.
    outputs = inputs["original_outputs"]
    magnitudes = {
        "efc_D_out": outputs["efc_D_out"][rows] / np.minimum(midpoint, 1 - np.maximum(low, high)),
        "efc_vel_out": speed,
        "efc_aref_out": (np.abs(outputs["efc_aref_out"][rows]) + 2 * damping * speed) / midpoint,
    }
    allowances = {name: np.zeros(outputs[name].shape) for name in magnitudes}
    for name, magnitude in magnitudes.items():
        allowances[name][rows] = ROUNDING * np.nan_to_num(magnitude)
    return allowances
