"""Existing Warp code, recorded as steps."""

import numpy as np
import pytest
import warp as wp
from warp import launch

from lab import Family, Record
from lab.errors import Unsupported
from lab.model.program import leaves
from tests.support import checked, load

family = Family(
    "sums", lambda rng: {"x": rng.random((6, 64), dtype=np.float32)}, lambda x: {"y": 3 * x.sum(axis=1) + 1}
)


@wp.struct
class Scaling:
    factor: float
    sums: wp.array[float]


@wp.kernel
def row_sums(x: wp.array2d[float], sums: wp.array[float]):
    row = wp.tid()
    wp.tile_store(sums, wp.tile_sum(wp.tile_load(x[row], shape=64)), offset=row)


@wp.kernel
def add_scaled(scaling: Scaling, y: wp.array[float]):
    y[wp.tid()] += scaling.factor * scaling.sums[wp.tid()]


def existing(x, y):
    scaling = Scaling()
    scaling.factor, scaling.sums = 3.0, wp.zeros(6, dtype=float, device=x.device)
    wp.launch_tiled(row_sums, dim=[6], inputs=[x], outputs=[scaling.sums], block_dim=32)
    wp.copy(y[:3], wp.array([1.0, 1.0, 1.0], dtype=float))
    y[3:].fill_(1.0)
    launch(add_scaled, dim=6, inputs=[scaling, y], device=x.device)


@pytest.mark.parametrize("device", ["cpu", "ptx", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_launches_structs_tiles_fills_and_copies_become_steps(device):
    def plan(a):
        return [Record(existing, [a.x, a.y])]

    kinds = [type(op).__name__ for op in leaves(load(family, plan, device)[0].program.ops)]
    assert kinds == ["FillOp", "KernelOp", "CopyOp", "FillOp", "KernelOp"]
    assert checked(family, plan, device).complaint == ""


@wp.kernel
def weigh(x: wp.array2d[float], weights: wp.array[float], shift: wp.vec2, y: wp.array[float]):
    for column in range(64):
        y[wp.tid()] += weights[column] * x[wp.tid(), column]
    y[wp.tid()] += shift[0]


def test_host_data_cached_arrays_and_vectors_keep_the_values_that_they_had():
    kept = {}

    def stateful(x, y):
        if not kept:
            kept["ones"] = wp.full(64, 1.0)
        shift = wp.vec2(3.0, 0.0)
        y.zero_()
        wp.launch(weigh, 6, [x, kept["ones"], shift, y])
        shift[0] = -2.0
        wp.launch(weigh, 6, [x, wp.from_numpy(np.full(64, 2, np.float32)), shift, y])

    assert [checked(family, lambda a: [Record(stateful, [a.x, a.y])], d).complaint for d in ("cpu", "ptx")] == ["", ""]


def test_work_on_the_first_call_only_is_refused_every_time():
    calls = []

    def warms_up(x, y):
        calls.append(existing(x, y) if not calls else y.zero_())

    for _ in range(2):
        with pytest.raises(Unsupported, match="its first call launches other kernels"):
            load(family, lambda a: [Record(warms_up, [a.x, a.y])])


def reads_back(x, y):
    existing(x, y)
    if y.numpy()[0] > 0:
        y.zero_()


def swallows_the_refusal(x, y):
    try:
        y.numpy()
    except Exception:
        existing(x, y)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (reads_back, "reads an array back to the host"),
        (swallows_the_refusal, "reads an array back to the host"),
        (lambda x, y: wp.utils.array_sum(x[0], out=y[:1]), "array_sum"),
        (lambda x, y: np.asarray(y).fill(0), "another library"),
    ],
)
def test_what_cannot_be_recorded_is_refused_with_the_reason(function, reason):
    with pytest.raises(Unsupported, match=f"{reason}.*Use Call"):
        load(family, lambda a: [Record(function, [a.x, a.y])])
    assert wp.launch is launch
