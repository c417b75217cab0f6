"""What many tests need: the command line as a user runs it, and one case in this process."""

import csv
import html
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from lab.build.lower import build
from lab.checking.outputs import run_for_outputs
from lab.checking.verify import verify
from lab.devices import device_kind, open_device
from lab.model.experiment import Experiment
from lab.model.family import Variant, axes_of, variants_of
from lab.model.platform import Gpu
from lab.model.problem import problem_at
from lab.model.results import Case, Hardware, Results, Speedup, Timing
from tests.simulated_gpu import stand_in

ROOT = Path(__file__).parent.parent
COMMAND_TIMEOUT_SECONDS = 1200  # Far above any test's time. It turns a hang into a failure.
MODELS = ("humanoid", "three_humanoids", "unitree_g1_flat", "leap_hand_cube")

DOUBLE = """
import numpy as np
import warp as wp
from lab import *

def make(rng, n=1000):
    return {"x": rng.random(n, dtype=np.float32)}

family = Family("double", make=make, reference=lambda x: {"y": 2.0 * x})

@wp.kernel
def twice(x: wp.array[float], y: wp.array[float]):
    y[wp.tid()] = 2.0 * x[wp.tid()]

@family.variant(baseline=True, deterministic=True)
def plain(a):
    return [Launch(twice, a.x.shape, [a.x, a.y])]
"""


def shared(*parts):
    path = ROOT.parent.joinpath("shared", *parts)
    if not path.exists():
        pytest.skip(f"{'/'.join(parts)} is not in ../shared")
    return path


def write(path, *pieces):
    path.write_text("".join(map(textwrap.dedent, pieces)))
    return path


def environment(**extra):
    path = os.environ["PYTHONPATH"] if stand_in.is_installed() else str(ROOT)
    return {**os.environ, "PYTHONPATH": path, **extra}


class Printed(str):
    """What a command printed. `in` also finds a phrase that was broken over two lines."""

    def __contains__(self, phrase):
        return super().__contains__(phrase) or phrase in " ".join(self.split())


@dataclass
class Outcome:
    status: int
    text: str
    folder: Path

    @property
    def rows(self):
        with (self.folder / "results.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    def row(self, variant, device=None):
        return next(row for row in self.rows if row["variant"] == variant and device in (None, row["device"]))

    @property
    def report(self):
        return (self.folder / "report.md").read_text()

    @property
    def page(self):
        return html.unescape((self.folder / "report.html").read_text())


def lab(folder, *arguments, out="out", status=0, **variables):
    """Run the command in `folder`, and require its exit status and the absence of a traceback."""
    words = [str(word) for word in arguments]
    if words[0] in ("run", "profile") and "--import" not in words:
        words += ["--out", out]
    done = subprocess.run(
        [sys.executable, "-m", "lab", *words],
        cwd=folder,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=COMMAND_TIMEOUT_SECONDS,
    )
    text = Printed(done.stdout + done.stderr)
    assert done.returncode == status, text
    assert "Traceback" not in text
    return Outcome(done.returncode, text, folder / out)


def load(family, variant, device="cpu", block_dim=None, deterministic=False, problem=None, arch=90, **axes):
    """`variant` is a name, or a function that is not registered."""
    problem = problem or problem_at(family, axes_of(family) | axes)
    runner = open_device(device, Gpu(arch))
    runner.release()
    chosen = variants_of(family)[variant] if isinstance(variant, str) else Variant("planted", variant, deterministic)
    return runner.load(build(chosen, problem, runner.platform, block_dim)), problem


def checked(*arguments, **keywords):
    return verify(*load(*arguments, **keywords))


def outputs(*arguments, **keywords):
    loaded, _ = load(*arguments, **keywords)
    return run_for_outputs(loaded)


def timed_case(variant, microseconds, baseline=None, device="cpu", width=0.01, **axes):
    """A stored row, as input for the code that reads results."""
    case = Case(
        "sweep",
        "toy",
        variant,
        device,
        axes,
        "ok",
        device_kind(device).grade,
        plan=f"{variant}{microseconds}",
        code=variant,
    )
    case.timing = Timing(microseconds, [microseconds] * 10, "method", {"step": microseconds})
    ratio = (baseline or microseconds) / microseconds
    case.speedup = Speedup(ratio, ratio / (1 + width), ratio * (1 + width)) if baseline else Speedup(1, 1, 1)
    case.verdict = "baseline" if baseline is None else "faster" if ratio > 1 else "slower"
    return case


def results_of(cases, experiment=None, hardware="Some CPU"):
    experiment = experiment or Experiment("toy", name="sweep", question="Which?", baseline=cases[0].variant)
    devices = {case.device: Hardware(hardware) for case in cases}
    return Results(complete=True, devices=devices, experiments={"sweep": experiment}, cases=cases)
