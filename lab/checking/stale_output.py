"""Catches a plan that caches its answer, by giving it other inputs after it has run on the first ones."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lab.checking.changed_inputs import scaled_together
from lab.checking.compare import compare_output
from lab.checking.outputs import run_for_outputs
from lab.devices.base import Device, LoadedProgram
from lab.errors import CaseError, UsageError, as_case_error
from lab.model.family import Batch, Family
from lab.model.problem import Problem, problem_from
from lab.model.program import Program


@dataclass
class OtherInputs:
    """What is needed to run a variant on other inputs than those of its case."""

    family: Family
    device: Device
    build: Callable[[Problem], Program]  # Builds the variant for a problem.
    add_reference: Callable[[Problem], Problem]  # Fills in expected values that come from the baseline.
    reseed: Callable[[], Problem] | None = None  # Returns the same problem with another seed, if it has a seed.


def check_on_other_inputs(
    loaded: LoadedProgram,
    problem: Problem,
    other_inputs: OtherInputs,
    find_mismatch: Callable[[LoadedProgram, Problem], str],
) -> str:
    """Return why the program is wrong on other inputs, or an empty string.

    The inputs of another seed are tried first.
    If they are the same, or need a new plan in new memory, they prove nothing, and scaled inputs are tried too.
    `find_mismatch` checks one trial.
    """
    try:
        reseeded = other_inputs.reseed() if other_inputs.reseed else None
        if reseeded and _input_keys(reseeded) != _input_keys(problem):
            reseeded = other_inputs.add_reference(reseeded)
            reloaded = _with_inputs(loaded, reseeded, other_inputs)
            if mismatch := find_mismatch(reloaded, reseeded):
                return f"It passes, and then is wrong on the inputs of another seed: {mismatch}"
            if reloaded.program.ops is loaded.program.ops:  # The same plan ran, so a cached answer would have shown.
                return ""
        return _check_on_scaled_inputs(loaded, problem, other_inputs)
    finally:
        loaded.restore_inputs()  # Other variants share the buffers.


def _with_inputs(loaded: LoadedProgram, problem: Problem, other_inputs: OtherInputs) -> LoadedProgram:
    """Return the program with another problem's inputs.

    The steps and the memory stay the same, so any cached answer survives, unless the plan depends on the inputs.
    """
    program = other_inputs.build(problem)
    if program.planning_key != loaded.program.planning_key:
        return other_inputs.device.load(program)
    same_memory = copy.copy(loaded)
    same_memory.program = replace(loaded.program, storages=program.storages)
    return same_memory


def _check_on_scaled_inputs(loaded: LoadedProgram, problem: Problem, other_inputs: OtherInputs) -> str:
    """Return a mismatch if the program gives exactly its old answer on scaled inputs, and that answer is wrong.

    Scaled inputs may be invalid for the kernel, so other errors on them are not held against it.
    """
    before = run_for_outputs(loaded)
    try:
        with as_case_error():
            scaled = other_inputs.add_reference(problem_from(other_inputs.family, _scaled_inputs(problem)))
            after = run_for_outputs(_with_inputs(loaded, scaled, other_inputs))
    except (CaseError, UsageError):
        return ""
    for name, values in after.items():
        if values.tobytes() == before[name].tobytes() and compare_output(name, values, scaled.outputs[name])[1]:
            return f"It gives the same '{name}' when its inputs are scaled, so it remembers its answer."
    return ""


def _scaled_inputs(problem: Problem) -> Batch:
    """Return the problem's inputs, scaled."""
    index: np.ndarray | int = 0
    states = {}
    shared = dict(problem.scalars)
    for name, values in scaled_together(problem.inputs).items():
        data = problem.inputs[name]
        if data.index:
            states[name] = values
            index = data.index.array
        else:
            shared[name] = values
    return Batch(states, index, shared=shared)


def _input_keys(problem: Problem) -> list[str]:
    return [data.key for data in problem.inputs.values()]
