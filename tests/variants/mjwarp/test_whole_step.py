"""Tests `capture --swap mjwarp` on whole steps of MuJoCo Warp, with the settings that a replacement must decline."""

import re
from pathlib import Path

import pytest

from lab.formats.results import read_results
from tests.support import lab, write

pytest.importorskip("mujoco_warp")

STEP = Path(__file__).parents[3] / "benchmarks" / "step.py"
LEG = """
<body pos="{x} 0 -.05">
  <joint name="hip{x}" axis="0 1 0" range="-20 20" frictionloss=".1"/>
  <geom type="capsule" size=".02" fromto="0 0 0 0 0 -.1"/>
  <body pos="0 0 -.1">
    <joint name="knee{x}" axis="1 0 0" range="-5 5"/><geom type="capsule" size=".02" fromto="0 0 0 0 .03 -.1"/>
  </body>
</body>
"""
WALKER = f"""
<mujoco>
  <default><joint armature=".01"/></default>
  <worldbody>
    <geom type="plane" size="9 9 1"/>
    <body pos="0 0 .27"><freejoint/><geom size=".05"/>{LEG.format(x=-0.05)}{LEG.format(x=0.05)}</body>
  </worldbody>
  <actuator><motor joint="hip0.05"/><position joint="knee0.05" kp="3"/></actuator>
</mujoco>
"""


def swapped_step(folder, *options):
    """Take three steps with the replacements. Return the swapped run, and the error of each run against C MuJoCo."""
    model = write(folder / "walker.xml", WALKER)
    sizes = ["--worlds", "5", "--steps", "3", "--ages", "20", "300", "--nconmax", "16", "--njmax", "64"]
    done = lab(folder, "capture", "--out", "seen", "--swap", "mjwarp", "--", STEP, model, *sizes, *options, out="seen")
    _, swapped = read_results(done.folder).cases
    assert swapped.status == "ok"
    original_error, error = map(float, re.findall(r"and (\S+) at most", done.text))
    assert error <= 2 * original_error + 1e-6
    return swapped


def declined(run):
    """Return the reason for which each kernel or chain was left to MuJoCo Warp."""
    found = (re.search(r"declined .* of '(.*?)': (.*)", remark) for remark in run.remarks)
    return dict(match.groups() for match in found if match)


def test_every_replacement_that_is_launched_runs_without_a_hazard_or_a_warning(tmp_path):
    run = swapped_step(tmp_path)
    assert declined(run).keys() == {"nxn_broadphase"}  # The model has too few pairs of geoms for a gain.
    assert {"solve_megakernel_onchip", "efc_contact_jac_dense", "crb_subtree to M"} <= set(run.capture.swapped)
    assert not run.warning
    assert not [hazard for hazard in run.hazards if not hazard.harmless]


@pytest.mark.parametrize(
    ("options", "kernel", "reason"),
    [
        (["--solver", "cg"], "tile_cholesky_factorize_solve_block", "factor"),
        (["--noslip", "3"], "tile_cholesky_factorize_solve_block", "factor"),
        (["--cone", "elliptic"], "efc_contact_jac_dense", "elliptic"),
        (["--sleep"], "crb_subtree to M", "sleep"),
        (["--strided"], "crb_subtree to M", "strided"),
    ],
    ids=["cg", "noslip", "elliptic", "sleeping", "strided"],
)
def test_an_unsupported_setting_is_left_to_mujoco_warp(options, kernel, reason, tmp_path):
    assert reason in declined(swapped_step(tmp_path, *options))[kernel]
