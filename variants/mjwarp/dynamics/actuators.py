"""The forces of motors, servos and dampers, without the registers that muscles and DC motors need.

actuators.cu has the kernel. The actuators' types are taken to be constant, and their parameters are not.
"""

from typing import Any

import mujoco
import numpy as np

from lab import Arguments, Family, Step, Unsupported
from variants.mjwarp.dynamics import rounding
from variants.rigid.replacing import decline_if_set, require_known_launch
from variants.rigid.world_blocks import KernelArgument, Parameter, launch_world_blocks, require_rows

_KERNEL = "actuator_force"
_FIXED_GAIN = int(mujoco.mjtGain.mjGAIN_FIXED)
_AFFINE_GAIN = int(mujoco.mjtGain.mjGAIN_AFFINE)
_NO_BIAS = int(mujoco.mjtBias.mjBIAS_NONE)
_AFFINE_BIAS = int(mujoco.mjtBias.mjBIAS_AFFINE)
_JOINT_TRANSMISSIONS = [int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT)]
_MAX_CONTROLS = 4096  # The kernel's table has 16-bit indices, and its loop over the actuators is unrolled.


@rounding.despite_overflow
def allowance(**inputs: Any) -> rounding.Allowances:
    """Allow a few roundings of the force's terms, which cancel in a servo that is at its target."""
    controls = inputs["ctrl_in"]
    worlds = len(controls)
    if not inputs["dsbl_clampctrl"]:
        low, high = np.moveaxis(rounding.by_world(inputs["actuator_ctrlrange"], worlds), -1, 0)
        controls = np.where(inputs["actuator_ctrllimited"], np.clip(controls, low, high), controls)
    indices = _control_indices(inputs["actuator_ctrladr"], inputs["actuator_ctrlnum"])
    controls = np.pad(controls, [(0, 0), (0, 1)])[:, indices]
    length = inputs["actuator_length_in"]
    state = np.stack([np.ones_like(length), length, inputs["actuator_velocity_in"]], axis=-1)
    gain, bias = (
        rounding.magnitude(rounding.by_world(inputs[name][..., :3], worlds) * state)
        for name in ("actuator_gainprm", "actuator_biasprm")
    )
    return {"actuator_force_out": 8 * rounding.EPSILON * (gain * np.abs(controls) + bias)}


family = Family("actuators", replaces=f"{_KERNEL}.*", allowance=allowance)


@family.variant(deterministic=True)
def affine_actuators(a: Arguments) -> list[Step]:
    """Launch one thread per (world, actuator)."""
    require_known_launch(a, {_KERNEL: "7dbaed15"})
    decline_if_set(a, _KERNEL, "disable_actuator", "disabled groups of actuators")
    _require_affine_actuators(a)
    worlds, count = a.replaced_launches[_KERNEL].dim
    controls = a.ctrl_in.shape[1]
    if max(count, controls) > _MAX_CONTROLS:
        raise Unsupported(f"It takes at most {_MAX_CONTROLS} actuators and controls.")
    arrays = [a.actuator_length_in, a.actuator_velocity_in, a.actuator_force_out]
    require_rows((worlds, count), *arrays)
    columns = [
        _control_indices(a.actuator_ctrladr.host, a.actuator_ctrlnum.host),
        a.actuator_gaintype.host == _AFFINE_GAIN,
        a.actuator_biastype.host == _AFFINE_BIAS,
        a.actuator_trntype.host == int(mujoco.mjtTrn.mjTRN_TENDON),
    ]
    args: list[KernelArgument] = [
        a.table("actuators", np.column_stack(columns), np.int16),
        Parameter(a.actuator_gainprm),
        Parameter(a.actuator_biasprm),
        (a.actuator_ctrllimited, Parameter(a.actuator_ctrlrange)),
        (a.actuator_forcelimited, Parameter(a.actuator_forcerange)),
        a.ctrl_in,
        *arrays,
    ]
    launch = launch_world_blocks(
        a,
        __file__,
        "affine_actuators",
        args,
        worlds=worlds,
        threads_per_world=count,
        ACTUATORS=count,
        CONTROLS=controls,
        CLAMPS_CONTROLS=int(not a.dsbl_clampctrl),
    )
    return [launch]


def _control_indices(ctrladr: np.ndarray, ctrlnum: np.ndarray) -> np.ndarray:
    return np.where(ctrlnum > 0, ctrladr, -1)


def _require_affine_actuators(a: Arguments) -> None:
    """Decline a model in which any actuator's force is more than its gain times its control, plus its bias."""
    if a.na:
        raise Unsupported("It does not support actuators with an activation state.")
    gain_types = a.actuator_gaintype.host
    bias_types = a.actuator_biastype.host
    if not (np.isin(gain_types, [_FIXED_GAIN, _AFFINE_GAIN]) & np.isin(bias_types, [_NO_BIAS, _AFFINE_BIAS])).all():
        raise Unsupported("It supports only fixed and affine gains, and affine biases.")
    transmissions = a.actuator_trntype.host
    targets, references = a.actuator_trnid.host.T
    ball_joints = np.flatnonzero(a.jnt_type.host == int(mujoco.mjtJoint.mjJNT_BALL))
    is_on_ball = np.isin(transmissions, _JOINT_TRANSMISSIONS) & np.isin(targets, ball_joints)
    is_between_sites = (transmissions == int(mujoco.mjtTrn.mjTRN_SITE)) & (references >= 0)
    if np.any((gain_types == _FIXED_GAIN) & (bias_types == _AFFINE_BIAS) & (is_on_ball | is_between_sites)):
        raise Unsupported("It does not support servos on ball joints or between sites, whose targets may wrap around.")
