"""Covariance transport with one thread per track.

Each implementation is a C++ function `transport_NAME` in the header `NAME.h`. A small Warp kernel calls it, so the same
code runs on the host and on a GPU.
"""

import functools
import math
from pathlib import Path
from typing import Any

import warp as wp

from lab import Arguments, Buffer, Launch, Step
from variants.transport.problem import family

_BLOCK_DIM = 128


@wp.struct
class Surfaces:
    """Each track's departure surface, or each track's destination surface."""

    shape: wp.array[int]
    frame: wp.array[int]
    rotation: wp.array2d[float]
    translation: wp.array2d[float]
    radius: wp.array2d[float]


@wp.struct
class Tracks:
    """The arrays that problem.py describes. Each float array is flattened to (track, element)."""

    dep: Surfaces
    dst: Surfaces
    bound_in: wp.array2d[float]
    cov_in: wp.array2d[float]
    transport_jacobian: wp.array2d[float]
    free_dst: wp.array2d[float]
    dtds: wp.array2d[float]
    dqopds: wp.array2d[float]
    full_jacobian: wp.array2d[float]
    cov_out: wp.array2d[float]


@functools.cache
def _kernel(implementation: str, track_last: bool) -> Any:
    """Return the kernel for one implementation, and for the track index first or last in memory."""
    build = wp.ModuleBuildOptions(
        extra_cpu_preamble=f'#include "{implementation}.h"',
        extra_cuda_preamble=f'#include "{implementation}.h"',
        extra_cpu_include_dirs=[str(Path(__file__).parent)],
        extra_cuda_include_dirs=[str(Path(__file__).parent)],
    )

    @wp.func_native(f"transport_{implementation}(transport::Track<{str(track_last).lower()}>(tracks, track));")
    def transport_track(tracks: Tracks, track: int) -> None: ...

    @wp.kernel(module="unique", enable_backward=False, grid_stride=False, module_options={"extra_build_options": build})
    def transport(tracks: Tracks, order: wp.array[int]) -> None:
        """Transport one track per thread. Thread i takes track `order[i]`, or track i if `order` is empty."""
        track = wp.tid()
        if order.shape[0] > 0:
            track = order[track]
        transport_track(tracks, track)

    return transport


def _struct_field(a: Arguments, name: str, track_last: bool) -> Buffer:
    """Return an input or output as the structs take it. With `track_last`, its memory is [element][track]."""
    buffer = getattr(a, name)
    if buffer.dtype.kind != "f":
        return buffer
    elements = math.prod(buffer.shape[1:])
    if not track_last or elements == 1:
        return buffer.reshape(len(buffer), elements)
    # Only a contiguous view can be reshaped. So go to the order of memory, flatten, and come back.
    return a.batch_last(buffer).transpose(*range(1, buffer.ndim), 0).reshape(elements, len(buffer)).transpose()


def transport_launch(
    a: Arguments, implementation: str, order: Buffer | None = None, track_last: bool = False
) -> Launch:
    """Return the launch of one implementation. `order` lists the tracks in the order in which threads take them."""
    surfaces = {
        end: {part: _struct_field(a, f"{end}_{part}", track_last) for part in Surfaces.vars}  # type: ignore[attr-defined]
        for end in ("dep", "dst")
    }
    arrays = {name: _struct_field(a, name, track_last) for name in Tracks.vars if name not in surfaces}  # type: ignore[attr-defined]
    return Launch(
        _kernel(implementation, track_last),
        len(a.dqopds),
        [surfaces | arrays, order],
        block_dim=a.block_dim or _BLOCK_DIM,
        name=f"{implementation}_track_last" if track_last else implementation,
    )


@family.variant(baseline=True, deterministic=True)
def templated(a: Arguments) -> list[Step]:
    """Do the dense matrix products inside the switch on the shape, as detray did before its pull request 997."""
    return [transport_launch(a, "templated")]


@family.variant(deterministic=True)
def split(a: Arguments) -> list[Step]:
    """Do the dense matrix products once, after the switches, as in detray's pull request 997."""
    return [transport_launch(a, "split")]


@family.variant(deterministic=True)
def structured(a: Arguments) -> list[Step]:
    """Compute only the entries that are not known to be zero or one."""
    return [transport_launch(a, "structured")]


@family.variant(deterministic=True)
def coalesced(a: Arguments) -> list[Step]:
    """Run `structured` on arrays that have the track index last in memory, so that accesses coalesce."""
    return [transport_launch(a, "structured", track_last=True)]
