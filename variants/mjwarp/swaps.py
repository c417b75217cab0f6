"""The list of the replacements, in the order of a step. Each is a family and the name of one of its variants."""

from variants import contact_jac, factor_solve
from variants.mjwarp import islands, solver
from variants.mjwarp.collision import broadphase
from variants.mjwarp.constraints import contact_parameters, joint_rows, sparse_contacts
from variants.mjwarp.dynamics import actuators, damping, forces, frames, free_rows, mass, small_trees, velocities

swaps = [
    (frames.family, "body_frames"),
    (broadphase.family, "packed_pairs"),
    (joint_rows.equality_family, "equality_rows"),
    (joint_rows.friction_family, "friction_rows"),
    (joint_rows.limit_family, "limit_rows"),
    (sparse_contacts.family, "sparse_wrenches"),
    (contact_jac.family, "wrenches"),
    (contact_parameters.family, "contact_parameters"),
    (mass.family, "composite_mass"),
    (velocities.family, "body_velocities"),
    (forces.family, "body_forces"),
    (actuators.family, "affine_actuators"),
    (small_trees.family, "small_cholesky"),
    (factor_solve.family, "front"),
    (solver.family, "warp_newton"),
    (islands.family, "island_start"),
    (damping.family, "damped_mass"),
    (free_rows.family, "reset_free_rows"),
]
