"""Tests the parts of `export` that decide what counts as the same launch."""

import ast
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import warp as wp

from kernel_lab_client import exported
from kernel_lab_client.exported.launch_guards import ScalarGuard
from kernel_lab_client.exported.replacing import KEEPS_CHAINS
from kernel_lab_client.warp import identity
from kernel_lab_client.warp.identity import kernel_fingerprint
from kernel_lab_client.warp.native_calls import NATIVE_CALLS, Route
from lab import CudaKernel, Family, Fill, Launch
from lab.build.lower import build
from lab.capture.swap.scalars import slots_of
from lab.devices import device_kind
from lab.model.family import Variant
from lab.model.platform import Gpu
from lab.model.problem import problem_from
from lab.warp_adapter.modules import init_warp


def fingerprint(constant=1.0, mapped_factor=2.0, snippet="return x;", **options):
    init_warp()

    @wp.func
    def mapped(x: float):
        return x * mapped_factor

    @wp.func_native(snippet)
    def native(x: float) -> float: ...

    @wp.kernel(module=wp.Module("fingerprinted"))
    def kernel(x: wp.array[float], y: wp.array[wp.float64]):
        wp.tile_store(x, wp.tile_map(mapped, wp.tile_load(x, 4)))
        y[0] = wp.float64(constant) + wp.float64(native(x[0]))

    kernel.module.options |= options
    return kernel_fingerprint(kernel, 32)


def test_a_kernel_that_is_defined_again_keeps_its_fingerprint():
    assert fingerprint() == fingerprint() == fingerprint(lineinfo=True) == fingerprint(enable_backward=False) != ""


@pytest.mark.parametrize(
    "change", [{"constant": 1 + 1e-12}, {"mapped_factor": 3.0}, {"snippet": "return -x;"}, {"fast_math": True}]
)
def test_whatever_warp_compiles_changes_the_fingerprint(change):
    assert fingerprint(**change) != fingerprint()


def test_a_kernel_that_includes_a_header_has_no_fingerprint():
    assert fingerprint(snippet='#include "body.h"') == ""


KERNEL = CudaKernel('extern "C" __global__ void put(int* y, int a, long long b) { *y = a + b; }', "put")


def put(a, narrow, wide=0, dim=1):
    return [Launch(KERNEL, dim, [a.y, narrow, wide])]


def swallowing(a):
    try:
        return put(a, a.n, int(a.n) > 100)
    except TypeError:
        return put(a, a.n)


@pytest.mark.parametrize(
    ("plan", "slots"),
    [
        (lambda a: put(a, a.n), [(0, 1, 0)]),
        (lambda a: [Fill(a.y, 0), *put(a, a.n), *put(a, a.n)], [(1, 1, 0), (2, 1, 0)]),
        (lambda a: put(a, 3), []),
        (lambda a: put(a, a.n + 0), []),
        (lambda a: put(a, 0, a.n), []),
        (lambda a: put(a, a.n, a.n), []),
        (lambda a: put(a, a.n, dim=a.n), []),
        (lambda a: put(a, a.n, int(a.n == 1000)), []),
        (lambda a: put(a, a.n, int(isinstance(a.n, int) and a.n > 2**30)), []),
        (lambda a: [Fill(a.y, a.n), *put(a, a.n)], []),
        (swallowing, []),
    ],
)
def test_a_scalar_may_vary_only_if_the_plan_just_hands_it_on(plan, slots):
    problem = problem_from(Family("put", reference=lambda: {"y": np.int32([3])}), {"n": 3})
    variant, platform = Variant("planted", plan, False), device_kind("ptx").platform(Gpu())
    scalar = ScalarGuard("n", (0, 0), "<i4", np.int32(3).tobytes())
    assert slots_of(scalar, variant, problem, build(variant, problem, platform), platform) == slots


def test_only_queries_and_the_loading_of_code_leave_a_chain_unbroken():
    kept = {symbol for symbol in NATIVE_CALLS if KEEPS_CHAINS.match(symbol)}
    loading = {"wp_cuda_load_module", "wp_cuda_configure_kernel_shared_memory"}
    assert {"wp_cuda_compile_program", "wp_cuda_get_kernel", "wp_cuda_stream_get_capture_id", *loading} <= kept
    others = {symbol for symbol in kept - loading if NATIVE_CALLS[symbol].route is not Route.HOST}
    assert {symbol for symbol in others if not any(word in symbol for word in ("_get_", "_is_"))} == {
        "wp_cuda_context_push_current",
        "wp_cuda_context_pop_current",
        "wp_cuda_context_set_current",
        "wp_cuda_driver_version",
    }


def test_no_two_files_of_the_runtime_define_one_name():
    files = [*Path(exported.__file__).parent.glob("*.py"), Path(identity.__file__)]
    names = Counter(
        node.name if isinstance(node, ast.FunctionDef | ast.ClassDef) else ast.unparse(node).split()[0].rstrip(":")
        for file in files
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign)
    )
    assert max(names.values()) == 1
