"""Calls only MuJoCo Warp's solver, on problems that C MuJoCo has set up. Captured programs import this."""

import copy

import mujoco
import mujoco_warp as mjw
import numpy as np
import warp as wp


def creature(links, option=""):
    """Return a free body on the floor with two limbs. It has every kind of row, and 6 + `links` dofs."""

    def limb(name, count, x):
        link = (
            '<body pos="{x} 0 0"><joint name="{name}{n}" axis="0 {y} {z}" range="-8 8" frictionloss="{loss}"/>'
            '<geom size=".04" condim="{condim}"/>'
        )
        settings = [
            {"n": n, "y": 1 - n % 2, "z": n % 2, "loss": 0.02 * (n % 3), "condim": (3, 1, 4, 6, 3)[n % 5]}
            for n in range(count)
        ]
        return "".join(link.format(x=x, name=name, **each) for each in settings) + "</body>" * count

    return mujoco.MjModel.from_xml_string(f"""
        <mujoco>
          <option {option}/>
          <default><joint armature=".003" damping=".02"/><geom conaffinity="0" priority="1"/></default>
          <worldbody>
            <geom type="plane" size="9 9 1" contype="0" conaffinity="1" priority="0"/>
            <body pos="0 0 .06" euler="20 1 0">
              <freejoint/><geom size=".05"/>{limb("a", links // 2, 0.09)}{limb("b", links - links // 2, -0.09)}
            </body>
          </worldbody>
          <tendon>
            <fixed frictionloss=".03" range="-.1 .1"><joint joint="a1" coef="1"/><joint joint="b0" coef="2"/></fixed>
          </tendon>
          <equality><joint joint1="a0" joint2="b1"/></equality>
        </mujoco>""")


def record(model, count, stride=7, push=0.3, seed=0):
    """Return `count` states of a rollout under random forces, each with the guess that its solver started from."""
    rng = np.random.default_rng(seed)
    data = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, 0)
    for _ in range(count):
        data.qfrc_applied = push * rng.normal(size=model.nv)
        mujoco.mj_step(model, data, stride)
        mujoco.mj_forward(model, data)
        names = ("M", "qfrc_smooth", "qacc_smooth", "qacc_warmstart", "ne", "nf", "nefc")
        state = {name: copy.copy(getattr(data, name)) for name in names}
        state |= {name: getattr(data, f"efc_{name}").copy() for name in ("D", "aref", "frictionloss")}
        state["J"] = np.zeros((data.nefc, model.nv))
        if mujoco.mj_isSparse(model):
            mujoco.mju_sparse2dense(state["J"], data.efc_J, data.efc_J_rownnz, data.efc_J_rowadr, data.efc_J_colind)
        else:
            state["J"][:] = data.efc_J.reshape(-1, model.nv)
        yield state


def with_more_rows(state, count):
    """Return a state with `count` rows. The new ones are copies of its contacts, with other values of aref."""
    added = np.resize(np.arange(state["ne"] + state["nf"], state["nefc"]), count - state["nefc"])
    longer = {name: np.concatenate([state[name], state[name][added]]) for name in ("J", "D", "aref", "frictionloss")}
    longer["aref"][state["nefc"] :] *= np.linspace(0.5, 1.5, len(added))
    return state | longer | {"nefc": count}


def load(model, states, njmax):
    """Return MuJoCo Warp's model and data, with a world for each state. Unused rows hold NaN."""
    m = mjw.put_model(model)
    d = mjw.make_data(model, nworld=len(states), nconmax=1, njmax=njmax, njmax_nnz=njmax * model.nv)
    for name in ("M", "qfrc_smooth", "qacc_smooth", "qacc_warmstart", "ne", "nf", "nefc"):
        getattr(d, name).assign(np.array([state[name] for state in states], getattr(d, name).numpy().dtype))
    names = ["D", "aref", "frictionloss", "J", *(["J_rownnz", "J_rowadr", "J_colind"] if m.is_sparse else [])]
    efc = {name: getattr(d.efc, name).numpy().copy() for name in names}
    for name in ("D", "aref", "frictionloss", "J"):
        efc[name][:] = np.nan
    for world, state in enumerate(states):
        count = min(state["nefc"], njmax)
        for name in ("D", "aref", "frictionloss"):
            efc[name][world, :count] = state[name][:count]
        J = state["J"][:count]
        if m.is_sparse:  # The entries are stored backwards, since neither rows nor columns need to be in order.
            rows, columns = (each[::-1] for each in np.nonzero(J))
            lengths = np.count_nonzero(J, axis=1)
            efc["J_rownnz"][world, :count] = lengths
            efc["J_rowadr"][world, :count] = len(rows) - np.cumsum(lengths)
            efc["J_colind"][world, 0, : len(rows)] = columns
            efc["J"][world, 0, : len(rows)] = J[rows, columns]
        else:
            efc["J"][world, :count] = np.pad(J, [(0, 0), (0, -model.nv % 4)])
    for name, values in efc.items():
        getattr(d.efc, name).assign(values)
    return m, d


def solve(m, d, iterations=None, tolerances=None):
    """Solve, and return the overflow flags. These two options need no other kernel to be compiled."""
    m.opt.iterations = iterations or m.opt.iterations
    if tolerances:
        m.opt.tolerance = wp.array(tolerances, dtype=float)
    d.overflow.zero_()
    mjw.solve(m, d)
    return d.overflow.numpy()
