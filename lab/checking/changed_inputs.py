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


def changed_alone(values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a phrase and an array for each change of one input. These may well be invalid for the kernel.

    Scaling keeps the signs, the order and the zeros of floats, and a plan could have cached any of those.
    """
    if values.dtype.names:
        changes = {"reversed": np.flip(values)}
    elif values.dtype.kind == "b":
        changes = {"inverted": ~values}
    elif is_float(values.dtype):
        changes = {"negated": -values, "increased by 1": values + 1}
    else:
        changes = {"halved": values // 2, "increased by 1": values + 1}
    for change, changed in changes.items():
        yield change, np.array(changed, values.dtype, order="C")
