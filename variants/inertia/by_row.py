"""The mass matrix with one thread per (world, dof), which fills the dof's row. This is the plain baseline."""

import warp as wp

from lab import Arguments, Launch, Step
from variants.inertia.problem import dof_actuator_table, family, require_supported_launch


@wp.func
def inertia_times(inertia: wp.array[float], motion: wp.spatial_vector) -> wp.spatial_vector:
    """Return the momentum of a body, from its inertia in MuJoCo's ten-number form, as `mju_mulInertVec` does."""
    xy, xz, yz = inertia[3], inertia[4], inertia[5]
    tensor = wp.mat33(inertia[0], xy, xz, xy, inertia[1], yz, xz, yz, inertia[2])
    mass_com = wp.vec3(inertia[6], inertia[7], inertia[8])  # The centre of mass, times the mass `inertia[9]`.
    angular, linear = wp.spatial_top(motion), wp.spatial_bottom(motion)
    return wp.spatial_vector(
        tensor * angular + wp.cross(mass_com, linear), inertia[9] * linear + wp.cross(angular, mass_com)
    )


@wp.kernel
def climb(
    dof_bodyid: wp.array[int],
    dof_parentid: wp.array[int],
    M_rowadr: wp.array[int],
    M_rownnz: wp.array[int],
    dof_actuators: wp.array2d[int],
    dof_armature: wp.array2d[float],
    actuator_armature: wp.array2d[float],
    gear: wp.array3d[float],
    cdof: wp.array2d[wp.spatial_vector],
    crb: wp.array3d[float],
    M: wp.array2d[float],
) -> None:
    """Fill one row of M from its end: start at the diagonal, and climb through the dof's ancestors to the root."""
    world, dof = wp.tid()
    armature = dof_armature[world % dof_armature.shape[0], dof]
    for n in range(dof_actuators.shape[1]):
        if dof_actuators[dof, n] >= 0:
            ratio = gear[world % gear.shape[0], dof_actuators[dof, n], 0]
            armature += actuator_armature[world % actuator_armature.shape[0], dof_actuators[dof, n]] * ratio * ratio
    momentum = inertia_times(crb[world, dof_bodyid[dof]], cdof[world, dof])
    column = int(dof)
    for n in range(M_rownnz[dof] - 1, -1, -1):
        M[world, M_rowadr[dof] + n] = wp.dot(cdof[world, column], momentum) + wp.where(column == dof, armature, 0.0)
        column = dof_parentid[column]


@family.variant(baseline=True, deterministic=True)
def by_row(a: Arguments) -> list[Step]:
    """Launch one thread per (world, dof)."""
    require_supported_launch(a)
    tables = [a.dof_bodyid, a.dof_parentid, a.M_rowadr, a.M_rownnz, dof_actuator_table(a, a)]
    parameters = [a.dof_armature, a.actuator_armature, a.actuator_gear]
    return [Launch(climb, a.cdof_in.shape[:2], [*tables, *parameters, a.cdof_in, a.crb_in, a.M_out])]
