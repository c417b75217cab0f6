"""Tests that `capture --swap` catches a cached answer, though the inputs of the program never change."""

import pytest

from tests.lab.capture.programs import capture
from tests.support import write

PROGRAM = """
import numpy as np
import warp as wp

@wp.kernel
def add(x: wp.array[float], z: wp.array[float], at: wp.array[int], y: wp.array[float]):
    y[wp.tid()] = 2.0 * x[at[wp.tid()]] + z[wp.tid()]

x, z, y = wp.array(np.arange(1, 33), dtype=float), wp.ones(32), wp.zeros(32)
at = wp.array(np.arange(32)[::-1].copy(), dtype=int)
for _ in range(2):
    wp.launch(add, 32, [x, z, at, y])
"""

FAMILY = """
from lab import CudaKernel, Family, Launch

family = Family("stateful", replaces="add")
SOURCE = '''
__device__ float kept[32];
__global__ void k(const float* x, const float* z, const int* at, float* y) { const int i = threadIdx.x; %s }
'''

def plan(a, statement):
    return [Launch(CudaKernel(SOURCE % statement, "k"), 32, [a.x, a.z, a.at, a.y], block_dim=32)]

@family.variant
def caches_all(a):
    return plan(a, "if (!kept[i]) kept[i] = 2 * x[at[i]] + z[i]; y[i] = kept[i];")

@family.variant
def caches_a_term(a):
    return plan(a, "if (!kept[i]) kept[i] = 2 * x[at[i]]; y[i] = kept[i] + z[i];")

@family.variant
def caches_an_index(a):
    return plan(a, "if (!kept[i]) kept[i] = at[i] + 1; y[i] = 2 * x[int(kept[i]) - 1] + z[i];")

@family.variant
def counts_its_runs(a):
    return plan(a, "kept[i] += 1; y[i] = 2 * x[at[i]] + z[i];")
"""


def swapped(folder, variant, status):
    write(folder / "app.py", PROGRAM)
    write(folder / "stateful.py", FAMILY)
    return capture(folder, "--swap", f"stateful.py:{variant}", "--", "app.py", status=status).folder


@pytest.mark.parametrize("variant", ["caches_all", "caches_a_term", "caches_an_index"])
def test_a_cached_answer_is_wrong_and_is_not_stored(variant, tmp_path):
    folder = swapped(tmp_path, variant, status=1)
    assert "It remembers the inputs of an earlier launch in" in (folder / "comment.md").read_text()
    assert not (folder / "replacements.zip").exists()


def test_state_that_does_not_reach_the_answer_passes(tmp_path):
    assert (swapped(tmp_path, "counts_its_runs", status=0) / "replacements.zip").exists()
