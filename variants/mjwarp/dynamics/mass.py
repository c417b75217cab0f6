"""The composite inertias and the mass matrix in one launch, in place of `mjw.crb`. mass.cu has the kernel."""

import numpy as np

from lab import Arguments, Family, Step
from variants.inertia import problem as inertia
from variants.inertia.by_entry import SHARED_BYTES_PER_DOF, mass_matrix_argument
from variants.mjwarp.dynamics import chains, rounding
from variants.rigid.trees import mass_entries
from variants.rigid.world_blocks import launch_world_blocks, require_rows

_SOURCE_HASHES = {"crb_subtree": "0f74e492"} | inertia.SOURCE_HASHES
_INERTIA_FLOATS = 10


@rounding.despite_overflow
def allowance(original_outputs: dict[str, np.ndarray]) -> rounding.Allowances:
    """Bound the terms of a composite inertia, and of its row of M, by that inertia's trace and mass."""
    m = chains.chain_arrays(original_outputs)
    error = rounding.relative_error(len(m.body_subtreenum))
    roots = rounding.inertia_roots(m.crb_out)
    root_trace, root_mass = roots
    crb_terms = np.stack([root_trace**2, root_trace * root_mass, root_mass**2])
    rows, columns = mass_entries(m.dof_parentid, m.M_rowadr, m.M_rownnz).T
    motions = rounding.spatial_magnitudes(m.cdof_in)
    row_factors = (roots[..., m.dof_bodyid] * motions).sum(axis=0)[:, rows]
    column_factors = (roots[..., m.dof_bodyid[rows]] * motions[..., columns]).sum(axis=0)
    return {
        "crb_subtree.crb_out": error * rounding.by_component(crb_terms, [6, 3, 1]),
        "M.M_out": error * (row_factors * column_factors + np.abs(m.M_out)),  # M's diagonal includes the armature.
    }


family = Family("mass", replaces=chains.kernel_patterns(_SOURCE_HASHES), allowance=allowance)


@family.variant(deterministic=True)
def composite_mass(a: Arguments) -> list[Step]:
    """Sum the inertias with one thread per component, and then compute each entry of M with one thread."""
    m = chains.chain_arguments(a, _SOURCE_HASHES)
    worlds, nbody = a.replaced_launches["crb_subtree"].dim
    nv = len(m.dof_bodyid)
    require_rows((worlds, nbody), m.cinert_in, m.crb_out)
    require_rows((worlds, nv), m.cdof_in)
    parents = chains.body_parents(m.body_subtreenum.host)
    matrix, macros = mass_matrix_argument(a, m)
    launch = launch_world_blocks(
        a,
        __file__,
        "composite_mass",
        [matrix, m.cinert_in, m.crb_out],
        worlds=worlds,
        threads_per_world=max(nv, _INERTIA_FLOATS),
        shared_bytes_per_world=4 * _INERTIA_FLOATS * nbody + SHARED_BYTES_PER_DOF * nv,
        BODY_PARENTS=chains.tree_macro(np.where(parents > 0, parents, -1), "bodies"),
        **macros,
    )
    return [launch]
