"""A kernel against an exact copy of itself, and against 20% more of the same work."""

import numpy as np
import warp as wp

from lab import Arguments, Family, Launch, Step

_PASSES = 5


def make(rng: np.random.Generator, n: int = 20_000, trial: int = 1) -> dict[str, np.ndarray]:
    """`trial` changes nothing. It makes an experiment repeat the comparison."""
    return {"x": rng.random(n, dtype=np.float32)}


family = Family("calibration", make=make, reference=lambda x: {"root": np.sqrt(x.astype(np.float64) + 1)})


@wp.kernel
def heron(x: wp.array[float], root: wp.array[float]) -> None:
    square, guess = x[wp.tid()] + 1.0, float(1.0)
    for _step in range(8):
        guess = 0.5 * (guess + square / guess)
    root[wp.tid()] = guess


@family.variant(baseline=True, deterministic=True)
def original(a: Arguments) -> list[Step]:
    return [Launch(heron, len(a.x), [a.x, a.root])] * _PASSES


@family.variant(deterministic=True)
def copy(a: Arguments) -> list[Step]:
    return original(a)


@family.variant(deterministic=True)
def more_work(a: Arguments) -> list[Step]:
    return original(a)[:1] * (_PASSES + 1)
