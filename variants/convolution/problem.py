"""A square filter slid over a square image, whose border is part of the input."""

import numpy as np

from lab import Family, UsageError

# The image repeats after so many rows and columns, so that a large one's answer is quick to find. No tile divides them.
_PERIOD = (131, 127)
_MOST_TAPS = 63


def _repeated(patch: np.ndarray, size: int) -> np.ndarray:
    return np.pad(patch[:size, :size], [(0, max(size - length, 0)) for length in patch.shape], "wrap")


def make(rng: np.random.Generator, size: int = 96, taps: int = 15) -> dict[str, np.ndarray]:
    """The output is `size` pixels square, and the filter `taps`."""
    if size < 1 or not 1 <= taps <= _MOST_TAPS:
        raise UsageError(f"size must be at least 1, and taps from 1 to {_MOST_TAPS}.")
    image = _repeated(rng.standard_normal(_PERIOD, np.float32), size + taps - 1)
    return {"image": image, "weights": rng.standard_normal((taps, taps), np.float32)}


def reference(image: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    """One period is enough, unless the image is a captured one."""
    (rows, columns), border = _PERIOD, len(weights) - 1
    repeats = np.array_equal(image[rows:], image[:-rows]) and np.array_equal(image[:, columns:], image[:, :-columns])
    part = image[: rows + border, : columns + border] if repeats else image
    windows = np.lib.stride_tricks.sliding_window_view(part.astype(np.float64), weights.shape)
    return {"filtered": _repeated(np.einsum("yxij,ij->yx", windows, weights), len(image) - border)}


family = Family("convolution", make=make, reference=reference)
