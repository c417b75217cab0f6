"""Spreads the work of a world over more threads if there are too few worlds to fill a GPU."""

_FILLING_WORLDS = 4096  # With a warp each, they take about half of an H100's slots for warps.


def parts_per_world(worlds: int) -> int:
    """Return into how many parts to split a loop over a world's items. In an idle GPU, only its latency counts."""
    return max(_FILLING_WORLDS // worlds, 1)
