"""Predicts whole steps of MuJoCo Warp 3.12, beside the times that its developers measured for each stage."""

import argparse
import csv
import os
import subprocess
import sys
from pathlib import Path

from lab.formats.results import read_results
from lab.model.captures import Caller
from lab.report.document import Table
from lab.report.words import number
from validation.page import redraw

_PROGRAM = Path(__file__).parent.parent / "benchmarks" / "step.py"
_SCENES = ("humanoid", "three_humanoids")
_AGES = (150, 500, 850)  # Their times are means over 1000 steps from the first keyframe.
_STAGES = {
    "step": "the whole step",
    "step.forward.solve": "solve",
    "step.forward.fwd_position": "fwd_position",
    "step.forward.fwd_position.fwd_kinematics": "· fwd_kinematics",
    "step.forward.fwd_position.crb": "· crb",
    "step.forward.fwd_position.collision": "· collision",
    "step.forward.fwd_position.make_constraint": "· make_constraint",
    "step.forward.fwd_velocity": "fwd_velocity",
    "step.forward.fwd_acceleration": "fwd_acceleration",
    "step.forward.sensor_acc": "sensor_acc",
    "step.forward.fwd_actuation": "fwd_actuation",
    "step.euler": "euler",
}


def _rows(path: Path, scene: str) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return [row for row in csv.DictReader(file) if row["scene"] == scene]


def captured(folder: Path, peer: Path, out: Path, scene: str, age: int) -> list[Caller]:
    """One step at that age. A capture that is in `out` already is read again."""
    (settings,) = _rows(folder / "timings" / "mujoco_warp_scenes.csv", scene)
    result = out / f"{scene}-{age}"
    if not result.exists():
        command = [sys.executable, "-m", "lab", "capture", "--device=predict:rtx_6000_ada", "--keep=0"]
        command += [f"--out={result}", "--", str(_PROGRAM), str(folder / "models" / f"{scene}.xml")]
        command += [f"--worlds={settings['nworld']}", f"--nconmax={settings['nconmax']}"]
        command += [f"--njmax={settings['njmax']}", "--ages", str(age), str(age)]
        subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(peer)})
    (case,) = read_results(result).cases
    assert case.capture and not any(kernel.status in ("skipped", "failed") for kernel in case.capture.kernels)
    return case.capture.callers


def stage_us(callers: list[Caller], stage: str) -> float:
    """A stage is a function of the peer's, within those that its dotted name lists."""
    return sum(caller.cost for caller in callers if set(stage.split(".")) <= set(caller.functions))


def main() -> None:
    """Draw the table `steps` of the validation page."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="It has the others' files, in timings/ and models/.")
    parser.add_argument("peer", type=Path, help="Where pip's --target put mujoco-warp 3.12.0 and mujoco 3.12.0.")
    parser.add_argument("out", type=Path, help="For the captures.")
    given = parser.parse_args()
    header, rows = ["stage"], [[name] for name in _STAGES.values()]
    for scene in _SCENES:
        stages = _rows(given.folder / "timings" / "mujoco_warp_stages.csv", scene)
        measured = {row["stage"]: float(row["time_per_step_us"]) for row in stages}
        callers = [each for age in _AGES for each in captured(given.folder, given.peer, given.out, scene, age)]
        header += [f"{scene}: their µs", "predicted µs", "error"]
        for row, stage in zip(rows, _STAGES, strict=True):
            predicted = stage_us(callers, stage) / len(_AGES)
            row += [number(measured[stage]), number(predicted), f"{predicted / measured[stage] - 1:+.0%}"]
    redraw({"steps": Table(header, rows)})


if __name__ == "__main__":
    main()
