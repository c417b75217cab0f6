"""Speedups with intervals that assume nothing of how the noise is distributed."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from lab.model.results import Speedup, Verdict

LEAST_ROUNDS = 8


def speedup(baseline: Sequence[float], times: Sequence[float]) -> Speedup:
    """The median ratio of times taken in the same round, which cancels drift, with the sign test's 95% interval."""
    ratios = np.sort(np.divide(baseline, times))
    outside = _outside(len(ratios))
    return Speedup(float(np.median(ratios)), float(ratios[outside]), float(ratios[-1 - outside]))


@functools.cache
def _outside(count: int) -> int:
    """How many of the smallest values can be passed over, with at most a 2.5% chance of passing the median."""
    ways, k = 1, 0
    while 40 * (ways := ways + math.comb(count, k + 1)) <= 2**count:
        k += 1
    return k


def verdict(measured: Speedup, margin: float) -> Verdict:
    """Where the whole interval lies against the margin."""
    if measured.low > 1 + margin:
        return "faster"
    if measured.high < 1 / (1 + margin):
        return "slower"
    return "equivalent" if measured.low >= 1 / (1 + margin) and measured.high <= 1 + margin else "inconclusive"


def is_tight(measured: Speedup, margin: float) -> bool:
    """Whether more samples would add little."""
    return measured.high / measured.low <= 1 + margin and verdict(measured, margin) != "inconclusive"


def noise(samples: Sequence[float]) -> float:
    """The interquartile range over the median."""
    low, middle, high = np.percentile(samples, [25, 50, 75])
    return float((high - low) / middle)


def geometric_mean(values: Sequence[float]) -> float:
    """The mean that suits ratios."""
    return float(np.exp(np.mean(np.log(values))))
