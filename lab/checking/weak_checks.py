"""Finds cases in which passing the check proves little, such as an output for which all zeros would pass too."""

import math

import numpy as np

from lab.model.buffers import Data
from lab.model.dtypes import is_float, widen_bfloat16
from lab.model.problem import Output, Problem
from lab.model.program import Program
from lab.model.tolerances import largest_magnitude

_NEGLIGIBLE = 1e-3  # As a fraction of an output's largest value.


class DerivedOutput(Output):
    """An output whose expected values a float32 kernel computed, with allowances that were derived for each element.

    Where a sum cancels, such a kernel leaves rounding noise. So a negligible value within its allowance counts as zero.
    """


def weak_check_warnings(program: Program, problem: Problem) -> list[str]:
    """Return a warning for each reason why a wrong program could pass the check on this problem."""
    loose = [loose_allowance_warning(name, problem.outputs[name], problem.inputs.get(name)) for name in program.outputs]
    return [
        *filter(None, loose),
        *_index_list_warnings(problem),
        *_partitioned_list_warnings(problem),
        *program.warnings,
    ]


def _index_list_warnings(problem: Problem) -> list[str]:
    """Warn of unordered integer lists that may hold indices into another unordered list.

    Each list is compared as a set, so the check cannot see which row of one refers to which row of another.
    """
    if len(problem.unordered) < 2:
        return []
    return [
        f"'{names[0]}' is compared as a set, so if it holds indices into another list, a wrong one passes."
        for names, _ in problem.unordered
        if not any(is_float(problem.outputs[name].dtype) for name in names)
    ]


def _partitioned_list_warnings(problem: Problem) -> list[str]:
    """Warn of unordered lists that seem to be filled through several counters, as in a counting sort.

    Each counter then owns a part of the list, and comparing the whole list as one set ignores those parts.
    """
    listed = {name for names, _ in problem.unordered for name in names}
    if not listed:
        return []
    counters = []  # For each in-place integer output that changes: how many of its elements do, and its name.
    for name in (problem.outputs.keys() & problem.inputs.keys()) - listed:
        output = problem.outputs[name]
        if output.expected and not is_float(output.dtype):
            counters.append((np.count_nonzero(output.expected.expand() != problem.inputs[name].expand()), name))
    fewest, counter = min((each for each in counters if each[0]), default=(0, ""))
    return [
        f"'{names[0]}' is compared as one set, but '{counter}' has {fewest} counters. If each has its own part of the "
        "list, a row in the wrong part passes."
        for names, axis in problem.unordered
        if fewest > math.prod(problem.outputs[names[0]].shape[:axis]) and any(_changes(problem, name) for name in names)
    ]


def _changes(problem: Problem, name: str) -> bool:
    """Return whether an output is expected to get other bytes than it starts with."""
    expected = problem.outputs[name].expected
    if expected is None or name not in problem.inputs:
        return True
    return not np.array_equal(expected.expand(), problem.inputs[name].expand(), equal_nan=True)


def loose_allowance_warning(name: str, output: Output, before: Data | None = None) -> str:
    """Return a warning if most of an output would also pass as zeros, or if left unchanged, and else an empty string.

    `before` is the initial contents of an output that is written in place.
    """
    assert output.expected is not None
    expected = output.expected.array
    allowance = output.element_allowances()
    is_checked = np.isfinite(allowance)
    infinite = np.count_nonzero(np.isinf(expected) & is_checked)
    if 2 * infinite > np.count_nonzero(is_checked):
        return f"The answer overflows: {infinite} of the elements of '{name}' are infinite. Choose other inputs."

    if isinstance(output, DerivedOutput):
        is_noise = np.abs(expected) < np.minimum(allowance, _NEGLIGIBLE * largest_magnitude(expected, allowance))
        is_checked &= ~is_noise

    trivial_answers = {f"non-zero elements of '{name}' from zeros": np.zeros(1)}
    if before is not None:
        values = before.array if before.array.shape == expected.shape else before.expand()
        trivial_answers[f"changed elements of '{name}' from their input"] = widen_bfloat16(values)
    for description, values in trivial_answers.items():
        with np.errstate(invalid="ignore"):
            error = np.abs(np.subtract(expected, values, dtype=np.result_type(expected, np.float64)))
        is_wrong = (error > 0) & is_checked
        wrong = np.count_nonzero(is_wrong)
        undetected = np.count_nonzero(is_wrong & (error <= allowance))
        if 2 * undetected > wrong:
            return f"The check cannot tell {undetected} of the {wrong} {description}: {_remedy(output, expected)}."
    return ""


def _remedy(output: Output, expected: np.ndarray) -> str:
    if output.allowance is not None:
        return "their `allowance` is larger than that. Tighten it"
    largest = largest_magnitude(expected)
    return f"`tolerance` is relative to the largest, {largest:.3g}. Give the family an `allowance` for each element"
