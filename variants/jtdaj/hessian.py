"""What the variants share. A variant's `steps` function takes a `Hessian`, so that the solver can use it too."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import warp as wp

from lab import Arguments, Buffer, Fill, Launch, Step
from variants.rigid.constraints import QUADRATIC, mass_entries
from variants.rigid.rows import Rows, is_done, rows_of


@dataclass
class Hessian:
    rows: dict[str, Any]
    state: Buffer
    H: Buffer


def hessian_of(a: Arguments) -> Hessian:
    return Hessian(rows_of(a), a.state, a.H)


def mass_places(a: Arguments) -> np.ndarray:
    """The row and column of each stored entry of M. The row is never the smaller."""
    return np.stack(mass_entries(a.M_rowadr.host, a.M_rownnz.host, a.M_colind.host), axis=1)


@wp.func
def weight(rows: Rows, state: wp.array2d[int], world: int, row: int) -> float:
    if state[world, row] == QUADRATIC:
        return rows.D[world, row]
    return 0.0


@wp.func
def unpacked(pair: int) -> tuple[int, int]:
    """The row and column of an entry of a lower triangle, counted along its rows."""
    i = int(wp.sqrt(float(2 * pair) + 0.25) - 0.5)
    if i * (i + 1) // 2 > pair:  # The root of a large number can round up.
        i -= 1
    return i, pair - i * (i + 1) // 2


@wp.func
def group_entry(rows: Rows, state: wp.array2d[int], world: int, first: int, end: int, i: int, j: int) -> float:
    """The sum over a group's rows, for the i-th and j-th of the columns that they share."""
    total, start, count = float(0.0), rows.rowadr[world, first], rows.rownnz[world, first]
    for row in range(first, end):
        D, at = weight(rows, state, world, row), start + (row - first) * count
        if D != 0.0:
            total += D * rows.J[world, at + i] * rows.J[world, at + j]
    return total


@wp.func
def is_active(rows: Rows, state: wp.array2d[int], world: int, first: int, end: int) -> bool:
    for row in range(first, end):  # noqa: SIM110
        if state[world, row] == QUADRATIC:
            return True
    return False


@wp.kernel
def add_mass(rows: Rows, places: wp.array[wp.vec2i], M: wp.array2d[float], mirror: bool, H: wp.array3d[float]) -> None:
    world, entry = wp.tid()
    if is_done(rows, world):
        return
    place, value = places[entry], M[world, entry]
    H[world, place[0], place[1]] = H[world, place[0], place[1]] + value
    if mirror and place[0] != place[1]:
        H[world, place[1], place[0]] = H[world, place[1], place[0]] + value


def around_atomics(a: Arguments, h: Hessian, launch: Launch, mirror: bool = False) -> list[Step]:
    """Zero H, run a launch that adds to it, and add M."""
    return [
        Fill(h.H, 0),
        launch,
        Launch(add_mass, a.M.shape, [h.rows, a.table("M_places", mass_places(a)), a.M, mirror, h.H]),
    ]
