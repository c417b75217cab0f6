"""Kernels in the manner of Triton's tutorials. `BUG` plants a mistake in each."""

from types import ModuleType

import ml_dtypes
import numpy as np
import triton
import triton.language as tl

from lab import Family, Launch, TritonKernel

TYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


@triton.jit
def row_softmax(x, y, columns, BLOCK: tl.constexpr, BUG: tl.constexpr):
    at = tl.program_id(0) * columns + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < columns
    row = tl.load(x + at, mask=inside, other=0.0 if BUG else -float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row, axis=0))
    tl.store(y + at, weights / tl.sum(weights, axis=0), mask=inside)


@triton.jit
def mean_of(values, count):
    return tl.sum(values, axis=0) / count


@triton.heuristics({"BLOCK": lambda arguments: triton.next_power_of_2(arguments["columns"])})
@triton.jit
def layer_norm(x, y, columns, epsilon, BLOCK: tl.constexpr, BUG: tl.constexpr):
    at = tl.program_id(0) * columns + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < columns
    row = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    centred = tl.where(inside, row - mean_of(row, columns), 0.0)
    normal = centred / tl.sqrt(mean_of(centred * centred, columns) + epsilon)
    tl.store(y + at, normal, mask=inside | BUG)  # the store of layer_norm


@triton.autotune([triton.Config({"TILE": 32, "DEPTH": 32}, num_warps=4, num_stages=3)], key=["m"])
@triton.jit
def product(a, b, c, m, n, k, b_rows, b_columns, TILE: tl.constexpr, DEPTH: tl.constexpr, BUG: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k - 16 if BUG else k, DEPTH):
        along = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * k + along[None, :], mask=(rows < m) & (along[None, :] < k), other=0.0)
        at = along[:, None] * b_rows + columns * b_columns
        total = tl.dot(left, tl.load(b + at, mask=(along[:, None] < k) & (columns < n), other=0.0), total)
    tl.store(c + rows * n + columns, total, mask=(rows < m) & (columns < n))


def rows_of(rng, rows=5, columns=300, kind="float32"):
    return {"x": rng.normal(size=(rows, columns)).astype(TYPES[kind])}


def softmax_of(x):
    weights = np.exp(x.astype(float))
    return {"y": weights / weights.sum(axis=1, keepdims=True)}


def normal_of(x):
    x = x.astype(float)
    return {"y": (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5)}


def matrices(rng, m=72, n=48, k=80, kind="float32"):
    return {"a": rng.normal(size=(m, k)).astype(TYPES[kind]), "b": rng.normal(size=(k, n)).astype(TYPES[kind])}


def families(kind):
    """By name, each with the variants `right` and `wrong`."""
    narrow = {"dtypes": dict.fromkeys("yc", TYPES[kind])}
    loose = {"tolerance": 3e-3} if kind == "float32" else {}  # Triton multiplies float32 as tf32.
    found = {
        "softmax": Family("softmax", rows_of, softmax_of, **narrow),
        "layer_norm": Family("layer_norm", rows_of, normal_of, **narrow),
        "product": Family(
            "product", matrices, lambda a, b: {"c": a.astype(float) @ b.astype(float)}, **narrow, **loose
        ),
    }
    for name, bug in (("right", False), ("wrong", True)):
        for family, plan in zip(found.values(), (softmax_plan, layer_norm_plan, product_plan), strict=True):
            family.variant(name=name)(lambda a, plan=plan, bug=bug: plan(a, bug))
    return found


def softmax_plan(a, bug):
    return [Launch(TritonKernel(row_softmax, BLOCK=512, BUG=bug, num_warps=4), len(a.x), [a.x, a.y, a.x.shape[1]])]


def layer_norm_plan(a, bug):
    return [Launch(TritonKernel(layer_norm, BUG=bug), len(a.x), [a.x, a.y, a.x.shape[1], 1e-5])]


def product_plan(a, bug, transposed=False, **keywords):
    (m, k), n, tile = a.a.shape, a.b.shape[1], keywords.get("TILE", 32)
    b = a.layout("B by columns", lambda b: b.T, a.b).transpose() if transposed else a.b
    arguments = [a.a, b, a.c, m, n, k, *(stride // b.dtype.itemsize for stride in b.strides)]
    return [Launch(TritonKernel(product, BUG=bug, **keywords), (-(-m // tile), -(-n // tile)), arguments)]


softmax = families("bfloat16")["softmax"]


settings = ModuleType("settings")
settings.GAIN = tl.constexpr(2.0)


@triton.jit
def scale(x, BLOCK: tl.constexpr):
    at = x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(at, tl.load(at) * settings.GAIN)
