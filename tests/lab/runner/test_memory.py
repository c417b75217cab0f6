"""The ways in which a run saves memory leave its verdicts as they are."""

import numpy as np
import pytest
import warp as wp

from lab import Batch, Family, Launch, run
from lab.devices import base
from lab.execution.workers import Workers
from lab.runner import memory_shares


@wp.kernel
def copy_and_change(x: wp.array2d[float], y: wp.array2d[float], changed_item: int):
    item, column = wp.tid()
    y[item, column] = x[item, column]
    if item == changed_item and column == 3:
        x[item, column] = -1.0


def copying(is_batch=True, batch_last=False):
    def make(rng):  # The values are new each time, so that no verdict is in the cache.
        x = np.random.default_rng().random((7 if is_batch else 50, 5), np.float32)
        return Batch({"x": x}, 50) if is_batch else {"x": x}

    def variant(changed_item):
        return lambda a: [
            Launch(copy_and_change, a.x.shape, [a.batch_last(a.x) if batch_last else a.x, a.y, changed_item])
        ]

    family = Family("copy", make, lambda x: {"y": x})
    family.variant(name="sound")(variant(-1))
    family.variant(name="changes_input")(variant(41))
    return family


@pytest.mark.parametrize(
    ("layout", "element"), [({}, "x[41, 3]"), ({"is_batch": False}, "x[41, 3]"), ({"batch_last": True}, "[3, 41]")]
)
def test_a_changed_input_is_found_in_a_later_piece(monkeypatch, layout, element):
    monkeypatch.setattr(base, "_PIECE_BYTES", 64)  # The worker is forked, so it sees this.
    sound, faulty = run(copying(**layout), devices="ptx").rows
    assert (sound["status"], faulty["status"]) == ("ok", "wrong") and element in faulty["reason"]


@pytest.mark.parametrize(("room", "expected"), [(1 << 20, [1]), (1000, [1, 2])])
def test_only_a_large_task_is_postponed_and_it_gets_the_same_verdicts(monkeypatch, room, expected):
    monkeypatch.setattr(memory_shares, "_WORKER_BYTES", memory_shares._SHARE_BYTES - room)
    shares = []
    start = Workers._start
    monkeypatch.setattr(
        Workers, "_start", lambda self, job: (job.platform and shares.append(job.memory_shares), start(self, job))
    )
    assert [row["status"] for row in run(copying(), devices="ptx").rows] == ["ok", "wrong"]
    assert shares == expected
