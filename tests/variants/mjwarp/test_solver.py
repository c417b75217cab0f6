"""Tests the replacement for MuJoCo Warp's Newton solver, and that its allowances catch wrong solvers."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from lab import Family, Unsupported
from lab.capture.snapshot_policy import launches_file
from lab.capture.snapshots import saved_inputs
from lab.capture.swap.problem import checked_problem, unchecked_problem
from lab.formats.launches import read_launches
from lab.model.problem import problem_from
from tests.lab.capture.programs import capture
from tests.support import checked, load, write
from variants.mjwarp.solver import family
from variants.mjwarp.solver.allowances import KERNEL
from variants.mjwarp.solver.newton import warp_newton
from variants.mjwarp.solver.problems import problems_of
from variants.mjwarp.solver.replay import replay

pytest.importorskip("mujoco_warp")

SMALL_SCENE = """
import mujoco
import numpy as np
import warp as wp
from tests.variants.mjwarp.solver_scenes import creature, load, record, solve, with_more_rows

model = creature(4, 'ls_iterations="2"')
states = list(record(model, 47))
m, d = load(model, states, njmax=101)
"""
AWKWARD_SCENES = """
no_rows = {"ne": 0, "nf": 0, "nefc": 0}
states[0] |= no_rows
states[1]["aref"][-1] = np.nan
states[2]["qacc_warmstart"][3] = np.inf
for world, count in enumerate([32, 33, 64, 65, 100, 120], start=7):
    states[world] = with_more_rows(states[world], count)
m, d = load(model, states, njmax=101)
assert np.bitwise_or.reduce(solve(m, d, iterations=1)) == 512 + 1024
solve(m, d, iterations=20, tolerances=[1e-6, 1e-2, 0])
assert np.isnan(d.qacc.numpy()[1:3]).all()
d.qacc = wp.zeros((d.nworld, 11))[:, :10]
solve(m, d)

# A sparse J, and no warm start.
model.opt.jacobian = mujoco.mjtJacobian.mjJAC_SPARSE
model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_WARMSTART
solve(*load(model, states[:9], njmax=21))

# Over 32 dofs, and no qacc_smooth.
model = creature(29)
states = list(record(model, 5, stride=25))
states[0] |= no_rows
m, d = load(model, states, njmax=120)
assert m.is_sparse and d.nefc.numpy().max() > 120
m.opt.run_qacc_smooth = False
d.qacc_smooth.fill_(np.nan)
solve(m, d)
solve(m, d, iterations=2)
"""


def test_it_agrees_on_awkward_scenes_and_declines_a_strided_array(tmp_path):
    write(tmp_path / "app.py", SMALL_SCENE, AWKWARD_SCENES)
    done = capture(tmp_path, "--swap", "mjwarp:warp_newton", "--", "app.py")
    assert "in all 5 launches" in done.text
    assert "'qacc_out' is strided" in done.text
    assert "cannot tell" not in done.text


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    """The inputs of the small scene's launches, by their limit of iterations."""
    folder = tmp_path_factory.mktemp("solver")
    write(folder / "app.py", SMALL_SCENE, "solve(m, d, iterations=100)\nsolve(m, d, iterations=1)")
    kernel, snapshots = read_launches(launches_file(capture(folder, "--", "app.py").folder, KERNEL))
    inputs = [saved_inputs(kernel, snapshot) for snapshot in snapshots]
    return {each["opt_iterations"]: each for each in inputs}


@pytest.fixture(scope="module")
def problems(launches):
    return {iterations: checked_problem(family, inputs) for iterations, inputs in launches.items()}


def with_constants(inputs, **constants):
    launch = inputs["replaced_launches"][KERNEL]
    changed = {KERNEL: replace(launch, constants=launch.constants | constants)}
    return unchecked_problem(family, inputs | {"replaced_launches": changed})


def test_it_declines_elliptic_cones(launches):
    with pytest.raises(Unsupported, match="elliptic cones"):
        load(family, "warp_newton", "ptx", problem=with_constants(launches[1], ELLIPTIC=True))


@pytest.mark.parametrize("wanted", [0, 512, 1024, 512 + 1024])
def test_it_prints_the_warnings_that_are_wanted_for_each_world_that_reaches_a_limit(launches, wanted):
    loaded, _ = load(family, "warp_newton", "ptx", problem=with_constants(launches[1], warn_overflow=wanted))
    loaded.reset(0, inputs=True)
    loaded.run()
    flags = loaded.result(loaded.program.outputs["overflow_out"])
    for flag, advice in [(512, "increase iterations beyond 1\n"), (1024, "increase ls_iterations beyond 2\n")]:
        assert (flags & flag).any()
        assert "".join(loaded.report.printed).count(advice) == np.count_nonzero(flags & flag & wanted)


@pytest.mark.parametrize("iterations", [1, 100])
def test_it_passes_allowances_that_are_tight_whether_or_not_the_worlds_converge(problems, iterations):
    verification = checked(family, "warp_newton", "ptx", problem=problems[iterations])
    assert (verification.mismatch, verification.warning) == ("", "")
    expected = problems[iterations].outputs
    qacc = expected["qacc_out"]
    assert np.median(qacc.allowance.max(axis=1) / np.abs(qacc.expected.array).max(axis=1)) < 1e-3
    assert np.mean(expected["solver_niter_out"].allowance == 0) > 0.9
    assert np.mean(expected["overflow_out"].allowance == 0) > 0.7


def random_inputs(template, dofs, worlds=3, rows=70):
    """Return the inputs of a launch on random dense problems with 1, 35 and 70 rows. The rest is the template's."""
    rng = np.random.default_rng(dofs)
    roots = rng.normal(size=(worlds, dofs, dofs))
    row, column = np.indices((dofs, dofs)).reshape(2, -1)
    address = np.maximum(row, column) * (np.maximum(row, column) + 1) // 2 + np.minimum(row, column)
    by_dof = ["qacc_warmstart_in", "qfrc_smooth_in", "qacc_smooth_in", "qacc_out", "qfrc_constraint_out", "efc_Ma_out"]
    by_row = ["efc_D_in", "efc_aref_in", "efc_frictionloss_in", "efc_force_out"]
    floats = {name: rng.normal(size=(worlds, dofs)) for name in by_dof}
    floats |= {name: rng.random((worlds, rows)) for name in by_row}
    floats["M_in"] = (roots @ roots.transpose(0, 2, 1) + np.eye(dofs))[:, *np.tril_indices(dofs)]
    floats["efc_J_in"] = np.pad(rng.normal(size=(worlds, rows, dofs)), [(0, 0), (0, 0), (0, -dofs % 4)])
    integers = {
        "ne_in": [0, 2, 1],
        "nf_in": [1, 3, 40],
        "nefc_in": [1, 35, rows],
        "M_mulm_rowadr": dofs * np.arange(dofs + 1),
    }
    integers |= {
        "solver_niter_out": [0] * worlds,
        "overflow_out": [0] * worlds,
        "efc_state_out": np.zeros((worlds, rows)),
    }
    return {
        **template,
        **{name: np.array(values, np.float32) for name, values in floats.items()},
        **{name: np.array(values, np.int32) for name, values in integers.items()},
        "M_mulm_entry": (address << 32 | column).astype(np.uint64),
        "nv": dofs,
        "njmax_in": rows,
        "replaced_launches": {KERNEL: replace(template["replaced_launches"][KERNEL], dim=(worlds, 32))},
    }


@pytest.mark.parametrize("dofs", [1, 32, 33, 41])
def test_it_agrees_with_float64_at_the_sizes_where_its_layout_changes(launches, dofs):
    inputs = random_inputs(launches[100], dofs)
    constants = inputs["replaced_launches"][KERNEL].constants
    exact = replay(problems_of(inputs, constants, np.arange(3)), 100, constants["LS_ITERATIONS"])[0]
    others = ["qfrc_constraint_out", "efc_force_out", "efc_state_out", "overflow_out"]
    expected = {"qacc_out": exact.qacc, "efc_Ma_out": exact.Ma, "solver_niter_out": exact.iterations.astype(np.int32)}
    allowances = {"qacc_out": 1e-4, "efc_Ma_out": 1e-3, "solver_niter_out": 0} | dict.fromkeys(others, np.inf)
    expected |= {name: inputs[name] for name in others}
    reference = Family("float64", reference=lambda: expected, allowance=lambda: allowances)
    assert checked(family, "warp_newton", "ptx", problem=problem_from(reference, inputs)).mismatch == ""


# Each has the limit of iterations, the file, some of its text, and what that becomes.
MUTANTS = {
    "drops a row": (
        100,
        "newton.cu",
        "if (index >= row_count) return;\n        row.D",
        "if (index + 1 >= row_count) return; row.D",
    ),
    "has friction in one direction": (100, "rows.h", "low = -high;", "low = -1e-9f;"),
    "has friction of the wrong sign": (100, "newton.cu", "make_friction(row.high)", "make_friction(-row.high)"),
    "stops too early": (100, "newton.h", "0.5f * decrement < threshold", "0.005f * decrement < threshold"),
    "makes one iteration too many": (1, "newton.h", "== options.iterations", "== options.iterations + 1"),
    "cuts the line search short": (1, "line_search.h", "iteration < max_iterations", "iteration < max_iterations - 1"),
    "writes a stale force": (1, "newton.cu", "= row.force();", "= -row.D * row.clamped(row.residual - row.rate);"),
    "leaves the gradient in qfrc_constraint": (1, "newton.h", "plus(-remaining,", "plus(0,"),
    "has the accuracy of TF32": (1, "row_sums.h", "low = __fsub_rn(x, high);", "low = 0;"),
}


@pytest.mark.parametrize("mutant", MUTANTS)
def test_a_wrong_solver_is_caught(problems, mutant, tmp_path):
    iterations, name, right, wrong = MUTANTS[mutant]

    def mutated(a):
        (launch,) = warp_newton(a)
        folder = shutil.copytree(launch.kernel.source.parent, tmp_path, dirs_exist_ok=True)
        text = (folder / name).read_text()
        assert text.count(right) == 1
        (folder / name).write_text(text.replace(right, wrong))
        return [replace(launch, kernel=replace(launch.kernel, source=folder / "newton.cu"))]

    assert "elements are off" in checked(family, mutated, "ptx", problem=problems[iterations]).mismatch
