import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lab.checking.unordered import Column, in_expected_order


@given(st.integers(0, 2**32 - 1), st.integers(1, 5), st.integers(0, 40))
def test_shuffled_rows_with_near_ties_are_paired_within_their_own_lists(seed, lists, rows):
    rng = np.random.default_rng(seed)
    kinds, points = rng.integers(0, 3, (lists, rows)), rng.integers(0, 3, (lists, rows, 2)).astype(np.float32)
    order = np.argsort(rng.random((lists, rows)), axis=1)
    moved = np.take_along_axis(points, order[..., None], 1) + rng.uniform(-1e-4, 1e-4, points.shape).astype("f")
    columns = [
        Column(moved, points, np.full(points.shape, 1e-3), None),
        Column(np.take_along_axis(kinds, order, 1), kinds, np.zeros(kinds.shape), None),
    ]
    found_points, found_kinds = in_expected_order(columns, axis=1)
    assert np.array_equal(found_kinds, kinds) and np.allclose(found_points, points, atol=1e-3)


def test_no_row_comes_from_another_list_or_from_where_nobody_reads():
    expected, allowance = np.array([[1, 2, 0], [3, 4, 0]]), np.array([[0, 0, np.inf]] * 2)
    for actual in ([[3, 2, 0], [1, 4, 0]], [[0, 2, 1], [3, 4, 0]]):
        (found,) = in_expected_order([Column(np.array(actual), expected, allowance, None)], axis=1)
        assert not np.array_equal(found[:, :2], expected[:, :2])


def test_a_padded_column_moves_with_the_others_and_its_padding_stays():
    def matched(ids, values):
        columns = [
            Column(np.array([ids]), np.array([[1, 2]]), np.zeros((1, 2)), None),
            Column(np.array([values]), np.array([[10, 20, 30]]), np.zeros((1, 3)), None),
        ]
        return [found[0].tolist() for found in in_expected_order(columns, axis=1)]

    assert matched([2, 1], [20, 10, 30]) == [[1, 2], [10, 20, 30]]
    assert matched([2, 1], [10, 20, 30]) != [[1, 2], [10, 20, 30]]
    assert matched([1, 2], [10, 30, 20]) != [[1, 2], [10, 20, 30]]


def test_on_a_gpu_a_row_may_move_that_the_reference_wrote_over_an_equal_one():
    def passes(before, expected, actual, is_untraced=True):
        column = Column(np.array(actual), np.array(expected), np.zeros(len(actual)), np.array(before))
        return in_expected_order([column], 0, is_untraced)[0].tolist() == expected

    assert passes([7, 2, 8, 0, 0], [1, 2, 3, 0, 0], [2, 3, 1, 0, 0])
    assert not passes([7, 2, 8, 0, 0], [1, 2, 3, 0, 0], [2, 3, 1, 0, 0], is_untraced=False)
    assert not passes([0, 0, 0, 0, 0], [1, 2, 3, 0, 0], [0, 1, 2, 3, 0])
    assert not passes([7, 2, 8, 9, 0], [1, 2, 3, 9, 0], [7, 1, 2, 3, 0])
