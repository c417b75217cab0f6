"""From a starting acceleration to each row's state and force, the cost and its gradient. Cones are pyramidal."""

from typing import Any

import numpy as np
from hypothesis import strategies as st

from lab import Batch, Family, UsageError
from variants.rigid import constraints
from variants.rigid.admission import admit_rows
from variants.rigid.constraints import MASS_TABLES, OPTIONAL, SOLVER_PATTERN, Arrays

LAYOUTS = ("world_first", "world_last")
_ROUNDING = 1e-6


def batch_of(arrays: Arrays, index: np.ndarray | int, mjcf: str = "", **scalars: Any) -> Batch:
    states = {name: arrays[name] for name in SOLVER_PATTERN if name not in MASS_TABLES}
    shared = {**{name: arrays[name] for name in MASS_TABLES}, "mjcf": mjcf, "pyramidal": True, **scalars}
    converted = bool(mjcf) and constraints.is_elliptic(mjcf)
    return Batch(
        states,
        index,
        shared=shared,
        notes=[f"{mjcf} has elliptic cones, converted here to pyramidal ones."] * converted,
    )


def make(rng: np.random.Generator, model: str = "humanoid", worlds: int = 1024, layout: str = "world_first") -> Batch:
    if layout not in LAYOUTS:
        raise UsageError(f"'layout' is {' or '.join(LAYOUTS)}, and cannot be '{layout}'.")
    return batch_of(
        constraints.from_model(model, True), worlds, model, warmstart=True, world_last=layout == "world_last"
    )


def row_law(x: np.ndarray, arrays: Arrays) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """State, force and cost of each row at residual x, and zero past a world's last row."""
    row = np.arange(x.shape[1])
    used, ne = row < arrays["nefc"][:, None], arrays["ne"][:, None]
    D, loss = (np.where(used, arrays[name][:, : len(row)], 1).astype(np.float64) for name in ("D", "frictionloss"))
    friction = (row >= ne) & (row < ne + arrays["nf"][:, None])
    quadratic = used & ((row < ne) | np.where(friction, np.abs(x) * D < loss, x < 0))
    sliding = friction & ~quadratic
    state = np.where(sliding, np.where(x <= 0, constraints.LINEAR_NEGATIVE, constraints.LINEAR_POSITIVE), quadratic)
    force = -np.where(quadratic, D * x, sliding * loss * np.sign(x))
    return state.astype(np.int32), force, np.where(quadratic, D * x**2 / 2, sliding * loss * (np.abs(x) - loss / D / 2))


def _padded(values: np.ndarray, arrays: Arrays, filler: float) -> np.ndarray:
    """Values of rows, with `filler` in every unused slot."""
    wide = np.pad(values, ((0, 0), (0, arrays["D"].shape[1] - values.shape[1])))
    return np.where(np.arange(wide.shape[1]) < arrays["nefc"][:, None], wide, filler)


def reference(warmstart: bool, **arrays: np.ndarray) -> Arrays:
    M, J = constraints.dense_problem(arrays)
    warm = (arrays["nefc"] > 0) & warmstart
    qacc = np.where(warm[:, None], arrays["qacc_warmstart"], arrays["qacc_smooth"]).astype(np.float64)
    x = np.matvec(J, qacc) - arrays["aref"][:, : J.shape[1]]
    state, force, costs = row_law(x, arrays)
    Ma, qfrc = np.matvec(M, qacc), np.vecmat(force, J)
    residual = Ma - arrays["qfrc_smooth"]
    cost = costs.sum(axis=1) + np.vecdot(residual, qacc - arrays["qacc_smooth"]) / 2
    rows = {name: _padded(values, arrays, 0) for name, values in {"Jaref": x, "state": state, "force": force}.items()}
    return {"qacc": qacc, "Ma": Ma, **rows, "qfrc_constraint": qfrc, "cost": cost, "grad": residual - qfrc}


def allowance(**arrays: np.ndarray) -> Arrays:
    """Bounds on float32 rounding, carried from stage to stage. J a - aref cancels, so its own size is no guide."""
    M, J = constraints.dense_problem(arrays)
    rows, qacc = J.shape[1], arrays["qacc"]
    x, force, D = (np.abs(arrays[name][:, :rows]) for name in ("Jaref", "force", "D"))
    in_x = _padded(_ROUNDING * (np.matvec(np.abs(J), np.abs(qacc)) + np.abs(arrays["aref"][:, :rows])), arrays, 0)[
        :, :rows
    ]
    below, above = (row_law(arrays["Jaref"][:, :rows] + sign * in_x, arrays) for sign in (-1, 1))
    in_force = np.abs(above[1] - below[1]) / 2 + D * in_x * (above[0] != below[0]) + _ROUNDING * force
    in_Ma, in_qfrc = _ROUNDING * np.matvec(np.abs(M), np.abs(qacc)), np.vecmat(in_force, np.abs(J))
    in_residual = in_Ma + _ROUNDING * np.abs(arrays["qfrc_smooth"])
    in_cost = np.vecdot(force + in_force, in_x + 2 * _ROUNDING * x) + np.vecdot(
        in_residual, np.abs(qacc - arrays["qacc_smooth"])
    )
    undecided = np.where(above[0] != below[0], np.inf, 0)  # Within rounding of a change of state.
    by_row = {
        name: _padded(values, arrays, np.inf)
        for name, values in {"Jaref": in_x, "state": undecided, "force": in_force}.items()
    }
    return {
        "qacc": np.zeros(1),
        "Ma": in_Ma,
        **by_row,
        "qfrc_constraint": in_qfrc,
        "cost": in_cost,
        "grad": in_residual + in_qfrc,
    }


def floor(nefc: np.ndarray, rownnz: np.ndarray, M: np.ndarray, qacc_smooth: np.ndarray) -> np.ndarray:
    """M and J, five words per row and seven per dof."""
    entries = (rownnz * (np.arange(rownnz.shape[1]) < nefc[:, None])).sum(axis=1)
    return 4 * (M.shape[1] + entries + 5 * nefc + 7 * qacc_smooth.shape[1])


@st.composite
def examples(draw: st.DrawFn) -> Batch:
    arrays = draw(constraints.drawn())
    return batch_of(
        arrays, np.arange(len(arrays["nefc"])), warmstart=not draw(st.booleans()), world_last=draw(st.booleans())
    )


family = Family(
    "solver_init",
    make=make,
    reference=reference,
    allowance=allowance,
    strategy=examples,
    floor=floor,
    admit=admit_rows,
    shapes=SOLVER_PATTERN | OPTIONAL,
)
