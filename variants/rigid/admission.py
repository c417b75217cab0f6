"""Vets captured constraint rows."""

from typing import Any

import numpy as np

from variants.admission import require, within


def admit_rows(**given: Any) -> dict[str, Any]:
    """Finds the groups from the columns if the file has none. The arrays are then of no MJCF model."""
    nefc, rownnz, rowadr, colind = (given[name] for name in ("nefc", "rownnz", "rowadr", "colind"))
    nv, (worlds, njmax) = len(given["M_rowadr"]), rownnz.shape
    lengths = given["M_rownnz"]
    within("M_rownnz", lengths, 1, np.arange(nv) + 1)
    require(
        given["M_rowadr"] == np.cumsum(lengths) - lengths, "M_rowadr", given["M_rowadr"], "rows of M must be packed"
    )
    if lengths.sum() != len(given["M_colind"]):
        raise ValueError(f"M_rownnz adds up to {lengths.sum()}, but M_colind has {len(given['M_colind'])} entries.")
    within("M_colind", given["M_colind"], 0, np.repeat(np.arange(nv), lengths))
    within("nefc", nefc, 0, njmax)
    if "ne" in given:
        within("ne", given["ne"], 0, nefc)
        within("nf", given["nf"], 0, nefc - given["ne"])
    used = np.arange(njmax) < nefc[:, None]
    within("rownnz", rownnz, 0, nv, used)
    within("rowadr", rowadr, 0, colind.shape[1] - rownnz, used)
    if "state" in given:
        within("state", given["state"], 0, 4, used)
    world, row, k = np.nonzero(np.arange(nv) < (rownnz * used)[..., None])
    stored, ascending = np.zeros(colind.shape, bool), np.ones(colind.shape, bool)
    at = rowadr[world, row] + k
    stored[world, at], ascending[world, at] = True, (k == 0) | (colind[world, at] > colind[world, at - 1])
    within("colind", colind, 0, nv - 1, stored)
    require(ascending, "colind", colind, "the columns of a row must ascend")

    columns = np.zeros((worlds, njmax, nv), bool)
    columns[world, row, colind[world, at]] = True
    begins = used.copy()
    begins[:, 1:] &= (columns[:, 1:] != columns[:, :-1]).any(axis=2) | (np.diff(rowadr) != rownnz[:, :-1])
    if "ngroup" not in given or "group_start" not in given:
        starts = np.argsort(~begins, axis=1, kind="stable").astype(np.int32)
        return {"ngroup": begins.sum(axis=1, dtype=np.int32), "group_start": starts, "mjcf": ""}
    starts, listed = given["group_start"], np.arange(njmax) < given["ngroup"][:, None]
    within("ngroup", given["ngroup"], 0, nefc)
    within("group_start", starts, np.pad(starts[:, :-1] + 1, ((0, 0), (1, 0))), nefc[:, None] - 1, listed)
    begins[np.nonzero(listed)[0], starts[listed]] = False
    require(~begins, "rowadr", rowadr, "a row must follow the one before it in its group, and have the same columns")
    return {"mjcf": ""}
