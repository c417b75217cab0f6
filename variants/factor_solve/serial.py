"""M x = y with one thread per (world, tree). This is the plain baseline.

The thread factorises a copy of M in place, from the leaves to the root. In that order, no zero of M fills in.
"""

import warp as wp

from lab import Arguments, Copy, Launch, Step
from variants.factor_solve.problem import dof_depths, family, require_supported_launch, tree_blocks


@wp.kernel
def eliminate(
    blocks: wp.array3d[int], block_dof: wp.array[int], y: wp.array2d[float], L: wp.array2d[float], x: wp.array2d[float]
) -> None:
    """Solve one tree's block of M x = y. `L` starts as a copy of M, and ends as its factor."""
    world, tree = wp.tid()
    index = blocks[tree]  # `index[i, j]` is where M[i, j] is stored, or `entry_count` if it is not stored.
    first, size = block_dof[tree], blocks.shape[1]  # The tree's first dof, and its number of dofs.
    entry_count = L.shape[1]
    for i in range(size):
        x[world, first + i] = y[world, first + i]

    # Eliminate each dof i from the rows of its ancestors j.
    for i in range(size - 1, -1, -1):
        for j in range(i):
            if index[i, j] < entry_count:
                multiplier = L[world, index[i, j]] / L[world, index[i, i]]
                x[world, first + j] = x[world, first + j] - multiplier * x[world, first + i]
                for k in range(j + 1):
                    if index[j, k] < entry_count:
                        L[world, index[j, k]] = L[world, index[j, k]] - multiplier * L[world, index[i, k]]

    # Substitute from the root to the leaves.
    for i in range(size):
        value = x[world, first + i]
        for j in range(i):
            if index[i, j] < entry_count:
                value -= L[world, index[i, j]] * x[world, first + j]
        x[world, first + i] = value / L[world, index[i, i]]


@family.variant(baseline=True, deterministic=True)
def serial(a: Arguments) -> list[Step]:
    """Copy M, and launch one thread per (world, tree)."""
    require_supported_launch(a)
    blocks = tree_blocks(a.block_elemid.host, a.block_dof.host)
    L = a.scratch("L", a.M_in.shape, a.M_in.dtype)
    for block in blocks:
        dof_depths(block, L.shape[1])  # Called only to raise `Unsupported` if M is not stored as a tree.
    args = [a.block_elemid.reshape(blocks.shape), a.block_dof, a.y, L, a.x]
    return [Copy(L, a.M_in), Launch(eliminate, (len(L), len(blocks)), args)]
