"""A thread per body adds its wrench to each dof up its chain, atomically."""

import functools
from typing import Any

import numpy as np
import warp as wp

from lab import Arguments, Buffer, Call, Fill, Launch, Step, Unsupported
from variants.apply_ft.problem import family
from variants.apply_ft.wrench import Bodies, about_root, bodies_of, is_loaded


@functools.cache
def scatter_kernel(ordered_records: int = 0) -> Any:
    """With `ordered_records`, Warp logs up to so many atomics a thread, then sorts and sums them."""
    ordering = {"deterministic": wp.DeterministicMode.RUN_TO_RUN, "deterministic_max_records": ordered_records}

    @wp.kernel(module="unique", enable_backward=False, module_options=ordering if ordered_records else {})
    def scatter_up(
        last_dof: wp.array[int], dof_parentid: wp.array[int], bodies: Bodies, qfrc: wp.array2d[float]
    ) -> None:
        world, body = wp.tid()
        ft = bodies.ft[world, body]
        if not is_loaded(ft):
            return
        wrench = about_root(bodies, world, body, bodies.rootid[body], ft)
        dof = last_dof[body]
        while dof >= 0:
            wp.atomic_add(qfrc, world, dof, wp.dot(bodies.cdof[world, dof], wrench))
            dof = dof_parentid[dof]

    return scatter_up


def last_dofs(a: Arguments) -> np.ndarray:
    """For each body, the last dof that moves it, or -1."""
    last = np.full(len(a.body_parentid), -1, np.int32)
    last[a.dof_bodyid.host] = np.arange(len(a.dof_bodyid))
    for body, parent in enumerate(a.body_parentid.host):
        last[body] = max(last[body], last[parent])
    return last


def _cleared(a: Arguments) -> list[Step]:
    return [] if a.add else [Fill(a.qfrc, 0)]


@family.variant(baseline=True)
def scatter(a: Arguments) -> list[Step]:
    args = [a.table("last_dof", last_dofs(a)), a.dof_parentid, bodies_of(a), a.qfrc]
    return [*_cleared(a), Launch(scatter_kernel(), a.ft.shape[:2], args)]


@family.variant(deterministic=True)
def scatter_sorted(a: Arguments) -> list[Step]:
    if a.target.on_host or a.target.simulated:
        raise Unsupported("Warp's RUN_TO_RUN mode needs its CUDA runtime, and does nothing on the host.")
    depth = {-1: 0}
    for dof, parent in enumerate(a.dof_parentid.host):
        depth[dof] = depth[parent] + 1
    kernel, fields = scatter_kernel(max(*depth.values(), 1)), bodies_of(a)
    launch: list[Any] = []

    def sorted_scatter(last_dof: Any, dof_parentid: Any, qfrc: Any, *arrays: Any) -> None:
        if not launch:  # Wrapping the arrays once keeps that out of the time.
            bodies = Bodies()
            for name, array in zip(fields, arrays, strict=True):
                setattr(bodies, name, wp.array(array, dtype=Bodies.vars[name].type.dtype, copy=False))  # type: ignore[attr-defined]
            launch.extend([last_dof, dof_parentid, bodies, wp.array(qfrc, dtype=float, copy=False)])
        wp.launch(kernel, a.ft.shape[:2], launch, block_dim=a.block_dim or 256)

    buffers: list[Buffer] = [a.table("last_dof", last_dofs(a)), a.dof_parentid, a.qfrc, *fields.values()]
    return [*_cleared(a), Call(sorted_scatter, buffers)] if a.qfrc.size else _cleared(a)
