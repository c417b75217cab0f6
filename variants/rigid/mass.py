"""Where MuJoCo keeps the mass matrix: a row for each dof, with its ancestors from the root down, and then itself."""

import numpy as np


def mass_rows(dof_parentid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`M_rowadr` and `M_rownnz`, if no row is cut down to its diagonal."""
    counts = np.zeros(len(dof_parentid), np.int32)
    for dof, parent in enumerate(dof_parentid):
        counts[dof] = 1 if parent < 0 else counts[parent] + 1
    return (np.cumsum(counts) - counts).astype(np.int32), counts


def mass_entries(dof_parentid: np.ndarray, M_rowadr: np.ndarray, M_rownnz: np.ndarray) -> np.ndarray:
    """The row and the column of each entry."""
    entries = np.zeros((M_rownnz.sum(), 2), np.int32)
    for row, (first, count) in enumerate(zip(M_rowadr, M_rownnz, strict=True)):
        column = row
        for entry in reversed(range(first, first + count)):
            entries[entry] = row, column
            column = dof_parentid[column]
    return entries
