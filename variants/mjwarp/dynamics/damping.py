"""The matrix of the implicit integrators, with the damping computed per dof. damping.cu has the kernel.

MuJoCo Warp has a thread per entry, so nearly every warp waits for the few lanes that are on the diagonal.
"""

from typing import Any

import mujoco
import numpy as np

from lab import Arguments, Family, Step, Unsupported
from variants.inertia.problem import dof_actuator_table
from variants.mjwarp.dynamics import rounding
from variants.mjwarp.small_batches import parts_per_world
from variants.rigid.replacing import decline_if_set, require_known_launch
from variants.rigid.world_blocks import KernelArgument, Parameter, launch_world_blocks, require_rows

_KERNEL = "qderiv_actuator_passive"
_MAX_ENTRIES = 16384  # The kernel's loop over the entries is unrolled.


@rounding.despite_overflow
def allowance(M_in: np.ndarray, qDeriv_in: np.ndarray, opt_timestep: np.ndarray, **inputs: Any) -> rounding.Allowances:
    """Allow a few roundings of M, of the actuators' term and of the result. Together they bound the damping's term."""
    timestep = rounding.by_world(opt_timestep, len(M_in))[:, None]
    terms = np.abs(M_in) + np.abs(timestep * qDeriv_in) + np.abs(inputs["original_outputs"]["qDeriv_out"])
    return {"qDeriv_out": 16 * rounding.EPSILON * terms}


family = Family("damping", replaces=f"{_KERNEL}.*", allowance=allowance)


@family.variant(deterministic=True)
def damped_mass(a: Arguments) -> list[Step]:
    """Compute each dof's damping in shared memory, and then each entry with one thread."""
    require_known_launch(a, {_KERNEL: "890443b1"})
    decline_if_set(a, _KERNEL, "enable_sleep", "sleeping trees")
    worlds, entries = a.replaced_launches[_KERNEL].dim
    if entries > _MAX_ENTRIES:
        raise Unsupported(f"It takes at most {_MAX_ENTRIES:,} entries of M, and this model has {entries:,}.")
    nv = len(a.dof_jntid)
    matrices = [a.M_in, a.qDeriv_in, a.qDeriv_out]
    require_rows((worlds, entries), *matrices)
    require_rows((worlds, nv), a.qvel_in)
    rows = a.M_hinit_i.host
    dof_actuators = dof_actuator_table(a, a)
    args: list[KernelArgument] = [
        a.table("diagonal_dofs", np.where(rows == a.M_colind.host, rows, -1), np.int32),
        Parameter(a.opt_timestep),
        (dof_actuators, Parameter(a.actuator_gear)),
        (Parameter(a.dof_damping), Parameter(a.dof_dampingpoly)),
        (Parameter(a.actuator_damping), Parameter(a.actuator_dampingpoly)),
        a.qvel_in,
        *matrices,
    ]
    launch = launch_world_blocks(
        a,
        __file__,
        "damped_mass",
        args,
        worlds=worlds,
        threads_per_world=min(nv * parts_per_world(worlds), entries),
        shared_bytes_per_world=4 * nv,
        DOFS=nv,
        ENTRIES=entries,
        ACTUATORS_PER_DOF=dof_actuators.shape[1],
        DAMPED=int(not a.opt_disableflags & int(mujoco.mjtDisableBit.mjDSBL_DAMPER)),
    )
    return [launch]
