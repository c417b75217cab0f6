"""What threads of a block need to work together, and Warp does not expose.

Kernels that use these stride over their work by the block's size, so they are right at every size. On the host, a
block is one thread.
"""

from pathlib import Path
from typing import Any

import warp as wp

from lab import Arguments, CudaKernel, Launch, Unsupported

MOST_SHARED_WORDS = 99 * 256  # What every GPU since Ampere gives a block.
# For kernels with a warp per world. Blocks of one warp start too slowly, and fill only half of a multiprocessor.
WORLDS_PER_BLOCK = 4

_WORDS = f"""
#ifdef __CUDA_ARCH__
extern __shared__ __align__(16) int lab_words[];
#else
alignas(16) static int lab_words[{MOST_SHARED_WORDS}];
#endif
return (wp::uint64)lab_words;
"""


@wp.func_native(_WORDS)
def _words() -> wp.uint64: ...  # type: ignore[empty-body]


@wp.func_native("return ((float*)words)[index];")
def _get(words: wp.uint64, index: int) -> float: ...  # type: ignore[empty-body]


@wp.func_native("((float*)words)[index] = value;")
def _put(words: wp.uint64, index: int, value: float) -> None: ...


@wp.func
def shared(index: int) -> float:
    return _get(_words(), index)


@wp.func
def share(index: int, value: float) -> None:
    _put(_words(), index, value)


@wp.func_native("WP_TILE_SYNC();")
def sync() -> None: ...


@wp.func_native("""
#ifdef __CUDA_ARCH__
return __syncthreads_or(flag);
#else
return flag;
#endif
""")
def sync_any(flag: bool) -> bool: ...  # type: ignore[empty-body]


@wp.func_native("""
#ifdef __CUDA_ARCH__
for (int apart = 16; apart; apart /= 2) value += __shfl_xor_sync(0xffffffff, value, apart);
#endif
return value;
""")
def _warp_sum(value: float) -> float: ...  # type: ignore[empty-body]


@wp.func
def block_sum(value: float, lane: int) -> float:
    """In a fixed order. Unless the block is one warp, this overwrites a shared word per thread."""
    if wp.block_dim() == 32:
        return _warp_sum(value)
    sync()
    share(lane, value)
    sync()
    total = float(0.0)
    for other in range(wp.block_dim()):
        total += shared(other)
    return total


def lanes_of(a: Arguments) -> int:
    return 1 if a.target.on_host else a.block_dim or 32


def block_per_world(
    a: Arguments, kernel: Any, worlds: int, args: list[Any], words: int = 0, name: str | None = None
) -> Launch:
    """A launch of one warp per world, unless `block_dim` says otherwise, with so many words of shared memory."""
    if words > MOST_SHARED_WORDS:
        raise Unsupported(
            f"This model needs {words // 256} KiB of shared memory, and a block has {MOST_SHARED_WORDS // 256}."
        )
    return Launch(kernel, worlds, args, tiled=True, block_dim=lanes_of(a), shared_bytes=4 * words, name=name)


def sized_kernel(source: Path, name: str, constants: dict[str, int]) -> CudaKernel:
    """CUDA C++ that is compiled for one model's sizes."""
    options = [f"-D{key}={value}" for key, value in constants.items()]
    return CudaKernel(source, name, options=options)
