"""Tests the `apply_ft` family: its models, its reference, its strategy, and the special cases of its variants."""

import dataclasses

import mujoco
import numpy as np
import pytest
from hypothesis import Phase, find, given, settings

from lab import Launch
from lab.errors import UsageError
from lab.model.problem import problem_from
from lab.runner.property_test import check_variant
from tests.support import checked, outputs, write
from variants.apply_ft import family, problem
from variants.apply_ft.gather import gather_down
from variants.apply_ft.wrench import body_buffers
from variants.rigid import rollouts
from variants.rigid.trees import subtree_ends


@pytest.mark.parametrize(
    ("name", "bodies", "dofs"), [("humanoid", 17, 27), ("three_humanoids", 49, 81), ("hand", 19, 22)]
)
def test_built_in_models_give_distinct_states_and_the_reference_agrees_with_mujoco(name, bodies, dofs):
    batch = problem.make(np.random.default_rng(0), name, 8, 0.5, "add")
    assert (batch.states["ft"].shape[1], batch.states["cdof"].shape[1]) == (bodies, dofs)
    assert len(np.unique(batch.states["xipos"], axis=0)) == rollouts.STATES
    assert batch.states["ft"].any(axis=2).mean() == pytest.approx(0.5, abs=0.01)
    np.testing.assert_allclose(
        problem.reference(**batch.states, **batch.shared)["qfrc"], batch.answers["qfrc"], atol=1e-5
    )


def test_the_hand_holds_its_object():
    block = mujoco.mj_name2id(rollouts.load("hand"), mujoco.mjtObj.mjOBJ_BODY, "block")
    assert all(data.xpos[block, 2] > 0 and data.ncon > 0 for data in rollouts.states("hand"))


@pytest.mark.parametrize("device", ["cpu", "ptx", pytest.param("cuda", marks=pytest.mark.gpu)])
@given(batch=problem.examples())
def test_mask_gather_gives_the_bits_of_gather(device, batch):
    case = problem_from(family, batch)
    plain, masked = (outputs(family, name, device, problem=case)["qfrc"] for name in ("gather", "mask_gather"))
    assert plain.tobytes() == masked.tobytes()


def test_scatter_depends_on_order_once_several_bodies_are_loaded_and_mask_gather_never():
    deterministic = [
        checked(family, name, "ptx", worlds=8, loaded=share).deterministic
        for name in ("scatter", "mask_gather")
        for share in (0.0, 0.5)
    ]
    assert deterministic == [True, False, True, True]


@pytest.mark.parametrize("loaded", [0.0, 0.5])
@pytest.mark.parametrize("mode", ["overwrite", "add"])
def test_warp_vote_computes_the_dofs_that_have_no_lane_of_their_own(tmp_path, mode, loaded):
    """Chains of 24 and 12 ball joints make two parts, which leave 41 and 5 dofs for extra passes."""
    link = '<body pos="0 0 -.1"><joint type="ball" damping="1"/><geom size=".02" contype="0"/>'
    chains = "".join(link * n + "</body>" * n for n in (24, 12))
    model = write(tmp_path / "chains.xml", f"<mujoco><worldbody>{chains}</worldbody></mujoco>")
    assert checked(family, "warp_vote", "ptx", model=str(model), worlds=5, mode=mode, loaded=loaded).mismatch == ""


@pytest.mark.parametrize(("links", "mode"), [(7, "add"), (8, "overwrite"), (15, "add"), (16, "overwrite")])
def test_warp_vote_shares_a_warp_among_small_worlds(tmp_path, links, mode):
    """Up to 7 bodies take a quarter of a warp, and up to 15 a half. Worlds without a wrench lie beside others."""
    link = '<body pos="0 0 -.1"><joint type="ball" damping="1"/><geom size=".02" contype="0"/>'
    model = write(tmp_path / "chain.xml", f"<mujoco><worldbody>{link * links}{'</body>' * links}</worldbody></mujoco>")
    assert checked(family, "warp_vote", "ptx", model=str(model), worlds=37, mode=mode, loaded=0.05).mismatch == ""


@pytest.mark.parametrize(
    "wanted",
    [
        *(lambda batch, n=n: len(batch.shared["body_parentid"]) == n for n in (1, 31, 32, 63)),
        lambda batch: len(batch.shared["body_parentid"]) > 1 and not len(batch.shared["dof_bodyid"]),
        lambda batch: not batch.states["ft"].any(),
        lambda batch: np.abs(batch.states["ft"]).max() > 1e5,
    ],
)
def test_the_strategy_generates_edge_cases(wanted):
    assert wanted(find(problem.examples(), wanted, settings=settings(max_examples=500, phases=[Phase.generate])))


# Each bug gives the arguments `subtree_end` and `add` of the gather kernel.
PLANTED_BUGS = {
    "forgets bodies past the first mask word": lambda a, ends: (np.minimum(ends, 31), a.add),
    "forgets the last body of a subtree": lambda a, ends: (np.maximum(ends - 1, np.arange(len(ends)) + 1), a.add),
    "overwrites when it should add": lambda a, ends: (ends, False),
}


@pytest.mark.parametrize("bug", PLANTED_BUGS)
def test_hypothesis_finds_planted_bugs(bug):
    family_copy = dataclasses.replace(family)

    @family_copy.variant
    def planted(a):
        ends, add = PLANTED_BUGS[bug](a, subtree_ends(a.body_parentid.host))
        return [
            Launch(
                gather_down, a.qfrc.shape, [a.dof_bodyid, a.table("ends", ends, np.int32), body_buffers(a), add, a.qfrc]
            )
        ]

    finding = check_variant(family_copy, "planted", "cpu", 200)
    assert finding.status == "wrong" and "qfrc[" in finding.reason
    assert len(finding.example[1].states["ft"]) == 1


def test_model_files_load_with_any_suffix_and_errors_name_the_cause(tmp_path):
    text = '<mujoco>\n\n<worldbody><body><joint/><geom size="1"/></body></worldbody>\n</mujoco>\n'
    for name in ("bom.xml", "upper.XML", "other.mjcf"):
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
        assert checked(family, "subtree", model=str(tmp_path / name), worlds=3).mismatch == ""
    with pytest.raises(UsageError, match=r"broken.xml.*sise.*line 3"):
        rollouts.load(str(write(tmp_path / "broken.xml", text.replace("size", "sise"))))
    with pytest.raises(UsageError, match="Did you mean 'humanoid'"):
        rollouts.load("humaniod")
