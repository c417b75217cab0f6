"""A program that runs MuJoCo Warp's broadphase and constraint rows on awkward models. Its arguments name the scenes.

It asserts what a swap cannot compare: the lists that overflow, and that a row's arrays belong together.
"""

import sys

import mujoco
import mujoco_warp as mjw
import numpy as np
import warp as wp
from mujoco_warp._src import collision_driver

WORLDS = 5
SOLIMPS = [".9 .95 .001 .5 2", ".2 .999 .3 .3 3.5", ".5 .8 .2 .5 1", ".9 .4 .2 .7 2", ".7 .7 0 .5 2"]
SOLREFS = [".02 1", "-900 -30", ".001 .4"]
RANDOMISED = {"geom_margin": 2, "geom_rbound": WORLDS, "body_invweight0": 3, "dof_invweight0": 2, "jnt_range": WORLDS}
RANDOMISED |= {"dof_frictionloss": 2, "jnt_solref": 3, "eq_data": 2, "qpos0": 2, "pair_margin": 2, "geom_aabb": 3}


def chain(name, links, x):
    """Return a chain that lies in the floor and in itself. Every third joint is near both of its limits."""
    text = ""
    for n in range(links):
        soft = f'solref{{0}}="{SOLREFS[n % 3]}" solimp{{0}}="{SOLIMPS[n % 5]}"'
        text += f"""<body pos="{0.04 if n else x} 0 0">
            <joint name="{name}{n}" type="{"hinge" if n % 7 < 6 else "slide"}" axis="{n % 2} {n % 3} 1" range="-.1 .1"
                margin="{0.3 * (n % 3 == 0)}" frictionloss="{n % 2}" {soft.format("limit")} {soft.format("friction")}/>
            <geom name="{name}{n}" size=".045" condim="{(1, 3, 4, 6)[n % 4]}" margin=".002" {soft.format("")}/>"""
    return text + "</body>" * links


def model(links=9, balls=2, option="", flags=""):
    """Return two chains on one static body, a forked tree, a mocap body and free balls, of which two touch."""
    free = "".join(
        f'<body pos="{0.07 * n * n} 1 0"><freejoint/><geom name="ball{n}" size=".05" friction="1.{n}3"/></body>'
        for n in range(balls)
    )
    return mujoco.MjModel.from_xml_string(f"""<mujoco><compiler angle="radian"/>
    <option impratio="3" {option}><flag {flags}/></option>
    <worldbody>
        <geom type="plane" size="9 9 1" pos="0 0 -.04" condim="1"/>
        <body pos="0 .3 0">{chain("a", links, 0)}{chain("b", 2, -0.06)}</body>
        <body pos="0 -1 0"><joint type="ball"/><geom size=".01"/>{chain("c", 2, 0.02)}{chain("d", 2, -0.02)}</body>
        <body mocap="true" pos="0 1.05 0"><geom size=".03"/></body>
        {free}
    </worldbody>
    <contact><pair geom1="a0" geom2="ball0" margin=".8"/><pair geom1="a2" geom2="ball1" margin=".1"/></contact>
    <equality>
        <joint joint1="a1" joint2="a3" polycoef=".01 -.5 .3 .2 .1" solimp="{SOLIMPS[1]}"/>
        <joint joint1="c0" polycoef=".02 1 1 1 1"/>
        <joint joint1="d0" joint2="d1" active="false"/>
    </equality>
    <sensor>
        <distance geom1="a0" geom2="a1" cutoff="9" interval=".01" nsample="1"/>
        <distance geom1="c0" geom2="ball0" cutoff="9" interval=".01" nsample="1"/>
    </sensor></mujoco>""")


def prepare(mjm, worlds=WORLDS, **sizes):
    """Return the model and data of worlds that differ in their state and in some fields of the model."""
    rng = np.random.default_rng(0)
    m = mjw.put_model(mjm)
    m.opt.warn_overflow = 0
    d = mjw.make_data(mjm, nworld=worlds, **{"nconmax": 90, "njmax": 300} | sizes)
    for name, copies in RANDOMISED.items():
        field = getattr(m, name)
        scales = rng.uniform(1, 1.2, (copies, *field.numpy().shape[1:]))
        setattr(m, name, wp.array(field.numpy() * scales, dtype=field.dtype))
    d.qpos.assign(d.qpos.numpy() + rng.normal(size=d.qpos.shape) * np.linspace(0, 0.08, worlds)[:, None])
    d.qvel.assign(rng.normal(size=d.qvel.shape))
    # C MuJoCo does the kinematics, which saves compiling those kernels.
    states = [mujoco.MjData(mjm) for _ in range(worlds)]
    quats = np.zeros((worlds, mjm.ngeom, 4))
    for state, qpos, world_quats in zip(states, d.qpos.numpy(), quats, strict=True):
        state.qpos = qpos
        mujoco.mj_kinematics(mjm, state)
        mujoco.mj_comPos(mjm, state)
        for quat, matrix in zip(world_quats, state.geom_xmat, strict=True):
            mujoco.mju_mat2Quat(quat, matrix)
    d.geom_xquat.assign(quats)
    for name in ("geom_xpos", "subtree_com", "cdof"):
        getattr(d, name).assign(np.array([getattr(state, name) for state in states]))
    return m, d


def rows(m, d):
    mjw.collision(m, d)
    mjw.make_constraint(m, d)
    if m.is_sparse:
        return
    J, vel, ids, qvel = d.efc.J.numpy(), d.efc.vel.numpy(), d.efc.id.numpy(), d.qvel.numpy()
    joint_rows = np.minimum(d.ne.numpy() + d.nf.numpy() + d.nl.numpy(), d.njmax)
    for world, (count, addresses) in enumerate(zip(joint_rows, d.dof_frictionadr.numpy(), strict=True)):
        np.testing.assert_allclose(J[world, :count, : m.nv] @ qvel[world], vel[world, :count], atol=1e-5)
        (dofs,) = np.nonzero(addresses >= 0)
        assert (ids[world, addresses[dofs]] == dofs).all()
        assert len(dofs) == d.nf.numpy()[world]


def listed_pairs(m, d, sensors_due=None):
    context = collision_driver.prepare_collision_context(m, d)
    context.sensor_collision_due.assign(np.resize(sensors_due or [True], d.nworld))
    d.ncollision.zero_()
    mjw.nxn_broadphase(m, d, context)
    table = np.column_stack([context.collision_worldid.numpy(), context.collision_pair.numpy()])
    return {tuple(row) for row in table[: d.ncollision.numpy()[0]]}


def dense():
    m, d = prepare(model(option='jacobian="dense"'))
    rows(m, d)
    assert listed_pairs(m, d, [True, False]) < listed_pairs(m, d)


def again():
    """Make the rows of one state twice, and then of a nearby one, so that the arrays hold many of them already."""
    m, d = prepare(model(option='jacobian="dense"'))
    for speed in (1, 1, 1.001):
        d.qvel.assign(speed * d.qvel.numpy())
        rows(m, d)


def large_model(option=""):
    return model(links=19, balls=8, option=f'jacobian="sparse" {option}', flags='refsafe="disable"')


def islands():
    m, d = prepare(large_model())
    rows(m, d)
    assert d.island_order
    assert d.efc.J_rownnz.numpy().max() > 16
    m.opt.disableflags |= mjw.DisableBit.ISLAND
    rows(m, d)


def overflow():
    mjm = model(option='jacobian="dense"')
    m, d = prepare(mjm, njmax=22)
    rows(m, d)
    joint_rows = d.ne.numpy() + d.nf.numpy() + d.nl.numpy()
    assert joint_rows.min() < d.njmax < joint_rows.max(), joint_rows
    m, d = prepare(mjm, nconmax=7)
    kept = listed_pairs(m, d)
    assert len(kept) == d.naconmax
    assert kept < listed_pairs(*prepare(mjm))


def boundary():
    """Put pairs of capsules where the sphere or the box test changes its answer, and others at the plane's reach."""
    worlds, count, rng = 24, 66, np.random.default_rng(0)
    capsules = '<body><joint/><geom type="capsule" size=".03 .07"/></body>' * count
    mjm = mujoco.MjModel.from_xml_string(
        f'<mujoco><worldbody><geom type="plane" size="9 9 1"/>{capsules}</worldbody></mujoco>'
    )
    m, d = mjw.put_model(mjm), mjw.make_data(mjm, nworld=worlds, nconmax=400, njmax=1)
    quats = rng.normal(size=(worlds, count + 1, 4))
    quats /= np.linalg.norm(quats, axis=-1, keepdims=True)
    axes = np.zeros((worlds, count + 1, 3, 3))
    for index in np.ndindex(worlds, count + 1):
        mujoco.mju_quat2Mat(axes[index].reshape(9), quats[index])
    axes = axes.swapaxes(2, 3)

    radius = mjm.geom_rbound[1]
    first = np.vecmat(
        np.dstack([rng.normal(size=(worlds, count // 2, 2)), np.full((worlds, count // 2), radius)]), axes[:, :1]
    )
    direction = rng.normal(size=first.shape)
    direction /= np.linalg.norm(direction, axis=-1, keepdims=True)
    normals = np.concatenate([axes[:, 1::2], axes[:, 2::2]], axis=2)
    reach = np.abs(normals @ normals.swapaxes(2, 3)) @ np.tile(mjm.geom_aabb[1, 3:], 2)
    distance = np.minimum((reach / np.abs(np.matvec(normals, direction))).min(axis=-1), 2 * radius)
    positions = np.zeros((worlds, count + 1, 3))
    positions[:, 1::2], positions[:, 2::2] = first, first + distance[..., None] * direction
    d.geom_xpos.assign(positions)
    d.geom_xquat.assign(quats)
    context = collision_driver.prepare_collision_context(m, d)
    mjw.nxn_broadphase(m, d, context)
    one, other = np.sort(context.collision_pair.numpy()[: d.ncollision.numpy()[0]]).T
    for is_on_boundary in ((one == 0) & (other % 2 == 1), (one % 2 == 1) & (other == one + 1)):
        assert 0.2 < is_on_boundary.sum() / distance.size < 0.8


def unsupported():
    m, d = prepare(large_model('cone="elliptic"'))
    m.opt.disableflags |= mjw.DisableBit.ISLAND
    rows(m, d)
    rows(*prepare(model(option='jacobian="dense" cone="elliptic"')))

    m, d = prepare(model(option='jacobian="dense"'))
    m.opt.broadphase_filter = mjw.BroadphaseFilter.SPHERE
    mjw.collision(m, d)
    qvel, d.qvel = d.qvel, wp.zeros((WORLDS, m.nv + 1))[:, 1:]
    mjw.make_constraint(m, d)
    d.qvel = qvel
    m.opt.enableflags |= mjw.EnableBit.SLEEP
    m.flg_adhesion = True
    mjw.make_constraint(m, d)
    m.opt.integrator = mjw.IntegratorType.DISCRETE
    m.opt.disableflags |= mjw.DisableBit.EQUALITY | mjw.DisableBit.FRICTIONLOSS | mjw.DisableBit.LIMIT
    mjw.make_constraint(m, d)


if __name__ == "__main__":
    for scene in sys.argv[1:]:
        globals()[scene]()
