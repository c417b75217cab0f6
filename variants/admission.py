"""Vets captured arrays, so that no index sends a kernel outside its buffers. Each check raises ValueError."""

from typing import Any

import numpy as np


def require(holds: np.ndarray, name: str, values: np.ndarray, rule: str) -> None:
    if not np.all(holds):
        at = np.argwhere(~holds)[0].tolist()
        raise ValueError(f"{name}{at} is {values[tuple(at)]}, but {rule}.")


def within(name: str, values: np.ndarray, low: Any, high: Any, where: Any = True) -> None:
    holds = ((values >= low) & (values <= high)) | ~np.asarray(where)
    at = np.unravel_index(holds.argmin(), holds.shape) if holds.size else ()
    limits = [np.broadcast_to(limit, holds.shape)[at] if holds.size else 0 for limit in (low, high)]
    require(holds, name, values, f"must be from {limits[0]} to {limits[1]}")
