"""For the small models whose J MuJoCo Warp keeps dense: each lane sums a patch of H in registers."""

from pathlib import Path

import numpy as np

from lab import Arguments, Step
from variants.jtdaj.problem import family
from variants.jtdaj.staged import staged
from variants.jtdaj.triangle import LAYOUT, Triangle, padded_hessian
from variants.rigid.rows import MOST_DENSE_DOFS, padded_dense_J


def _patch(down: int, across: int, *quads: int) -> list[int]:
    return [down, across, *quads] + [-1] * (6 - len(quads))


def _patches(triangle: Triangle) -> np.ndarray:
    """The kernel's `patches`. Idle ones fill up the last warp, and give each row of patches an even length.

    Then lanes 2 n and 2 n + 1 always load the same `down`, and such pairs are served as one.
    """
    width, table = triangle.pitch // 4, []
    for down in range(width):
        starts = triangle.row_at[4 * down : 4 * down + 4] // 4
        table += [_patch(down, across, *(starts + across)) for across in range(down, width)]
        if len(table) % 2:
            table.append(_patch(down, down))
    table += [_patch(0, 0)] * (-len(table) % 32)
    return np.array(table, np.int16)


@family.variant(deterministic=True)
def patches(a: Arguments) -> list[Step]:
    nv = len(a.M_rowadr)
    if a.target.on_host or not 0 < nv <= MOST_DENSE_DOFS:
        a.note(f"past {MOST_DENSE_DOFS} dofs J is sparse, and the plan is that of `staged`")
        return staged(a)
    triangle, H = Triangle.of(nv), padded_hessian(a)
    a.deliver("H", H, LAYOUT)
    args = [a.nefc, padded_dense_J(a), a.D, a.state, a.table("patches", _patches(triangle))]
    return [triangle.launch(a, Path(__file__).with_suffix(".cu"), "sum_patches", args, H)]
