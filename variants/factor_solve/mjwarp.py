"""MuJoCo Warp's own kernel for M x = y."""

from lab import Arguments, Launch, Step
from variants.factor_solve.problem import family, require_supported_launch, tree_blocks
from variants.rigid.mjwarp_setup import mjwarp_module


@family.variant(deterministic=True)
def mjwarp_tiles(a: Arguments) -> list[Step]:
    """Launch one warp per (world, tree), which expands the tree's M to a dense tile and takes its Cholesky factor."""
    require_supported_launch(a)
    trees, size, _ = tree_blocks(a.block_elemid.host, a.block_dof.host).shape
    types = mjwarp_module("types")
    kernel = mjwarp_module("smooth")._tile_cholesky_factorize_solve_block(types.TileSet(None, size), False, False)
    # This build of the kernel skips no sleeping trees and does not store the factor, so those arrays stay empty.
    args = [None, None, a.M_in, None, a.block_elemid, a.block_dof, a.y, a.x, None]
    block_dim = types.BlockDim().cholesky_factorize_solve
    return [Launch(kernel, (len(a.y), trees), args, tiled=True, block_dim=block_dim, any_block=True)]
