"""`grouped` without its atomics, in CUDA C++: a world's triangle is held in shared memory, and written once."""

from pathlib import Path

import numpy as np

from lab import Arguments, Step, Unsupported
from variants.jtdaj.hessian import Hessian, hessian_of
from variants.jtdaj.owner import owner_steps
from variants.jtdaj.problem import family
from variants.jtdaj.triangle import LAYOUT, Triangle, padded_hessian
from variants.rigid.blocks import MOST_SHARED_WORDS

__all__ = ["padded_hessian", "staged", "staged_steps"]  # The solver takes the first and the last.

_FIELDS = ("done", "nefc", "ngroup", "group_start", "rownnz", "rowadr", "colind", "J", "D")
_BYTES_PER_WARP = 4096  # So that half of a multiprocessor's warps fit where it has only 100 KiB.


def staged_steps(a: Arguments, h: Hessian) -> list[Step]:
    """`h.H` comes from `padded_hessian`."""
    if a.target.on_host:
        raise Unsupported("CUDA C++ does not run on the host. Use --device ptx, or a GPU.")
    triangle = Triangle.of(len(a.M_rowadr))
    if not 0 < triangle.nbytes <= 4 * MOST_SHARED_WORDS:
        a.note("the triangle does not fit in shared memory, so the plan is that of `owner`")
        return owner_steps(a, h)
    args = [*map(h.rows.get, _FIELDS), h.state, a.table("row_at", triangle.row_at, np.int32), a.J.shape[1]]
    team = -(-triangle.nbytes // _BYTES_PER_WARP)
    return [triangle.launch(a, Path(__file__).with_suffix(".cu"), "stage_triangle", args, h.H, team)]


@family.variant(deterministic=True)
def staged(a: Arguments) -> list[Step]:
    h = hessian_of(a)
    h.H = padded_hessian(a)
    a.deliver("H", h.H, LAYOUT)
    return staged_steps(a, h)
