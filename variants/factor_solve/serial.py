"""A thread for each tree factors a copy of M in place, leaves first, which fills in no entry."""

import warp as wp

from lab import Arguments, Copy, Launch, Step
from variants.factor_solve.problem import depths_of, family, squares


@wp.kernel
def eliminate(
    places: wp.array3d[int], block_dof: wp.array[int], y: wp.array2d[float], L: wp.array2d[float], x: wp.array2d[float]
) -> None:
    world, tree = wp.tid()
    at, size, first, absent = places[tree], places.shape[1], block_dof[tree], L.shape[1]
    for i in range(size):
        x[world, first + i] = y[world, first + i]
    for i in range(size - 1, -1, -1):
        for j in range(i):
            if at[i, j] < absent:
                ratio = L[world, at[i, j]] / L[world, at[i, i]]
                x[world, first + j] = x[world, first + j] - ratio * x[world, first + i]
                for k in range(j + 1):
                    if at[j, k] < absent:
                        L[world, at[j, k]] = L[world, at[j, k]] - ratio * L[world, at[i, k]]
    for i in range(size):
        value = x[world, first + i]
        for j in range(i):
            if at[i, j] < absent:
                value -= L[world, at[i, j]] * x[world, first + j]
        x[world, first + i] = value / L[world, at[i, i]]


@family.variant(baseline=True, deterministic=True)
def serial(a: Arguments) -> list[Step]:
    places, L = squares(a.block_elemid.host, a.block_dof.host), a.scratch("L", a.M_in.shape, a.M_in.dtype)
    for square in places:
        depths_of(square, L.shape[1])
    args = [a.block_elemid.reshape(places.shape), a.block_dof, a.y, L, a.x]
    return [Copy(L, a.M_in), Launch(eliminate, (len(L), len(places)), args)]
