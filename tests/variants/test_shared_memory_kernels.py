"""Tests the CUDA C++ kernels of `jtdaj`, `solver_init` and `transport` in cases that their experiments do not have."""

import numpy as np
import pytest

from lab import Unsupported, run
from tests.support import checked, write
from variants import jtdaj, solver_init, transport
from variants.jtdaj.triangle import Triangle
from variants.rigid import constraints


@pytest.mark.parametrize("nv", [1, 2, 5, 22, 27, 35, 81])
def test_the_triangle_maps_to_global_memory_in_whole_sectors(nv):
    triangle = Triangle.for_dofs(nv)
    rows, columns = np.triu_indices(nv)
    words = triangle.row_offsets[rows] + columns
    assert np.array_equal(4 * triangle.global_quads[words // 4] + words % 4, rows * triangle.pitch + columns)
    first, second = triangle.global_quads.reshape(-1, 2).T  # The two quads of each sector.
    assert not (first % 2).any() and np.array_equal(second, first + 1) and second.max() < triangle.pitch**2 // 4


def with_groups_reversed(arrays):
    """Return the same rows, with the groups stored in J from the last to the first."""
    moved = {name: arrays[name].copy() for name in ("rowadr", "colind", "J")}
    for world, (nefc, ngroup) in enumerate(zip(arrays["nefc"], arrays["ngroup"], strict=True)):
        end = arrays["J"].shape[1]
        for rows in np.split(np.arange(nefc), arrays["group_start"][world, :ngroup])[1:]:
            start, size = arrays["rowadr"][world, rows[0]], arrays["rownnz"][world, rows].sum()
            moved["rowadr"][world, rows] += end - size - start
            for name in ("colind", "J"):
                moved[name][world, end - size : end] = arrays[name][world, start : start + size]
            end -= size
    return arrays | moved


@pytest.mark.parametrize(("family", "variant"), [(jtdaj.family, "staged"), (solver_init.family, "fused_warp")])
def test_groups_may_lie_anywhere_in_J(tmp_path, family, variant):
    arrays = constraints.from_model("three_humanoids", True)
    five_worlds = {name: arrays[name][:5] for name in family.shapes if name not in constraints.MASS_INDICES}
    mass_indices = {name: arrays[name] for name in constraints.MASS_INDICES}
    np.savez(tmp_path / "rows.npz", **with_groups_reversed(five_worlds), **mass_indices)
    rows = run(family.name, devices=["ptx"], variants=[variant], inputs=tmp_path / "rows.npz").rows
    assert [row["status"] for row in rows if row["variant"] == variant] == ["ok"]


def chain_on_a_floor(folder, links):
    link = '<body pos=".1 0 0"><joint type="ball" damping="1"/><geom size=".02" conaffinity="0"/>'
    chain = f'<body pos="0 0 .019">{link * links}{"</body>" * links}</body>'
    floor = '<geom type="plane" size="9 9 1"/>'
    return str(write(folder / "chain.xml", f"<mujoco><worldbody>{floor}{chain}</worldbody></mujoco>"))


@pytest.mark.parametrize("links", [1, 4, 5, 6])
def test_patches_splits_the_rows_of_a_small_model_among_parts_of_the_warp(tmp_path, links):
    """3, 12, 15 and 18 dofs take 4, 4, 2 and 2 parts. The last has no room to pair its lanes."""
    model = chain_on_a_floor(tmp_path, links)
    result = checked(jtdaj.family, "patches", "ptx", model=model, worlds=5)
    assert result.mismatch == "" and result.deterministic


@pytest.mark.parametrize(
    ("family", "variant", "axes"),
    [
        (jtdaj.family, "patches", {"model": "hand", "worlds": 1}),
        (transport.family, "whole_sectors", {"tracks": 1}),
        (transport.family, "packed", {"tracks": 1}),
    ],
)
def test_asynchronous_copies_are_skipped_before_sm_80(family, variant, axes):
    with pytest.raises(Unsupported, match="sm_80 or later"):
        checked(family, variant, "ptx", arch=75, **axes)


@pytest.mark.parametrize(("family", "variant"), [(jtdaj.family, "patches"), (solver_init.family, "fused_warp_dense")])
@pytest.mark.parametrize("links", [0, 10, 24])
def test_chains_on_a_floor(tmp_path, family, variant, links):
    """The chains have 0, 30 and 72 dofs. 30 need two patches per lane, and 72 give rows longer than a warp."""
    assert checked(family, variant, "ptx", model=chain_on_a_floor(tmp_path, links), worlds=5).mismatch == ""
