"""The starting point of the island solver in CUDA C++: the rows' forces and states, and each group's Hessian.

MuJoCo Warp reads J once for the rows and once for the Hessian, in launches that each serve every kind of group.
Here one kernel does all of that for the groups with dense rows, and another for the rest. start.cu has both.
"""

from typing import Any

import numpy as np

from lab import Arguments, Family, Launch, Step, Unsupported
from variants.launches import ceil_div, require_cuda, specialized_kernel
from variants.rigid.replacing import require_known_launch

_SOURCE_HASHES = {
    "init_rows": "f40b5daa",
    "rows": "de0cfda9",  # It is launched only for elliptic cones.
    "pool_seed": "c3c6bede",
    "JTDACJ_sparse": "05107f22",
    "dense_rows_h": "2b50d70d",
}
_TILE = 32
_DENSE_WARPS = 2
_SPARSE_THREADS = 256  # It has a thread for each dof. MuJoCo Warp solves islands only up to this many dofs.


def _hessian_allowance(
    init_rows: dict[str, Any], pool_seed: dict[str, Any], original_outputs: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return how far each entry of H may be from MuJoCo Warp's, when its terms are summed in another order.

    The magnitudes of an entry's terms add up to at most sqrt(H[i, i] H[j, j]), and it has one for each row and for M.
    Nothing reads the lower triangle, where MuJoCo Warp leaves partial sums. Tiles of no group must stay as they are.
    """
    pool = original_outputs["dense_rows_h.H_out"]
    tiles = pool.reshape(len(pool), -1, _TILE, _TILE)
    allowance = np.zeros_like(tiles)
    rounding = (init_rows["nefc_in"] + 3).astype(np.float32) * np.finfo(np.float32).eps
    is_lower = np.tri(_TILE, k=-1, dtype=bool)
    for across in range(pool_seed["ntile_in"].max()):
        groups = np.nonzero(pool_seed["ntile_in"] > across)
        world = groups[0]
        first_tile = pool_seed["tilebase_in"][groups]
        tiles_per_side = pool_seed["ntile_in"][groups]
        dofs = pool_seed["island_nv_in"][groups]
        roots = []
        for down in range(across + 1):
            diagonal = tiles.diagonal(axis1=2, axis2=3)[world, first_tile + down * (tiles_per_side + 1)]
            is_dof = down * _TILE + np.arange(_TILE) < dofs[:, None]  # The padding must be exact.
            roots.append(np.sqrt(np.abs(np.where(is_dof, diagonal, 0))))
        for down in range(across + 1):
            with np.errstate(invalid="ignore", over="ignore"):
                bound = (rounding[world, None] * roots[down])[:, :, None] * roots[across][:, None, :]
            # A group whose diagonal is not finite has diverged, and has no usable Hessian.
            bound[np.isnan(bound) | (is_lower & (down == across))] = np.inf
            allowance[world, first_tile + down * tiles_per_side + across] = bound
    return {"dense_rows_h.H_out": allowance.reshape(pool.shape)}


family = Family(
    "island_start", replaces=tuple(f"{kernel}.*" for kernel in _SOURCE_HASHES), allowance=_hessian_allowance
)


def _struct(arguments: dict[str, Any], names: str) -> np.ndarray:
    """Return a C++ struct with a pointer to each of a kernel's arrays that is among `names`, in that order."""
    dtype = np.dtype([(name, object) for name in names.split()], align=True)
    return np.array(tuple(arguments[name] for name in names.split()), dtype)


@family.variant
def island_start(a: Arguments) -> list[Step]:
    """Launch one block per world for the sparse groups, and one warp for each dense group."""
    require_cuda(a)
    require_known_launch(a, _SOURCE_HASHES)
    is_elliptic = not a.replaced_launches["init_rows"].constants["EVALUATE"]
    if a.replaced_launches.keys() != _SOURCE_HASHES.keys() - (set() if is_elliptic else {"rows"}):
        raise Unsupported("The launches are not those with which MuJoCo Warp starts its island solver.")
    init = a.init_rows
    seed = a.pool_seed
    worlds, nv = init["dof2row_in"].shape
    if nv > _SPARSE_THREADS:
        raise Unsupported(f"It takes up to {_SPARSE_THREADS} dofs, and this model has {nv}.")

    width = a.replaced_launches["dense_rows_h"].constants["W"]
    warps_per_world = min(seed["ntree"], ceil_div(nv, width))
    macros = {
        "DENSE_WARPS": _DENSE_WARPS,
        "SPARSE_THREADS": _SPARSE_THREADS,
        "WARPS_PER_WORLD": warps_per_world,
        "WIDTH": width,
        "ELLIPTIC": int(is_elliptic),
        "IMPRATIOS": len(init["opt_impratio_invsqrt"]),
        "ADDRESSES": init["contact_efc_address_in"].shape[1],
        "GROUPS": seed["ntree"],
        "DOFS": nv,
        "PADDED_DOFS": init["iqacc_in"].shape[1],
        "NJMAX": init["efc_aref_in"].shape[1],
        "PADDED_NJMAX": init["efc_D_in"].shape[1],
        "NONZEROS": init["efc_J_in"].shape[2],
        "ENTRIES": seed["M_in"].shape[1],
        "TILES": seed["H_out"].shape[1] // _TILE,
    }
    groups = _struct(seed, "group_dense_in island_nv_in ntile_in tilebase_in vbase_in")
    rows = _struct(
        init,
        "efc_type_in efc_id_in efc_D_in efc_aref_in efc_frictionloss_in "
        "row_jaref_out efc_force_out efc_state_out row_quad_out",
    )
    cones = _struct(init, "opt_impratio_invsqrt contact_friction_in contact_dim_in contact_efc_address_in")
    sparse_j = _struct(
        a.JTDACJ_sparse,
        "efc_J_rownnz_in efc_J_rowadr_in efc_J_colind_in efc_J_in "
        "efc_jtdaj_nblock_in efc_jtdaj_adr_in efc_jtdaj_nrow_in",
    )
    shared = [groups, rows, cones, init["iqacc_in"], seed["M_in"], seed["H_out"]]
    sparse_args = [sparse_j, init["nefc_in"], init["efc_island_in"], init["dof2row_in"]]
    sparse_args += [seed["M_hinit_i"], seed["M_colind"]]
    dense_args = [worlds, seed["row2dof_in"], init["efc_J_in"]]
    dense_args += [seed["M_rowadr"], seed["M_rownnz"], seed["M_colind"]]
    return [
        Launch(
            specialized_kernel(__file__, "sparse_groups", **macros),
            worlds,
            [*shared, *sparse_args],
            tiled=True,
            block_dim=_SPARSE_THREADS,
        ),
        Launch(
            specialized_kernel(__file__, "dense_groups", **macros),
            ceil_div(worlds * warps_per_world, _DENSE_WARPS),
            [*shared, *dense_args],
            tiled=True,
            block_dim=32 * _DENSE_WARPS,
        ),
    ]
