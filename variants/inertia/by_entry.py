"""A thread for each entry, so that M is written in whole sectors, and a table takes the place of the climb."""

import numpy as np

from lab import Arguments, CudaKernel, Launch, Step, Unsupported
from variants.inertia.problem import actuators_of, family
from variants.rigid.mass import mass_entries

_THREADS = 256
_MOST_DOFS = 900  # At 52 bytes each, in 48 KiB of shared memory.


@family.variant(deterministic=True)
def by_entry(a: Arguments) -> list[Step]:
    worlds, nv, _ = a.cdof_in.shape
    if a.target.on_host:
        raise Unsupported("CUDA C++ does not run on the host. Use --device ptx, or a GPU.")
    if not 0 < nv <= _MOST_DOFS:
        raise Unsupported(f"It takes 1 to {_MOST_DOFS} dofs, and this model has {nv}.")
    entries, actuators = mass_entries(a.dof_parentid.host, a.M_rowadr.host, a.M_rownnz.host), actuators_of(a)
    group = max(_THREADS // nv, 1)
    macros = {"THREADS": _THREADS, "GROUP": group, "DOFS": nv, "BODIES": a.crb_in.shape[1], "ENTRIES": len(entries)}
    macros |= {"ACTUATORS": a.actuator_gear.shape[1], "DRIVES": actuators.shape[1]}
    kernel = CudaKernel("by_entry.cu", "mass_entries", options=[f"-D{name}={value}" for name, value in macros.items()])
    floats = a.dof_armature, a.actuator_armature, a.actuator_gear
    args = [a.table("entries", entries, np.uint16), a.table("actuators", actuators, np.int32), a.dof_bodyid, worlds]
    args += [*floats, *map(len, floats), a.cdof_in, a.crb_in, a.M_out]
    return [Launch(kernel, -(-worlds // group), args, tiled=True, block_dim=_THREADS)]
