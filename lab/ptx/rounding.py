"""IEEE 754 arithmetic that NumPy lacks: fused multiply-add, and rounding other than to nearest."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from lab.ptx.rules import F64, U64

Array = np.ndarray


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what it lost."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def to_odd(value: Array, lost: Array) -> Array:
    """Mark an inexact float64 in its last bit, so that rounding it again to fewer bits is as good as once."""
    move = (np.abs(lost) > 0) & (value.view(U64) & 1 == 0)
    return np.where(move, np.nextafter(value, np.copysign(np.inf, lost)), value)


def narrow(value: Array, dtype: np.dtype, mode: str) -> Array:
    nearest = value.astype(dtype)
    if mode == "rn":
        return nearest
    goal = {"rz": 0.0, "rm": -np.inf, "rp": np.inf}[mode]
    past = {"rz": np.abs(nearest) > np.abs(value), "rm": nearest > value, "rp": nearest < value}[mode]
    return np.where(past, np.nextafter(nearest, dtype.type(goal)), nearest)


def fma(a: Array, b: Array, c: Array, mode: str = "rn") -> Array:
    if a.dtype == F64:
        return _fma_double(a, b, c, mode)
    product = np.multiply(a, b, dtype=F64)  # Exact: 48 bits at most.
    total = product + c
    result = total.astype(a.dtype)
    # Rounding twice differs from rounding once only where the first lands halfway between two floats.
    if mode == "rn" and not np.count_nonzero((total.view(U64) << 36 == 0) & (result != total)):
        return result
    if mode == "rm":  # A sum that cancels is then -0.
        total = np.where(total == 0, -(-product - c), total)
    return narrow(to_odd(total, two_sum(product, c.astype(F64))[1]), a.dtype, mode)


def _fma_double(a: Array, b: Array, c: Array, mode: str) -> Array:
    """Dekker's exact product, then Boldo and Melquiond's correctly rounded sum of three."""
    a, b, c = np.broadcast_arrays(a, b, c)
    product = a * b
    (a1, a0), (b1, b0) = _halves(a), _halves(b)
    high, low = two_sum(c, product)
    result = high + to_odd(*two_sum(low, ((a1 * b1 - product) + a1 * b0 + a0 * b1) + a0 * b0))
    ordinary = np.isfinite(a) & np.isfinite(b) & (a != 0) & (b != 0)
    result = np.where(ordinary, np.where(np.isfinite(c), result, c), product + c)
    extreme = ~np.isfinite(result) | (np.abs(product) < 1e-270) | (mode != "rn")
    for i in np.flatnonzero(ordinary & np.isfinite(c) & extreme):
        result[i] = _round_exact(Fraction(a[i]) * Fraction(b[i]) + Fraction(c[i]), mode)
    return result


def _halves(a: Array) -> tuple[Array, Array]:
    scaled = a * (2.0**27 + 1)
    high = scaled - (scaled - a)
    return high, a - high


def _round_exact(value: Fraction, mode: str) -> float:
    if value == 0:
        return -0.0 if mode == "rm" else 0.0
    try:
        nearest = float(value)
    except OverflowError:
        nearest = math.inf if value > 0 else -math.inf
    past = {"rn": False, "rz": abs(nearest) > abs(value), "rm": nearest > value, "rp": nearest < value}[mode]
    return math.nextafter(nearest, {"rz": 0.0, "rm": -math.inf, "rp": math.inf}[mode]) if past else nearest


def through_double(function: Callable[..., Any], mode: str) -> Callable[..., Array]:
    """For operations on narrower floats whose float64 result is exact, or far enough from any of theirs."""
    return lambda *values: narrow(function(*(v.astype(F64) for v in values)), values[0].dtype, mode)
