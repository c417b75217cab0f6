"""One kernel, whose settings differ in how often a pixel is loaded, and from where."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from lab import Arguments, Buffer, CudaKernel, Launch, Step, Unsupported
from variants.convolution.problem import family

_SOURCE = Path(__file__).with_suffix(".cu")
_SPACE: dict[str, Sequence[int]] = {
    "block_x": range(16, 257, 16),
    "block_y": [1, 2, 4, 8, 16],
    "tile_x": [1, 2, 3, 4],
    "tile_y": [1, 2, 3, 4],
    "staged": [False, True],
    "padded": [False, True],
    "read_only": [False, True],
}
_BORDER, _SHARED_FLOATS = 14, 12 * 1024  # At 15 taps, and in 48 KiB.


@dataclass(frozen=True)
class Setting:
    """The macros of tiles.cu."""

    block_x: int = 32
    block_y: int = 8
    tile_x: int = 1
    tile_y: int = 1
    staged: bool = False
    padded: bool = False
    read_only: bool = False


def convolving(image: Buffer, weights: Buffer, filtered: Buffer, setting: Setting) -> Step:
    """The launch for any setting."""
    size = len(filtered)
    macros = {"size": size, "taps": len(weights), **asdict(setting)}
    kernel = CudaKernel(_SOURCE, "convolve", options=[f"-D{name.upper()}={value:d}" for name, value in macros.items()])
    threads = -(-size // setting.tile_x), -(-size // setting.tile_y)
    block = setting.block_x, setting.block_y
    return Launch(kernel, threads, [image, filtered], block_dim=block, symbols={"weights": weights})


def _plan(a: Arguments, setting: Setting) -> list[Step]:
    if a.target.on_host:
        raise Unsupported("CUDA C++ does not run on the host. Use --device ptx, or a GPU.")
    return [convolving(a.image, a.weights, a.filtered, setting)]


@family.variant(baseline=True, deterministic=True)
def direct(a: Arguments) -> list[Step]:
    """A thread for each output, and a load from global memory for each tap."""
    return _plan(a, Setting())


@family.variant(deterministic=True)
def shared_patch(a: Arguments) -> list[Step]:
    """The same loads, from shared memory."""
    return _plan(a, Setting(staged=True))


@family.variant(deterministic=True)
def columns(a: Arguments) -> list[Step]:
    """A thread's four outputs are one above another, so each pixel that it loads serves up to four of them."""
    return _plan(a, Setting(block_x=128, block_y=1, tile_y=4, staged=True))


def _is_sensible(block_x: int, block_y: int, tile_x: int, tile_y: int, staged: bool, padded: bool) -> bool:
    """The published study's rules. Padding matters only where a warp spans rows of the patch."""
    if block_x * block_y > 1024:
        return False
    if not staged:
        return not padded
    patch = (block_x * tile_x + _BORDER) * (block_y * tile_y + _BORDER)
    return patch < _SHARED_FLOATS and not (padded and block_x % 32 == 0)


@family.variant(deterministic=True, space=_SPACE, where=_is_sensible)
def tiled(
    a: Arguments,
    block_x: int = 32,
    block_y: int = 8,
    tile_x: int = 1,
    tile_y: int = 1,
    staged: bool = False,
    padded: bool = False,
    read_only: bool = False,
) -> list[Step]:
    """Any setting, for `tune`. Its defaults are `direct`."""
    return _plan(a, Setting(block_x, block_y, tile_x, tile_y, staged, padded, read_only))
