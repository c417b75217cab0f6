"""Distinct states of a MuJoCo model, from rollouts under random controls."""

import copy
import functools
from collections.abc import Iterator
from pathlib import Path

import mujoco
import numpy as np

from lab import UsageError, unknown

STATES = 256
_MODELS = {path.stem: path for path in sorted(Path(__file__).with_name("models").glob("*.xml"))}
_ROLLOUTS, _SETTLING_STEPS, _STEPS_APART, _STEPS_PER_CONTROL = 16, 180, 20, 10
_STATE = mujoco.mjtState.mjSTATE_INTEGRATION


@functools.cache
def load(name: str) -> mujoco.MjModel:
    path = _MODELS.get(name.lower(), Path(name).expanduser())
    if not path.is_file():
        raise UsageError(f"{unknown('model', name, _MODELS)} Or give the path of an MJCF file.")
    try:
        # MuJoCo chooses its parser by the suffix, in lower case only.
        spec = (
            mujoco.MjSpec.from_file(str(path))
            if path.suffix == ".xml"
            else mujoco.MjSpec.from_string(path.read_text("utf-8-sig"))
        )
        spec.modelfiledir = f"{path.parent}/"
        model = spec.compile()
    except ValueError as error:
        raise UsageError(f"{path}: {' '.join(str(error).split())}") from error
    model.opt.jacobian = mujoco.mjtJacobian.mjJAC_SPARSE
    model.opt.enableflags &= ~int(mujoco.mjtEnableBit.mjENBL_SLEEP)
    return model


@functools.cache
def _snapshots(name: str) -> np.ndarray:
    model, rng = load(name), np.random.default_rng(0)
    data, snapshots = (
        mujoco.MjData(model),
        np.empty((_ROLLOUTS, STATES // _ROLLOUTS, mujoco.mj_stateSize(model, _STATE))),
    )
    low, high = np.where(model.actuator_ctrllimited.astype(bool), model.actuator_ctrlrange.T, [[-1], [1]])
    mujoco.set_mju_user_warning(lambda text: None)  # MuJoCo would write a log file into the user's folder.
    for rollout in snapshots:
        mujoco.mj_resetDataKeyframe(model, data, 0) if model.nkey else mujoco.mj_resetData(model, data)
        rest = data.ctrl.copy() if model.nkey else (low + high) / 2
        data.qvel += 0.05 * rng.standard_normal(model.nv)  # Keeps rollouts apart in a model without actuators.
        for n, snapshot in enumerate(rollout):
            for _ in range((_STEPS_APART + _SETTLING_STEPS * (n == 0)) // _STEPS_PER_CONTROL):
                data.ctrl = np.clip(rest + 0.1 * (high - low) * rng.standard_normal(model.nu), low, high)
                mujoco.mj_step(model, data, _STEPS_PER_CONTROL)
            mujoco.mj_getState(model, data, snapshot, _STATE)
        if data.warning.number[mujoco.mjtWarning.mjWARN_BADQACC]:
            raise UsageError(f"The model {name} is unstable under small random controls. Try a smaller timestep.")
    return snapshots.reshape(STATES, -1)


def variation(name: str, **options: object) -> mujoco.MjModel:
    model = copy.copy(load(name))
    for option, value in options.items():
        setattr(model.opt, option, value)
    return model


def states(name: str, model: mujoco.MjModel | None = None, forward: bool = True) -> Iterator[mujoco.MjData]:
    """One MjData, set to each state in turn. Without `forward`, only positions and what follows from them are set."""
    model = model or load(name)
    data = mujoco.MjData(model)
    for snapshot in _snapshots(name):
        mujoco.mj_setState(model, data, snapshot, _STATE)
        for stage in [mujoco.mj_forward] if forward else [mujoco.mj_kinematics, mujoco.mj_comPos]:
            stage(model, data)
        yield data
