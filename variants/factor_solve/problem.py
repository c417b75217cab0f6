"""The `factor_solve` problem: solve M x = y for all kinematic trees that have a given number of dofs.

The mass matrix M has one diagonal block per tree. The inputs have the names of the arguments of MuJoCo Warp's kernel:

    M_in          the stored entries of each world's M
    block_dof     each tree's first dof
    block_elemid  for each tree, a flattened square with the index in `M_in` of each entry of its block

The dofs of trees of other sizes must keep their `x`.
"""

import math

import numpy as np
from hypothesis import strategies as st

from lab import Arguments, Batch, Family, Unsupported, UsageError
from variants.input_checks import require_range
from variants.rigid import rollouts
from variants.rigid.replacing import decline_if_set, require_known_launch
from variants.rigid.trees import mass_entries, mass_index_matrix, mass_rows, random_trees
from variants.rigid.world_blocks import require_rows

_KERNEL = "tile_cholesky_factorize_solve_block"
_MAX_SCALAR_DOFS = 6  # MuJoCo Warp's M_BLOCK_SCALAR_MAX.
_MAX_TILED_DOFS = 64  # MuJoCo Warp's M_BLOCK_DENSE_MAX.


def make(rng: np.random.Generator, model: str = "humanoid", worlds: int = 1024) -> Batch:
    """Return M and y = `qfrc_smooth` of the model's rollout states."""
    m = rollouts.load(model)
    if not m.nv:
        raise UsageError(f"The model {model} has no dofs, so there is nothing to solve.")
    states = rollouts.stacked_fields(model, ("M", "qfrc_smooth"))
    entries = mass_entries(m.dof_parentid, m.M_rowadr, m.M_rownnz)
    batch = _batch(rng, states["M"], states["qfrc_smooth"], m.dof_parentid, entries, worlds)
    is_stored = tree_blocks(batch.shared["block_elemid"], batch.shared["block_dof"]) < len(entries)
    size = is_stored.shape[1]
    is_diagonal_or_full = np.isin(is_stored.sum(axis=(1, 2)), [size, size**2]).all()
    if size > _MAX_TILED_DOFS or (size <= _MAX_SCALAR_DOFS and is_diagonal_or_full):
        batch.notes = [f"MuJoCo Warp solves trees of {size} dofs with another kernel than `mjwarp_tiles`."]
    return batch


def _batch(
    rng: np.random.Generator, M: np.ndarray, y: np.ndarray, dof_parentid: np.ndarray, entries: np.ndarray, worlds: int
) -> Batch:
    """Return the inputs for the trees of one size: the size whose trees have most of M's entries."""
    first_dofs = np.flatnonzero(dof_parentid < 0)
    sizes = np.diff(first_dofs, append=len(dof_parentid))
    size = np.bincount(np.repeat(sizes, sizes)[entries[:, 0]]).argmax()
    block_dof = first_dofs[sizes == size].astype(np.int32)
    elemid = mass_index_matrix(entries, len(dof_parentid))
    block_elemid = np.ravel([elemid[first : first + size, first : first + size] for first in block_dof])
    states = {"M_in": M.astype(np.float32), "y": y.astype(np.float32), "x": rng.standard_normal(y.shape, np.float32)}
    return Batch(states, worlds, shared={"block_elemid": block_elemid, "block_dof": block_dof})


def require_supported_launch(a: Arguments) -> None:
    """Decline a captured launch that does anything other than this problem."""
    require_known_launch(a, {_KERNEL: "f5a9464f"})
    decline_if_set(a, _KERNEL, "store_factor", "storing the factor, which the CG solver and noslip need")
    decline_if_set(a, _KERNEL, "enable_sleep", "sleeping trees")
    for launch in a.replaced_launches.values():
        worlds = launch.dim[0]
        require_rows((worlds, a.y.shape[1]), a.x, a.y)
        require_rows((worlds, a.M_in.shape[1]), a.M_in)


def tree_blocks(block_elemid: np.ndarray, block_dof: np.ndarray) -> np.ndarray:
    """Return `block_elemid` with the shape (trees, size, size). A zero of M has the index one past M's last entry."""
    size = math.isqrt(len(block_elemid) // len(block_dof))
    return block_elemid.reshape(len(block_dof), size, size)


def dof_depths(block: np.ndarray, entries: int) -> list[int]:
    """Return each dof's number of ancestors, from one of `tree_blocks`. `entries` is the length of M.

    Skip the case unless M is stored in MuJoCo's order, which the callers rely on.
    """
    rows, columns = np.nonzero(np.tril(block < entries))
    depths = (np.bincount(rows, minlength=len(block)) - 1).tolist()
    path_from_root: list[int] = []
    expected_columns = []
    for dof, depth in enumerate(depths):
        path_from_root = [*path_from_root[:depth], dof]
        expected_columns += path_from_root
    if columns.tolist() != expected_columns or np.any(np.diff(block[rows, columns]) != 1):
        raise Unsupported("M is not stored as the rows of a kinematic tree, depth first.")
    return depths


def _dense_blocks(M_in: np.ndarray, block_elemid: np.ndarray, block_dof: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each tree's dofs, and its block of M in float64, with the shape (worlds, trees, size, size)."""
    blocks = tree_blocks(block_elemid, block_dof)
    M_then_zero = np.pad(M_in.astype(np.float64), [(0, 0), (0, 1)])
    return block_dof[:, None] + np.arange(blocks.shape[1]), M_then_zero[:, blocks]


def reference(x: np.ndarray, y: np.ndarray, **inputs: np.ndarray) -> dict[str, np.ndarray]:
    """Return the expected `x` in float64."""
    dofs, M = _dense_blocks(inputs["M_in"], inputs["block_elemid"], inputs["block_dof"])
    expected = x.astype(np.float64)
    expected[:, dofs] = np.matvec(np.linalg.inv(M), y[:, dofs])
    return {"x": expected}


def allowance(y: np.ndarray, **inputs: np.ndarray) -> dict[str, np.ndarray]:
    """Allow the trees' `x` the error of a Cholesky factorisation in float32, and the other dofs none."""
    dofs, M = _dense_blocks(inputs["M_in"], inputs["block_elemid"], inputs["block_dof"])
    allowed = np.zeros(y.shape)
    allowed[:, dofs] = solution_error(M, y[:, dofs])
    return {"x": allowed}


def solution_error(M: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return how far x in M x = y can move if each M[i, j] is off by four roundings of sqrt(M[i, i] M[j, j]).

    That is how a Cholesky factorisation rounds. So a light finger is checked as closely as its tree's condition allows.
    """
    inverse = np.linalg.inv(M)
    scale = np.sqrt(np.diagonal(M, axis1=-2, axis2=-1))
    sensitivity = np.matvec(np.abs(inverse), scale) * np.vecdot(scale, np.abs(np.matvec(inverse, y)))[..., None]
    return 4 * np.finfo(np.float32).eps * sensitivity


def validate(M_in: np.ndarray, y: np.ndarray, block_elemid: np.ndarray, block_dof: np.ndarray) -> None:
    """Raise ValueError if a block reaches outside M or y."""
    require_range("block_elemid", block_elemid, 0, M_in.shape[1])
    require_range("block_dof", block_dof, 0, y.shape[1] - tree_blocks(block_elemid, block_dof).shape[1])


@st.composite
def examples(draw: st.DrawFn) -> Batch:
    """Generate chains and bushy trees, with masses that are spread over up to four orders of magnitude."""
    trees = random_trees(st.sampled_from([2, 3, 5, 9, 14]), st.sampled_from([[1], [1, 1, 3, 6]]))
    parents = draw(trees)["dof_parentid"]
    worlds = draw(st.integers(1, 9))
    exponent_range = draw(st.sampled_from([0, 2]))
    rng = np.random.default_rng(0)
    nv = len(parents)
    entries = mass_entries(parents, *mass_rows(parents))
    factor = np.zeros((worlds, nv, nv))
    factor[:, *entries.T] = rng.uniform(-0.4, 0.4, (worlds, len(entries)))
    factor = (factor + np.eye(nv)) * 10 ** rng.uniform(-exponent_range, 0, (worlds, 1, nv))
    M = (factor.mT @ factor)[:, *entries.T]
    return _batch(rng, M, rng.standard_normal((worlds, nv)), parents, entries, worlds)


family = Family(
    "factor_solve",
    make=make,
    reference=reference,
    allowance=allowance,
    strategy=examples,
    admit=validate,
    shapes={"M_in": "worlds nM", "y": "worlds nv", "x": "worlds nv", "block_elemid": "elements", "block_dof": "trees"},
    replaces=f"{_KERNEL}.*",
)
