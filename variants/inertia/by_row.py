"""A thread for each dof climbs to the root, and writes its row from the end."""

import numpy as np
import warp as wp

from lab import Arguments, Launch, Step
from variants.inertia.problem import actuators_of, family


@wp.func
def momentum_of(inertia: wp.array[float], motion: wp.spatial_vector) -> wp.spatial_vector:
    xy, xz, yz = inertia[3], inertia[4], inertia[5]
    tensor = wp.mat33(inertia[0], xy, xz, xy, inertia[1], yz, xz, yz, inertia[2])
    moment, turn, slide = wp.vec3(inertia[6], inertia[7], inertia[8]), wp.spatial_top(motion), wp.spatial_bottom(motion)
    return wp.spatial_vector(tensor * turn + wp.cross(moment, slide), inertia[9] * slide + wp.cross(turn, moment))


@wp.kernel
def climb(
    dof_bodyid: wp.array[int],
    dof_parentid: wp.array[int],
    M_rowadr: wp.array[int],
    M_rownnz: wp.array[int],
    actuators: wp.array2d[int],
    dof_armature: wp.array2d[float],
    actuator_armature: wp.array2d[float],
    gear: wp.array3d[float],
    cdof: wp.array2d[wp.spatial_vector],
    crb: wp.array3d[float],
    M: wp.array2d[float],
) -> None:
    world, dof = wp.tid()
    armature = dof_armature[world % dof_armature.shape[0], dof]
    for n in range(actuators.shape[1]):
        if actuators[dof, n] >= 0:
            ratio = gear[world % gear.shape[0], actuators[dof, n], 0]
            armature += actuator_armature[world % actuator_armature.shape[0], actuators[dof, n]] * ratio * ratio
    momentum, column = momentum_of(crb[world, dof_bodyid[dof]], cdof[world, dof]), int(dof)
    for n in range(M_rownnz[dof] - 1, -1, -1):
        M[world, M_rowadr[dof] + n] = wp.dot(cdof[world, column], momentum) + wp.where(column == dof, armature, 0.0)
        column = dof_parentid[column]


@family.variant(baseline=True, deterministic=True)
def by_row(a: Arguments) -> list[Step]:
    args = [a.dof_bodyid, a.dof_parentid, a.M_rowadr, a.M_rownnz, a.table("actuators", actuators_of(a), np.int32)]
    args += [a.dof_armature, a.actuator_armature, a.actuator_gear, a.cdof_in, a.crb_in, a.M_out]
    return [Launch(climb, a.cdof_in.shape[:2], args)]
