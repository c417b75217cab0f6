"""A few lanes for each tree eliminate it leaves first, in registers, and touch none of its zeros."""

import numpy as np

from lab import Arguments, CudaKernel, Launch, Step, Unsupported
from variants.factor_solve.problem import depths_of, family, squares

_MOST_REGISTERS = 200  # For the factor and the front. A thread has 255.


@family.variant(deterministic=True)
def front(a: Arguments) -> list[Step]:
    """Trees of one shape share a launch, since the shape is compiled in."""
    if a.target.on_host:
        raise Unsupported("CUDA C++ does not run on the host. Use --device ptx, or a GPU.")
    (worlds, entries), shapes = a.M_in.shape, dict[tuple[int, ...], list[tuple[int, int]]]()
    for square, dof in zip(squares(a.block_elemid.host, a.block_dof.host), a.block_dof.host, strict=True):
        shapes.setdefault(tuple(depths_of(square, entries)), []).append((dof, square[0, 0]))
    plan: list[Step] = []
    for depths, starts in shapes.items():
        lanes, table = _lanes_for(depths), a.table(f"starts_{len(plan)}", starts, np.int32)
        macros = {"LANES": lanes, "DOFS": len(depths), "LEVELS": max(depths) + 1, "DEPTHS": ",".join(map(str, depths))}
        kernel = CudaKernel("front.cu", "solve_trees", options=[f"-D{name}={value}" for name, value in macros.items()])
        args = [table, worlds, entries, a.y.shape[1], a.M_in, a.y, a.x]
        plan.append(Launch(kernel, (worlds * lanes, len(starts)), args, block_dim=(64, 1)))
    return plan


def _lanes_for(depths: tuple[int, ...]) -> int:
    """Fewer lanes need fewer shuffles for each tree, and more registers. Eight read whole sectors of M."""
    for lanes in (8, 16, 32):
        if sum(depth // lanes + 1 for depth in (*depths, *range(max(depths)))) <= _MOST_REGISTERS:
            return lanes
    raise Unsupported(f"A tree of {len(depths)} dofs, {max(depths) + 1} deep, does not fit in a warp's registers.")
