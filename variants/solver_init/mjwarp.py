"""MuJoCo Warp's own stages: as it would choose for the model (dense up to 32 dofs), and forced to be sparse."""

from typing import Any

import warp as wp

from lab import Arguments, Fill, Step, Unsupported
from variants.rigid import peer
from variants.solver_init.problem import family


def _recorded(a: Arguments, sparse: bool) -> list[Step]:
    if a.world_last:
        raise Unsupported("MuJoCo Warp keeps the world index first.")
    own, solver, support = peer.peer_for(a, sparse), peer.module("solver"), peer.module("support")
    a.deliver("cost", None, "MuJoCo Warp forms the gradient's norm in its place")
    norms = a.scratch("grad_dot", len(a.nefc))

    def init(m: Any, d: Any, ctx: Any) -> None:
        dofs = d.nworld, m.nv
        chosen = solver._solve_init_dof(a.warmstart, m.is_sparse, True)
        wp.launch(
            chosen, dofs, [d.nefc, d.qacc_warmstart, d.qacc_smooth, d.njmax], [d.qacc, d.qfrc_constraint, d.efc.J]
        )
        solver._init_jaref(m, d, ctx, ctx.done)
        support.mul_m(m, d, d.efc.Ma, d.qacc, ctx.done)
        solver._update_constraint(m, d, ctx)
        forces = [m.dof_treeid, d.tree_awake, d.qfrc_smooth, d.qfrc_constraint, d.efc.Ma, d.nefc, ctx.done]
        wp.launch(solver._update_gradient_grad(False, False, False), dofs, forces, [ctx.grad, ctx.grad_dot])

    d = ("ne", "nf", "qacc_warmstart", "qacc_smooth", "qfrc_smooth", "qacc", "qfrc_constraint")
    efc = ("aref", "frictionloss", "Ma", "state", "force")
    fields = {part: {name: getattr(a, name) for name in names} for part, names in {"d": d, "efc": efc}.items()}
    fields["efc"] |= {name: peer.from_states(a, name) for name in ("type", "id")}
    return [Fill(norms, 0), own.record(a, init, **fields, ctx={"Jaref": a.Jaref, "grad": a.grad, "grad_dot": norms})]


@family.variant
def mjwarp(a: Arguments) -> list[Step]:
    return _recorded(a, sparse=False)


@family.variant
def mjwarp_sparse(a: Arguments) -> list[Step]:
    return _recorded(a, sparse=True)
