"""MuJoCo Warp's own assembly: as it would choose for the model (dense up to 32 dofs), and forced to be sparse."""

from typing import Any
from unittest import mock

from lab import Arguments, Step
from variants.jtdaj.problem import family
from variants.rigid import peer


def _recorded(a: Arguments, sparse: bool) -> list[Step]:
    own, solver = peer.peer_for(a, sparse), peer.module("solver")
    worlds, nv, _ = a.H.shape
    h = a.scratch("h", (worlds, own.m.nv_pad, own.m.nv_pad))
    a.deliver("H", h[:, :nv, :nv].transpose(0, 2, 1), "the upper triangle, padded")

    def assemble(m: Any, d: Any, ctx: Any) -> None:
        with mock.patch.object(solver, "_cholesky_factorize_solve"):
            solver.solve_hessian(m, d, ctx)

    return [own.record(a, assemble, d={"nf": peer.from_states(a, "nf")}, efc={"state": a.state}, ctx={"h": h})]


@family.variant
def mjwarp(a: Arguments) -> list[Step]:
    return _recorded(a, sparse=False)


@family.variant
def mjwarp_sparse(a: Arguments) -> list[Step]:
    return _recorded(a, sparse=True)
