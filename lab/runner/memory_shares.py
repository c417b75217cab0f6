"""Estimates the memory that checking a case on a simulated device takes, in shares. Each worker has one share."""

import math

from lab.model.problem import Problem
from lab.model.program import Program

_SHARE_BYTES = 1 << 30
_WORKER_BYTES = 600 << 20  # What a worker holds between jobs, once it has imported and compiled the built-in families.


def shares_to_check(program: Program, problem: Problem) -> int:
    """Return the number of shares that a worker needs to check a program."""
    # A buffer that is written also has a mark for each byte, and a shadow for the race detector.
    buffers = sum(each.nbytes * (1 if each.role == "input" else 3) for each in program.storages.values())
    # Looking for weak checks takes two temporary copies of the expected values.
    expected = 3 * sum(output.expected.array.nbytes for output in problem.outputs.values() if output.expected)
    return math.ceil((_WORKER_BYTES + buffers + expected) / _SHARE_BYTES)
