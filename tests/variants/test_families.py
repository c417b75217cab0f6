"""Runs every built-in variant, on generated inputs and on published models."""

import pytest

from lab.errors import Unsupported
from lab.model.family import variants_of
from lab.runner import catalog
from lab.runner.property_test import check_variant
from tests.simulated_gpu import stand_in
from tests.support import MODELS, checked, lab, shared

CASES = [(family, variant) for family in catalog.builtin_families() for variant in catalog.builtin_variants(family)]
RIGID_CASES = [case for case in CASES if case[0] not in ("transport", "calibration", "convolution")]
CUDA_CPP_VARIANTS = {
    *("warp_vote", "staged", "patches", "fused_warp", "fused_warp_dense", "decomposed_staged", "packed"),
    *("direct", "shared_patch", "columns", "tiled", "front", "wrenches", "by_entry"),
}
SKIPPED_ON = {"cpu": {"scatter_sorted", "mjwarp_sorted", *CUDA_CPP_VARIANTS}, "ptx": {"library"}, "cuda": set()}


def family_named(name):
    return catalog.family_in(name, name)


@pytest.fixture
def skip_without_mujoco_warp(variant):
    if variant.startswith("mjwarp"):
        pytest.importorskip("mujoco_warp")


@pytest.mark.parametrize("name", catalog.builtin_families())
def test_list_reads_the_same_variants_from_the_source_as_importing_gives(name):
    assert sorted(catalog.builtin_variants(name)) == sorted(variants_of(family_named(name)))


@pytest.mark.parametrize("device", ["cpu", "ptx", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "variant"), CASES)
def test_on_generated_inputs(name, variant, device, skip_without_mujoco_warp):
    examples = {"solver": 2, "apply_ft": 12}.get(name, 5) if device == "ptx" else 30
    if variant == "mjwarp_tiles":  # It is compiled anew for each size.
        examples = 3
    if device == "cuda" and stand_in.is_installed():  # The variant has passed on ptx. This is about the device.
        examples = 2
        if variant in ("library", "scatter_sorted", "mjwarp_sorted"):
            pytest.skip("calls a library that cannot be simulated")
    finding = check_variant(family_named(name), variant, device, examples)
    is_skipped = variant in SKIPPED_ON[device] or variant in ("mjwarp", "mjwarp_sparse")  # Those need an MJCF model.
    assert finding.status == ("skipped" if is_skipped else "ok"), finding.reason


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("name", "variant"), RIGID_CASES)
def test_on_published_models(name, variant, model, skip_without_mujoco_warp):
    """A variant runs on the host if it can, and otherwise on ptx."""
    path = str(shared("models", f"{model}.xml"))
    device = "ptx" if variant in SKIPPED_ON["cpu"] else "cpu"
    if (variant, model) == ("wrenches", "three_humanoids"):
        with pytest.raises(Unsupported):
            checked(family_named(name), variant, device, model=path, worlds=1)
    else:
        worlds = {"cpu": 256, "ptx": 2 if name == "solver" else 16}[device]
        assert checked(family_named(name), variant, device, model=path, worlds=worlds).mismatch == ""


@pytest.mark.parametrize("block_dim", [1, 48, 128])
@pytest.mark.parametrize(
    ("name", "variant"),
    [("apply_ft", "subtree"), ("apply_ft", "warp_vote"), ("jtdaj", "owner"), ("solver_init", "fused")],
)
def test_cooperating_kernels_are_right_at_any_block_size(name, variant, block_dim):
    assert checked(family_named(name), variant, "ptx", block_dim, model="hand", worlds=5).mismatch == ""


@pytest.mark.parametrize(("name", "variant"), [case for case in RIGID_CASES if case[1].startswith("mjwarp")])
def test_mujoco_warp_runs_on_ptx(name, variant, skip_without_mujoco_warp):
    assert checked(family_named(name), variant, "ptx", model="hand", worlds=6).mismatch == ""


@pytest.mark.parametrize("name", ["jtdaj", "solver_init"])
def test_resume_keeps_mujoco_warps_results_whatever_fresh_memory_holds(name, tmp_path):
    pytest.importorskip("mujoco_warp")
    command = "run", name, "--device", "cpu", "--variants=mjwarp_sparse", "--set", "model=hand", "--set", "worlds=4"
    before = lab(tmp_path, *command, MALLOC_PERTURB_="1").rows
    assert any(row["variant"] == "mjwarp_sparse" and row["median_us"] for row in before)
    assert lab(tmp_path, *command, "--resume", MALLOC_PERTURB_="2").rows == before
