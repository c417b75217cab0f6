"""Catches a plan whose answer depends on earlier inputs, through what it keeps in `__device__` variables.

The plan runs twice on changed inputs: after earlier runs on the real inputs, and after as many on the changed ones.
The two answers must agree, so no reference is needed for the changed inputs, and a count of runs does no harm.
Those inputs may be invalid for the kernel. The PTX executor survives that, and runs threads in a fixed order.
"""

import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from lab.checking.changed_inputs import changed_alone
from lab.checking.compare import compare_output
from lab.checking.outputs import run_for_outputs
from lab.checking.unordered import Column, in_expected_order
from lab.devices.base import InPlace
from lab.devices.simulator.program import SimulatedProgram
from lab.errors import CaseError, as_case_error
from lab.model.buffers import Data
from lab.model.dtypes import is_float, widen_bfloat16
from lab.model.platform import Gpu
from lab.model.problem import Output, Problem
from lab.model.program import Program
from lab.model.tolerances import default_allowance, largest_magnitude
from lab.ptx.memory import READ_FIRST
from lab.support.deadline import separate_deadline

# Enough to get past a warm-up. It is prime, so that a cache is unlikely to be refreshed in the very next run.
_EARLIER_RUNS = 7
# A changed input may make a loop endless, so a run on it may take only this much longer than one on the real inputs.
_SLOWDOWN_LIMIT = 10
_EXTRA_SECONDS = 1

_Outputs = dict[str, np.ndarray]  # The values of each output.


@dataclass
class _CarriedBytes:
    """The bytes of one variable that a run reads before it writes them."""

    label: str
    mask: np.ndarray
    values: np.ndarray
    is_changed: bool  # Whether the earlier runs have changed any of them.


@dataclass
class _History:
    """What the earlier runs on the real inputs have shown."""

    carried: dict[Hashable, _CarriedBytes]
    time_limit: float  # For one run, in seconds.


@dataclass
class _Answers:
    """A program's two answers to changed inputs, and the labels of the variables that differed before them."""

    after_real_inputs: _Outputs
    after_own_inputs: _Outputs
    differing_variables: list[str]


def check_kept_state(program: Program, problem: Problem, gpu: Gpu) -> str:
    """Return a mismatch if the inputs of earlier runs change a program's answer, or an empty string."""
    if program.calls_python:  # Host code could crash on invalid inputs.
        return ""
    try:
        with as_case_error():
            history = _run_on_real_inputs(program, gpu)
    except CaseError:  # The executor may not support a kernel that has passed on a GPU.
        return ""
    if not any(carried.is_changed for carried in history.carried.values()):
        return ""  # Its variables are constant tables, scratch, or counters that it resets.

    for change, changed in _changed_programs(program):
        try:
            with as_case_error():
                answers = _answers_after_both_histories(changed, gpu, history)
        except CaseError:
            continue
        if answers and (mismatch := _first_mismatch(answers.after_real_inputs, answers.after_own_inputs, problem)):
            return (
                f"It remembers the inputs of an earlier launch in {' or '.join(answers.differing_variables)}. "
                f"When the lab {change}, the answer depends on whether earlier launches had the old values: {mismatch}."
            )
    return ""


def _load(program: Program, gpu: Gpu) -> SimulatedProgram:
    return SimulatedProgram(program, gpu, in_place=InPlace({}, instrumented=False))


def _run_on_real_inputs(program: Program, gpu: Gpu) -> _History:
    """Run a program several times, and then trace what one more run reads."""
    loaded = _load(program, gpu)
    for _ in range(_EARLIER_RUNS):  # Only the last is timed, since the first also translates the kernels.
        started_at = time.monotonic()
        run_for_outputs(loaded)
    time_limit = _SLOWDOWN_LIMIT * (time.monotonic() - started_at) + _EXTRA_SECONDS

    variables = {key: variable for key, variable in loaded.in_place.variables.items() if not variable.constant}
    left_behind = {key: variable.bytes.copy() for key, variable in variables.items()}
    uses = {key: np.zeros(variable.bytes.size, np.uint8) for key, variable in variables.items()}
    for key, variable in variables.items():
        variable.uses = uses[key]
    loaded.trace_byte_uses()

    carried = {}
    for key, variable in variables.items():
        is_carried = (uses[key] & READ_FIRST) != 0
        initial = np.frombuffer(loaded.memory.initial_values[key], np.uint8)
        values = left_behind[key][is_carried]
        carried[key] = _CarriedBytes(variable.label, is_carried, values, bool((values != initial[is_carried]).any()))
    return _History(carried, time_limit)


def _changed_programs(program: Program) -> Iterator[tuple[str, Program]]:
    """Yield a phrase for each change of one input, and the program with that change."""
    for name, storage in program.storages.items():
        if storage.data and not storage.pointers:
            for change, array in changed_alone(name, storage.data.array):
                changed = replace(storage, data=replace(storage.data, array=array))
                yield change, replace(program, storages={**program.storages, name: changed})


def _answers_after_both_histories(changed: Program, gpu: Gpu, history: _History) -> _Answers | None:
    """Return a changed program's answer after the runs on the real inputs, and its answer after runs of its own.

    Return None if both leave the same state.
    Only bytes that are read on the real inputs are carried over, since invalid inputs may read stale scratch too.
    """
    loaded = _load(changed, gpu)

    def run() -> _Outputs:
        with separate_deadline(history.time_limit):
            return run_for_outputs(loaded)

    for _ in range(_EARLIER_RUNS):
        run()
    variables = loaded.in_place.variables
    differing = {
        key: carried
        for key, carried in history.carried.items()
        if key in variables and (variables[key].bytes[carried.mask] != carried.values).any()
    }
    if not differing:
        return None

    left_behind = {key: variable.bytes.copy() for key, variable in variables.items()}
    after_own_inputs = run()
    for key, contents in left_behind.items():
        variables[key].bytes[:] = contents
    for key, carried in differing.items():
        variables[key].bytes[carried.mask] = carried.values
    return _Answers(run(), after_own_inputs, [carried.label for carried in differing.values()])


def _first_mismatch(actual: _Outputs, expected: _Outputs, problem: Problem) -> str:
    """Compare two answers to changed inputs. An element is skipped if it is not finite in `expected`."""
    columns = {}
    for name in actual:
        wanted = widen_bfloat16(expected[name])
        columns[name] = Column(actual[name], wanted, _allowance_for(wanted, problem.outputs[name]), before=None)
    for names, axis in problem.unordered:
        if group := [column for name, column in columns.items() if name in names]:
            for column, ordered in zip(group, in_expected_order(group, axis), strict=True):
                column.actual = ordered

    for name, column in columns.items():
        output = replace(problem.outputs[name], expected=Data(column.expected), allowance=column.allowance)
        if mismatch := compare_output(name, column.actual, output, mask=np.isfinite(column.expected))[1]:
            return mismatch
    return ""


def _allowance_for(answer: np.ndarray, output: Output) -> np.ndarray:
    """Return the allowances of an answer to changed inputs.

    That answer may be much larger than the real one. The real allowances are then scaled up by the same factor.
    """
    assert output.expected is not None
    allowance = output.batch_allowances()
    if not is_float(output.dtype):
        return allowance
    with np.errstate(all="ignore"):
        real_magnitude = largest_magnitude(output.expected.array, output.allowance)
        growth = largest_magnitude(answer, allowance) / (real_magnitude or 1.0)
        default = default_allowance(answer, output.dtype, output.tolerance, output.by_element)
        return np.fmax(allowance * max(growth, 1.0), default)
