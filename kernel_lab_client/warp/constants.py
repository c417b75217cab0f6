"""Finds the Python values that Warp compiles into a kernel, such as the arguments of the factory that made it."""

import contextlib
import inspect
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np


def compiled_in_constants(functions: Sequence[Callable[..., Any]]) -> dict[str, Any]:
    """Return the numbers, flags and strings that the functions take from their closures and their modules.

    If several use one name, the first function's value counts.
    """
    constants: dict[str, Any] = {}
    for function in functions:
        for name, value in _outer_variables(inspect.unwrap(function)):
            if (plain := _plain_value(value)) is not None:
                constants.setdefault(name, plain)
    return constants


def _outer_variables(function: Any) -> Iterator[tuple[str, Any]]:
    """Yield the variables of a function's closure, and then the globals that it names."""
    if not inspect.isfunction(function):
        return
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty if the factory did not assign that variable.
            yield name, cell.cell_contents
    yield from (
        (name, function.__globals__[name]) for name in function.__code__.co_names if name in function.__globals__
    )


def _plain_value(value: Any) -> bool | int | float | str | None:
    """Return a value as one of the types that JSON keeps, or None if it has no such form."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        return int(value) if abs(int(value)) < 2**63 else None
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else None
    return str(value) if isinstance(value, str) else None
