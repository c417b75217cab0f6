"""A batched dense product from a library: CuPy's on a GPU, NumPy's on the host. It is given J dense."""

import functools
import sys
from typing import Any

import numpy as np

from lab import Arguments, Call, Launch, Step
from variants.jtdaj.hessian import add_mass, mass_places
from variants.jtdaj.problem import family
from variants.rigid.constraints import QUADRATIC, dense_J


def dense_product(J: Any, D: Any, state: Any, weighted: Any, H: Any) -> None:
    xp = np if isinstance(J, np.ndarray) else sys.modules["cupy"]
    xp.multiply(J, xp.where(state == QUADRATIC, D, 0)[:, :, None], out=weighted)
    xp.matmul(weighted.transpose(0, 2, 1), J, out=H)


@family.variant(deterministic=True)
def library(a: Arguments) -> list[Step]:
    dense = functools.partial(dense_J, nv=len(a.M_rowadr))
    J = a.layout("dense J, zero past the last row", dense, a.nefc, a.rownnz, a.rowadr, a.colind, a.J)
    return [
        Call(dense_product, [J, a.D, a.state, a.scratch("weighted", J.shape), a.H]),
        Launch(add_mass, a.M.shape, [{}, a.table("M_places", mass_places(a)), a.M, False, a.H]),
    ]
