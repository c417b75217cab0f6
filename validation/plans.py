"""The launches of the published kernels. They take buffers, so that tests can check them and the model time them."""

from pathlib import Path

from lab import Arguments, Buffer, CudaKernel, Fill, Launch, Step

_HERE = Path(__file__).parent
_PER_THREAD = {"batch12": 12, "batch12_vec": 12, "tree_cg_x2": 2, "col_x4": 4}


def reducing(a: Arguments, name: str, x: Buffer, total: Buffer, block: int) -> list[Step]:
    """Those that end in an atomic add to `total`, which the caller clears."""
    options = [f"-DELEMENT={'float' if x.dtype.kind == 'f' else 'int'}", f"-DTHREADS={block}"]
    kernel, n = CudaKernel(_HERE / "reductions.cu", name, options=options), len(x)
    if not name.startswith("two_pass"):
        return [Launch(kernel, -(-n // _PER_THREAD.get(name, 1)), [x, total, n], block_dim=block)]
    partial = a.scratch("partial", (-(-n // block),), x.dtype)
    return [
        Launch(kernel, n, [x, partial, n], block_dim=block, name="first"),
        Launch(kernel, block, [partial, total, len(partial)], block_dim=block, name="second"),
    ]


def cleared_and_reduced(a: Arguments, name: str, x: Buffer, total: Buffer, block: int) -> list[Step]:
    """The whole sum."""
    return [*([] if name.startswith("two_pass") else [Fill(total, 0)]), *reducing(a, name, x, total, block)]


def transposing(name: str, x: Buffer, out: Buffer) -> list[Step]:
    """`copy` is the study's yardstick, and transposes nothing."""
    kernel, n = CudaKernel(_HERE / "transposes.cu", name), len(x)
    if name == "tile16":
        return [Launch(kernel, (n, n), [x, out, n], block_dim=(16, 16))]
    return [Launch(kernel, -(-n * n // _PER_THREAD.get(name, 1)), [x, out, n], block_dim=256)]
