"""MuJoCo Warp's own kernel: a warp spreads a tree's M into a dense square, and takes its Cholesky factor."""

from lab import Arguments, Launch, Step
from variants.factor_solve.problem import family, squares
from variants.rigid import peer


@family.variant(deterministic=True)
def mjwarp_tiles(a: Arguments) -> list[Step]:
    trees, size, _ = squares(a.block_elemid.host, a.block_dof.host).shape
    types = peer.module("types")
    kernel = peer.module("smooth")._tile_cholesky_factorize_solve_block(types.TileSet(None, size), False, False)
    args = [None, None, a.M_in, None, a.block_elemid, a.block_dof, a.y, a.x, None]
    block = types.BlockDim().cholesky_factorize_solve
    return [Launch(kernel, (len(a.y), trees), args, tiled=True, block_dim=block, any_block=True)]
