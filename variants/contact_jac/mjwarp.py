"""MuJoCo Warp's own kernel: a warp takes a world's rows one after another, with a lane for each dof."""

from lab import Arguments, Launch, Step
from variants.contact_jac.problem import family, refuse_islands
from variants.rigid import peer


@family.variant(deterministic=True)
def mjwarp_tiles(a: Arguments) -> list[Step]:
    refuse_islands(a)
    types, width, dimensions = peer.module("types"), a.efc_J_out.shape[2], int(a.condim_in.host.max())
    kernel = peer.module("constraint")._efc_contact_jac_dense(width, types.ConeType.PYRAMIDAL, dimensions)
    names = [arg.label for arg in kernel.adj.args]
    args = [None if name.startswith(("island", "group", "map")) else getattr(a, name) for name in names]
    block = types.BlockDim().contact_jac_tiled
    return [Launch(kernel, (len(a.nefc_in), 1), args, tiled=True, block_dim=block, any_block=True)]
