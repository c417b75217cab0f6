"""The contact rows of J, with one thread per (world, row), which loops over the dofs.

This is the plain baseline. Its stores do not coalesce, because neighbouring threads write a whole row apart.
"""

import warp as wp

from lab import Arguments, Launch, Step
from variants.contact_jac.problem import family, require_world_layout


@wp.struct
class Contacts:
    """The contacts of all worlds, in one list."""

    efc_address: wp.array2d[int]  # Column 0 is the contact's first row in J.
    condim: wp.array[int]
    geom: wp.array[wp.vec2i]
    pos: wp.array[wp.vec3]
    frame: wp.array2d[wp.vec3]  # The normal, then the two tangents.
    friction: wp.array2d[float]  # Two sliding coefficients, then one for spinning and two for rolling.


@wp.struct
class Bodies:
    """The model's tables, and each world's kinematics."""

    geom_bodyid: wp.array[int]
    rootid: wp.array[int]
    isdofancestor: wp.array2d[int]  # [body, dof] is not zero if the dof moves the body.
    subtree_com: wp.array2d[wp.vec3]
    cdof: wp.array2d[wp.spatial_vector]
    qvel: wp.array2d[float]


@wp.func
def pyramid_edge(contacts: Contacts, contact: int, row: int) -> wp.spatial_vector:
    """Return the (torque, force) along the edge of the friction pyramid that this row stands for.

    An edge is the normal, plus or minus a friction coefficient times one sliding or turning axis.
    """
    torque = wp.vec3()
    force = contacts.frame[contact, 0]
    if contacts.condim[contact] > 1:
        edge = row - contacts.efc_address[contact, 0]
        axis = 1 + edge // 2
        signed_friction = contacts.friction[contact, axis - 1] * float(1 - 2 * (edge % 2))
        if axis < 3:
            force += signed_friction * contacts.frame[contact, axis]
        else:
            torque = signed_friction * contacts.frame[contact, axis - 3]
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
    """Write one contact row of J, and its product with qvel. Contact rows follow equalities, friction and limits."""
    world, row = wp.tid()
    if row < ne[world] + nf[world] + nl[world] or row >= nefc[world]:
        return
    # Warp loads array elements that are assigned as a tuple at each use, and not once.
    contact, velocity = efc_id[world, row], float(0.0)  # `velocity` sums the row's Jqvel.
    for dof in range(J.shape[2]):
        entry = float(0.0)
        if contact >= 0 and dof < bodies.cdof.shape[1]:
            edge, motion = pyramid_edge(contacts, contact, row), bodies.cdof[world, dof]
            for side in range(2):  # The first geom counts with the sign -1, and the second with +1.
                body = bodies.geom_bodyid[contacts.geom[contact][side]]
                if bodies.isdofancestor[body, dof] != 0:
                    arm = contacts.pos[contact] - bodies.subtree_com[world, bodies.rootid[body]]
                    arm_term = wp.dot(wp.spatial_top(motion), wp.cross(arm, wp.spatial_bottom(edge)))
                    entry += float(2 * side - 1) * (wp.dot(motion, edge) + arm_term)
            velocity += entry * bodies.qvel[world, dof]
        J[world, row, dof] = entry
    if contact >= 0:
        Jqvel[world, row] = velocity


@family.variant(baseline=True, deterministic=True)
def by_row(a: Arguments) -> list[Step]:
    """Launch one thread per (world, row slot)."""
    require_world_layout(a)
    contacts = {
        "efc_address": a.contact_efc_address_in,
        "condim": a.condim_in,
        "geom": a.geom_in,
        "pos": a.pos_in,
        "frame": a.frame_in,
        "friction": a.friction_in,
    }
    bodies = {
        "geom_bodyid": a.geom_bodyid,
        "rootid": a.body_rootid,
        "isdofancestor": a.body_isdofancestor,
        "subtree_com": a.subtree_com_in,
        "cdof": a.cdof_in,
        "qvel": a.qvel_in,
    }
    args = [contacts, bodies, a.ne_in, a.nf_in, a.nl_in, a.nefc_in, a.efc_id_in, a.efc_J_out, a.efc_Jqvel_out]
    return [Launch(fill_rows, (len(a.nefc_in), a.njmax_in), args)]
