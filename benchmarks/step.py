"""Steps a model in MuJoCo Warp as its users do, and says how far that strays from C MuJoCo.

It knows nothing of the lab. The worlds start from 64 states of rollouts, under the control noise of
MuJoCo Warp's own benchmarks.
"""

import argparse
import copy

import mujoco
import mujoco_warp as mjw
import numpy as np
import warp as wp

STATES = 64
NOISE, NOISE_SECONDS = 0.01, 0.1


def rollout(model: mujoco.MjModel, steps: int, rng: np.random.Generator) -> mujoco.MjData:
    """From the first keyframe, with controls that wander about the middle of their range."""
    data = mujoco.MjData(model)
    if model.nkey:
        mujoco.mj_resetDataKeyframe(model, data, 0)
    low, high = np.where(model.actuator_ctrllimited.astype(bool), model.actuator_ctrlrange.T, [[-1], [1]])
    middle, kept = (low + high) / 2, np.exp(-model.opt.timestep / NOISE_SECONDS)
    for _ in range(steps):
        noise = NOISE * np.sqrt(1 - kept**2) * (high - middle) * rng.uniform(-1, 1, model.nu)
        data.ctrl = np.clip(middle + kept * (data.ctrl - middle) + noise, low, high)
        mujoco.mj_step(model, data)
    return data


def main() -> None:
    """Only the steps are between the profiler's start and stop."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="An MJCF file.")
    parser.add_argument("--worlds", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--solver", choices=["newton", "cg"], default="newton")
    parser.add_argument("--ages", type=int, nargs=2, default=[0, 1000], help="The shortest and longest rollout.")
    parser.add_argument("--nconmax", type=int, default=48)
    parser.add_argument("--njmax", type=int, default=192)
    given = parser.parse_args()

    model, rng = mujoco.MjModel.from_xml_path(given.model), np.random.default_rng(0)
    ages = np.linspace(*given.ages, min(STATES, given.worlds)).astype(int)
    states = [rollout(model, age, rng) for age in ages]
    model.opt.solver = getattr(mujoco.mjtSolver, f"mjSOL_{given.solver.upper()}")
    m = mjw.put_model(model)
    m.opt.warn_overflow = 0
    d = mjw.make_data(model, nworld=given.worlds, nconmax=given.nconmax, njmax=given.njmax)
    for name in ("qpos", "qvel", "act", "ctrl", "qacc_warmstart"):
        values = np.array([getattr(state, name) for state in states], np.float32)
        getattr(d, name).assign(np.resize(values, (given.worlds, values.shape[1])))

    with wp.ScopedCapture() as recorded:
        mjw.step(m, d)
    wp.cuda_profiler_start()
    for _ in range(given.steps):
        wp.capture_launch(recorded.graph)
    wp.cuda_profiler_stop()

    errors = []
    for state, qpos in zip(states, d.qpos.numpy(), strict=False):
        mujoco.mj_step(model, twin := copy.copy(state), given.steps)
        errors.append(np.abs(qpos - twin.qpos).max())
    print(
        f"After {given.steps} steps, qpos is off C MuJoCo's by {np.median(errors):.2e} in the median world, and "
        f"{max(errors):.2e} at most. A world has {d.nefc.numpy().mean():.1f} constraint rows, and took "
        f"{d.solver_niter.numpy().mean():.2f} iterations."
    )


if __name__ == "__main__":
    main()
