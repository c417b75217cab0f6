"""Constraint rows and the mass matrix as padded float32 arrays, from MuJoCo or drawn by Hypothesis."""

import functools
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np
from hypothesis import strategies as st

from variants.rigid import rollouts
from variants.rigid.forests import forests

Arrays = dict[str, np.ndarray]
SATISFIED, QUADRATIC, LINEAR_NEGATIVE, LINEAR_POSITIVE = range(4)

PATTERN = {
    **dict.fromkeys(("nefc", "ngroup"), "worlds"),
    **dict.fromkeys(("rownnz", "rowadr", "D", "group_start"), "worlds njmax"),
    **dict.fromkeys(("colind", "J"), "worlds nnz"),
    "M": "worlds nM",
    **dict.fromkeys(("M_rowadr", "M_rownnz"), "nv"),
    "M_colind": "nM",
}
"""The shapes that every family of constraint rows has. A group is the adjacent rows of one constraint."""

SOLVER_PATTERN = PATTERN | {
    **dict.fromkeys(("ne", "nf"), "worlds"),
    **dict.fromkeys(("aref", "frictionloss"), "worlds njmax"),
    **dict.fromkeys(("qacc_warmstart", "qacc_smooth", "qfrc_smooth"), "worlds nv"),
}
OPTIONAL = {"ngroup": "worlds ?", "group_start": "worlds njmax ?"}
MASS_TABLES = ("M_rowadr", "M_rownnz", "M_colind")


def is_elliptic(name: str) -> bool:
    return bool(rollouts.load(name).opt.cone == mujoco.mjtCone.mjCONE_ELLIPTIC)


def solving_model(name: str, pyramidal: bool) -> mujoco.MjModel:
    """The model as the plain convex problem, solved far past what float32 can show."""
    options = {"solver": mujoco.mjtSolver.mjSOL_NEWTON, "iterations": 200, "ls_iterations": 100, "tolerance": 1e-15}
    model = rollouts.variation(name, **options, noslip_iterations=0, integrator=mujoco.mjtIntegrator.mjINT_EULER)
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ISLAND
    model.opt.cone = mujoco.mjtCone.mjCONE_PYRAMIDAL if pyramidal else model.opt.cone
    return model


@functools.lru_cache(maxsize=8)
def from_model(name: str, pyramidal: bool) -> Arrays:
    """Besides the inputs, MuJoCo's converged `qacc`, the `state` of each row there, and its `type` and `id`."""
    model = solving_model(name, pyramidal)
    worlds = [_world(model, data) for data in rollouts.states(name, model)]
    # MuJoCo Warp's benchmarks give small models 64 rows and others 192, so most slots are empty.
    capacity = max(64 if model.nv <= 32 else 192, -(-max(len(world["D"]) for world in worlds) // 64) * 64)
    return stacked(worlds, capacity) | {table: getattr(model, table).astype(np.int32) for table in MASS_TABLES}


def _world(model: mujoco.MjModel, data: mujoco.MjData) -> dict[str, Any]:
    residual = np.zeros(data.nefc)
    mujoco.mj_mulJacVec(model, data, residual, data.qacc)
    mujoco.mj_constraintUpdate(model, data, residual - data.efc_aref, None)
    spans = [slice(start, start + count) for start, count in zip(data.efc_J_rowadr, data.efc_J_rownnz, strict=True)]
    rows = {name: getattr(data, f"efc_{name}").copy() for name in ("D", "aref", "frictionloss", "state", "type", "id")}
    whole = {
        name: np.copy(getattr(data, name))
        for name in ("ne", "nf", "M", "qacc", "qacc_warmstart", "qacc_smooth", "qfrc_smooth")
    }
    constraints = list(zip(data.efc_type, data.efc_id, strict=True))
    return rows | whole | _sparse([data.efc_J_colind[s] for s in spans], [data.efc_J[s] for s in spans], constraints)


def _sparse(
    columns: Sequence[np.ndarray], values: Sequence[np.ndarray], constraints: Sequence[object]
) -> dict[str, Any]:
    counts = np.array([len(row) for row in columns], int)
    labels = [(constraint, row.tolist()) for constraint, row in zip(constraints, columns, strict=True)]
    starts = np.array([row for row, label in enumerate(labels) if row == 0 or label != labels[row - 1]], int)
    return {
        "nefc": len(columns),
        "rownnz": counts,
        "rowadr": np.cumsum(counts) - counts,
        "colind": np.concatenate([*columns, np.zeros(0, int)]),
        "J": np.concatenate([*values, np.zeros(0)]),
        "ngroup": len(starts),
        "group_start": starts,
    }


def stacked(worlds: Sequence[dict[str, Any]], capacity: int) -> Arrays:
    entries = max(-(-max(len(world["J"]) for world in worlds) // 8) * 8, 8)
    arrays = {}
    for name in worlds[0]:
        last = (SOLVER_PATTERN | dict.fromkeys(("state", "type", "id"), "njmax")).get(name, "").rpartition(" ")[2]
        size = {"njmax": capacity, "nnz": entries}.get(last)
        array = np.array([np.pad(w[name], (0, size - len(w[name]))) if size else w[name] for w in worlds])
        arrays[name] = array if name == "qacc" else array.astype(np.float32 if array.dtype.kind == "f" else np.int32)
    return arrays


def dense_J(
    nefc: np.ndarray, rownnz: np.ndarray, rowadr: np.ndarray, colind: np.ndarray, J: np.ndarray, nv: int
) -> np.ndarray:
    counts = np.where(np.arange(rownnz.shape[1]) < nefc[:, None], rownnz, 0)
    world, row, k = np.nonzero(np.arange(counts.max(initial=0)) < counts[..., None])
    dense = np.zeros((*rownnz.shape, nv), J.dtype)
    dense[world, row, colind[world, rowadr[world, row] + k]] = J[world, rowadr[world, row] + k]
    return dense


def mass_entries(M_rowadr: np.ndarray, M_rownnz: np.ndarray, M_colind: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The row and column of each stored entry of M, which is its lower triangle."""
    return np.repeat(np.arange(len(M_rowadr), dtype=np.int32), M_rownnz), M_colind


def dense_problem(arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """M and J in float64, with J cut to the rows that some world has."""
    nv = len(arrays["M_rowadr"])
    rows, columns = mass_entries(*(arrays[table] for table in MASS_TABLES))
    M = np.zeros((len(arrays["M"]), nv, nv))
    M[:, rows, columns] = M[:, columns, rows] = arrays["M"]
    J = dense_J(arrays["nefc"], arrays["rownnz"], arrays["rowadr"], arrays["colind"], arrays["J"], nv)
    return M, J[:, : arrays["nefc"].max()].astype(np.float64)


@st.composite
def drawn(draw: st.DrawFn) -> Arrays:
    """Some worlds with no rows, one row or all slots full, with stored zeros, and garbage in the unused slots."""
    nv = draw(st.sampled_from([1, 2, 3, 6, 9, 32, 33, 40]))
    parents = draw(forests(st.just(nv + 1), st.just([1])))["dof_parentid"]
    capacity, zeros = draw(st.sampled_from([1, 4, 16, 40, 70])), draw(st.sampled_from([0.0, 0.3]))
    counts = draw(st.lists(st.one_of(st.just(0), st.just(capacity), st.integers(0, capacity)), min_size=1, max_size=3))
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    ancestors = np.eye(nv, dtype=bool)
    for dof, parent in enumerate(parents):
        ancestors[dof] |= ancestors[parent] & (parent >= 0)
    arrays = stacked([_random_world(rng, ancestors, count, zeros) for count in counts], capacity)
    unused = np.arange(capacity) >= arrays["nefc"][:, None]
    for name, garbage in {"D": 1e6, "aref": 1e6, "state": QUADRATIC, "rownnz": 1}.items():
        arrays[name][unused] = garbage
    lengths = ancestors.sum(axis=1)
    tables = np.cumsum(lengths) - lengths, lengths, np.nonzero(ancestors)[1]
    return arrays | {name: table.astype(np.int32) for name, table in zip(MASS_TABLES, tables, strict=True)}


def _random_world(rng: np.random.Generator, ancestors: np.ndarray, nefc: int, zeros: float) -> dict[str, Any]:
    nv = len(ancestors)
    factor = ancestors * rng.uniform(-1, 1, (nv, nv)) / nv + np.eye(nv)
    M = factor.T @ factor + 0.1 * np.eye(nv)  # A product in this order keeps the tree's pattern.
    constraints = np.repeat(np.arange(nefc), rng.choice([1, 1, 3, 4, 6], nefc))[:nefc]
    patterns = [
        np.sort(rng.choice(nv, rng.choice([1, int(rng.integers(0, nv + 1))]), replace=False)) for _ in range(nefc)
    ]
    columns = [patterns[constraint] for constraint in constraints]
    values = [rng.standard_normal(len(row)) * (rng.random(len(row)) >= zeros) for row in columns]
    ne, nf = np.diff([0, *np.sort(rng.integers(0, nefc // 2 + 2, 2).clip(0, nefc))])
    smooth = rng.standard_normal(nv)
    return _sparse(columns, values, list(constraints)) | {
        "D": 10 ** rng.uniform(-1, 1.5, nefc),
        "aref": 3 * rng.standard_normal(nefc),
        "frictionloss": rng.uniform(0, 5, nefc),
        "state": rng.choice([0, 1, 1, 1, 2, 3, 4], nefc),
        "ne": ne,
        "nf": nf,
        "M": M[ancestors],
        "qacc_warmstart": rng.standard_normal(nv),
        "qacc_smooth": smooth,
        "qfrc_smooth": M @ smooth,
    }
