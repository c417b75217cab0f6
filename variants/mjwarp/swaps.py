"""The list of the replacements, in the order of a step. Each is a family and the name of one of its variants."""

from variants import contact_jac, factor_solve, inertia
from variants.mjwarp import islands, solver

swaps = [
    (contact_jac.family, "wrenches"),
    (inertia.family, "by_entry"),
    (factor_solve.family, "front"),
    (solver.family, "warp_newton"),
    (islands.family, "island_start"),
]
