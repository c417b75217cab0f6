"""Tests `capture --swap` with chains of launches, with sets of replacements, and with replacements that decline."""

import pytest

from tests.lab.capture.programs import capture
from tests.support import write

KERNELS = """
import sys
import numpy as np
import warp as wp

def scaling(factor, clamps):
    @wp.kernel(module="unique")
    def scale(x: wp.array[float], out: wp.array[float]):
        value = x[wp.tid()] * factor
        if wp.static(clamps):
            value = wp.min(value, 1.0)
        out[wp.tid()] = value
    return scale

@wp.kernel
def shift(x: wp.array[float], out: wp.array[float]):
    out[wp.tid()] = x[wp.tid()] + 1.0

@wp.kernel
def add(x: wp.array[float], out: wp.array[float]):
    out[wp.tid()] = out[wp.tid()] + x[wp.tid()]

x = wp.array(np.linspace(1, 2, 64), dtype=float)
scaled, shifted, total = wp.empty(64), wp.empty(64), wp.ones(64)

def step(between=lambda: None, shifts=True, clamps=False):
    wp.launch(scaling(3.0, clamps), 64, [x, scaled])
    between()
    if shifts:
        wp.launch(shift, 64, [scaled, shifted])
    wp.launch(add, 64, [scaled, total])
"""

FUSED = '''
from lab import CudaKernel, Family, Launch, Unsupported

family = Family("fused", replaces=("scale.*", "shift", "add"))
SOURCE = """
extern "C" __global__ void fused(const float* x, float factor, float* scaled, float* shifted, float* total) {
    const int i = threadIdx.x;
    %s
    if (shifted) shifted[i] = x[i] * factor + 1;
    total[i] += x[i] * factor;
}"""

def plan(a, statement):
    scale = a.replaced_launches["scale"]
    if scale.constants["clamps"]:
        raise Unsupported("It does not clamp.")
    if scale.irregular_arrays:
        raise Unsupported(f"{scale.irregular_arrays[0]} is strided.")
    shifted = a.shift["out"] if "shift" in a.replaced_launches else None
    args = [a.scale["x"], scale.constants["factor"], a.scale["out"], shifted, a.add["out"]]
    return [Launch(CudaKernel(SOURCE % statement, "fused"), 64, args, block_dim=64)]

@family.variant
def whole(a):
    return plan(a, "scaled[i] = x[i] * factor;")

@family.variant
def skips_the_intermediate(a):
    return plan(a, "")

@family.variant
def reads_the_intermediate_first(a):
    return plan(a, "scaled[i] += 0.0f;")

swaps = [(family, "whole")]
'''
READ_BACK = "\nprint('sum', total.numpy().sum())"


def swapped(folder, body, swap="fused.py", status=0, family=FUSED):
    write(folder / "app.py", KERNELS + body + READ_BACK)
    write(folder / "fused.py", family)
    return capture(folder, "--swap", swap, "--", "app.py", status=status)


def launches(done):
    return {name: int(row["launches"]) for name, row in done.kernels.items() if not name.startswith("(")}


def comment(done):
    return " ".join((done.folder / "comment.md").read_text().replace("\\", "").split())


def test_a_chain_is_replaced_in_a_stream_and_in_a_graph_with_or_without_its_middle(tmp_path):
    body = """
step()
step(shifts=False)
kept = []
with wp.ScopedCapture() as captured:
    step(between=lambda: kept.append(wp.empty(8)))
wp.capture_launch(captured.graph)
"""
    done = swapped(tmp_path, body)
    assert launches(done) == {"scale to add": 3}
    assert "agrees with 'scale to add' in all 3 launches" in done.kernels["scale to add"]["reason"]
    assert "Use fused replacements" in comment(done)


def test_the_originals_run_and_are_counted_when_a_chain_is_broken_or_declined(tmp_path):
    body = """
step()
step(between=shifted.zero_)
step(between=wp.synchronize)
step(between=wp.record_event)
step(clamps=True)
x = wp.array(np.linspace(1, 2, 128), dtype=float)[::2]
step()
wp.launch(scaling(3.0, False), 64, [x, scaled])
"""
    done = swapped(tmp_path, body)
    assert launches(done) == {"scale to add": 1, "scale": 5, "scale.2": 1, "shift": 5, "add": 5}
    for words in ("It does not clamp.", "x is strided.", "read back has the same bits"):
        assert words in comment(done)


def test_launches_on_two_streams_are_no_chain(tmp_path):
    body = """
step()
other = wp.Stream()
wp.synchronize()
wp.launch(scaling(3.0, False), 64, [x, scaled])
wp.launch(add, 64, [x, total], stream=other)
wp.synchronize()
"""
    assert launches(swapped(tmp_path, body)) == {"scale to add": 1, "scale": 1, "add": 1}


@pytest.mark.parametrize("variant", ["skips_the_intermediate", "reads_the_intermediate_first"])
def test_a_fused_kernel_cannot_pass_on_what_the_undone_launches_wrote(variant, tmp_path):
    done = swapped(tmp_path, "wp.launch(scaling(3.0, False), 64, [x, scaled])\nstep()", f"fused.py:{variant}", status=1)
    assert "scale_out[0] is nan" in comment(done)


def test_a_set_that_declines_everything_claims_nothing_and_a_named_variant_fails(tmp_path):
    assert "Nothing was swapped" in comment(swapped(tmp_path, "step(clamps=True)"))
    (tmp_path / "named").mkdir()
    assert "No replacement ran" in comment(swapped(tmp_path / "named", "step(clamps=True)", "fused.py:whole", status=1))


def test_a_launch_is_declined_before_its_allowances_are_computed(tmp_path):
    allowance = """
def allowance(original_outputs):
    assert original_outputs["scale.out"].min() > 2, "It is not meant for a launch that clamps."
    return {"add.out": 1e-6 * original_outputs["add.out"]}

family.allowance = allowance
"""
    done = swapped(tmp_path, "step()\nstep(clamps=True)", family=FUSED + allowance)
    assert launches(done)["scale to add"] == 1


def test_an_allowance_for_no_argument_is_an_error_and_one_for_a_missing_kernel_is_not(tmp_path):
    allowance = """
family.allowance = lambda shift=None: {"add.out": 1e-5, "shift.out": 1e-5} | ({"out": 0} if shift else {})
"""
    text = comment(swapped(tmp_path, "step(shifts=False)\nstep()", family=FUSED + allowance, status=1))
    assert "At launch 5" in text and "Unknown array 'out'" in text


def test_a_declined_chain_runs_once(tmp_path):
    body = """
@wp.kernel
def scale(x: wp.array[float], out: wp.array[float]):
    out[wp.tid()] = x[wp.tid()]
    if wp.tid() == 0:
        wp.printf("It has run.\\n")

wp.launch(scale, 64, [x, scaled])
wp.launch(add, 64, [scaled, total])
"""
    declining = FUSED.replace('scale.constants["clamps"]', "True")
    assert swapped(tmp_path, body, family=declining).text.count("It has run.") == 2  # The program runs twice.


def test_a_set_takes_model_after_model_and_declines_past_the_limit(tmp_path):
    body = """
for model in [1] * 9 + list(range(2, 11)):
    del x
    x = wp.full(64, float(model))
    step()
"""
    with_table = FUSED.replace('[a.scale["x"],', '[a.table("x", a.scale["x"].host),')
    done = swapped(tmp_path, body, family=with_table)
    assert launches(done) == {"scale to add": 16, "scale": 2, "shift": 2, "add": 2}
    assert "tables for 8 other models" in comment(done)


def test_a_set_declines_a_kernel_in_warps_deterministic_mode(tmp_path):
    body = """
step()

@wp.kernel(module="unique", module_options={"deterministic": wp.DeterministicMode.RUN_TO_RUN})
def scale(x: wp.array[float], out: wp.array[float]):
    wp.atomic_add(out, wp.tid() // 2, x[wp.tid()])

wp.launch(scale, 64, [x, scaled])
"""
    done = swapped(tmp_path, body)
    assert launches(done)["scale to add"] == 1
    assert "declined 1 of the launches" in comment(done) and "deterministic mode" in comment(done)


def test_a_member_of_a_set_counts_from_the_first_launch_that_tests_it(tmp_path):
    body = """
@wp.kernel
def clip(x: wp.array[float], limit: float):
    if x[wp.tid()] > limit:
        x[wp.tid()] = limit

for limit in (9.0, 8.0, 1.5, 7.0):
    wp.launch(clip, 64, [x, limit])
"""
    clipping = """
from lab import CudaKernel, Family, Launch

family = Family("clipping", replaces="clip")
SOURCE = 'extern "C" __global__ void clip(float* x, float top) { if (x[threadIdx.x] > top) x[threadIdx.x] = top; }'

@family.variant
def by_thread(a):
    return [Launch(CudaKernel(SOURCE, "clip"), 64, [a.x, a.limit], block_dim=64)]

swaps = [(family, "by_thread")]
"""
    text = comment(swapped(tmp_path, body, family=clipping))
    assert "declined 2 of the launches" in text and "2 in all" in text and "warning" not in text
