"""Compares one output with its expected values."""

import math
from collections.abc import Iterator

import numpy as np

from lab.devices.poison import poison
from lab.model.dtypes import is_float, widen_bfloat16
from lab.model.problem import Output
from lab.model.tolerances import largest_magnitude

_CHUNK_ELEMENTS = 1 << 17


def compare_output(
    name: str, actual: np.ndarray, output: Output, trial: int = 0, mask: np.ndarray | None = None
) -> tuple[float, str]:
    """Return the largest error relative to the largest expected magnitude, and a description of the worst mismatch.

    The description is empty if every element is within its allowance.
    `trial` says which poison the output held before the run. With a `mask`, only the elements in it are compared.
    """
    assert output.expected is not None
    largest_error = 0.0
    worst_excess = 0.0
    mismatches = 0
    description = ""
    for rows, expected, allowance in _chunks(output, mask):
        got = widen_bfloat16(actual[rows])
        with np.errstate(all="ignore"):
            error = _absolute_error(got, expected, allowance, output)
            if mask is not None:
                error[~mask[rows]] = 0
            largest_error = max(largest_error, float(error.max(initial=0)))
            is_allowed = error <= allowance
            if is_allowed.all():
                continue
            # How many times its allowance each wrong element is off. The limits keep the quotient finite.
            excess = np.where(is_allowed, 0, np.minimum(error, 1e100) / np.maximum(allowance, 1e-100))
        mismatches += int(np.count_nonzero(excess))
        if excess.max(initial=0) > worst_excess:
            worst_excess = excess.max()
            at = np.unravel_index(excess.argmax(), excess.shape)
            index = [int(at[0]) + rows.start, *map(int, at[1:])]
            description = f"{name}{index} is {_text(got[at])}, not {_text(expected[at])} ± {allowance[at]:.2g}"
            description += _poison_hint(got[at], actual.dtype, trial)
    if description:
        description += f" ({mismatches} of {actual.size} elements are off)"
    return largest_error / (largest_magnitude(output.expected.array, output.allowance) or 1.0), description


def _chunks(output: Output, mask: np.ndarray | None) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Yield a few rows of the output at a time, with their expected values and allowances, to bound the memory.

    Rows in which a `mask` has no element may be left out.
    """
    assert output.expected is not None
    states = output.expected.array
    index = output.expected.index
    allowance = output.element_allowances()
    count = max(_CHUNK_ELEMENTS // max(math.prod(states.shape[1:]), 1), 1)
    for start in range(0, output.shape[0], count):
        rows = slice(start, start + count)
        if mask is None or mask[rows].any():
            chosen = index.array[rows] if index else rows
            yield rows, states[chosen], allowance[chosen]


def _absolute_error(got: np.ndarray, expected: np.ndarray, allowance: np.ndarray, output: Output) -> np.ndarray:
    """Return each element's error. It is infinite for an unexpected NaN, and 0 for an element that is not checked."""
    error = np.abs(np.subtract(got, expected, dtype=np.result_type(got, expected, np.float64)))
    if not is_float(output.dtype):  # float64 cannot tell neighbouring 64-bit integers apart.
        error = np.maximum(error, got != expected)
    error[np.isnan(error)] = np.inf
    error[(got == expected) | np.isinf(allowance)] = 0
    if output.allowance is not None:  # A family requires NaN by expecting it with an allowance of 0.
        error[np.isnan(got) & np.isnan(expected) & (allowance == 0)] = 0
    return error


def _poison_hint(value: np.generic, dtype: np.dtype, trial: int) -> str:
    """Return the likely cause of a wrong value that equals this trial's poison, or else an empty string."""
    if not np.array_equal(value, widen_bfloat16(poison(dtype, trial))[0], equal_nan=True):
        return ""
    if np.isnan(value):
        return ": never written, computed from stale memory, or an invalid operation"
    return ": never written, or computed from memory that was not"


def _text(value: np.generic) -> str:
    """Return a number with enough digits to tell it from its neighbours."""
    return str(value).removesuffix(".0")
