"""Steps a model in MuJoCo Warp as its users do, and prints how far the result is from C MuJoCo's.

This is an ordinary program for `capture` to run, and it does not import the lab. The worlds start from 64 states of
rollouts, under the control noise of MuJoCo Warp's own benchmarks.
"""

import argparse
import contextlib
import importlib
import sys
from pathlib import Path

import mujoco
import mujoco_warp as mjw
import numpy as np
import warp as wp

STATES = 64
NOISE_SCALE = 0.01  # As a fraction of half of a control's range.
NOISE_SECONDS = 0.1  # The time over which the noise is correlated.


def rollout(model: mujoco.MjModel, steps: int, rng: np.random.Generator) -> mujoco.MjData:
    """Return the state after `steps` steps from the first keyframe, with controls that wander about their midpoints."""
    data = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, 0)  # Without a keyframe, this is `mj_resetData`.
    low, high = np.where(model.actuator_ctrllimited.astype(bool), model.actuator_ctrlrange.T, [[-1], [1]])
    middle = (low + high) / 2
    decay = np.exp(-model.opt.timestep / NOISE_SECONDS)
    for _ in range(steps):
        noise = NOISE_SCALE * np.sqrt(1 - decay**2) * (high - middle) * rng.uniform(-1, 1, model.nu)
        data.ctrl = np.clip(middle + decay * (data.ctrl - middle) + noise, low, high)
        mujoco.mj_step(model, data)
    return data


def load(options: argparse.Namespace) -> mujoco.MjModel:
    """Return the model, with the settings that the options change."""
    model = mujoco.MjModel.from_xml_path(options.model)
    if options.cone:
        model.opt.cone = getattr(mujoco.mjtCone, f"mjCONE_{options.cone.upper()}")
    if options.jacobian:
        model.opt.jacobian = getattr(mujoco.mjtJacobian, f"mjJAC_{options.jacobian.upper()}")
    if options.noslip:
        model.opt.noslip_iterations = options.noslip
    if options.sleep:
        model.opt.enableflags |= mujoco.mjtEnableBit.mjENBL_SLEEP
    return model


def with_gaps(array: wp.array) -> wp.array:
    """Return a copy of an array of worlds, as a view that leaves one spare element after each world."""
    worlds, length = array.shape
    view = wp.zeros((worlds, length + 1), dtype=array.dtype)[:, :length]
    wp.copy(view, array)
    return view


def replacing(kernels: Path | None) -> contextlib.AbstractContextManager:
    """Return the block in which the replacements of an exported module run, if there is one."""
    if kernels is None:
        return contextlib.nullcontext()
    sys.path.insert(0, str(kernels.parent))
    return importlib.import_module(kernels.stem).replacing()


def main() -> None:
    """Run the steps as a CUDA graph. Only they are between the profiler's start and stop."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="An MJCF file.")
    parser.add_argument("--worlds", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--solver", choices=["newton", "cg"], default="newton")
    parser.add_argument("--cone", choices=["pyramidal", "elliptic"], help="The default is the model's.")
    parser.add_argument("--jacobian", choices=["dense", "sparse"], help="The default is the model's.")
    parser.add_argument("--noslip", type=int, default=0, help="Iterations of the noslip solver.")
    parser.add_argument("--sleep", action="store_true", help="Let resting trees sleep.")
    parser.add_argument("--strided", action="store_true", help="Keep the state in views of wider arrays.")
    parser.add_argument(
        "--ages", type=int, nargs=2, default=[0, 1000], help="The steps in the shortest and in the longest rollout."
    )
    parser.add_argument("--nconmax", type=int, default=48, help="The capacity for contacts, per world.")
    parser.add_argument("--njmax", type=int, default=192, help="The capacity for constraint rows, per world.")
    parser.add_argument("--kernels", type=Path, help="A module that `export` wrote, whose replacements are to run.")
    options = parser.parse_args()

    model = load(options)
    rng = np.random.default_rng(0)
    rollout_lengths = np.linspace(*options.ages, min(STATES, options.worlds)).astype(int)
    states = [rollout(model, steps, rng) for steps in rollout_lengths]
    model.opt.solver = getattr(mujoco.mjtSolver, f"mjSOL_{options.solver.upper()}")
    m = mjw.put_model(model)
    m.opt.warn_overflow = 0
    d = mjw.make_data(model, nworld=options.worlds, nconmax=options.nconmax, njmax=options.njmax)
    for name in ("qpos", "qvel", "act", "ctrl", "qacc_warmstart"):
        values = np.array([getattr(state, name) for state in states], np.float32)
        getattr(d, name).assign(np.resize(values, (options.worlds, values.shape[1])))  # This repeats the states.
    if options.strided:
        for name in ("qpos", "qvel", "qacc", "qfrc_smooth", "cdof", "M"):
            setattr(d, name, with_gaps(getattr(d, name)))

    with replacing(options.kernels) as report, wp.ScopedCapture() as capture:
        mjw.step(m, d)
    if report:
        print(report)
    wp.cuda_profiler_start()
    for _ in range(options.steps):
        wp.capture_launch(capture.graph)
    wp.cuda_profiler_stop()

    for state in states:
        mujoco.mj_step(model, state, options.steps)
    errors = [np.abs(qpos - state.qpos).max() for state, qpos in zip(states, d.qpos.numpy(), strict=False)]
    print(
        f"After {options.steps} steps, qpos is off C MuJoCo's by {np.median(errors):.2e} in the median world, and "
        f"{max(errors):.2e} at most. A world has {d.nefc.numpy().mean():.1f} constraint rows."
    )


if __name__ == "__main__":
    main()
