"""The mass matrix in CUDA C++, with one thread per stored entry. by_entry.h has the method.

M is written in whole sectors. A table gives each entry's row and column, so no thread walks up the tree.
"""

from typing import Any

import numpy as np

from lab import Arguments, Step, Unsupported
from variants.inertia.problem import dof_actuator_table, family, require_supported_launch
from variants.rigid.trees import mass_entries
from variants.rigid.world_blocks import Parameter, Struct, launch_world_blocks, require_rows

SHARED_BYTES_PER_DOF = 52


@family.variant(deterministic=True)
def by_entry(a: Arguments) -> list[Step]:
    """Compute each dof's momentum in shared memory, and then each entry of M with one thread."""
    require_supported_launch(a)
    matrix, macros = mass_matrix_argument(a, a)
    worlds, nv, _ = a.cdof_in.shape
    launch = launch_world_blocks(
        a,
        __file__,
        "mass_entries",
        [matrix, a.crb_in],
        worlds=worlds,
        threads_per_world=nv,
        shared_bytes_per_world=nv * SHARED_BYTES_PER_DOF,
        **macros,
    )
    return [launch]


def mass_matrix_argument(a: Arguments, m: Any) -> tuple[Struct, dict[str, int]]:
    """Return the `MassMatrix` of by_entry.h, and that file's macros. `m` has the arguments of MuJoCo Warp's kernel."""
    nv = len(m.dof_bodyid)
    if not nv:
        raise Unsupported("The model has no dofs.")
    entries = a.table("entries", mass_entries(m.dof_parentid.host, m.M_rowadr.host, m.M_rownnz.host), np.uint16)
    require_rows((len(m.cdof_in), len(entries)), m.M_out)
    dof_actuators = dof_actuator_table(a, m)
    parameters = map(Parameter, [m.actuator_gear, m.dof_armature, m.actuator_armature])
    macros = {
        "DOFS": nv,
        "BODIES": m.crb_in.shape[1],
        "ENTRIES": len(entries),
        "ACTUATORS_PER_DOF": dof_actuators.shape[1],
    }
    return (entries, m.dof_bodyid, dof_actuators, *parameters, m.cdof_in, m.M_out), macros
