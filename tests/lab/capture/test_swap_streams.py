"""Tests that `capture --swap` checks a replacement's own accesses against the work of other streams."""

import pytest

from tests.lab.capture.programs import capture
from tests.support import write

PROGRAM = """
import sys
import warp as wp

@wp.kernel
def count(n: wp.array[int]):
    wp.atomic_add(n, 0, 1)

@wp.kernel
def mark(marks: wp.array[int]):
    marks[wp.tid()] = 7

@wp.kernel
def other(n: wp.array[int], marks: wp.array[int]):
    wp.atomic_add(n, 0, 2)
    marks[64 + wp.tid()] = 0

@wp.kernel
def racing(n: wp.array[int], marks: wp.array[int]):
    if wp.tid() == 0:
        n[0] = 5
        n[1] = 5

n, marks = wp.zeros(4, dtype=int)[2:], wp.zeros(128, dtype=int)
side = wp.Stream()
wp.synchronize()

def on_side():
    wp.launch(racing if "racing" in sys.argv else other, 64, [n, marks], stream=side)

if "late" not in sys.argv:
    on_side()
for _ in range(2 if "twice" in sys.argv else 1):
    wp.launch(count, 64, [n])
    wp.launch(mark, 64, [marks])
if "late" in sys.argv:
    on_side()
wp.synchronize()
print(n.numpy())
"""

FAMILY = """
from lab import Copy, CudaKernel, Family, Launch

family = Family("fused", replaces=("count", "mark"))
SOURCE = 'extern "C" __global__ void fused(int* n, int* marks) { const int i = threadIdx.x; marks[i] = 7; %s }'
ATOMIC = "if (i == 0) atomicAdd(n, 64);"

def plan(a, statement):
    return [Launch(CudaKernel(SOURCE % statement, "fused"), 64, [a.count["n"], a.mark["marks"]], block_dim=64)]

@family.variant
def atomic(a):
    return plan(a, ATOMIC)

@family.variant
def plain(a):
    return plan(a, "if (i == 0) *n += 64;")

@family.variant
def plain_later(a):
    return plan(a, "static int runs; if (i == 0) { if (runs++) *n += 64; else atomicAdd(n, 64); }")

@family.variant
def through_a_symbol(a):
    kernel = CudaKernel("__device__ int copy[2];" + SOURCE % "if (i == 0) copy[0] += 64;", "fused")
    return [Launch(kernel, 64, [a.count["n"], a.mark["marks"]], block_dim=64, symbols={"copy": a.count["n"]})]

@family.variant
def rewrites_a_neighbour(a):
    return plan(a, "if (i == 0) { atomicAdd(n, 64); volatile int* next = n + 1; *next = *next; }")

@family.variant
def writes_back(a):
    marks = a.mark["marks"]
    saved = a.scratch("saved", marks.shape, marks.dtype)
    return [*plan(a, ATOMIC), Copy(saved, marks), Copy(marks, saved)]
"""


def swapped(folder, variant, *words, options=(), status=0):
    write(folder / "app.py", PROGRAM)
    write(folder / "fused.py", FAMILY)
    done = capture(folder, "--swap", f"fused.py:{variant}", *options, "--", "app.py", *words, status=status)
    return " ".join((done.folder / "comment.md").read_text().replace("\\", "").split()), done.folder


@pytest.mark.parametrize("order", ["early", "late"])
def test_a_plain_sum_in_place_of_a_shared_atomic_is_wrong_and_is_not_stored(order, tmp_path):
    comment, folder = swapped(tmp_path, "plain", order, status=1)
    assert "Do not use plain" in comment and "Race between streams on byte 8 of buffer 'n'" in comment
    assert "the replacement 'plain' writes it" in comment and "kernel 'other' updates it" in comment
    assert not (folder / "replacements.zip").exists()


def test_a_copy_over_what_another_stream_writes_is_wrong(tmp_path):
    assert "byte 256 of buffer 'marks'" in swapped(tmp_path, "writes_back", status=1)[0]


@pytest.mark.parametrize("variant", ["plain_later", "through_a_symbol"])
def test_a_race_in_a_later_launch_or_in_the_copy_of_a_symbol_is_found(variant, tmp_path):
    assert "Race between streams on byte 8 of buffer 'n'" in swapped(tmp_path, variant, "twice", status=1)[0]


def test_the_programs_own_race_does_not_hide_one_on_other_bytes_of_the_array(tmp_path):
    comment, _ = swapped(tmp_path, "rewrites_a_neighbour", "racing", status=1)
    assert "Race between streams on byte 12 of buffer 'n': kernel 'racing' writes it" in comment


def test_atomics_and_separate_parts_of_an_array_do_not_race(tmp_path):
    assert "Race" not in swapped(tmp_path, "atomic")[0]


def test_the_programs_own_race_is_not_blamed_on_a_replacement(tmp_path):
    comment, _ = swapped(tmp_path, "atomic", "racing")
    assert "In the original program" in comment and "the replacement 'atomic'" not in comment


def test_a_replacements_race_can_be_waived(tmp_path):
    assert "Do not use" not in swapped(tmp_path, "plain", options=["--waive", "stream_race:n"])[0]
