"""The minimisation problems that a launch of the solver is given, as dense float64 arrays on the host."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

MIN_VALUE = 1e-15  # MuJoCo's mjMINVAL.


@dataclass
class Batched:
    """A record of arrays whose first axis is the same. Indexing the record indexes each of them."""

    def __getitem__(self, index: Any) -> Self:
        return type(self)(**{name: array[index] for name, array in vars(self).items()})

    def __setitem__(self, index: Any, other: Self) -> None:
        for name, array in vars(self).items():
            array[index] = getattr(other, name)


@dataclass
class RowCosts(Batched):
    """A row costs D x² / 2 while its residual x lies between `low` and `high`, and follows its tangent beyond."""

    D: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def clamped(self, residual: np.ndarray) -> np.ndarray:
        """Return the nearest residuals at which the rows are quadratic."""
        return np.minimum(np.maximum(residual, self.low), self.high)

    def force(self, residual: np.ndarray) -> np.ndarray:
        """Return the rows' forces."""
        return -self.D * self.clamped(residual)

    def zone(self, residual: np.ndarray) -> np.ndarray:
        """Return 0 for a quadratic row, and -1 or 1 for one that is below or above that range."""
        return (residual >= self.high).astype(np.int8) - (residual <= self.low)

    def curvature(self, residual: np.ndarray) -> np.ndarray:
        """Return the second derivatives of the rows' costs."""
        return self.D * ((self.low < residual) & (residual < self.high))


@dataclass
class Problems(Batched):
    """For each world, find the qacc that minimises qacc' M qacc / 2 - qacc' qfrc_smooth, plus the rows' costs.

    The rows' residuals are J qacc - aref. A world with fewer rows than others is padded with rows of zeros.
    """

    M: np.ndarray
    qfrc_smooth: np.ndarray
    J: np.ndarray
    aref: np.ndarray
    rows: RowCosts
    start: np.ndarray  # The first guess.
    is_solved: np.ndarray  # Whether that is the answer, without any iteration.
    threshold: np.ndarray  # The tolerance times the trace of M.
    ls_tolerance: np.ndarray

    def hessian(self, residual: np.ndarray) -> np.ndarray:
        """Return the cost's second derivative. A ridge far below float32's rounding keeps it from being singular."""
        H = self.M + (self.J.transpose(0, 2, 1) * self.rows.curvature(residual)[:, None]) @ self.J
        diagonal = np.einsum("wii->wi", H)
        diagonal += 1e-12 * diagonal + 1e-100
        return H


def times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return each matrix times its vector."""
    return (matrices @ vectors[..., None])[..., 0]


def dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the dot products along the last axis."""
    return np.einsum("...i,...i->...", first, second)


def start_argument(constants: Mapping[str, Any]) -> str:
    """Return the name of the kernel's argument that has the first guess."""
    return "qacc_warmstart_in" if constants["WARMSTART"] or not constants["RUN_QACC_SMOOTH"] else "qacc_smooth_in"


def entries_of_inertia(row_starts: np.ndarray, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row, the column and the address of each entry of M, from `M_mulm_rowadr` and `M_mulm_entry`."""
    addresses, columns = np.divmod(entries.astype(np.int64), 1 << 32)
    return np.repeat(np.arange(len(row_starts) - 1), np.diff(row_starts)), columns, addresses


def problems_of(inputs: Mapping[str, Any], constants: Mapping[str, Any], worlds: np.ndarray) -> Problems:
    """Return the problems of some worlds, from the kernel's arguments."""
    counts = np.minimum(inputs["nefc_in"][worlds], inputs["njmax_in"])
    index = np.arange(counts.max())
    exists = index < counts[:, None]

    def of_rows(name: str) -> np.ndarray:
        return np.where(exists, inputs[name][worlds, : len(index)], 0).astype(float)

    def option(name: str) -> np.ndarray:
        return inputs[name][worlds % len(inputs[name])].astype(float)

    M = np.zeros((len(worlds), inputs["nv"], inputs["nv"]))
    rows, columns, addresses = entries_of_inertia(inputs["M_mulm_rowadr"], inputs["M_mulm_entry"])
    M[:, rows, columns] = inputs["M_in"][worlds][:, addresses]

    D = of_rows("efc_D_in")
    equalities = inputs["ne_in"][worlds, None]
    is_kind = [exists & (index < equalities), exists & (index < equalities + inputs["nf_in"][worlds, None])]
    friction_bound = of_rows("efc_frictionloss_in") / np.where(D != 0, D, MIN_VALUE)
    low = np.select(is_kind, [-np.inf, -friction_bound], -np.inf)
    high = np.select(is_kind, [np.inf, friction_bound], 0)

    is_solved = (counts == 0) & constants["RUN_QACC_SMOOTH"]
    start = np.where(is_solved[:, None], inputs["qacc_smooth_in"][worlds], inputs[start_argument(constants)][worlds])
    return Problems(
        M=M,
        qfrc_smooth=inputs["qfrc_smooth_in"][worlds].astype(float),
        J=_dense_jacobian(inputs, constants["IS_SPARSE"], worlds, exists),
        aref=of_rows("efc_aref_in"),
        rows=RowCosts(D, low, high),
        start=start.astype(float),
        is_solved=is_solved,
        threshold=option("opt_tolerance") * np.maximum(np.einsum("wii->w", M), MIN_VALUE),
        ls_tolerance=option("opt_ls_tolerance"),
    )


def _dense_jacobian(inputs: Mapping[str, Any], is_sparse: bool, worlds: np.ndarray, exists: np.ndarray) -> np.ndarray:
    """Return the rows of J that exist, and zeros for the others."""
    J = np.zeros((*exists.shape, inputs["nv"]))
    world, row = np.nonzero(exists)
    if not is_sparse:
        J[world, row] = inputs["efc_J_in"][worlds[world], row, : inputs["nv"]]
        return J
    lengths = inputs["efc_J_rownnz_in"][worlds[world], row]
    owner, entry = np.nonzero(np.arange(inputs["nv"]) < lengths[:, None])
    world = world[owner]
    row = row[owner]
    address = worlds[world], 0, inputs["efc_J_rowadr_in"][worlds[world], row] + entry
    J[world, row, inputs["efc_J_colind_in"][address]] = inputs["efc_J_in"][address]
    return J
