"""M x = y, for the kinematic trees of one size. The inputs are the arguments of MuJoCo Warp's kernel, by its names."""

import math

import numpy as np
from hypothesis import strategies as st

from lab import Batch, Family, Unsupported, UsageError
from variants.admission import within
from variants.rigid import rollouts
from variants.rigid.forests import forests
from variants.rigid.mass import mass_entries, mass_rows

_MOST_SCALAR_DOFS, _MOST_TILED_DOFS = 6, 64  # The peer's M_BLOCK_SCALAR_MAX and M_BLOCK_DENSE_MAX.


def make(rng: np.random.Generator, model: str = "humanoid", worlds: int = 1024) -> Batch:
    m = rollouts.load(model)
    if not m.nv:
        raise UsageError(f"The model {model} has no dofs, so there is nothing to solve.")
    M, y = zip(*((data.M.copy(), data.qfrc_smooth.copy()) for data in rollouts.states(model)), strict=True)
    entries = mass_entries(m.dof_parentid, m.M_rowadr, m.M_rownnz)
    batch = _batch(rng, np.array(M), np.array(y), m.dof_parentid, entries, worlds)
    is_stored = squares(batch.shared["block_elemid"], batch.shared["block_dof"]) < len(entries)
    size = is_stored.shape[1]
    is_diagonal_or_full = np.isin(is_stored.sum(axis=(1, 2)), [size, size**2]).all()
    if size > _MOST_TILED_DOFS or (size <= _MOST_SCALAR_DOFS and is_diagonal_or_full):
        batch.notes = [f"MuJoCo Warp solves trees of {size} dofs with another kernel than `mjwarp_tiles`."]
    return batch


def _batch(
    rng: np.random.Generator, M: np.ndarray, y: np.ndarray, parents: np.ndarray, entries: np.ndarray, worlds: int
) -> Batch:
    """Takes the trees of the size that has most entries. The dofs of others must keep their `x`."""
    starts = np.flatnonzero(parents < 0)
    sizes = np.diff(starts, append=len(parents))
    size = np.bincount(np.repeat(sizes, sizes)[entries[:, 0]]).argmax()
    places = np.full((len(parents), len(parents)), len(entries), np.int32)
    places[entries[:, 0], entries[:, 1]] = places[entries[:, 1], entries[:, 0]] = np.arange(len(entries))
    starts = starts[sizes == size].astype(np.int32)
    elemid = np.ravel([places[start : start + size, start : start + size] for start in starts])
    states = {"M_in": M.astype(np.float32), "y": y.astype(np.float32), "x": rng.standard_normal(y.shape, np.float32)}
    return Batch(states, worlds, shared={"block_elemid": elemid, "block_dof": starts})


def squares(block_elemid: np.ndarray, block_dof: np.ndarray) -> np.ndarray:
    """For each tree, the place in M of each entry of its square. One that M lacks has a place past its end."""
    size = math.isqrt(len(block_elemid) // len(block_dof))
    return block_elemid.reshape(len(block_dof), size, size)


def depths_of(square: np.ndarray, entries: int) -> list[int]:
    """Each dof's number of ancestors, for the variants that count on MuJoCo's order of M."""
    rows, columns = np.nonzero(np.tril(square < entries))
    depths, path, expected = (np.bincount(rows, minlength=len(square)) - 1).tolist(), list[int](), []
    for dof, depth in enumerate(depths):
        path = [*path[:depth], dof]
        expected += path
    if columns.tolist() != expected or np.any(np.diff(square[rows, columns]) != 1):
        raise Unsupported("M is not stored as the rows of a kinematic tree, depth first.")
    return depths


def _solved(M_in: np.ndarray, y: np.ndarray, **tables: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The trees' dofs, their solution, and how far it moves if M is rounded as a Cholesky factor rounds it."""
    places = squares(tables["block_elemid"], tables["block_dof"])
    dofs = tables["block_dof"][:, None] + np.arange(places.shape[1])
    M = np.pad(M_in.astype(np.float64), [(0, 0), (0, 1)])[:, places]
    inverse, scale = np.linalg.inv(M), np.sqrt(np.einsum("...ii->...i", M))
    x = np.einsum("...ij,...j", inverse, y[:, dofs])
    return dofs, x, np.einsum("...ij,...j", np.abs(inverse), scale) * (scale * np.abs(x)).sum(axis=2, keepdims=True)


def reference(x: np.ndarray, **given: np.ndarray) -> dict[str, np.ndarray]:
    whole = x.astype(np.float64)
    dofs, solution, _ = _solved(**given)
    whole[:, dofs] = solution
    return {"x": whole}


def allowance(x: np.ndarray, **given: np.ndarray) -> dict[str, np.ndarray]:
    """A few roundings of each entry of M. So a light finger is judged as closely as its tree's condition allows."""
    whole = np.zeros(x.shape)
    dofs, _, movement = _solved(**given)
    whole[:, dofs] = 4 * np.finfo(np.float32).eps * movement
    return {"x": whole}


def admit(M_in: np.ndarray, y: np.ndarray, block_elemid: np.ndarray, block_dof: np.ndarray) -> None:
    within("block_elemid", block_elemid, 0, M_in.shape[1])
    within("block_dof", block_dof, 0, y.shape[1] - squares(block_elemid, block_dof).shape[1])


@st.composite
def examples(draw: st.DrawFn) -> Batch:
    """Chains and bushes, with masses that are spread over up to four decades."""
    tables = draw(forests(st.sampled_from([2, 3, 5, 9, 14]), st.sampled_from([[1], [1, 1, 3, 6]])))
    worlds, decades, rng = draw(st.integers(1, 9)), draw(st.sampled_from([0, 2])), np.random.default_rng(0)
    parents = tables["dof_parentid"]
    entries, nv = mass_entries(parents, *mass_rows(parents)), len(parents)
    factor = np.zeros((worlds, nv, nv))
    factor[:, entries[:, 0], entries[:, 1]] = rng.uniform(-0.4, 0.4, (worlds, len(entries)))
    factor = (factor + np.eye(nv)) * 10 ** rng.uniform(-decades, 0, (worlds, 1, nv))
    M = (factor.mT @ factor)[:, entries[:, 0], entries[:, 1]]
    return _batch(rng, M, rng.standard_normal((worlds, nv)), parents, entries, worlds)


family = Family(
    "factor_solve",
    make=make,
    reference=reference,
    allowance=allowance,
    strategy=examples,
    admit=admit,
    shapes={"M_in": "worlds nM", "y": "worlds nv", "x": "worlds nv", "block_elemid": "places", "block_dof": "trees"},
    replaces="tile_cholesky_factorize_solve_block",
)
