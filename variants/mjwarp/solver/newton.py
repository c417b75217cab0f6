"""MuJoCo Warp's Newton solver in CUDA C++, with one warp per world. newton.cu has the kernel."""

import numpy as np

from lab import Arguments, Family, Launch, Step, Unsupported
from variants.launches import ceil_div, require_sm_80, round_up, specialized_kernel
from variants.mjwarp.solver.allowances import KERNEL, allowance
from variants.mjwarp.solver.problems import entries_of_inertia, start_argument
from variants.rigid.replacing import decline_if_set, require_known_launch

family = Family("newton_solver", replaces=f"{KERNEL}.*", allowance=allowance)

_SOURCE_HASHES = {KERNEL: "d91b0199"}
_MAX_DOFS = 48  # MuJoCo Warp launches other kernels for more.
_MIN_BLOCKS = {16: 20, 32: 16, 40: 12, _MAX_DOFS: 8}  # By the most dofs.
_CACHED_CHUNKS = 2


def _inertia_offsets(a: Arguments) -> np.ndarray:
    """Return the table that the kernel's `MatrixOffsets` reads."""
    zero = a.M_in.shape[1]
    rows, columns, addresses = entries_of_inertia(a.M_mulm_rowadr.host, a.M_mulm_entry.host)
    dense = np.full((64, a.nv), zero)
    dense[rows, columns] = addresses
    by_lane = np.hstack([dense[:32], dense[32:, 32:]])
    padded = np.pad(by_lane, [(0, 0), (0, -by_lane.shape[1] % 8)])
    return (4 * padded).reshape(32, -1, 8).transpose(1, 0, 2).astype(np.uint16, order="C")


def _require_usual_shapes(a: Arguments, is_sparse: bool) -> None:
    """Decline a launch unless its arrays have the shapes that `make_data` gives them."""
    by_dof = ["qacc_warmstart_in", "qfrc_smooth_in", "qacc_smooth_in", "qacc_out", "qfrc_constraint_out", "efc_Ma_out"]
    by_row = ["efc_aref_in", "efc_frictionloss_in", "efc_force_out"]
    widths = dict.fromkeys(by_dof, a.nv) | dict.fromkeys(by_row, a.njmax_in) | {"efc_state_out": a.efc_D_in.shape[1]}
    if is_sparse:
        widths |= {"efc_J_rownnz_in": a.njmax_in, "efc_J_rowadr_in": a.njmax_in}
        widths["efc_J_colind_in"] = a.efc_J_in.shape[-1]
    else:
        widths["efc_J_in"] = round_up(a.nv, 4)
    for name, width in widths.items():
        if (actual := getattr(a, name).shape[-1]) != width:
            raise Unsupported(f"The argument '{name}' has {actual} columns instead of {width}.")


def _min_blocks(dofs: int) -> int:
    """Return how many blocks an SM must hold. That leaves a thread enough registers for its rows of M and H."""
    return next(blocks for most_dofs, blocks in _MIN_BLOCKS.items() if dofs <= most_dofs)


@family.variant(deterministic=True)
def warp_newton(a: Arguments) -> list[Step]:
    """Launch one warp per world."""
    require_known_launch(a, _SOURCE_HASHES)
    require_sm_80(a)
    decline_if_set(a, KERNEL, "ELLIPTIC", "elliptic cones")
    launch = a.replaced_launches[KERNEL]
    constants = launch.constants
    if not 0 < a.nv <= _MAX_DOFS:
        raise Unsupported(f"The model has {a.nv} dofs, and must have from 1 to {_MAX_DOFS}.")
    if a.opt_iterations < 1:
        raise Unsupported(f"The limit of iterations is {a.opt_iterations}, and must be at least 1.")
    _require_usual_shapes(a, constants["IS_SPARSE"])

    kernel = specialized_kernel(
        __file__,
        "newton_solve",
        DOFS=a.nv,
        NJMAX=a.njmax_in,
        M_ENTRIES=a.M_in.shape[1],
        IS_SPARSE=int(constants["IS_SPARSE"]),
        J_ENTRIES=a.efc_J_in.shape[1] * a.efc_J_in.shape[2],
        PADDED_ROWS=a.efc_D_in.shape[1],
        CACHED_CHUNKS=min(_CACHED_CHUNKS, ceil_div(a.njmax_in, 32)),
        MIN_BLOCKS=_min_blocks(a.nv),
    )
    limits = [a.opt_iterations, constants["LS_ITERATIONS"], constants["warn_overflow"]]
    tolerances = [a.opt_tolerance, a.opt_tolerance.size, a.opt_ls_tolerance, a.opt_ls_tolerance.size]
    starts = [getattr(a, start_argument(constants)), a.qacc_smooth_in if constants["RUN_QACC_SMOOTH"] else None]
    structure = [a.efc_J_colind_in, a.efc_J_rowadr_in, a.efc_J_rownnz_in] if constants["IS_SPARSE"] else [None] * 3
    problem = [a.ne_in, a.nf_in, a.nefc_in, a.M_in, a.qfrc_smooth_in, a.efc_J_in, *structure]
    rows = [a.efc_D_in, a.efc_aref_in, a.efc_frictionloss_in]
    outputs = [a.solver_niter_out, a.qacc_out, a.qfrc_constraint_out, a.efc_force_out, a.efc_state_out, a.efc_Ma_out]
    offsets = a.table("inertia_offsets", _inertia_offsets(a), np.uint16)
    args = [offsets, *limits, *tolerances, *starts, *problem, *rows, *outputs, a.overflow_out]
    return [Launch(kernel, launch.dim[0], args, tiled=True, block_dim=32)]
