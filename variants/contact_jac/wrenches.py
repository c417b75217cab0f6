"""A lane for each row turns its contact into a wrench, so 32 contacts are fetched at once and no sum crosses lanes."""

import numpy as np

from lab import Arguments, CudaKernel, Launch, Step, Unsupported
from variants.contact_jac.problem import family, refuse_islands

_MOST_DOFS = 64  # The bits of a mask. The peer's dense J has at most 60.
_WARPS = 2


@family.variant(deterministic=True)
def wrenches(a: Arguments) -> list[Step]:
    refuse_islands(a)
    (worlds, rows, width), nv = a.efc_J_out.shape, a.qvel_in.shape[1]
    if a.target.on_host:
        raise Unsupported("CUDA C++ does not run on the host. Use --device ptx, or a GPU.")
    if not 0 < width <= _MOST_DOFS or width % 4:
        raise Unsupported(f"A row of J has {width} columns, and must have a multiple of 4, up to {_MOST_DOFS}.")
    bodies = a.geom_bodyid.host
    masks = (a.body_isdofancestor.host[bodies] != 0) @ (np.uint64(1) << np.arange(width, dtype=np.uint64))
    geoms = np.column_stack([masks, a.body_rootid.host[bodies].astype(np.uint64)])
    macros = {"WARPS": _WARPS, "DOFS": nv, "WIDTH": width, "ROWS": rows, "NJMAX": a.njmax_in}
    macros |= {"BODIES": len(a.body_rootid), "ADDRESSES": a.contact_efc_address_in.shape[1]}
    kernel = CudaKernel("wrenches.cu", "contact_rows", options=[f"-D{name}={value}" for name, value in macros.items()])
    args = [a.table("geoms", geoms, np.uint64), worlds, a.ne_in, a.nf_in, a.nl_in, a.nefc_in, a.efc_id_in, a.qvel_in]
    args += [a.subtree_com_in, a.cdof_in, a.contact_efc_address_in, a.condim_in, a.geom_in, a.pos_in, a.frame_in]
    args += [a.friction_in, a.efc_J_out, a.efc_Jqvel_out]
    return [Launch(kernel, -(-worlds // _WARPS), args, tiled=True, block_dim=32 * _WARPS)]
