"""Experiment files, and how options change them."""

import pytest

from lab.errors import UsageError
from lab.model.experiment import FamilyInfo
from lab.model.platform import Gpu
from lab.model.run_options import RunOptions
from lab.runner import catalog
from lab.runner.listener import Listener
from lab.runner.resolve_targets import resolve_targets
from lab.runner.tasks import make_tasks

# These variants have a `[[target]]` table, but run only when --variants names them.
ON_REQUEST = {"solver_init": {"fused_warp_dense"}}
CLEAN = """format = 1
family = "apply_ft"
variants = ["gather"]

[axes]
loaded = [0, 1]

[device.cpu]
worlds = 16
"""


def describe(origin):
    return [
        FamilyInfo(
            "apply_ft",
            {"worlds": 64, "loaded": 1.0, "model": "humanoid"},
            ["scatter", "gather", "subtree", "mjwarp_scatter"],
            "scatter",
        )
    ]


def cases(path, device="cpu", **fields):
    options = RunOptions([str(path)], **fields)
    (resolved,) = resolve_targets(options, describe, Listener())
    return [
        (spec.variant, spec.axes["worlds"], spec.axes["loaded"])
        for task in make_tasks(resolved, device, options, Gpu())
        for spec in task.specs
    ]


def test_device_tables_and_options_override_the_axes_and_the_baseline_is_added(tmp_path):
    (path := tmp_path / "e.toml").write_text(CLEAN)
    assert cases(path) == [("scatter", 16, 0), ("gather", 16, 0), ("scatter", 16, 1), ("gather", 16, 1)]
    assert cases(path, "ptx")[0] == ("scatter", 64, 0)
    assert cases(path, variants=["subtree"], axes={"worlds": ["1e3"], "loaded": [".5"]}) == [
        ("scatter", 1000, 0.5),
        ("subtree", 1000, 0.5),
    ]


def test_a_byte_order_mark_and_crlf_are_accepted_and_utf_16_is_refused(tmp_path):
    (tmp_path / "clean.toml").write_text(CLEAN)
    (tmp_path / "SAVED.TOML").write_text(f"\n\n{CLEAN}\n\n", encoding="utf-8-sig", newline="\r\n")
    assert cases(tmp_path / "SAVED.TOML") == cases(tmp_path / "clean.toml")
    (tmp_path / "wide.toml").write_text(CLEAN, encoding="utf-16")
    with pytest.raises(UsageError, match="not UTF-8"):
        cases(tmp_path / "wide.toml")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[0, 1]", "[0, 1", r"e.toml: .*line 8"),
        ("variants", "varients", r"e.toml, line 3: Unknown key 'varients'. Did you mean 'variants'"),
        ('"gather"', '"gater"', r"e.toml, line 3: .*Did you mean 'gather'"),
        ("loaded", "laoded", r"e.toml, line 6: .*Did you mean 'loaded'"),
        ("16", '"many"', r"e.toml, line 9: The axis 'worlds' takes whole numbers"),
        ("format = 1", "margin = -1", r"e.toml, line 1: Expected `float` > 0"),
        ("format = 1", "format = 2", r"has format 2.*Upgrade"),
        ("apply_ft", "apply", r"e.toml, line 2: .*Did you mean 'apply_ft'"),
        ("device.cpu", "device.cdua", r"line 8: .*Did you mean 'cuda'"),
        ("[0, 1]", "[]", r"line 6: The axis 'loaded' has no values"),
        ("16", str(list(range(1, 30000))), r"The limit is 100000"),
    ],
    ids=range(11),
)
def test_a_broken_file_gets_its_path_line_and_cause(tmp_path, old, new, message):
    (path := tmp_path / "e.toml").write_text(CLEAN.replace(old, new))
    with pytest.raises(UsageError, match=message):
        cases(path)


def test_built_in_experiments_name_only_what_their_families_have():
    experiments = resolve_targets(RunOptions(), catalog.describe_families, Listener())
    assert {resolved.experiment.name for resolved in experiments} >= {*catalog.builtin_families(), "block_size"}
    for resolved in experiments:
        experiment = resolved.experiment
        named = {name for goal in experiment.goals for name in (goal.variant, *goal.against)}
        named |= {
            name for ratio in experiment.ratios for name in (ratio.variant, ratio.against) if isinstance(name, str)
        }
        on_request = ON_REQUEST.get(experiment.name, set())
        assert on_request <= set(resolved.family.variants)
        assert named <= {*experiment.variants, *on_request, "floor"}
        assert {axis for claim in (*experiment.goals, *experiment.ratios) for axis in claim.where} <= {
            *resolved.axis_defaults,
            "variant",
        }
