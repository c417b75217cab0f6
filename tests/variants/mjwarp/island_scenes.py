"""A program for `capture` that starts MuJoCo Warp's island solver on small scenes with every kind of group and row.

C MuJoCo supplies the kinematics and the contacts, and the iterations are left out, so that few kernels are compiled.
The arguments name the scenes to run. By default it runs all of them.
"""

import sys

import mujoco
import mujoco_warp as mjw
import numpy as np
import warp as wp
from mujoco_warp._src import island_solver

BALLS = 11
WORLDS = 3
rng = np.random.default_rng(0)


def robot(links):
    """Return a free body with two branches of hinges, whose joints have friction and are past their limits."""

    def branch(side, count):
        link = """<body pos="0 {side}.1 0"><joint name="j{side}{n}" axis="1 {n} 1" range="1 5" frictionloss="{loss}"/>
            <geom size=".03" condim="3"/>"""
        return (
            "".join(link.format(side=side, n=n, loss=[0, 0.001, 10][n % 3]) for n in range(count)) + "</body>" * count
        )

    branches = branch("+", links // 2) + branch("-", links - links // 2)
    return f'<body name="robot" pos="0 0 .029"><freejoint/><geom size=".03"/>{branches}</body>'


def model(links, touching, flying=0, welded=False, option=""):
    """Return a robot beside a line of balls, of which the first few touch each other and the last few are aloft."""
    balls = ""
    for n in range(BALLS):
        x = 1 + (0.199 if n < touching else 0.3) * n
        z = 1 if n >= BALLS - flying else 0.099
        balls += (
            f'<body name="b{n}" pos="{x} 0 {z}"><freejoint/><geom size=".1" condim="{[1, 3, 4, 6][n % 4]}"/></body>'
        )
    return mujoco.MjModel.from_xml_string(f"""
    <mujoco>
      <option jacobian="sparse" {option or "/>"}
      <worldbody><geom type="plane" size="9 9 1" condim="1"/>{robot(links)}{balls}</worldbody>
      <tendon>
        <fixed limited="true" range="1 2" frictionloss=".002">
          <joint joint="j+0" coef="1"/><joint joint="j-1" coef="-2"/>
        </fixed>
      </tendon>
      <equality>
        <joint joint1="j+1" joint2="j-0"/><weld body1="robot" body2="b0" active="{str(welded).lower()}"/>
      </equality>
    </mujoco>""")


def start(model, njmax=251, njmax_nnz=6001, asleep=0, strided=False, solves_free_trees=False):
    """Make the constraints, and start the solver from a different acceleration in each world."""
    data = mujoco.MjData(model)
    data.qvel = 0.1 * rng.normal(size=model.nv)
    mujoco.mj_forward(model, data)
    mujoco.mj_collision(model, data)  # This drops the rows, which `put_data` would refuse if they did not fit.
    m = mjw.put_model(model)
    m.opt.warn_overflow = 0
    m.opt.run_qacc_smooth = not solves_free_trees
    m.opt.impratio_invsqrt = wp.array([1.0, 0.5], dtype=float)
    d = mjw.put_data(model, data, nworld=WORLDS, nconmax=64, njmax=njmax, njmax_nnz=njmax_nnz)
    d.qacc_warmstart.assign(data.qacc + rng.normal(size=(WORLDS, model.nv)) * [[0.01], [1], [100]])
    if asleep:
        d.tree_awake.assign(np.tile(np.arange(model.ntree) < model.ntree - asleep, (WORLDS, 1)).astype(np.int32))
    mjw.make_constraint(m, d)
    if strided:
        wide = wp.zeros((WORLDS, model.nC + 1), dtype=float)[:, :-1]
        wp.copy(wide, d.M)
        d.M = wide
    wp.cuda_profiler_start()
    mjw.solve(m, d)
    wp.cuda_profiler_stop()


ELLIPTIC = 'cone="elliptic"/>'
SLEEP = '><flag sleep="enable"/></option>'
SCENES = {
    "dense and sparse": lambda: start(model(12, touching=4, flying=2)),
    "three tiles": lambda: start(model(12, touching=BALLS, welded=True)),
    "groups without rows": lambda: start(model(12, touching=0, flying=7), solves_free_trees=True),
    "too many rows": lambda: start(model(12, touching=4), njmax=61),
    "too many nonzeros": lambda: start(model(12, touching=4), njmax_nnz=701),
    "elliptic, in half tiles": lambda: start(model(8, touching=6, option=ELLIPTIC)),
    "sleeping, with a whole tile": lambda: start(
        model(26, touching=4, flying=3, option=SLEEP), njmax=331, njmax_nnz=12001, asleep=2, solves_free_trees=True
    ),
    "strided": lambda: start(model(12, touching=4), strided=True),
}

if __name__ == "__main__":
    island_solver._launch_megakernels = lambda *arguments: None
    for name in sys.argv[1:] or SCENES:
        SCENES[name]()
