"""Catches a plan whose answer depends on what an earlier run left in its `__device__` variables.

The plan runs twice on changed inputs: with new variables, and with those that a run on the real inputs has left.
The two answers must agree, so no reference is needed for the changed inputs.
Those inputs may be invalid for the kernel. The PTX executor survives that, and runs threads in a fixed order.
"""

import time
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from lab.checking.changed_inputs import changed_alone, scaled_together
from lab.checking.compare import compare_output
from lab.checking.outputs import run_for_outputs
from lab.devices.base import InPlace
from lab.devices.simulator.program import SimulatedProgram
from lab.errors import CaseError, as_case_error
from lab.model.buffers import Data
from lab.model.platform import Gpu
from lab.model.problem import Problem
from lab.model.program import Program
from lab.ptx.memory import READ_FIRST, Region
from lab.support.deadline import separate_deadline

# A changed input may make a loop endless, so a run on it may take only this much longer than one on the real inputs.
_SLOWDOWN_LIMIT = 10
_EXTRA_SECONDS = 2


def check_kept_state(program: Program, problem: Problem, gpu: Gpu) -> str:
    """Return a mismatch if an earlier run changes a program's answer, or an empty string."""
    if program.calls_python:  # Host code could crash on invalid inputs.
        return ""
    used = SimulatedProgram(program, gpu, in_place=InPlace({}, instrumented=False))
    started_at = time.monotonic()
    try:
        with as_case_error():
            run_for_outputs(used)
            time_limit = _SLOWDOWN_LIMIT * (time.monotonic() - started_at) + _EXTRA_SECONDS
            left_behind = _copies(used.in_place.variables)
            carries_state = _reads_what_it_left(used)
    except CaseError:  # The executor may not support a kernel that has passed on a GPU.
        return ""
    del used

    for change, changed in _changed_programs(program, problem, each_input=carries_state):
        try:
            with as_case_error(), separate_deadline(2 * time_limit):
                first_answers = _answers(changed, gpu, {})
                later_answers = _answers(changed, gpu, _copies(left_behind))
        except CaseError:
            continue
        if mismatch := _first_mismatch(later_answers, first_answers, problem):
            return f"It remembers an earlier launch, and so is wrong when {change}: {mismatch}."
    return ""


def _reads_what_it_left(used: SimulatedProgram) -> bool:
    """Run a program again, and return whether it reads a byte of a variable that its first run has changed.

    That is not so for a constant table, for scratch that is written before it is read, or for a counter that is reset.
    """
    changed_bytes = []
    for key, variable in used.in_place.variables.items():
        if not variable.constant:
            variable.uses = uses = np.zeros(variable.bytes.size, np.uint8)
            is_changed = variable.bytes != np.frombuffer(used.memory.initial_values[key], np.uint8)
            changed_bytes.append((uses, is_changed))
    used.trace_byte_uses()
    return any((uses[is_changed] & READ_FIRST).any() for uses, is_changed in changed_bytes)


def _changed_programs(program: Program, problem: Problem, each_input: bool) -> Iterator[tuple[str, Program]]:
    """Yield a phrase for each change of the inputs, and the program with that change.

    Inputs stay as they are if they hold pointers, or if the plan was made from them.
    """
    inputs = {
        name: storage.data
        for name, storage in program.storages.items()
        if storage.data and name in problem.inputs and not storage.pointers and name not in program.read_on_host
    }

    def with_arrays(arrays: Mapping[str, np.ndarray]) -> Program:
        storages = dict(program.storages)
        for name, array in arrays.items():
            storages[name] = replace(storages[name], data=replace(inputs[name], array=array))
        return replace(program, storages=storages)

    yield "its inputs are then scaled", with_arrays(scaled_together(inputs))
    if each_input:
        for name, data in inputs.items():
            for change, array in changed_alone(data.array):
                yield f"'{name}' is then {change}", with_arrays({name: array})


def _copies(variables: Mapping[Hashable, Region]) -> dict[Hashable, Region]:
    return {key: replace(variable, bytes=variable.bytes.copy()) for key, variable in variables.items()}


def _answers(program: Program, gpu: Gpu, variables: dict[Hashable, Region]) -> dict[str, np.ndarray]:
    in_place = InPlace({}, instrumented=False, variables=variables)
    return run_for_outputs(SimulatedProgram(program, gpu, in_place=in_place))


def _first_mismatch(actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray], problem: Problem) -> str:
    """Compare two answers within the problem's allowances."""
    for name, values in actual.items():
        if values.tobytes() != expected[name].tobytes():
            output = problem.outputs[name]
            output = replace(output, expected=Data(expected[name]), allowance=output.element_allowances())
            if mismatch := compare_output(name, values, output)[1]:
                return mismatch
    return ""
