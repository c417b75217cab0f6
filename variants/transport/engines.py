"""A thread per track, running one of the C++ engines. Each engine is the header of its name."""

import functools
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import warp as wp

from lab import Arguments, Buffer, Launch, Step
from variants.transport.problem import family

_BLOCK_DIM = 128
_RESULT_BYTES = 6 * 6 * 4


@wp.struct
class Surfaces:
    shape: wp.array[int]
    frame: wp.array[int]
    rotation: wp.array2d[float]
    translation: wp.array2d[float]
    radius: wp.array2d[float]


@wp.struct
class Tracks:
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
def _kernel(engine: str, track_last: bool) -> Any:
    include, folder = f'#include "{engine}.h"', [str(Path(__file__).parent)]
    build = wp.ModuleBuildOptions(
        extra_cpu_preamble=include,
        extra_cuda_preamble=include,
        extra_cpu_include_dirs=folder,
        extra_cuda_include_dirs=folder,
    )

    @wp.func_native(f"transport_{engine}(transport::Track<{str(track_last).lower()}>(tracks, track));")
    def run(tracks: Tracks, track: int) -> None: ...

    @wp.kernel(module="unique", enable_backward=False, grid_stride=False, module_options={"extra_build_options": build})
    def transport(tracks: Tracks, order: wp.array[int]) -> None:
        track = wp.tid()
        if order.shape[0] > 0:
            track = order[track]
        run(tracks, track)

    return transport


def engine_launch(a: Arguments, engine: str, order: Buffer | None = None, track_last: bool = False) -> Launch:
    def field(name: str) -> Buffer:
        buffer = getattr(a, name)
        if buffer.dtype.kind != "f":
            return buffer
        count, size = len(buffer), math.prod(buffer.shape[1:])
        if not track_last or size == 1:
            return buffer.reshape(count, size)
        return a.batch_last(buffer).transpose(*range(1, buffer.ndim), 0).reshape(size, count).transpose()

    ends = {end: {part: field(f"{end}_{part}") for part in Surfaces.vars} for end in ("dep", "dst")}  # type: ignore[attr-defined]
    tracks = ends | {name: field(name) for name in Tracks.vars if name not in ends}  # type: ignore[attr-defined]
    name = f"{engine}_track_last" if track_last else engine
    block_dim = a.block_dim or _BLOCK_DIM
    return Launch(_kernel(engine, track_last), len(a.dqopds), [tracks, order], block_dim=block_dim, name=name)


@family.variant(baseline=True, deterministic=True)
def templated(a: Arguments) -> list[Step]:
    return [engine_launch(a, "templated")]


@family.variant(deterministic=True)
def split(a: Arguments) -> list[Step]:
    return [engine_launch(a, "split")]


@family.variant(deterministic=True)
def structured(a: Arguments) -> list[Step]:
    return [engine_launch(a, "structured")]


@family.variant(deterministic=True)
def coalesced(a: Arguments) -> list[Step]:
    """`structured`, with the track index last in memory."""
    return [engine_launch(a, "structured", track_last=True)]


@family.variant(deterministic=True)
def whole_sectors(a: Arguments) -> list[Step]:
    """`structured` on the same arrays, with wide loads, and each warp's results written as one run."""
    launch = engine_launch(a, "whole_sectors")
    return [replace(launch, shared_bytes=_RESULT_BYTES * (a.block_dim or _BLOCK_DIM))]
