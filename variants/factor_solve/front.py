"""M x = y in CUDA C++, with 8, 16 or 32 lanes per kinematic tree. front.cu has the kernel.

The lanes eliminate the tree from the leaves to the root, in registers. In that order, no zero of M fills in, so the
kernel never touches one.
"""

import numpy as np

from lab import Arguments, Launch, Step, Unsupported
from variants.factor_solve.problem import dof_depths, family, require_supported_launch, tree_blocks
from variants.launches import require_cuda, specialized_kernel

_MAX_REGISTERS = 200  # For the factor and the frontal matrix, out of a thread's 255.


@family.variant(deterministic=True)
def front(a: Arguments) -> list[Step]:
    """Launch one kernel for each shape of tree, since the shape is compiled in."""
    require_cuda(a)
    require_supported_launch(a)
    worlds, entries = a.M_in.shape
    starts_by_shape: dict[tuple[int, ...], list[tuple[int, int]]] = {}
    for block, first_dof in zip(tree_blocks(a.block_elemid.host, a.block_dof.host), a.block_dof.host, strict=True):
        starts_by_shape.setdefault(tuple(dof_depths(block, entries)), []).append((first_dof, block[0, 0]))
    plan: list[Step] = []
    for depths, starts in starts_by_shape.items():
        lanes = lanes_per_tree(depths)
        kernel = specialized_kernel(
            __file__,
            "solve_trees",
            LANES=lanes,
            DOFS=len(depths),
            DEPTHS=",".join(map(str, depths)),
            LEVELS=max(depths) + 1,
        )
        args = [a.table(f"starts_{len(plan)}", starts, np.int32), worlds, entries, a.y.shape[1], a.M_in, a.y, a.x]
        plan.append(Launch(kernel, (worlds * lanes, len(starts)), args, block_dim=(64, 1)))
    return plan


def lanes_per_tree(depths: tuple[int, ...]) -> int:
    """Return the fewest lanes whose registers hold the tree, or skip the case if a whole warp's do not.

    Fewer lanes mean fewer shuffles per tree. Eight is the fewest that still read whole sectors of M.
    """
    row_depths = [*depths, *range(max(depths))]  # The rows of the factor, and those of the frontal matrix.
    for lanes in (8, 16, 32):
        if sum(depth // lanes + 1 for depth in row_depths) <= _MAX_REGISTERS:
            return lanes
    raise Unsupported(f"A tree of {len(depths)} dofs, {max(depths) + 1} deep, does not fit in a warp's registers.")
