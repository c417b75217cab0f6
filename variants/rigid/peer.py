"""MuJoCo Warp, set up so that its own functions work on a plan's buffers with the grids that a GPU would get."""

import contextlib
import copy
import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import mujoco
import numpy as np
import warp as wp

from lab import Arguments, Buffer, Record, Unsupported
from variants.rigid import constraints

_BENCHMARK_WORLDS = 8192


def module(name: str) -> Any:
    try:
        return importlib.import_module(f"mujoco_warp._src.{name}")
    except ModuleNotFoundError as error:
        raise Unsupported("mujoco-warp is not installed. Install the lab with the extra `peers`.") from error


@dataclasses.dataclass
class Peer:
    """The peer's model, with one world of data and context whose arrays `record` replaces."""

    m: Any
    d: Any
    ctx: Any

    def record(self, a: Arguments, function: Callable[[Any, Any, Any], None], **buffers: dict[str, Buffer]) -> Record:
        """`buffers` are the fields of `d`, `efc` and `ctx`."""

        def launches(d: dict[str, Any], efc: dict[str, Any], ctx: dict[str, Any]) -> None:
            worlds = len(d["nefc"])
            data = _with(self.d, **d, nworld=worlds, efc=_with(self.d.efc, **efc))
            with _as_among_many_worlds() if a.target.simulated else contextlib.nullcontext():
                function(self.m, data, _with(self.ctx, **ctx))

        done = a.layout("the peer's flags of finished worlds", lambda nefc: np.zeros(len(nefc), bool), a.nefc)
        d, efc = {"nefc": a.nefc, "M": a.M}, {"D": a.D}
        if self.m.is_sparse:
            blocks = _blocks(a)
            d["dof_frictionadr"] = blocks.pop("dof_frictionadr")
            efc |= blocks | {
                "J": a.J[:, None],
                "J_colind": a.colind[:, None],
                "J_rownnz": a.rownnz,
                "J_rowadr": a.rowadr,
            }
        else:
            dense = functools.partial(constraints.dense_J, nv=self.m.nv_pad)
            efc["J"] = a.layout("dense J, padded", dense, a.nefc, a.rownnz, a.rowadr, a.colind, a.J)
        fields = [d | buffers["d"], efc | buffers["efc"], {"done": done} | buffers["ctx"]]
        return Record(launches, fields, any_block=True)  # On the host it expects blocks of one thread.


def from_states(a: Arguments, name: str) -> Buffer:
    """An array of the same MuJoCo states that the peer reads, and the family has no use for."""
    return a.layout(f"also each state's `{name}`", lambda _: constraints.from_model(a.mjcf, a.pyramidal)[name], a.nefc)


def peer_for(a: Arguments, sparse: bool) -> Peer:
    if not a.mjcf:
        raise Unsupported("MuJoCo Warp needs an MJCF model, and these inputs come from none.")
    if not len(a.M_rowadr):
        raise Unsupported("MuJoCo Warp has nothing to launch for a model without dofs.")
    module("solver")
    return _peer(a.mjcf, sparse, a.D.shape[1])


@functools.lru_cache(maxsize=8)
def _peer(name: str, sparse: bool, njmax: int) -> Peer:
    model, io = constraints.solving_model(name, pyramidal=True), module("io")
    model.opt.jacobian = mujoco.mjtJacobian.mjJAC_SPARSE if sparse else mujoco.mjtJacobian.mjJAC_AUTO
    try:
        # What these arrays hold is part of a recorded plan's key, so none is left uninitialised.
        with wp.ScopedDevice("cpu"), mock.patch.object(wp, "empty", _zeroed):
            m, d = io.put_model(model), io.make_data(model, nworld=1, njmax=njmax)
            return Peer(m, d, module("solver").create_solver_context(m, d))
    except (NotImplementedError, ValueError) as error:
        raise Unsupported(f"MuJoCo Warp does not take this model: {error}") from error


def _zeroed(*args: Any, allocate: Callable[..., Any] = wp.empty, **keywords: Any) -> Any:
    array = allocate(*args, **keywords)
    array.zero_()
    return array


def _with(original: Any, **fields: Any) -> Any:
    changed = copy.copy(original)
    vars(changed).update(fields)
    return changed


def _blocks(a: Arguments) -> dict[str, Buffer]:
    """Its groups leave out the friction of single dofs, which it looks up by dof."""
    arrays = constraints.from_model(a.mjcf, a.pyramidal)
    found = {name: np.zeros_like(arrays["rownnz"]) for name in ("jtdaj_adr", "jtdaj_nrow")}
    found["jtdaj_nblock"], found["dof_frictionadr"] = (
        np.zeros_like(arrays["nefc"]),
        np.full(arrays["qacc"].shape, -1, np.int32),
    )
    for world, (nefc, ngroup) in enumerate(zip(arrays["nefc"], arrays["ngroup"], strict=True)):
        starts = arrays["group_start"][world, :ngroup]
        friction = arrays["type"][world, starts] == mujoco.mjtConstraint.mjCNSTR_FRICTION_DOF
        count = found["jtdaj_nblock"][world] = np.count_nonzero(~friction)
        found["jtdaj_adr"][world, :count] = starts[~friction]
        found["jtdaj_nrow"][world, :count] = np.diff(starts, append=nefc)[~friction]
        found["dof_frictionadr"][world, arrays["colind"][world, arrays["rowadr"][world, starts[friction]]]] = starts[
            friction
        ]
    return {
        name: a.layout("the peer's row groups", lambda _, found=array: found, a.nefc) for name, array in found.items()
    }


def _as_among_many_worlds() -> Any:
    """Two of its functions share the GPU out among the worlds. A few are counted with the threads they have in 8192."""
    solver = module("solver")
    sizers = {name: getattr(solver, name) for name in ("efc_threads_per_world", "jtdaj_groups_per_world")}

    def among_many(sizer: Callable[..., int], worlds: int, *rest: Any, **keywords: Any) -> int:
        return sizer(_BENCHMARK_WORLDS, *rest, **keywords)

    scaled: dict[str, Any] = {name: functools.partial(among_many, sizer) for name, sizer in sizers.items()}
    return mock.patch.multiple(solver, **scaled)
