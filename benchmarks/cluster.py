"""How many workers one coordinator can keep busy. docs/cluster.md has the method and the figures.

It starts a Dask scheduler and its workers on loopback, and sends them cheap cases through `run`.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import distributed
import psutil

from lab import run
from lab.model.results import Case
from lab.runner.session import Listener

FAMILY = """
import time

import numpy as np
from lab import CudaKernel, Family, Launch

SOURCE = 'extern "C" __global__ void copy(const float* x, float* y) { y[threadIdx.x] = x[threadIdx.x]; }'


def make(rng, point=0, hold=0.0):
    return {"x": rng.random(32, np.float32) + point, "hold": hold}


family = Family("cheap", make, lambda x: {"y": x})


@family.variant
def copy(a):
    time.sleep(a.hold)
    return [Launch(CudaKernel(SOURCE, "copy"), 32, [a.x, a.y], block_dim=32)]
"""
# The workers share one process, where Dask's watching of each would cost more than the cases do.
QUIET = {"DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False", "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "2s"}
QUIET |= {"DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "10s"}
PATIENCE_SECONDS = 900


@dataclass
class Clocks:
    """Seconds: on the wall, and of each process's CPU."""

    wall: float
    coordinator: float
    scheduler: float


class Stopwatch(Listener):
    """Reads the clocks as each row arrives."""

    def __init__(self, scheduler: psutil.Process) -> None:
        self.scheduler, self.readings = scheduler, list[Clocks]()

    def row(self, case: Case) -> None:
        used = self.scheduler.cpu_times()
        self.readings.append(Clocks(time.monotonic(), time.process_time(), used.user + used.system))


@contextlib.contextmanager
def dask(*arguments: str) -> Iterator[subprocess.Popen]:
    """One of Dask's commands, which ends with all its children."""
    command = [sys.executable, "-m", "dask", *arguments]
    process = subprocess.Popen(command, env=os.environ | QUIET, stderr=subprocess.DEVNULL, process_group=0)
    try:
        yield process
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def cluster(workers: int, folder: Path) -> Iterator[tuple[str, psutil.Process]]:
    """The scheduler's address and its process."""
    note = folder / "scheduler.json"
    loopback = ["--host=127.0.0.1", "--port=0", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    options = {"nthreads": 1, "memory_limit": 0, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    specification = {number: {"cls": "distributed.Worker", "opts": options} for number in range(workers)}
    with (
        dask("scheduler", *loopback, f"--scheduler-file={note}") as scheduler,
        distributed.Client(scheduler_file=str(note), set_as_default=False) as client,
        dask("spec", client.scheduler.address, "--spec", json.dumps(specification)),
    ):
        client.wait_for_workers(workers, timeout=PATIENCE_SECONDS)
        yield client.scheduler.address, psutil.Process(scheduler.pid)


def main() -> None:
    """Print the rate and the costs of the middle half of the cases, when every worker has started and has work."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=100)
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--hold", type=float, default=5.0, help="Seconds for which a case sleeps in its worker.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, cluster(given.workers, Path(scratch)) as (address, scheduler):
        os.chdir(scratch)
        Path("cheap.py").write_text(FAMILY)
        run("cheap.py", devices=["ptx"])  # Fills the cache, so that the workers do not all compile at once.
        stopwatch, axes = Stopwatch(scheduler), {"point": list(range(given.cases)), "hold": given.hold}
        options = {"cluster": address, "timeout": PATIENCE_SECONDS, "_listener": stopwatch}
        outcome = run("cheap.py", devices=["ptx"], axes=axes, out="out", **options)
    assert [row["status"] for row in outcome.rows] == ["ok"] * given.cases
    count = given.cases // 2
    first, last = stopwatch.readings[count // 2], stopwatch.readings[count // 2 + count]
    rate = count / (last.wall - first.wall)
    print(f"{rate:.1f} cases a second, so the workers spent {rate * given.hold / given.workers:.0%} of the time held")
    print(f"coordinator: {1e3 * (last.coordinator - first.coordinator) / count:.1f} ms of CPU for each case")
    print(f"scheduler: {1e3 * (last.scheduler - first.scheduler) / count:.1f} ms of CPU for each case")


if __name__ == "__main__":
    main()
