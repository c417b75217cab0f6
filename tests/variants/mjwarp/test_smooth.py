"""Swaps the replacements for the smooth dynamics into programs that call only those stages of MuJoCo Warp."""

import json

import pytest

from tests.lab.capture.programs import capture
from tests.support import write

pytest.importorskip("mujoco_warp")

# The first tree has nine dofs, and joints of every type. The others are small enough for the scalar Cholesky kernel.
AWKWARD = """
<mujoco>
  <default><geom size=".05" pos=".02 .01 0" contype="0" conaffinity="0"/><joint pos=".01 0 .02" damping=".3"/></default>
  <worldbody>
    <geom type="plane" size="1 1 1"/>
    <site name="fixed" pos="1 2 3"/>
    <body pos="0 1 0" euler="10 20 30">
      <geom/>
      <body pos="0 0 .3">
        <joint name="slide" type="slide" axis="1 1 0" ref=".2"/><joint name="hinge" ref="20" armature=".1"/>
        <joint name="ball" type="ball"/><geom type="box" size=".1 .2 .3" euler="5 50 0"/>
        <body pos=".2 0 0"><body pos=".1 0 0" euler="0 30 0"><joint name="left"/><geom/><site/></body></body>
        <body pos="0 .2 0"><joint type="ball"/><geom/><body pos="0 0 .1"><site/></body></body>
      </body>
    </body>
    <body mocap="true" pos="1 1 1"><geom/><body pos=".1 0 0"><joint/><joint axis="1 0 0"/><geom/></body></body>
    <body pos="0 0 2"><freejoint/><geom type="box" size=".1 .2 .3" pos="0 0 0"/></body>
    <body pos="0 0 3"><freejoint/><geom/><body pos=".1 .2 0"><geom/></body></body>
    <body pos="3 0 0"/>
  </worldbody>
  <tendon><fixed name="both"><joint joint="left" coef="1"/><joint joint="hinge" coef="2"/></fixed></tendon>
  <actuator>
    <motor joint="hinge" gear="3" armature=".02" damping=".1 .2 .3" ctrlrange="-.5 .5"/>
    <position joint="hinge" gear="2" armature=".01" damping=".2" kp="300" kv="4" forcerange="-200 200"/>
    <damper joint="slide" kv="5" ctrlrange="0 1" armature=".3"/>
    <position tendon="both" kp="20" forcerange="-1 1"/>
    <motor joint="ball" gear="0 1 0"/>
  </actuator>
</mujoco>"""

PROGRAM = f'''
import mujoco
import mujoco_warp as mjw
import numpy as np
import warp as wp
from mujoco_warp._src import derivative, forward, smooth

AWKWARD = """{AWKWARD}"""
RANDOMISED = """qpos0 body_pos body_quat body_ipos body_iquat body_mass body_subtreemass body_inertia jnt_pos jnt_axis
    geom_pos geom_quat site_pos site_quat dof_armature dof_damping dof_dampingpoly actuator_armature actuator_damping
    actuator_dampingpoly actuator_gear actuator_gainprm actuator_biasprm actuator_ctrlrange actuator_forcerange"""
rng = np.random.default_rng(0)

def chain(links):
    link = '<body pos=".05 0 .01"><joint axis="0 1 1"/><inertial pos="0 .01 0" mass="1" diaginertia=".1 .1 .1"/>'
    return "<mujoco><worldbody>" + link * links + "</body>" * links + "</worldbody></mujoco>"

def randomise(owner, name, rows):
    array = getattr(owner, name)
    values = np.repeat(array.numpy(), rows, axis=0)
    setattr(owner, name, wp.array(values * rng.uniform(0.95, 1.05, values.shape), dtype=array.dtype))

def load(xml=AWKWARD, worlds=11, batched=False):
    model = mujoco.MjModel.from_xml_string(xml)
    m = mjw.put_model(model)
    d = mjw.make_data(model, nworld=worlds, nconmax=1, njmax=1)
    for name in "qpos qvel qacc ctrl mocap_pos mocap_quat geom_xpos qfrc_smooth cfrc_ext".split():
        array = getattr(d, name)
        array.assign(rng.normal(size=array.numpy().shape).astype(np.float32))
    if batched:
        for position, name in enumerate(RANDOMISED.split()):
            randomise(m, name, (2, 3, worlds)[position % 3])
        randomise(m.opt, "gravity", 2)
        randomise(m.opt, "timestep", 3)
    return m, d

def tree_stages(m, d):
    for stage in (mjw.kinematics, mjw.com_pos, mjw.crb, mjw.com_vel, mjw.rne):
        stage(m, d)

def solve(m, d, store_factor=False):
    smooth.factor_solve_i(m, d, d.M, d.qLD, d.qLDiagInv, d.qacc_smooth, d.qfrc_smooth, store_factor)

def actuate(m, d):
    for array in (d.actuator_length, d.actuator_velocity):
        array.assign(rng.normal(size=array.shape).astype(np.float32))
    mjw.fwd_actuation(m, d)

def implicit_matrix(m, d, sleep=False):
    matrix = wp.array(rng.normal(size=d.M.shape), dtype=float)
    given = dict(opt_timestep=m.opt.timestep, opt_disableflags=m.opt.disableflags, qvel_in=d.qvel, M_in=d.M)
    given |= dict(tree_awake_in=d.tree_awake, qDeriv_in=matrix, qDeriv_out=matrix, qH_out=matrix)
    kernels = derivative._qderiv_actuator_passive(sleep), forward._implicit_free_body_reset_m(sleep)
    for kernel, count in zip(kernels, (m.nC, m.body_freeadr.size)):
        args = [given[arg.label] if arg.label in given else getattr(m, arg.label) for arg in kernel.adj.args]
        wp.launch(kernel, (d.nworld, count), args)

def all_stages(m, d):
    for stage in (tree_stages, solve, actuate, implicit_matrix):
        stage(m, d)
'''


def swapped(folder, body, *swaps, status=0):
    """Capture the program with `body` as its end. Return the run with the replacements, as results.json has it."""
    write(folder / "app.py", PROGRAM + body)
    options = [word for swap in swaps or ["mjwarp"] for word in ("--swap", swap)]
    done = capture(folder, "--device", "ptx", "--keep", "0", *options, "--", "app.py", status=status)
    return json.loads((done.folder / "results.json").read_text())["cases"][-1]


def replaced_launches(run):
    kernels = run["capture"]["kernels"]
    return {each["name"]: each["launches"] for each in kernels if each["name"] in run["capture"].get("swapped", [])}


def reasons_to_decline(run, variant):
    return " ".join(remark for remark in run["remarks"] if remark.startswith(f"'{variant}' declined"))


SUPPORTED = """
m, d = load(batched=True)
all_stages(m, d)
smooth._rne_cacc_world(m, d)  # These three calls end `rne_postconstraint`.
smooth._rne_cacc_forward(m, d, flg_acc=True)
smooth._rne_cfrc(m, d, flg_cfrc_ext=True)

# One world is far from the origin, one is at rest, one has zero quaternions, and two have diverged.
qpos, qvel = d.qpos.numpy(), d.qvel.numpy()
qpos[0, [0, -14, -7]] = 500
qvel[1] = 0
qpos[2] = 0
qvel[3] *= 1e25
qpos[4, 1] = np.nan
d.qpos.assign(qpos)
d.qvel.assign(qvel)
m.opt.disableflags |= mjw.DisableBit.CLAMPCTRL | mjw.DisableBit.DAMPER
all_stages(m, d)

m, d = load(chain(1), worlds=1)  # It has no geom, site or actuator.
tree_stages(m, d)
implicit_matrix(m, d)
tree_stages(*load(chain(255), worlds=2))  # This is the largest tree, and a block holds one world of it.
"""

UNSUPPORTED = """
m, d = load(worlds=2)
m.opt.enableflags |= mjw.EnableBit.SLEEP
tree_stages(m, d)
solve(m, d)
implicit_matrix(m, d, sleep=True)
m.opt.enableflags = 0
m.M_tiles = m.M_tiles[-1:]  # The scalar kernel's replacement does store the factor.
solve(m, d, store_factor=True)

first, second = d.xipos, wp.clone(d.xipos)
mjw.kinematics(m, d)
d.xipos = second
mjw.com_pos(m, d)
smooth.kinematics1(m, d)
mjw.com_pos(m, d)
smooth.rne(m, d, cfrc_int_in=d.cfrc_ext)

d.qvel = wp.ones((2, m.nv + 1))[:, :-1]
mjw.com_vel(m, d)
d.qvel = wp.ones((2, m.nv + 4))
mjw.com_vel(m, d)

for actuator in ['position joint="ball"', 'intvelocity joint="left"', 'general joint="left" gaintype="user"']:
    actuate(*load(AWKWARD.replace("</actuator>", f"<{actuator}/></actuator>"), worlds=1))

m, d = load(chain(260), worlds=1)
mjw.crb(m, d)
mjw.com_vel(m, d)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return swapped(tmp_path_factory.mktemp("smooth"), SUPPORTED + UNSUPPORTED)


def test_the_replacements_agree_on_awkward_models_and_states(run):
    assert not run.get("warning")
    assert replaced_launches(run) == {
        "kinematics_lanes to cdof": 4,
        "crb_subtree to M": 4,
        "comvel_root to comvel_branch": 4,
        "cacc_world to cfrc_world": 5,
        "actuator_force": 2 + 3,  # The launches that were declined are listed under the same name.
        "small_cholesky_factorize_solve_block": 2,
        "small_cholesky_factorize_solve_block.2": 2,
        "tile_cholesky_factorize_solve_block": 2,
        "qderiv_actuator_passive": 3,
        "implicit_free_body_reset_m": 2,
    }


@pytest.mark.parametrize(
    ("variant", "phrases"),
    [
        ("body_frames", ["sleeping", "another 'xipos'", "did not launch 'compute_body_inertial_frames'"]),
        ("composite_mass", ["sleeping", "1 to 256 bodies"]),
        ("body_velocities", ["sleeping", "strided", "has the shape", "1 to 256 dofs"]),
        ("body_forces", ["sleeping", "overlaps"]),
        ("affine_actuators", ["ball joints", "activation", "affine gains"]),
        ("small_cholesky", ["sleeping"]),
        ("front", ["sleeping", "CG solver"]),
        ("damped_mass", ["sleeping"]),
        ("reset_free_rows", ["sleeping"]),
    ],
)
def test_a_replacement_declines_what_it_does_not_support(run, variant, phrases):
    assert [phrase for phrase in phrases if phrase not in reasons_to_decline(run, variant)] == []


def test_front_and_by_entry_run_by_name_and_decline_strided_arrays(tmp_path):
    body = """
m, d = load(worlds=3, batched=True)
tree_stages(m, d)
solve(m, d)
m.opt.enableflags |= mjw.EnableBit.SLEEP
mjw.crb(m, d)
m.opt.enableflags = 0
d.M = wp.zeros((3, m.nC + 1))[:, :-1]
mjw.crb(m, d)
solve(m, d)
"""
    run = swapped(tmp_path, body, "factor_solve:front", "inertia:by_entry")
    assert replaced_launches(run).keys() == {"M", "tile_cholesky_factorize_solve_block"}
    assert "strided" in reasons_to_decline(run, "front")
    assert all(phrase in reasons_to_decline(run, "by_entry") for phrase in ("sleeping", "strided"))


# Each is a small mistake in a kernel, as the text to find and what to put in its place.
MUTANTS = {
    "body_frames": ("offset.x + moment.y * offset.y", "offset.x + 1.01f * moment.y * offset.y"),
    "composite_mass": ("    matrix.fill(", "    matrix.actuator_armature.rows = 1;\n    matrix.fill("),
    "body_velocities": ("= qvel[dof.world]", "= 1.0002f * qvel[dof.world]"),
    "body_forces": ("- gravity(body.world)", "- gravity(0)"),
    "affine_actuators": ("actuator.is_on_tendon ?", "false ?"),
    "small_cholesky": ("+ j] = U[i][j];", "+ j] = 1.001f * U[i][j];"),
    "damped_mass": ("3 * higher.y", "2 * higher.y"),
    "reset_free_rows": ("copied[item.index]", "copied[max(item.index, 1u)]"),
}
MUTATED_SET = f"""
from lab import CudaKernel
from variants.mjwarp import swaps
from variants.rigid import world_blocks

def mutated_kernel(*arguments, specialized_kernel=world_blocks.specialized_kernel, **macros):
    kernel = specialized_kernel(*arguments, **macros)
    source = kernel.source.read_text()
    for old, new in {list(MUTANTS.values())}:
        source = source.replace(old, new)
    return CudaKernel(source, kernel.name, include=[kernel.source.parent], options=kernel.options)

world_blocks.specialized_kernel = mutated_kernel
"""


def test_the_allowances_catch_a_small_mistake_in_each_kernel(tmp_path):
    write(tmp_path / "mutants.py", MUTATED_SET)
    run = swapped(tmp_path, "all_stages(*load(batched=True))", "mutants.py", status=1)
    assert run["status"] == "wrong"
    assert [variant for variant in MUTANTS if f"'{variant}' in place of" not in run["reason"]] == []
