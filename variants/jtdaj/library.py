"""A batched dense product from a library: CuPy's on a GPU, NumPy's on the host. It is given J dense."""

import functools
from typing import Any

import numpy as np

from lab import Arguments, Call, Launch, Step, Unsupported
from variants.jtdaj.hessian import add_mass, mass_places
from variants.jtdaj.problem import family
from variants.rigid.constraints import QUADRATIC, dense_J


@functools.cache
def _cupy() -> Any:
    """CuPy's wheels do not bring cuBLAS or the headers for its own kernels."""
    import cupy

    try:
        cupy.ones((2, 2, 2), np.float32) @ cupy.arange(2, dtype=np.float32)
    except (ImportError, RuntimeError) as error:
        raise Unsupported(f"CuPy cannot multiply matrices here ({error}). Install a CUDA toolkit for it.") from error
    return cupy


def dense_product(J: Any, D: Any, state: Any, weighted: Any, H: Any) -> None:
    """`weighted` is Jᵀ D. On a GPU it is contiguous, or CuPy would copy it."""
    xp = np if isinstance(J, np.ndarray) else _cupy()
    xp.multiply(J, xp.where(state == QUADRATIC, D, 0)[:, :, None], out=weighted.transpose(0, 2, 1))
    xp.matmul(weighted, J, out=H)


@family.variant(deterministic=True)
def library(a: Arguments) -> list[Step]:
    dense = functools.partial(dense_J, nv=len(a.M_rowadr))
    J = a.layout("dense J, zero past the last row", dense, a.nefc, a.rownnz, a.rowadr, a.colind, a.J)
    worlds, njmax, nv = J.shape
    on_host = a.target.on_host  # NumPy hands a transposed operand to BLAS as it is.
    weighted = a.scratch("weighted", J.shape if on_host else (worlds, nv, njmax))
    return [
        Call(dense_product, [J, a.D, a.state, weighted.transpose(0, 2, 1) if on_host else weighted, a.H]),
        Launch(add_mass, a.M.shape, [{}, a.table("M_places", mass_places(a)), a.M, False, a.H]),
    ]
