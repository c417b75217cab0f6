"""H = M + Jᵀ D J in CUDA C++, with a world's triangle staged in shared memory. staged.cu has the kernel.

As in `grouped`, a warp takes one group of rows at a time. But it needs no atomics, and H is written only once.
"""

import numpy as np

from lab import Arguments, Step
from variants.jtdaj.hessian import Hessian, hessian_buffers
from variants.jtdaj.owner import owner_steps
from variants.jtdaj.problem import family
from variants.jtdaj.triangle import Triangle, deliver_padded_hessian
from variants.launches import ceil_div, require_cuda
from variants.rigid.blocks import MAX_SHARED_WORDS

# The kernel's first arguments. Outside the solver, `done` is a null pointer.
_ROW_ARGUMENTS = ("done", "nefc", "ngroup", "group_start", "rownnz", "rowadr", "colind", "J", "D")
# A world gets one warp for each 4 KiB of its triangle. An SM with only 100 KiB then still reaches half occupancy.
_SHARED_BYTES_PER_WARP = 4096


def staged_steps(a: Arguments, hessian: Hessian) -> list[Step]:
    """Return the step that assembles `hessian.H`, which must come from `padded_hessian`."""
    require_cuda(a)
    triangle = Triangle.for_dofs(len(a.M_rowadr))
    if not 0 < triangle.nbytes <= 4 * MAX_SHARED_WORDS:
        a.note("the triangle does not fit in shared memory, so the plan is that of `owner`")
        return owner_steps(a, hessian)
    row_offsets = a.table("row_offsets", triangle.row_offsets, np.int32)
    args = [*(hessian.rows.get(name) for name in _ROW_ARGUMENTS), hessian.state, row_offsets, a.J.shape[1]]
    warps_per_world = ceil_div(triangle.nbytes, _SHARED_BYTES_PER_WARP)
    return [triangle.launch(a, __file__, "stage_triangle", args, hessian.H, triangle.nbytes, warps_per_world)]


@family.variant(deterministic=True)
def staged(a: Arguments) -> list[Step]:
    """Write H in MuJoCo Warp's layout, in one launch."""
    return staged_steps(a, hessian_buffers(a, deliver_padded_hessian(a)))
