"""MuJoCo Warp's own kernel for the contact rows of a dense J."""

from lab import Arguments, Launch, Step
from variants.contact_jac.problem import family, require_world_layout
from variants.rigid.mjwarp_setup import mjwarp_module


@family.variant(deterministic=True)
def mjwarp_tiles(a: Arguments) -> list[Step]:
    """Launch one warp per world, with one lane per dof. The warp takes the world's rows one after another."""
    require_world_layout(a)
    types = mjwarp_module("types")
    max_condim = int(a.condim_in.host.max())
    kernel = mjwarp_module("constraint")._efc_contact_jac_dense(
        a.efc_J_out.shape[2], types.ConeType.PYRAMIDAL, max_condim
    )
    # The family's inputs have the names of the kernel's arguments. Those for the island layout stay empty.
    args = [
        None if arg.label.startswith(("island", "group", "map")) else getattr(a, arg.label) for arg in kernel.adj.args
    ]
    block_dim = types.BlockDim().contact_jac_tiled
    return [Launch(kernel, (len(a.nefc_in), 1), args, tiled=True, block_dim=block_dim, any_block=True)]
