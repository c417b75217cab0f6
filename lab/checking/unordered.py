"""Matches the rows of an output that may come in any order, such as a list of contacts, with the expected rows.

Any matching is safe, because the matched rows are then compared as usual.
A poor matching can make a right list look wrong, but never a wrong list look right.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lab.model.dtypes import is_float, widen_bfloat16
from lab.model.problem import Problem

_MAX_COMPARISONS = 50_000_000  # The limit on the search for the rows that sorting did not match.


class UntracedProblem(Problem):
    """A problem whose expected values a kernel left on a real GPU. There only writes that change a value are seen."""


@dataclass
class Column:
    """One of the outputs that make up an unordered list. All of its arrays have the same shape."""

    actual: np.ndarray
    expected: np.ndarray
    allowance: np.ndarray
    before: np.ndarray | None  # The initial contents, if the output is written in place.

    def __getitem__(self, key: tuple[slice, ...]) -> "Column":
        before = None if self.before is None else self.before[key]
        return Column(self.actual[key], self.expected[key], self.allowance[key], before)


def in_expected_order(columns: Sequence[Column], axis: int, is_untraced: bool = False) -> list[np.ndarray]:
    """Return the actual values of each column, with the rows along `axis` permuted to match the expected rows.

    The axes before `axis` number separate lists, and a row never moves to another list.
    Rows that are not checked, or that the reference leaves unchanged, stay where they are.
    So do those past the end of the shortest column, which are padding.

    If the reference `is_untraced`, a row that looks unchanged may be one that it has written where an earlier launch
    left the same row. So such a row moves if the variant has changed it, unless it is a blank one.
    A list's last row is taken for a blank one. Those must stay, or a list that starts a row too late would pass.
    """
    length = min(column.actual.shape[axis] for column in columns)
    shared_rows = (*[slice(None)] * axis, slice(length))
    matched = _permuted([column[shared_rows] for column in columns], axis, is_untraced)
    padding = (np.split(column.actual, [length], axis)[1] for column in columns)
    return [
        np.concatenate([rows, rest], axis) if rest.size else rows for rows, rest in zip(matched, padding, strict=True)
    ]


def _permuted(columns: Sequence[Column], axis: int, is_untraced: bool) -> list[np.ndarray]:
    """Do what `in_expected_order` does, for columns of one length."""
    shape = columns[0].actual.shape[: axis + 1]
    count = math.prod(shape)
    if not count:
        return [column.actual for column in columns]

    def as_rows(array: np.ndarray) -> np.ndarray:
        return array.reshape(count, array.size // count)

    def differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        first, second = (widen_bfloat16(as_rows(array)) for array in (first, second))
        return (first != second) & ~(np.isnan(first) & np.isnan(second))

    is_movable, is_changed, is_filled = np.zeros((3, count), bool)
    for column in columns:
        is_checked = np.isfinite(as_rows(column.allowance))
        before = column.before
        is_movable |= (is_checked if before is None else is_checked & differ(before, column.expected)).any(axis=1)
        if is_untraced and before is not None:
            is_changed |= (is_checked & differ(before, column.actual)).any(axis=1)
            is_filled |= differ(before, np.broadcast_to(before.take([-1], axis), before.shape)).any(axis=1)
    is_movable |= is_changed & is_filled
    movable = np.flatnonzero(is_movable)
    list_numbers = (movable // shape[-1])[:, None]
    # Integer columns come first in the sort key, since rounding cannot change their order.
    in_key_order = sorted(columns, key=lambda column: is_float(column.actual.dtype))

    def table(field: str) -> np.ndarray:
        """Return one field of all columns side by side, with a row for each movable row, after its list's number."""
        parts = (widen_bfloat16(as_rows(getattr(column, field)))[movable] for column in in_key_order)
        return np.hstack([list_numbers, *parts]).astype(float)

    with np.errstate(invalid="ignore"):
        allowance = table("allowance")
        allowance[:, 0] = 0  # The list's number must match exactly.
        source = np.arange(count)
        source[movable] = movable[_match_rows(table("actual"), table("expected"), allowance)]
    return [as_rows(column.actual)[source].reshape(column.actual.shape) for column in columns]


def _match_rows(actual: np.ndarray, expected: np.ndarray, allowance: np.ndarray) -> np.ndarray:
    """Return the index of an actual row for each expected row. The first column says which list a row is in.

    Sorting both tables matches most rows. Each row that is still off then takes the nearest unmatched row.
    """
    keys = np.isfinite(allowance).all(axis=0)  # Sort by the columns that are checked in every row.
    source = np.empty(len(expected), int)
    source[np.lexsort(expected[:, keys].T[::-1])] = np.lexsort(actual[:, keys].T[::-1])

    def excess(got: np.ndarray, row: np.ndarray | int) -> np.ndarray:
        """Return the largest error in each row of `got`, as a multiple of its allowance."""
        error = np.nan_to_num(np.abs(got - expected[row]), nan=np.inf)
        error[(got == expected[row]) | (np.isnan(got) & np.isnan(expected[row])) | np.isinf(allowance[row])] = 0
        return (np.minimum(error, 1e100) / np.maximum(allowance[row], 1e-100)).max(axis=1)

    unmatched = np.flatnonzero(excess(actual[source], np.arange(len(source))) > 1)
    comparisons = 0
    for position, row in enumerate(unmatched):
        end_of_list = np.searchsorted(expected[unmatched, 0], expected[row, 0], side="right")
        candidates = unmatched[position:end_of_list]
        comparisons += candidates.size * actual.shape[1] + len(unmatched)
        if comparisons > _MAX_COMPARISONS:
            break
        nearest = candidates[excess(actual[source[candidates]], int(row)).argmin()]
        source[[row, nearest]] = source[[nearest, row]]
    return source
