"""Every formula of the init, once. The variants differ only in which thread calls which of these."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import warp as wp

from lab import Arguments, Buffer
from variants.rigid.constraints import dense_J, mass_entries
from variants.rigid.rows import Rows, float_at, int_at, rows_of

_LAWS = Path(__file__).with_name("laws.h").read_text()


@wp.struct
class Given:
    """Row i of M, both triangles, has `mass_count[i]` terms. Term n is at `mass_at[n, i]`, in `mass_column[n, i]`."""

    warmstart: bool
    ne: wp.array[int]
    nf: wp.array[int]
    aref: wp.array2d[float]
    frictionloss: wp.array2d[float]
    dense: wp.array3d[float]
    M: wp.array2d[float]
    mass_count: wp.array[int]
    mass_at: wp.array2d[int]
    mass_column: wp.array2d[int]
    qacc_warmstart: wp.array2d[float]
    qacc_smooth: wp.array2d[float]
    qfrc_smooth: wp.array2d[float]


@wp.struct
class Found:
    qacc: wp.array2d[float]
    Ma: wp.array2d[float]
    Jaref: wp.array2d[float]
    state: wp.array2d[int]
    force: wp.array2d[float]
    qfrc_constraint: wp.array2d[float]
    cost: wp.array[float]
    grad: wp.array2d[float]


@dataclass
class Init:
    """The fields of the three structs. A variant's `steps` function takes this, so that the solver can use it too."""

    rows: dict[str, Any]
    given: dict[str, Any]
    found: dict[str, Buffer]
    world_last: bool = False

    @property
    def args(self) -> list[Any]:
        return [self.rows, self.given, self.found]


def _mass_tables(a: Arguments) -> dict[str, Buffer]:
    terms: list[list[tuple[int, int]]] = [[] for _ in range(len(a.M_rowadr))]
    for at, (row, column) in enumerate(
        zip(*mass_entries(a.M_rowadr.host, a.M_rownnz.host, a.M_colind.host), strict=True)
    ):
        terms[row].append((at, column))
        if row != column:
            terms[column] += [(at, row)]
    counts = [len(own) for own in terms]
    table = np.zeros((2, max(counts, default=0), len(terms)), np.int32)
    for dof, own in enumerate(terms):
        table[:, : len(own), dof] = np.transpose(own)
    tables = {"mass_count": counts, "mass_at": table[0], "mass_column": table[1]}
    return {name: a.table(name, values, np.int32) for name, values in tables.items()}


def given_of(a: Arguments) -> dict[str, Any]:
    tables = _mass_tables(a)
    return tables | {name: getattr(a, name) for name in Given.vars if name not in (*tables, "dense")}  # type: ignore[attr-defined]


def init_of(a: Arguments, dense: bool = False) -> Init:
    def arranged(value: Any) -> Any:
        return a.batch_last(value) if a.world_last and isinstance(value, Buffer) and value.ndim > 1 else value

    given = given_of(a)
    if dense:
        convert = functools.partial(dense_J, nv=len(a.M_rowadr))
        given["dense"] = a.layout("dense J", convert, a.nefc, a.rownnz, a.rowadr, a.colind, a.J)
    given = {name: value if name.startswith("mass_") else arranged(value) for name, value in given.items()}
    found = {name: arranged(getattr(a, name)) for name in Found.vars}  # type: ignore[attr-defined]
    return Init(rows_of(a, arranged), given, found, a.world_last)


@wp.func
def start(rows: Rows, given: Given, found: Found, world: int, dof: int) -> float:
    if given.warmstart and rows.nefc[world] > 0:
        qacc = given.qacc_warmstart[world, dof]
    else:
        qacc = given.qacc_smooth[world, dof]
    found.qacc[world, dof] = qacc
    return qacc


@wp.func
def mass_times(given: Given, vector: wp.array2d[float], world: int, dof: int) -> float:
    total = float(0.0)
    for n in range(given.mass_count[dof]):
        value = float_at(given.M, world, int_at(given.mass_at, n, dof))
        total += value * float_at(vector, world, int_at(given.mass_column, n, dof))
    return total


@wp.func
def row_times(rows: Rows, given: Given, vector: wp.array2d[float], world: int, row: int, dense: bool) -> float:
    total = float(0.0)
    if dense:
        for dof in range(vector.shape[1]):
            total += float_at(given.dense[world], row, dof) * float_at(vector, world, dof)
    else:
        first = rows.rowadr[world, row]
        for at in range(first, first + rows.rownnz[world, row]):
            total += float_at(rows.J, world, at) * float_at(vector, world, int_at(rows.colind, world, at))
    return total


@wp.func_native(f"""{_LAWS}
float force, cost;
const int state = row_law(row, ne, nf, D, wp::index(loss, world, row), x, force, cost);
return wp::vec3(state, force, cost);
""")
def _row_law(world: int, row: int, ne: int, nf: int, D: float, loss: wp.array2d[float], x: float) -> wp.vec3: ...


@wp.func_native(f"""{_LAWS}
float grad;
const float cost = dof_law(qacc, Ma, qfrc, qacc_smooth, qfrc_smooth, grad);
return wp::vec2(grad, cost);
""")
def _dof_law(qacc: float, Ma: float, qfrc: float, qacc_smooth: float, qfrc_smooth: float) -> wp.vec2: ...


@wp.func
def row_law(rows: Rows, given: Given, world: int, row: int, x: float) -> tuple[int, float, float]:
    """A row's state, force and cost at the residual x."""
    law = _row_law(world, row, given.ne[world], given.nf[world], rows.D[world, row], given.frictionloss, x)
    return int(law[0]), law[1], law[2]


@wp.func
def settle_row(rows: Rows, given: Given, found: Found, world: int, row: int, Ja: float) -> tuple[float, float]:
    """Stores a row's residual, state and force. Returns its force and cost."""
    x = Ja - given.aref[world, row]
    state, force, cost = row_law(rows, given, world, row, x)
    found.Jaref[world, row] = x
    found.state[world, row] = state
    found.force[world, row] = force
    return force, cost


@wp.func
def settle_dof(given: Given, found: Found, world: int, dof: int, qacc: float, Ma: float, qfrc: float) -> float:
    """Stores a dof's inertial force, constraint force and gradient. Returns its share of the cost."""
    law = _dof_law(qacc, Ma, qfrc, given.qacc_smooth[world, dof], given.qfrc_smooth[world, dof])
    found.Ma[world, dof] = Ma
    found.qfrc_constraint[world, dof] = qfrc
    found.grad[world, dof] = law[0]
    return law[1]


@wp.func
def column_times_force(rows: Rows, given: Given, found: Found, world: int, dof: int, dense: bool) -> float:
    """One entry of Jᵀ force. A sparse row is searched, since it has at most one entry in this column."""
    total = float(0.0)
    for row in range(rows.nefc[world]):
        force = float_at(found.force, world, row)
        if dense:
            total += float_at(given.dense[world], row, dof) * force
        elif force != 0.0:
            at = int(rows.rowadr[world, row])
            last = at + rows.rownnz[world, row] - 1
            if at <= last and rows.colind[world, last] >= dof:
                while int_at(rows.colind, world, at) < dof:
                    at += 1
                if rows.colind[world, at] == dof:
                    total += rows.J[world, at] * force
    return total
