"""Makes other inputs from a case's own, on which a cached answer would be wrong."""

from collections.abc import Iterator, Mapping

import numpy as np

from lab.model.buffers import Data
from lab.model.dtypes import is_float

_SCALE = 0.75


def scaled_together(inputs: Mapping[str, Data]) -> dict[str, np.ndarray]:
    """Return the array of every input, with a change that keeps it valid for most kernels.

    Integers may describe structure, so they change only if no input has floats. Halving keeps an index in range.
    """
    has_floats = any(is_float(data.array.dtype) for data in inputs.values())
    arrays = {}
    for name, data in inputs.items():
        values = data.array
        if is_float(values.dtype):
            values = (values * _SCALE).astype(values.dtype)
        elif not has_floats and values.dtype.names is None:
            values = ~values if values.dtype.kind == "b" else values // 2
        arrays[name] = values
    return arrays


def changed_alone(name: str, values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a phrase and an array for each change of one input. These may well be invalid for the kernel.

    Scaling keeps the signs, the order and the zeros of floats, and a plan could have cached any of those.
    Each change is made to a random half of the elements, and then to the other half.
    That exposes a cache that looks at only some elements to decide whether it is still valid.
    """
    if values.dtype.names:
        changes = {"swaps": np.flip(values)}
    elif values.dtype.kind == "b":
        changes = {"inverts": ~values}
    elif is_float(values.dtype):
        changes = {"negates": -values, "adds 1 to": values + 1}
    else:
        changes = {"halves": values // 2, "adds 1 to": values + 1}
    in_first_half = np.random.default_rng(0).permutation(values.size).reshape(values.shape) < values.size / 2
    for change, all_changed in changes.items():
        for half in (in_first_half, ~in_first_half):
            changed = np.where(half, np.asarray(all_changed, values.dtype), values)
            if changed.tobytes() != values.tobytes():
                yield f"{change} some elements of '{name}'", changed
