"""`fused` in CUDA C++, compiled for the model's sizes."""

from pathlib import Path

import numpy as np

from lab import Arguments, Launch, Step, Unsupported
from variants.rigid.blocks import MOST_SHARED_WORDS, WORLDS_PER_BLOCK, sized_kernel
from variants.rigid.rows import MOST_DENSE_DOFS, padded_dense_J
from variants.solver_init.fused import fused_steps
from variants.solver_init.problem import family
from variants.solver_init.stages import Init, init_of

_FIELDS = (
    *("done", "nefc", "rownnz", "rowadr", "colind", "J", "D", "ne", "nf", "aref", "frictionloss", "M"),
    *("qacc_warmstart", "qacc_smooth", "qfrc_smooth", "qacc", "Ma", "Jaref", "state", "force", "qfrc_constraint"),
    *("cost", "grad", "warmstart"),
)
_MOST_BYTES = 64 * 1024  # Offsets have 16 bits.
_WINDOW = 256  # Entries of J in shared memory at once: some 25 rows of contacts, in 2 KiB.


def _terms(init: Init, entries: int) -> np.ndarray:
    """The kernel's `terms`: those of each row of M in fours, filled up with the zero that follows M's entries."""
    count, at, column = (init.given[f"mass_{name}"].host for name in ("count", "at", "column"))
    terms = np.where(np.arange(len(at))[:, None] < count, at, entries) << 18 | column << 2
    terms = np.pad(terms, ((0, -len(terms) % 4), (0, 0)), constant_values=entries << 18)
    return terms.reshape(-1, 4, len(count)).transpose(0, 2, 1)


def fused_warp_steps(a: Arguments, init: Init, dense: bool = False) -> list[Step]:
    if a.target.on_host:
        raise Unsupported("CUDA C++ does not run on the host. Use --device ptx, or a GPU.")
    nv, entries, fields = len(a.M_rowadr), a.M.shape[1], init.rows | init.given | init.found
    pitch, window = -(-nv // 4) * 4, max(_WINDOW, nv)
    words = pitch + max(entries + 1, 0 if dense else 4 * nv + 2 * window)
    size = -(-words // 4) * 16
    if init.world_last or not nv or size > _MOST_BYTES:
        a.note("with the world index last, or too large a model, the plan is that of `fused`")
        return fused_steps(a, init)
    if dense:
        fields |= {"J": padded_dense_J(a), "rownnz": None, "rowadr": None, "colind": None}
    terms, worlds = _terms(init, entries), min(WORLDS_PER_BLOCK, 4 * MOST_SHARED_WORDS // size)
    sizes = {"NV": nv, "PITCH": pitch, "NM": entries, "WINDOW": window, "TERM_QUADS": len(terms), "STAGE_BYTES": size}
    constants = sizes | {"WORLDS": worlds, "DENSE": int(dense)}
    args = [a.table("terms", terms, np.int32), *map(fields.get, _FIELDS), len(a.nefc), a.D.shape[1], a.J.shape[1]]
    kernel = sized_kernel(Path(__file__).with_suffix(".cu"), "init_by_warp", constants)
    blocks = -(-len(a.nefc) // worlds)
    return [Launch(kernel, blocks, args, tiled=True, block_dim=32 * worlds, shared_bytes=worlds * size)]


@family.variant(deterministic=True)
def fused_warp(a: Arguments) -> list[Step]:
    return fused_warp_steps(a, init_of(a))


@family.variant(deterministic=True)
def fused_warp_dense(a: Arguments) -> list[Step]:
    """With J dense wherever MuJoCo Warp has it so."""
    dense = len(a.M_rowadr) <= MOST_DENSE_DOFS
    if not dense:
        a.note(f"past {MOST_DENSE_DOFS} dofs J is sparse, and the plan is that of `fused_warp`")
    return fused_warp_steps(a, init_of(a), dense)
