"""Compares the race detector with a brute-force happens-before check, on random sequences of accesses and barriers."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lab.ptx.launch import NATURAL_ORDER, OTHER_ORDERS
from tests.lab.ptx.harness import hazards_of, observe

BLOCKS = 2
THREADS = 96
# Only these threads access memory, so that a sequence often has no race, or only one. Most are in the first block.
ACCESSING_THREADS = [0, 1, 2, 33, 34, 70] * 4 + [THREADS, THREADS + 1]
INSTRUCTIONS = {
    "read": "ld.global.u{bits} %v,[%p+{offset}];",
    "write": "st.global.u{bits} [%p+{offset}],{value};",
    "add": "red.global.add.u32 [%p+{offset}],1;",
}


class Access(NamedTuple):
    kind: str
    thread: int  # In the whole grid.
    offset: int
    size: int

    def conflicts_with(self, other):
        overlaps = other.offset < self.offset + self.size and self.offset < other.offset + other.size
        return overlaps and (self.kind != other.kind or self.kind == "write")


class Barrier(NamedTuple):
    kind: str  # "block" for __syncthreads, "warp" for __syncwarp, or "named" for a barrier of two of the three warps.
    operand: int = 0  # The lane mask of a __syncwarp, or the warp that a named barrier leaves out.


accesses = st.builds(
    lambda kind, thread, span: Access(kind, thread, *span),
    st.sampled_from(["read", "read", "read", "write", "add"]),
    st.sampled_from(ACCESSING_THREADS),
    st.sampled_from([(0, 4), (0, 4), (0, 4), (0, 8), (4, 4), (2, 2)]),
).filter(lambda access: access.kind != "add" or access.size == 4)
barriers = st.one_of(
    st.builds(Barrier, st.just("warp"), st.sampled_from([0b011, 0b110, 0b101, 2**32 - 1])),
    st.builds(Barrier, st.just("named"), st.sampled_from([0, 1, 2])),
    st.just(Barrier("block")),
)


def ptx_of_step(n, step):
    """Return the PTX of step `n`. The thread's index in the grid is in %g, and its warp's index in the block in %w."""
    if step.kind == "block":
        return "bar.sync 0;"
    if step.kind == "warp":
        skip = f"mov.u32 %x,%lanemask_eq; and.b32 %x,%x,{step.operand}; setp.eq.u32 %c,%x,0; @%c bra next{n};"
        return f"{skip} bar.warp.sync {step.operand}; next{n}:"
    if step.kind == "named":
        return f"setp.eq.u32 %c,%w,{step.operand}; @%c bra next{n}; bar.sync {1 + step.operand},64; next{n}:"
    value = int.from_bytes(bytes([16 * n + 15]) * step.size, "little")  # No two steps store the same byte.
    access = INSTRUCTIONS[step.kind].format(bits=8 * step.size, offset=step.offset, value=value)
    return f"setp.eq.u32 %c,%g,{step.thread}; @%c {access}"


def kernel(steps):
    return f""".visible .entry k(.param .u64 p) {{ .reg .u32 %g, %w, %x; .reg .u64 %p, %v; .reg .pred %c;
        ld.param.u64 %p,[p]; mov.u32 %x,%tid.x; shr.u32 %w,%x,5; mov.u32 %g,%ctaid.x; mad.lo.u32 %g,%g,{THREADS},%x;
        {" ".join(ptx_of_step(n, step) for n, step in enumerate(steps))} ret; }}"""


def synchronised_groups(barrier):
    """Return a mask over the grid's threads for each group that a barrier synchronises."""
    thread = np.arange(BLOCKS * THREADS)
    if barrier.kind == "warp":
        is_member = (barrier.operand >> thread % 32) & 1 == 1
        return [(thread // 32 == warp) & is_member for warp in range(len(thread) // 32)]
    is_member = (barrier.kind == "block") | (thread % THREADS // 32 != barrier.operand)
    return [(thread // THREADS == block) & is_member for block in range(BLOCKS)]


def has_race(steps):
    """Return whether any access conflicts with an earlier one that does not happen before it."""
    follows = np.zeros((BLOCKS * THREADS, len(steps)), bool)  # Whether each thread is ordered after each step.
    for n, step in enumerate(steps):
        if isinstance(step, Barrier):
            for group in synchronised_groups(step):
                follows[group] = follows[group].any(axis=0)
            continue
        for m, earlier in enumerate(steps[:n]):
            if isinstance(earlier, Access) and step.conflicts_with(earlier) and not follows[step.thread, m]:
                return True
        follows[step.thread, n] = True
    return False


@settings(max_examples=600)
@given(
    st.lists(st.one_of(accesses, accesses, barriers), min_size=2, max_size=12),
    st.sampled_from([NATURAL_ORDER, *OTHER_ORDERS]),
)
def test_a_race_is_found_if_and_only_if_there_is_one(steps, order):
    observed = observe(kernel(steps), np.zeros(2, np.uint32), blocks=BLOCKS, threads=THREADS, order=order)
    assert bool(hazards_of(observed)) == has_race(steps)


LARGE_BLOCKS = 600  # Each has 64 KiB of the buffer. That is enough for the shadow of the first ones to be packed.
SWEEP_THEN_RETURN = """
extern "C" __global__ void k(int* data, const int* options) {
    const int first_use = options[0], last_use = options[1], target = options[2];
    int* own = data + 16384 * blockIdx.x + threadIdx.x;
    if (first_use == 0) *own = threadIdx.x + 1;
    if (first_use == 1 && *own == 77) own[8192] = 1;
    if (first_use == 2) atomicAdd(own, 1);
    if (blockIdx.x != gridDim.x - 1 || threadIdx.x != 0) return;
    if (last_use == 0) data[target] = -1;
    if (last_use == 1) ((char*)data)[4 * target + 1] = -1;
}
"""


@pytest.mark.parametrize("first_use", range(3), ids=["write", "read", "atomic"])
@pytest.mark.parametrize("last_use", range(2), ids=["word", "byte"])
def test_a_race_is_found_in_the_packed_shadow_of_a_large_buffer(first_use, last_use):
    def observed_with(thread, block=5):
        data = np.zeros(16384 * LARGE_BLOCKS, np.int32)
        options = np.array([first_use, last_use, 16384 * block + thread], np.int32)
        return observe(SWEEP_THEN_RETURN, data, options, blocks=LARGE_BLOCKS, threads=64)

    for thread in (0, 41, 63):
        (race,) = observed_with(thread).findings
        assert (race["other_block"], race["other_thread"]) == (5, thread)
    assert hazards_of(observed_with(63)) and not hazards_of(observed_with(64))
