"""`grouped` without its atomics, in CUDA C++: a warp per world holds the triangle in shared memory."""

from pathlib import Path

import numpy as np

from lab import Arguments, Buffer, CudaKernel, Launch, Step, Unsupported
from variants.jtdaj.hessian import Hessian, hessian_of, mass_places
from variants.jtdaj.owner import owner_steps
from variants.jtdaj.problem import family
from variants.rigid.blocks import MOST_SHARED_WORDS

_SOURCE = Path(__file__).with_suffix(".cu")
_FIELDS = ("done", "nefc", "ngroup", "group_start", "rownnz", "rowadr", "colind", "J", "D")


def _quads_before(row: np.ndarray | int) -> np.ndarray | int:
    return (row // 4 + 1) * (2 * (row // 4) + row % 4)


def padded_hessian(a: Arguments) -> Buffer:
    """An H whose rows start on 16 bytes."""
    nv = len(a.M_rowadr)
    return a.scratch("padded_H", (len(a.nefc), nv, -(-nv // 4) * 4))[:, :, :nv]


def staged_steps(a: Arguments, h: Hessian) -> list[Step]:
    """`h.H` comes from `padded_hessian`."""
    if a.target.on_host:
        raise Unsupported("CUDA C++ does not run on the host. Use --device ptx, or a GPU.")
    nv, njmax = len(a.M_rowadr), a.D.shape[1]
    size = int(16 * _quads_before(nv) + 48 * nv + 16 * -(-njmax // 4))
    if not nv or size > 4 * MOST_SHARED_WORDS:
        a.note("the triangle does not fit in shared memory, so the plan is that of `owner`")
        return owner_steps(a, h)
    row, column = mass_places(a).T
    constants = {"NV": nv, "NM": len(row), "NJMAX": njmax, "STAGE_BYTES": size}
    kernel = CudaKernel(_SOURCE, "stage_triangle", options=[f"-D{name}={value}" for name, value in constants.items()])
    mass_at = a.table("mass_at", 4 * _quads_before(row) + column, np.uint16)
    args = [mass_at, *map(h.rows.get, _FIELDS), h.state, a.M, a.J.shape[1], h.H]
    return [Launch(kernel, len(h.H), args, tiled=True, block_dim=32, shared_bytes=size)]


@family.variant(deterministic=True)
def staged(a: Arguments) -> list[Step]:
    h = hessian_of(a)
    h.H = padded_hessian(a)
    a.deliver("H", h.H, "rows padded to 16 bytes")
    return staged_steps(a, h)
