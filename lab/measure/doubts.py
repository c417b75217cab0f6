"""Tests the check itself: would it pass an output of zeros, or an in-place one that was left as it was?"""

import numpy as np

from lab.measure.check import allowance_of, largest_of
from lab.model.buffers import Data
from lab.model.numbers import computable
from lab.model.problem import Output, Problem
from lab.model.program import Program


def doubt_of(program: Program, problem: Problem) -> str:
    """Why passing the check proves little here. Empty if it proves what it should."""
    blind = [blind_spot(name, problem.outputs[name], problem.inputs.get(name)) for name in program.outputs]
    return " ".join(filter(None, blind + program.doubts))


def blind_spot(name: str, output: Output, before: Data | None = None) -> str:
    """A warning if most of an output cannot be told from no work at all. `before` is an in-place output's input."""
    assert output.expected is not None
    expected, allowance = output.expected.array, allowance_of(output)
    read = np.isfinite(allowance)
    infinite = np.count_nonzero(np.isinf(expected) & read)
    if 2 * infinite > np.count_nonzero(read):
        return f"The answer overflows: {infinite} of the elements of '{name}' are infinite. Choose other inputs."
    idle = {"non-zero elements of '{}' from zeros": np.zeros(1)}
    if before is not None:
        values = before.array if before.array.shape == expected.shape else before.spread()
        idle["changed elements of '{}' from their input"] = computable(values)
    for words, values in idle.items():
        with np.errstate(invalid="ignore"):
            distance = np.abs(np.subtract(expected, values, dtype=np.result_type(expected, np.float64)))
        matters = (distance > 0) & read
        hidden, count = np.count_nonzero(matters & (distance <= allowance)), np.count_nonzero(matters)
        if 2 * hidden > count:
            return f"The check cannot tell {hidden} of the {count} {words.format(name)}: {_cause(output)}."
    return ""


def _cause(output: Output) -> str:
    if output.allowance is not None:
        return "their `allowance` is larger than that. Tighten it"
    largest = largest_of(output)
    return f"`tolerance` is relative to the largest, {largest:.3g}. Give the family an `allowance` for each element"
