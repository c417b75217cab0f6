"""A counting sort by pair of frames, so that a warp's tracks take the same branches, and then `structured`."""

import numpy as np
import warp as wp

from lab import Arguments, Fill, Launch, Step
from variants.transport.engines import engine_launch
from variants.transport.problem import family

_FRAMES = 5


@wp.kernel
def count_bins(dep: wp.array[int], dst: wp.array[int], sizes: wp.array[int], rank: wp.array[int]) -> None:
    track = wp.tid()
    rank[track] = wp.atomic_add(sizes, _FRAMES * dst[track] + dep[track], 1)


@wp.kernel
def sum_bins(sizes: wp.array[int], starts: wp.array[int]) -> None:
    total = int(0)
    for earlier in range(wp.tid()):
        total += sizes[earlier]
    starts[wp.tid()] = total


@wp.kernel
def place_tracks(
    dep: wp.array[int], dst: wp.array[int], starts: wp.array[int], rank: wp.array[int], order: wp.array[int]
) -> None:
    track = wp.tid()
    order[starts[_FRAMES * dst[track] + dep[track]] + rank[track]] = track


@family.variant(deterministic=True)
def binned(a: Arguments) -> list[Step]:
    """The order within a bin varies from run to run, but no track's result depends on it."""
    count, frames = len(a.dqopds), [a.dep_frame, a.dst_frame]
    sizes, starts = (a.scratch(name, _FRAMES**2, np.int32) for name in ("sizes", "starts"))
    rank, order = (a.scratch(name, count, np.int32) for name in ("rank", "order"))
    return [
        Fill(sizes, 0),
        Launch(count_bins, count, [*frames, sizes, rank]),
        Launch(sum_bins, len(sizes), [sizes, starts]),
        Launch(place_tracks, count, [*frames, starts, rank, order]),
        engine_launch(a, "structured", order),
    ]
