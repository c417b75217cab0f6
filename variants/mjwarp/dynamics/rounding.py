"""Bounds on rounding errors, from which the replacements make their allowances.

An output may be off by a small fraction of the summed magnitudes of its own terms.
Its value is no guide, since the terms may cancel.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

EPSILON = float(np.finfo(np.float32).eps)
_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)

Allowances = dict[str, np.ndarray]


def relative_error(terms: int) -> float:
    """Return that fraction, for a sum or a product of so many terms that each come from a few dozen operations."""
    return (32 + terms) * EPSILON


def magnitude(vectors: np.ndarray) -> np.ndarray:
    """Return the 1-norm of each vector along the last axis."""
    return np.abs(vectors) @ np.ones(vectors.shape[-1], vectors.dtype)


def spatial_magnitudes(vectors: np.ndarray) -> np.ndarray:
    """Return the magnitudes of spatial vectors, with a new first axis for the angular and the linear part."""
    return np.stack([magnitude(vectors[..., :3]), magnitude(vectors[..., 3:])])


def by_component(magnitudes: np.ndarray, counts: int | list[int] = 3) -> np.ndarray:
    """Return an allowance for vectors, from one for each of their parts along the first axis."""
    return np.repeat(np.moveaxis(magnitudes, 0, -1), counts, axis=-1)


def inertia_roots(inertias: np.ndarray) -> np.ndarray:
    """Return the square roots of each inertia's trace and of its mass, along a new first axis.

    Their products bound the four 3 × 3 blocks of the inertia's matrix, since that is positive semidefinite.
    """
    return np.sqrt(np.stack([magnitude(inertias[..., :3]), np.abs(inertias[..., 9])]))


def ancestor_matrix(parents: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Return a matrix whose column for each of `nodes` has a 1 at that node and its ancestors. For -1 it has none."""
    matrix = np.eye(len(parents), len(parents) + 1, dtype=np.float32)
    for node, parent in enumerate(parents):
        matrix[:, node] += matrix[:, parent]
    return matrix[:, nodes]


def by_world(parameter: np.ndarray, worlds: int) -> np.ndarray:
    """Return a field of the model with one row for each world."""
    return parameter[np.arange(worlds) % len(parameter)]


def despite_overflow(allowance: Callable[..., Allowances]) -> Callable[..., Allowances]:
    """Adapt an allowance function to underflow, and to worlds that have diverged, where there is no bound to check."""

    @functools.wraps(allowance)
    def adapted(*args: Any, **keywords: Any) -> Allowances:
        with np.errstate(over="ignore", invalid="ignore"):
            bounds = allowance(*args, **keywords)
        return {name: np.where(np.isnan(bound), np.inf, bound + _SMALLEST_NORMAL) for name, bound in bounds.items()}

    return adapted
