"""A thread for each row, which walks over the dofs. Neighbouring threads write a whole row apart."""

import warp as wp

from lab import Arguments, Launch, Step
from variants.contact_jac.problem import family, refuse_islands


@wp.struct
class Contacts:
    first_row: wp.array2d[int]
    condim: wp.array[int]
    geom: wp.array[wp.vec2i]
    pos: wp.array[wp.vec3]
    frame: wp.array2d[wp.vec3]
    friction: wp.array2d[float]


@wp.struct
class Bodies:
    of_geom: wp.array[int]
    root: wp.array[int]
    moved_by: wp.array2d[int]
    com: wp.array2d[wp.vec3]
    cdof: wp.array2d[wp.spatial_vector]
    qvel: wp.array2d[float]


@wp.func
def edge_of(contacts: Contacts, contact: int, row: int) -> wp.spatial_vector:
    """The torque and the force along one edge of the pyramid."""
    torque = wp.vec3()
    force = contacts.frame[contact, 0]
    if contacts.condim[contact] > 1:
        edge = row - contacts.first_row[contact, 0]
        axis = 1 + edge // 2
        slope = contacts.friction[contact, axis - 1] * float(1 - 2 * (edge % 2))
        if axis < 3:
            force += slope * contacts.frame[contact, axis]
        else:
            torque = slope * contacts.frame[contact, axis - 3]
    return wp.spatial_vector(torque, force)


@wp.kernel
def fill_rows(
    contacts: Contacts,
    bodies: Bodies,
    ne: wp.array[int],
    nf: wp.array[int],
    nl: wp.array[int],
    nefc: wp.array[int],
    efc_id: wp.array2d[int],
    J: wp.array3d[float],
    Jqvel: wp.array2d[float],
) -> None:
    world, row = wp.tid()
    if row < ne[world] + nf[world] + nl[world] or row >= nefc[world]:
        return
    contact, speed = efc_id[world, row], float(0.0)
    for dof in range(J.shape[2]):
        entry = float(0.0)
        if contact >= 0 and dof < bodies.cdof.shape[1]:
            edge, motion = edge_of(contacts, contact, row), bodies.cdof[world, dof]
            for side in range(2):
                body = bodies.of_geom[contacts.geom[contact][side]]
                if bodies.moved_by[body, dof] != 0:
                    arm = contacts.pos[contact] - bodies.com[world, bodies.root[body]]
                    turning = wp.dot(wp.spatial_top(motion), wp.cross(arm, wp.spatial_bottom(edge)))
                    entry += float(2 * side - 1) * (wp.dot(motion, edge) + turning)
            speed += entry * bodies.qvel[world, dof]
        J[world, row, dof] = entry
    if contact >= 0:
        Jqvel[world, row] = speed


@family.variant(baseline=True, deterministic=True)
def by_row(a: Arguments) -> list[Step]:
    refuse_islands(a)
    contacts = {"first_row": a.contact_efc_address_in, "condim": a.condim_in, "geom": a.geom_in, "pos": a.pos_in}
    contacts |= {"frame": a.frame_in, "friction": a.friction_in}
    bodies = {"of_geom": a.geom_bodyid, "root": a.body_rootid, "moved_by": a.body_isdofancestor}
    bodies |= {"com": a.subtree_com_in, "cdof": a.cdof_in, "qvel": a.qvel_in}
    args = [contacts, bodies, a.ne_in, a.nf_in, a.nl_in, a.nefc_in, a.efc_id_in, a.efc_J_out, a.efc_Jqvel_out]
    return [Launch(fill_rows, (len(a.nefc_in), a.njmax_in), args)]
