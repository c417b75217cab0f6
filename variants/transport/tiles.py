"""Covariance transport in CUDA C++, with one warp per tile of 32 tracks, which passes through shared memory.

The mathematics is that of `structured`. tile.h moves the tiles, and each variant has a .cu file of its name.
"""

import numpy as np

from lab import Arguments, Buffer, CudaKernel, Launch, Step
from variants.launches import ceil_div, require_sm_80
from variants.transport.per_track import structured
from variants.transport.problem import family

_TILE_TRACKS = 32
_ALL = slice(None)
# The float inputs that `structured` uses, and which of their flattened elements.
# The order is that of the arguments in whole_sectors.cu, and of `unpack` in packed.cu.
_USED_ELEMENTS: dict[str, slice | list[int]] = {
    "bound_in": slice(4),  # Without q/p and time.
    "cov_in": [6 * i + j for i in range(6) for j in range(i + 1)],  # The lower triangle.
    # Without the row and the column for time. The row for q/p has only its diagonal entry.
    "transport_jacobian": [8 * i + j for i in range(7) for j in range(8) if 3 not in (i, j)] + [63],
    "free_dst": [0, 1, 2, 4, 5, 6],  # The position and the direction.
    "dtds": _ALL,
    "dqopds": _ALL,
    "dep_rotation": _ALL,
    "dep_radius": _ALL,
    "dst_rotation": _ALL,
    "dst_translation": _ALL,
}


def _tile_launch(a: Arguments, name: str, inputs: list[Buffer]) -> Launch:
    """Return the launch of the kernel `name`, which takes `inputs` between the frames and the outputs."""
    tracks = len(a.dqopds)
    args = [tracks, a.dep_frame, a.dst_frame, *inputs, a.full_jacobian, a.cov_out]
    blocks = ceil_div(tracks, _TILE_TRACKS)
    return Launch(CudaKernel(f"{name}.cu", name), blocks, args, tiled=True, block_dim=_TILE_TRACKS)


def _pack(*arrays: np.ndarray) -> np.ndarray:
    """Return each track's record, from the inputs that `_USED_ELEMENTS` names. It only copies, and computes nothing."""
    parts = zip(arrays, _USED_ELEMENTS.values(), strict=True)
    return np.hstack([array.reshape(len(array), -1)[:, elements] for array, elements in parts])


@family.variant(deterministic=True)
def whole_sectors(a: Arguments) -> list[Step]:
    """Read and write the original arrays in whole sectors."""
    if a.target.on_host:
        a.note("on the host, the plan is that of `structured`")
        return structured(a)
    require_sm_80(a)
    return [_tile_launch(a, "whole_sectors", [getattr(a, name) for name in _USED_ELEMENTS])]


@family.variant(deterministic=True)
def packed(a: Arguments) -> list[Step]:
    """Read one record per track, which has only the inputs that are used. The outputs keep their layout."""
    require_sm_80(a)
    note = "one record per track, of the 100 floats that are used"
    records = a.layout(note, _pack, *(getattr(a, name) for name in _USED_ELEMENTS))
    return [_tile_launch(a, "packed", [records])]
