"""A Warp program with replacements for its kernels, and helpers that run programs which import an exported module."""

import json
import re

from tests.lab.capture.programs import capture
from tests.support import write

KERNELS = """
import numpy as np
import warp as wp

N = 64

def scaling(factor):
    @wp.kernel(module="unique")
    def scale(x: wp.array[float], out: wp.array[float]):
        out[wp.tid()] = x[wp.tid()] * factor
    return scale

@wp.kernel
def shift(x: wp.array[float], out: wp.array[float]):
    out[wp.tid()] = x[wp.tid()] + 1.0

@wp.kernel
def add(x: wp.array[float], out: wp.array[float]):
    out[wp.tid()] = out[wp.tid()] + x[wp.tid()]

@wp.struct
class Clock:
    order: wp.array[int]
    time: float

@wp.kernel
def gather(clock: Clock, x: wp.array[float], gain: int, out: wp.array[float]):
    out[wp.tid()] = x[clock.order[wp.tid()]] * float(gain) + clock.time + 2.0

def ramp(n=N):
    return wp.array(np.linspace(1, 2, n), dtype=float)

x, scaled, shifted, total, picked = ramp(), wp.zeros(N), wp.zeros(N), wp.zeros(N), wp.zeros(N)
order = wp.array(np.arange(N)[::-1], dtype=int)
scale = scaling(3.0)

def chain(between=lambda: None, shifts=True, scale=scale):
    wp.launch(scale, N, [x, scaled])
    between()
    if shifts:
        wp.launch(shift, N, [scaled, shifted])
    wp.launch(add, N, [scaled, total])

def pick(time=0.5, gain=2, order=order, x=x, out=picked, dim=N, **options):
    clock = Clock()
    clock.order, clock.time = order, time
    return wp.launch(gather, dim, [clock, x, gain, out], **options)
"""

VERIFIED = """
from kernels import *
chain()
chain(shifts=False)
for time in (0.5, 0.75):
    pick(time)
pick(gain=3)
pick(dim=N // 2)
print(total.numpy().sum(), picked.numpy().sum())
"""

REPLACEMENTS = '''
from lab import Copy, CudaKernel, Family, Fill, Launch, Unsupported

SOURCE = """
extern "C" __global__ void fused(const float* x, float factor, float* scaled, float* shifted, float* total) {
    const int i = threadIdx.x;
    scaled[i] = x[i] * factor;
    if (shifted) shifted[i] = scaled[i] + 1;
    total[i] += scaled[i];
}
extern "C" __global__ void by_table(const int* order, const float* x, float gain, float time, float* sums) {
    sums[threadIdx.x] += x[order[threadIdx.x]] * gain + time;
}"""

chain = Family("chain", replaces=("scale.*", "shift", "add"))
single = Family("single", replaces="gather")

@chain.variant
def fused(a):
    shifted = a.shift["out"] if "shift" in a.replaced_launches else None
    args = [a.scale["x"], a.replaced_launches["scale"].constants["factor"], a.scale["out"], shifted, a.add["out"]]
    return [Launch(CudaKernel(SOURCE, "fused"), 64, args, block_dim=64)]

@single.variant
def tabled(a):
    if a.replaced_launches["gather"].dim != (64,):
        raise Unsupported("It takes only 64 threads.")
    sums = a.scratch("sums", 64)
    args = [a.table("order", a.clock["order"].host), a.x, float(a.gain), a.clock["time"], sums]
    return [Fill(sums, 2.0), Launch(CudaKernel(SOURCE, "by_table"), 64, args, block_dim=64), Copy(a.out, sums)]

@single.variant
def forgets_the_time(a):
    return [Fill(a.out, 1.0)]

swaps = [(chain, "fused"), (single, "tabled")]
'''


def swap(folder, *options, python=(), program=VERIFIED, name="swaps.py", out="swapped", status=0):
    write(folder / "kernels.py", KERNELS)
    write(folder / "swaps.py", REPLACEMENTS)
    write(folder / "app.py", program)
    words = ["--device", "ptx", "--swap", name, *options, "--", *python, "app.py", "--label=unpublished"]
    return capture(folder, *words, out=out, status=status)


def run_user(folder, program, *options, python=(), out="used"):
    """Capture a program that prints one line of JSON, and return the outcome with that in `printed`."""
    write(folder / "user.py", program)
    done = capture(folder, "--device", "ptx", *options, "--", *python, "user.py", out=out)
    done.printed = json.loads(re.search(r"^\{.*", done.text, re.MULTILINE)[0])
    return done
