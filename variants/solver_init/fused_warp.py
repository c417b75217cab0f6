"""`fused` in CUDA C++, compiled for the model's sizes."""

from pathlib import Path

import numpy as np

from lab import Arguments, CudaKernel, Launch, Step, Unsupported
from variants.solver_init.fused import fused_steps
from variants.solver_init.problem import family
from variants.solver_init.stages import Init, init_of

_FIELDS = (
    *("done", "nefc", "rownnz", "rowadr", "colind", "J", "D", "ne", "nf", "aref", "frictionloss", "M"),
    *("qacc_warmstart", "qacc_smooth", "qfrc_smooth", "qacc", "Ma", "Jaref", "state", "force", "qfrc_constraint"),
    *("cost", "grad", "warmstart"),
)
_MOST_BYTES = 64 * 1024  # Offsets have 16 bits.


def fused_warp_steps(a: Arguments, init: Init) -> list[Step]:
    if a.target.on_host:
        raise Unsupported("CUDA C++ does not run on the host. Use --device ptx, or a GPU.")
    nv, entries, fields = len(a.M_rowadr), a.M.shape[1], init.rows | init.given | init.found
    size = -(-(128 + 148 * nv + 4 * (entries + 1)) // 16) * 16
    if init.world_last or not nv or size > _MOST_BYTES:
        a.note("with the world index last, or too large a model, the plan is that of `fused`")
        return fused_steps(a, init)
    count, at, column = (fields[f"mass_{name}"].host for name in ("count", "at", "column"))
    terms = np.where(np.arange(len(at))[:, None] < count, at, entries) << 18 | column << 2
    constants = {"NV": nv, "NM": entries, "TERMS": len(terms), "STAGE_BYTES": size}
    options = [f"-D{name}={value}" for name, value in constants.items()]
    args = [a.table("terms", terms, np.int32), *map(fields.get, _FIELDS), a.D.shape[1], a.J.shape[1]]
    kernel = CudaKernel(Path(__file__).with_suffix(".cu"), "init_by_warp", options=options)
    return [Launch(kernel, len(a.nefc), args, tiled=True, block_dim=32, shared_bytes=size)]


@family.variant(deterministic=True)
def fused_warp(a: Arguments) -> list[Step]:
    return fused_warp_steps(a, init_of(a))
