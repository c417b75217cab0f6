"""H = M + the sum, over quadratic rows, of D times the row's outer product. Only the lower triangle is read."""

import numpy as np

from lab import Batch, Family
from variants.rigid import constraints
from variants.rigid.admission import admit_rows
from variants.rigid.constraints import MASS_TABLES, OPTIONAL, PATTERN, QUADRATIC, Arrays

_SHAPES = PATTERN | {"state": "worlds njmax"}


def _batch(arrays: Arrays, index: np.ndarray | int, mjcf: str = "") -> Batch:
    states = {name: arrays[name] for name in _SHAPES if name not in MASS_TABLES}
    return Batch(
        states, index, shared={**{name: arrays[name] for name in MASS_TABLES}, "mjcf": mjcf, "pyramidal": False}
    )


def make(rng: np.random.Generator, model: str = "humanoid", worlds: int = 1024) -> Batch:
    batch = _batch(constraints.from_model(model, False), worlds, model)
    if constraints.is_elliptic(model):
        batch.notes = [f"{model} has elliptic cones. The extra term of rows on a cone is not part of this function."]
    return batch


def _weights(arrays: Arrays, rows: int) -> np.ndarray:
    active = (arrays["state"] == QUADRATIC) & (np.arange(arrays["D"].shape[1]) < arrays["nefc"][:, None])
    return np.where(active, arrays["D"], 0)[:, :rows]


def reference(**arrays: np.ndarray) -> Arrays:
    M, J = constraints.dense_problem(arrays)
    return {"H": M + (J.mT * _weights(arrays, J.shape[1])[:, None]) @ J}


def allowance(H: np.ndarray) -> Arrays:
    """The terms of an entry are bounded by its two diagonal entries, so an error in M shows beside a stiff contact."""
    scale = np.sqrt(np.abs(np.diagonal(H, axis1=1, axis2=2)))
    # Powers of two, so that a pack compresses them.
    rounded = 2.0 ** np.round(np.log2(np.maximum(scale, 1e-15)))
    return {"H": np.where(np.tri(H.shape[1], dtype=bool), 2.0**-18 * rounded[:, :, None] * rounded[:, None], np.inf)}


def floor(**arrays: np.ndarray) -> np.ndarray:
    """M, each row's state, the active rows with their weights, and the lower triangle."""
    active, nv = _weights(arrays, arrays["D"].shape[1]) != 0, len(arrays["M_rowadr"])
    return 4 * (
        arrays["M"].shape[1] + arrays["nefc"] + (active * (1 + arrays["rownnz"])).sum(axis=1) + nv * (nv + 1) // 2
    )


family = Family(
    "jtdaj",
    make=make,
    reference=reference,
    allowance=allowance,
    strategy=constraints.drawn().map(lambda arrays: _batch(arrays, np.arange(len(arrays["nefc"])))),
    floor=floor,
    admit=admit_rows,
    shapes=_SHAPES | OPTIONAL,
)
