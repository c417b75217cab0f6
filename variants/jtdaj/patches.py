"""H = M + Jᵀ D J in CUDA C++, for the small models whose J MuJoCo Warp stores dense. patches.cu has the kernel.

One warp takes a world, and each lane sums a 4 × 4 patch of H in registers.
"""

import numpy as np

from lab import Arguments, Step
from variants.jtdaj.problem import family
from variants.jtdaj.staged import staged
from variants.jtdaj.triangle import Triangle, deliver_padded_hessian
from variants.launches import require_sm_80
from variants.rigid.constraints import MAX_DENSE_DOFS
from variants.rigid.rows import dense_J_buffer


def _patch(row_quad: int, column_quad: int, *shared_quads: int) -> list[int]:
    """Return the fields of a `Patch`. One without `shared_quads` is idle: its lane loads from J, but stores nothing."""
    return [row_quad, column_quad, *shared_quads] + [-1] * (6 - len(shared_quads))


def _patch_table(triangle: Triangle) -> tuple[np.ndarray, int]:
    """Return the kernel's `patch_table`, and how many times it has each patch.

    Few patches are repeated in each half or quarter of the warp. Where there is room, an idle patch pads each row of
    patches to an even length. Lanes 2n and 2n + 1 then load the same `row_quad`, which the GPU serves as one load.
    """
    quads_per_row = triangle.pitch // 4
    plain = []
    paired = []
    for row_quad in range(quads_per_row):
        row_starts = triangle.row_offsets[4 * row_quad : 4 * row_quad + 4] // 4
        row = [_patch(row_quad, column, *(row_starts + column)) for column in range(row_quad, quads_per_row)]
        plain += row
        paired += row + [_patch(row_quad, row_quad)] * (len(row) % 2)
    lanes = next(lanes for lanes in (8, 16, 32, 64) if len(plain) <= lanes)
    table = paired if len(paired) <= lanes else plain
    splits = max(32 // lanes, 1)
    return np.array((table + [_patch(0, 0)] * (lanes - len(table))) * splits, np.int16), splits


@family.variant(deterministic=True)
def patches(a: Arguments) -> list[Step]:
    """Launch one warp per world, or fall back on `staged` where J is not dense."""
    nv = len(a.M_rowadr)
    if a.target.on_host or not 0 < nv <= MAX_DENSE_DOFS:
        a.note(f"past {MAX_DENSE_DOFS} dofs J is sparse, and the plan is that of `staged`")
        return staged(a)
    require_sm_80(a)
    triangle = Triangle.for_dofs(nv)
    H = deliver_padded_hessian(a)
    J = dense_J_buffer(a, "dense J, with rows padded to 16 bytes", triangle.pitch)
    table, splits = _patch_table(triangle)
    args = [a.nefc, J, a.D, a.state, a.table("patches", table)]
    world_bytes = 4 * 32 * (triangle.pitch + 2)  # The size of `WorldShared`.
    macros = {"SPLITS": splits, "LANE_PATCHES": len(table) // 32, "SHARED_BYTES": world_bytes}
    return [triangle.launch(a, __file__, "sum_patches", args, H, world_bytes, **macros)]
