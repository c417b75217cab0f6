"""Tests the replacement for the start of MuJoCo Warp's island solver, on the scenes in island_scenes.py."""

import shutil
from pathlib import Path

import pytest

from lab.formats.results import read_results
from tests.support import ROOT, lab

pytest.importorskip("mujoco_warp")

SCENES = Path(__file__).with_name("island_scenes.py")


def swapped(folder, swap, *scenes, status=0):
    """Run the scenes with a replacement. Return that run, and what the command has printed."""
    options = ["--device", "ptx", "--out", "seen", "--swap", swap]
    done = lab(folder, "capture", *options, "--", SCENES, *scenes, out="seen", status=status)
    return read_results(done.folder).cases[-1], done.text


def test_every_kind_of_group_and_row_agrees_and_a_strided_array_is_declined(tmp_path):
    run, text = swapped(tmp_path, "mjwarp:island_start")
    assert "agrees with 'init_rows to dense_rows_h' in all 7 launches" in text
    assert "'M_in' is strided" in text
    assert not run.warning
    assert not [hazard for hazard in run.hazards if not hazard.harmless]


def test_a_hessian_without_the_friction_of_dofs_is_caught(tmp_path):
    mutant = shutil.copytree(ROOT / "variants" / "mjwarp" / "islands", tmp_path / "mutant")
    source = (mutant / "start.cu").read_text()
    (mutant / "start.cu").write_text(source.replace("add_entry(pool, diagonal, diagonal, weight);", ""))
    _, text = swapped(tmp_path, f"{mutant / 'start.py'}:island_start", "three tiles", status=1)
    assert "pool_seed_H_out[" in text
