"""M x = y for free bodies, fingers and other trees of at most six dofs. small_trees.cu has the kernel.

MuJoCo Warp always stores the Cholesky factor of such a tree, which `factor_solve:front` does not compute.
"""

from typing import Any

import numpy as np

from lab import Arguments, Family, Step, Unsupported
from variants.factor_solve.problem import solution_error
from variants.mjwarp.dynamics import rounding
from variants.rigid.replacing import decline_if_set, require_known_launch
from variants.rigid.world_blocks import launch_world_blocks, require_rows

_KERNEL = "small_cholesky_factorize_solve_block"
_MAX_TREES = 1024  # The kernel's loop over the trees is unrolled.


def _tree_table(block_dof: np.ndarray, M_rowadr: np.ndarray, qLD_block_adr: np.ndarray) -> np.ndarray:
    """Return the rows of the kernel's `Tree`."""
    return np.column_stack([block_dof, M_rowadr[block_dof], qLD_block_adr[block_dof]])


@rounding.despite_overflow
def allowance(M_in: np.ndarray, y: np.ndarray, **inputs: Any) -> rounding.Allowances:
    """Allow x what `factor_solve` does, and the factor a few roundings times the condition of the scaled M."""
    size = inputs["replaced_launches"][_KERNEL].constants["block_size"]
    allowed = {name: np.zeros_like(inputs[name]) for name in ("x_out", "D_out", "L_out")}
    rows, columns = np.tril_indices(size)
    table = _tree_table(inputs["block_dof"], inputs["M_rowadr"], inputs["qLD_block_adr"])
    for first_dof, first_entry, first_factor in table:
        dofs = slice(first_dof, first_dof + size)
        if first_factor < 0:
            allowed["D_out"][:, dofs] = 2 * rounding.EPSILON / np.abs(M_in[:, first_entry : first_entry + size])
            allowed["x_out"][:, dofs] = 2 * allowed["D_out"][:, dofs] * np.abs(y[:, dofs])
            continue
        M = np.zeros((len(y), size, size))
        M[:, rows, columns] = M[:, columns, rows] = M_in[:, first_entry : first_entry + len(rows)]
        allowed["x_out"][:, dofs] = solution_error(M, y[:, dofs])
        diagonal = np.diagonal(M, axis1=1, axis2=2)
        condition = np.vecdot(diagonal, np.diagonal(np.linalg.inv(M), axis1=1, axis2=2))
        errors = 4 * rounding.EPSILON * np.abs(condition[:, None]) * np.sqrt(diagonal)
        allowed["L_out"][:, first_factor + columns * size + rows] = errors[:, rows]
    return {name: bounds for name, bounds in allowed.items() if bounds.any()}


family = Family("small_trees", replaces=f"{_KERNEL}.*", allowance=allowance)


@family.variant(deterministic=True)
def small_cholesky(a: Arguments) -> list[Step]:
    """Launch one thread per (world, tree), which factorises in registers."""
    require_known_launch(a, {_KERNEL: "1ee993b3"})
    decline_if_set(a, _KERNEL, "enable_sleep", "sleeping trees")
    replaced = a.replaced_launches[_KERNEL]
    worlds, trees = replaced.dim
    if trees > _MAX_TREES:
        raise Unsupported(f"It takes at most {_MAX_TREES} trees, and this model has {trees}.")
    nv = len(a.M_rowadr)
    require_rows((worlds, nv), a.y, a.x_out, a.D_out)
    table = a.table("trees", _tree_table(a.block_dof.host, a.M_rowadr.host, a.qLD_block_adr.host), np.int32)
    launch = launch_world_blocks(
        a,
        __file__,
        "solve_small_trees",
        [table, a.M_in, a.y, a.x_out, a.D_out, a.L_out],
        worlds=worlds,
        threads_per_world=trees,
        SIZE=replaced.constants["block_size"],
        TREES=trees,
        M_WIDTH=a.M_in.shape[1],
        FACTOR_WIDTH=a.L_out.shape[1],
        DOFS=nv,
    )
    return [launch]
