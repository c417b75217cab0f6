"""Plans that carry a part of their inputs into the next run, and sound plans that also use variables."""

from types import SimpleNamespace

import numpy as np
import pytest

from lab import CudaKernel, Family, Launch, run
from lab.checking.verify import verify
from lab.model.platform import Gpu
from tests.support import load

SOURCE = """
__device__ int runs[32], kept[32];
__device__ float scratch[32];
__global__ void k(const float* x, const int* at, const int* shift, const float* load, float* y) {
    const int i = threadIdx.x;
    const float sum = fabsf(x[at[i]]) + shift[0] + load[i];
    %s
}"""

CACHES = {
    "an index": ("at", "at[i]", "fabsf(x[kept[i]]) + shift[0] + load[i]"),
    "a zero count": ("shift", "shift[0]", "sum - shift[0] + kept[i]"),
    "a sign": ("x", "x[at[i]] < 0 ? -1 : 1", "kept[i] * x[at[i]] + shift[0] + load[i]"),
    "which floats are zero": ("load", "load[i] != 0", "kept[i] ? sum : sum - load[i]"),
}

# When each computes its answer anew.
LATE_CACHES = {
    "in a warm-up": "runs[i]++ < 3",
    "in every fourth run": "runs[i]++ % 4 == 0",
    "if a part of its inputs has changed": "atomicExch(kept + i, __float_as_int(x[i])) != __float_as_int(x[i])",
}

SOUND = {
    "a count of runs": "runs[i]++; y[i] = sum;",
    "a cache with a whole key": "if (!runs[i]++ || scratch[i] != sum) scratch[i] = sum; y[i] = scratch[i];",
    # With other indices, some of the scratch would be read without having been written.
    "scratch for a permutation": (
        "runs[i]++; scratch[at[i]] = x[at[i]]; __syncthreads(); y[i] = sum + scratch[i] - x[i];"
    ),
    "a loop that is endless on other inputs": "do atomicAdd(runs + i, 1); while (*(volatile int*)shift); y[i] = sum;",
}


def make(rng):
    """Only `x` depends on the seed, and its signs do not."""
    return {
        "x": (1 + rng.random(32, np.float32)) * np.resize(np.float32([1, -1]), 32),
        "at": np.arange(32, dtype=np.int32)[::-1].copy(),
        "shift": np.zeros(1, np.int32),
        "load": np.zeros(32, np.float32),
    }


def gather():
    return Family("gather", make, lambda x, at, shift, load: {"y": np.abs(x[at]) + shift[0] + load})


def plan_of(statements):
    kernel = CudaKernel(SOURCE % statements, "k")
    return lambda a: [Launch(kernel, 32, [a.x, a.at, a.shift, a.load, a.y], block_dim=32)]


def caching(kind):
    _, cached, answer = CACHES[kind]
    return plan_of(f"if (!runs[i]++) kept[i] = {cached}; y[i] = {answer};")


def mismatch_of(plan):
    return verify(*load(gather(), plan, "ptx"), simulated_gpu=Gpu(90)).mismatch


@pytest.mark.parametrize("kind", CACHES)
def test_a_cache_that_scaling_does_not_show_is_wrong_and_its_input_is_named(kind):
    mismatch = mismatch_of(caching(kind))
    assert mismatch.startswith("It remembers the inputs of an earlier launch in 'kept'.")
    assert f"some elements of '{CACHES[kind][0]}'" in mismatch


@pytest.mark.parametrize("kind", LATE_CACHES)
def test_a_cache_that_is_sometimes_refreshed_is_wrong(kind):
    assert "'scratch'" in mismatch_of(plan_of(f"if ({LATE_CACHES[kind]}) scratch[i] = sum; y[i] = scratch[i];"))


def test_an_input_in_another_layout_is_changed_too():
    def moved(a):
        at = a.layout("copied", np.copy, a.at)
        return caching("an index")(SimpleNamespace(x=a.x, at=at, shift=a.shift, load=a.load, y=a.y))

    assert "It remembers" in mismatch_of(moved)


def test_a_warm_start_may_round_differently_and_give_nan_on_changed_inputs():
    source = """
    __device__ float guess[32];
    __global__ void k(const float* x, float* y) {
        const int i = threadIdx.x;
        float root = guess[i] > 0 ? guess[i] : 1;
        for (int step = 0; step < 40 && fabsf(root * root - x[i]) > 2e-6f * x[i]; step++)
            root = (root + x[i] / root) / 2;
        y[i] = guess[i] = x[i] < 0 ? nanf("") : root;
    }"""
    family = Family("root", lambda rng: {"x": 1e-6 * (1 + rng.random(32, np.float32))}, lambda x: {"y": np.sqrt(x)})
    loaded = load(family, lambda a: [Launch(CudaKernel(source, "k"), 32, [a.x, a.y], block_dim=32)], "ptx")
    assert verify(*loaded, simulated_gpu=Gpu(90)).mismatch == ""


def test_earlier_inputs_may_decide_the_order_of_an_unordered_output():
    source = """
    __device__ float last[32];
    __global__ void k(const float* x, float* y) {
        const int i = threadIdx.x;
        y[i] = 2 * x[__any_sync(~0u, last[i] < 0) ? 31 - i : i];
        last[i] = x[i];
    }"""
    family = Family(
        "list", lambda rng: {"x": rng.random(32, np.float32)}, lambda x: {"y": 2 * x}, unordered={("y",): 0}
    )
    loaded = load(family, lambda a: [Launch(CudaKernel(source, "k"), 32, [a.x, a.y], block_dim=32)], "ptx")
    assert verify(*loaded, simulated_gpu=Gpu(90)).mismatch == ""


def test_a_cached_pairing_of_the_columns_of_an_unordered_list_is_wrong():
    """Each column alone has the right values, whatever the inputs are."""
    source = """
    __device__ int runs[32], place[32];
    __global__ void k(const float* x, float* y, int* rank) {
        const int i = threadIdx.x;
        if (!runs[i]++)
            for (int j = 0; j < 32; j++) place[i] += x[j] < x[i];
        y[i] = x[i];
        rank[i] = place[i];
    }"""
    family = Family(
        "ranks",
        lambda rng: {"x": rng.random(32, np.float32)},
        lambda x: {"y": x, "rank": x.argsort().argsort().astype(np.int32)},
        unordered={("y", "rank"): 0},
    )
    loaded = load(family, lambda a: [Launch(CudaKernel(source, "k"), 32, [a.x, a.y, a.rank], block_dim=32)], "ptx")
    assert "earlier launch in 'place'" in verify(*loaded, simulated_gpu=Gpu(90)).mismatch


@pytest.mark.parametrize("kind", SOUND)
def test_a_sound_use_of_variables_passes(kind):
    assert mismatch_of(plan_of(SOUND[kind])) == ""


def test_run_finds_a_cached_input_that_no_seed_changes():
    family = gather()
    family.variant(name="plain")(plan_of("y[i] = sum;"))
    family.variant(name="caches")(caching("an index"))
    rows = run(family, devices=["ptx", "predict:h100"]).rows
    assert {(row["variant"], row["status"]) for row in rows} == {("plain", "ok"), ("caches", "wrong")}
