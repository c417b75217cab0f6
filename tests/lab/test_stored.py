"""Files of each released format must keep opening. Add new ones beside these, and never change these."""

from pathlib import Path

from lab.formats.experiments import read_experiment
from tests.support import lab

STORED = Path(__file__).with_name("stored")


def test_an_experiment_of_format_1():
    experiment = read_experiment(STORED / "experiment.toml")
    assert (experiment.axes, experiment.policy.deterministic, experiment.goals[0].at_most) == ({"n": [40]}, True, 3)


def test_results_and_a_pack_of_format_1(tmp_path):
    redrawn = lab(tmp_path, "report", STORED, "--out", "out")
    rerun = lab(tmp_path, "run", STORED / "pack.zip", "--device", "ptx", out="again")
    assert redrawn.row("refilled", "cpu")["speedup"] and "| met |" in redrawn.report
    assert rerun.rows == redrawn.rows[2:]
