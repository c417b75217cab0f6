"""Tests the replacements for MuJoCo Warp's broadphase and constraint rows, by swapping them into rows_scenes.py."""

import re
import shutil
from pathlib import Path

import pytest

import variants
from tests.lab.capture.programs import capture
from tests.support import write

pytest.importorskip("mujoco_warp")

SCENES = Path(__file__).with_name("rows_scenes.py")
# For each variant: its kernel, and a mistake as a file with the text to replace in it.
REPLACEMENTS = {
    "packed_pairs": ("nxn_broadphase", "mjwarp/collision/broadphase.cu", "margin2 = 0;", "margin1 = 0;"),
    "equality_rows": ("equality_joint", "mjwarp/constraints/equality_rows.cu", "x * 4 * c[4]", "x * 3 * c[4]"),
    "friction_rows": ("friction_dof", "mjwarp/constraints/friction_rows.cu", "invweight.of(world)", "invweight.of(0)"),
    "limit_rows": ("limit_slide_hinge", "mjwarp/constraints/limit_rows.cu", "n == 0 && ", ""),
    "sparse_wrenches": ("efc_contact_jac_sparse", "mjwarp/constraints/sparse_contacts.cu", "[geom1.root]", "[0]"),
    "wrenches": ("efc_contact_jac_dense", "contact_jac/wrenches.cu", "starts &= starts - 1", "starts = 0"),
    "contact_parameters": ("efc_contact_update", "mjwarp/constraints/contact_parameters.cu", "mu) * 2", "mu) * 2.01f"),
}
# MuJoCo Warp's own kernels read some counters while other threads add to them.
WAIVERS = ["--waive=race:constraint.py:189", "--waive=race:island_parent_out"]
MUTANTS = """
from dataclasses import replace
from pathlib import Path

from lab.model.family import variants_of
from variants.mjwarp import swaps as originals

def mutate(family, name):
    @family.variant(name=f"{name}_mutant")
    def mutant(a):
        (launch,) = variants_of(family)[name].function(a)
        source = Path(__file__).parent / "mutated" / launch.kernel.source.relative_to(%r)
        return [replace(launch, kernel=replace(launch.kernel, source=source))]
    return family, f"{name}_mutant"

swaps = [mutate(family, name) for family, name in originals if name in %r]
"""
# The lab's process imports this file, and then sees as little of the originals' writes as it does on a real GPU.
UNTRACED = """
from lab.capture.swap import swap
from variants.mjwarp import swaps

trace = swap._trace_byte_uses
swap._trace_byte_uses = lambda *arguments: ({}, trace(*arguments)[1])
"""
# With this, a few worlds get the launch of a large batch, in which a warp loops over many pairs or rows.
UNSPLIT = """
from variants.mjwarp import small_batches
from variants.mjwarp.collision import broadphase
from variants.mjwarp.constraints import contact_parameters

small_batches._FILLING_WORLDS = 1
swaps = [(broadphase.family, "packed_pairs"), (contact_parameters.family, "contact_parameters")]
"""


def swapped(folder, *scenes, swap="mjwarp", status=0):
    options = ["--device", "ptx", "--keep", "0", *WAIVERS]
    done = capture(folder, *options, "--swap", swap, "--", SCENES, *scenes, status=status)
    done.comment = " ".join((done.folder / "comment.md").read_text().replace("\\", "").split())
    return done


def test_every_replacement_agrees_in_every_layout_at_overflows_and_on_the_filters_boundaries(tmp_path):
    done = swapped(tmp_path, "dense", "islands", "overflow", "boundary")
    for variant, (kernel, *_) in REPLACEMENTS.items():
        rows = [row for name, row in done.kernels.items() if name.split(".")[0] == kernel]
        assert any(f"'{variant}' agrees" in row["reason"] for row in rows), variant
    assert done.comment.count(" declined ") == done.comment.count("It does not support a sparse J.") == 3


def test_they_agree_where_only_the_writes_that_change_a_value_are_seen(tmp_path):
    write(tmp_path / "untraced.py", UNTRACED)
    done = swapped(tmp_path, "again", swap="untraced.py")
    assert "agrees with 'efc_contact_update' in all 3 launches" in done.kernels["efc_contact_update"]["reason"]


def test_they_agree_as_they_are_launched_for_many_worlds(tmp_path):
    write(tmp_path / "unsplit.py", UNSPLIT)
    done = swapped(tmp_path, "dense", "overflow", "boundary", swap="unsplit.py")
    assert "'packed_pairs' agrees" in done.kernels["nxn_broadphase"]["reason"]
    assert "'contact_parameters' agrees" in done.kernels["efc_contact_update"]["reason"]


def test_settings_that_are_not_implemented_are_declined(tmp_path):
    comment = swapped(tmp_path, "unsupported").comment
    joint_rows = ["equality_rows", "friction_rows", "limit_rows"]
    expected = {
        "It does not support elliptic cones.": ["wrenches", "sparse_wrenches", "contact_parameters"],
        "The argument 'qvel_in' is strided": ["wrenches", *joint_rows],
        "It does not support the discrete integrator.": ["contact_parameters"],
        "It does not support sleeping.": joint_rows,
        "It does not support adhesive contacts.": ["contact_parameters"],
        "It supports only the default": ["packed_pairs"],
    }
    for reason, names in expected.items():
        for name in names:
            assert re.search(rf"'{name}' declined \d+ of the launches of '\w+': {reason}", comment), (name, reason)


def test_a_mistake_in_each_replacement_is_caught(tmp_path):
    root = Path(variants.__file__).parent
    shutil.copytree(root, tmp_path / "mutated", ignore=shutil.ignore_patterns("*.py", "__pycache__"))
    for _, file, right, wrong in REPLACEMENTS.values():
        text = (root / file).read_text()
        assert right in text
        (tmp_path / "mutated" / file).write_text(text.replace(right, wrong))
    write(tmp_path / "mutants.py", MUTANTS % (str(root), list(REPLACEMENTS)))
    comment = swapped(tmp_path, "dense", "islands", swap="mutants.py", status=1).comment
    for variant, (kernel, *_) in REPLACEMENTS.items():
        assert re.search(rf"'{variant}_mutant' in place of '{kernel}[.\d]*': \w+\[[\d, ]+\] is ", comment), variant
