import functools

import numpy as np

from lab.frontends.toolchain import toolkit
from lab.ptx.counts import Tally
from lab.ptx.launch import NATURAL, Grid, launch
from lab.ptx.memory import Memory
from lab.ptx.translate import translate

HEADER = ".version 8.0\n.target sm_90\n.address_size 64\n"


@functools.cache
def compiled(source, arch=90):
    return toolkit.compile_cuda(
        source, "test.cu", "k", [f"--gpu-architecture=compute_{arch}", *(f"-I{folder}" for folder in toolkit.headers())]
    )


def execute(source, *arrays, blocks=1, threads=None, order=NATURAL, arch=90, shared_bytes=0):
    """Run the kernel `k`, in CUDA C++ or PTX, on arrays that it changes in place. Returns the counts by width."""
    ptx, symbol = (HEADER + source, "k") if ".entry" in source else compiled(source, arch)
    memory = Memory(0x7FC00000)
    memory.tally = Tally(watch=False)
    regions = [memory.allocate(n, f"buffer 'array{n}'", array.nbytes) for n, array in enumerate(arrays)]
    for region, array in zip(regions, arrays, strict=True):
        region.bytes[:] = array.reshape(-1).view(np.uint8)
    grid = Grid((blocks, 1, 1), threads or len(arrays[0]), shared_bytes)
    launch(
        "k",
        translate(ptx, symbol),
        grid,
        [r.address.to_bytes(8, "little") for r in regions],
        memory,
        order,
        lambda: None,
    )
    for region, array in zip(regions, arrays, strict=True):
        array[...] = region.bytes.view(array.dtype).reshape(array.shape)
    return memory.tally.result()


def apply(instruction, result, *operands):
    """One instruction on arrays of operands, whose types give those of its registers."""
    arrays = [np.zeros(len(operands[0]), result), *map(np.array, operands)]
    lines = [".reg .u32 %t; .reg .u64 %i, %p; mov.u32 %t, %tid.x; cvt.u64.u32 %i, %t;"]
    for n, array in reversed(list(enumerate(arrays))):
        bits = 8 * array.itemsize
        lines.append(f".reg .b{bits} %v{n}; ld.param.u64 %p, [p{n}]; mad.lo.u64 %p, %i, {array.itemsize}, %p;")
        lines.append(f"ld.global.b{bits} %v{n}, [%p];")
    lines.append(f"{instruction} {', '.join(f'%v{n}' for n in range(len(arrays)))}; st.global.b{bits} [%p], %v0; ret;")
    parameters = ", ".join(f".param .u64 p{n}" for n in range(len(arrays)))
    execute(f".visible .entry k({parameters}) {{ {' '.join(lines)} }}", *arrays)
    return arrays[0]
