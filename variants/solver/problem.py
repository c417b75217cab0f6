"""The acceleration that minimises the cost of `solver_init`. For a model, the answer is MuJoCo's own."""

import numpy as np

from lab import Batch, Family
from variants.rigid import constraints
from variants.rigid.admission import admit_rows
from variants.rigid.constraints import OPTIONAL, QUADRATIC, SOLVER_PATTERN, Arrays
from variants.solver_init.problem import batch_of, row_law


def make(rng: np.random.Generator, model: str = "humanoid", worlds: int = 1024) -> Batch:
    arrays = constraints.from_model(model, True)
    batch = batch_of(arrays, worlds, model, warmstart=True)
    batch.answers = {"qacc": arrays["qacc"]}
    return batch


def reference(**arrays: np.ndarray) -> Arrays:
    """For inputs that MuJoCo did not make: Newton's method in float64, with steps found by bisection."""
    M, J = constraints.dense_problem(arrays)
    D, aref, qacc = (
        arrays["D"][:, : J.shape[1]],
        arrays["aref"][:, : J.shape[1]],
        arrays["qacc_smooth"].astype(np.float64),
    )
    for _ in range(100):
        x, inertial = np.matvec(J, qacc) - aref, np.matvec(M, qacc) - arrays["qfrc_smooth"]
        state, force, _costs = row_law(x, arrays)
        H = M + (J.mT * np.where(state == QUADRATIC, D, 0)[:, None]) @ J
        search = np.linalg.solve(H, (np.vecmat(force, J) - inertial)[..., None])[..., 0]
        if np.all(np.abs(search) <= 1e-9 * np.abs(qacc).max(axis=1, keepdims=True, initial=0)):
            break
        along, curvature = np.matvec(J, search), np.vecdot(search, np.matvec(M, search))
        low, width = np.zeros(len(qacc)), 1.0
        for _ in range(14):
            step = low + width
            slope = (
                np.vecdot(search, inertial)
                + step * curvature
                - np.vecdot(along, row_law(x + step[:, None] * along, arrays)[1])
            )
            low, width = np.where(slope <= 1e-9 * curvature, step, low), width / 2
        qacc = qacc + (low + 2 * width * (low < 1))[:, None] * search
    return {"qacc": qacc}


def allowance(qacc: np.ndarray, qacc_smooth: np.ndarray) -> Arrays:
    """Each world is judged on its own scale."""
    return {"qacc": 1e-4 * np.maximum(np.abs(qacc), np.abs(qacc_smooth)).max(axis=1, keepdims=True, initial=0)}


family = Family(
    "solver",
    make=make,
    reference=reference,
    allowance=allowance,
    strategy=constraints.drawn().map(lambda arrays: batch_of(arrays, np.arange(len(arrays["nefc"])), warmstart=True)),
    admit=admit_rows,
    shapes=SOLVER_PATTERN | OPTIONAL,
)
