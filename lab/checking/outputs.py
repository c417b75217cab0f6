"""Runs a program's trials, and checks the outputs of each against the reference and against the first trial."""

import math
from collections.abc import Iterator

import numpy as np

from lab.checking.compare import compare_output
from lab.checking.unordered import Column, UntracedProblem, in_expected_order
from lab.checking.verification import Verification
from lab.devices.base import LoadedProgram
from lab.model.buffers import Data
from lab.model.hazards import unwaived
from lab.model.problem import Output, Problem
from lab.model.program import View
from lab.model.results import Distribution

_MAX_ATOMICS_SHOWN = 3


def run_for_outputs(loaded: LoadedProgram, trial: int = 0) -> dict[str, np.ndarray]:
    """Run one trial of a program from its initial inputs, and return a copy of each output."""
    loaded.reset(trial, inputs=True)
    loaded.run()
    return {name: loaded.result(view).copy() for name, view in loaded.program.outputs.items()}


def check_trials(loaded: LoadedProgram, problem: Problem, once: bool) -> Verification:
    """Run every trial that the device asks for, or with `once` only the first, and stop at the first wrong output."""
    program = loaded.program
    result = Verification()
    first_outputs: dict[str, np.ndarray] = {}
    difference = ""  # Describes the first element whose bits differed from those of the first trial.
    for trial, circumstance, is_last in _run_trials(loaded, once):
        if name := loaded.overrun_storage():
            return Verification(f"It writes outside the buffer '{name}'.", overran=True)
        if (trial == 0 or is_last) and (mismatch := _check_inputs(loaded, result.restore)):
            return Verification(mismatch)
        reordered = _reordered_outputs(loaded, problem)
        for name, view in program.outputs.items():
            actual = loaded.result(view)
            output = problem.outputs[name]
            if trial == 0:
                first_outputs[name] = actual if is_last else actual.copy()  # A later trial overwrites it.
            elif index := _first_difference(first_outputs[name], actual, output):
                difference = difference or f"{name}{index} has other bits {circumstance}"
            else:  # It has the bits of the first trial, which passed.
                continue
            mask = loaded.computed_elements(view)
            error, mismatch = compare_output(name, reordered.get(name, actual), output, trial, mask)
            result.error = max(result.error or 0.0, error) if math.isfinite(error) else None
            if mismatch:
                return Verification(_in_context(mismatch, name in reordered, circumstance, loaded), result.error)
        if trial == 0:
            result.diagnostics = {name: _distribution(loaded.result(v)) for name, v in program.diagnostics.items()}
    _record_determinism(result, loaded, difference)
    return result


def _run_trials(loaded: LoadedProgram, once: bool) -> Iterator[tuple[int, str, bool]]:
    """Run each trial. Yield its number, how it differs from the first, and whether it is the last."""
    loaded.reset(0, inputs=True)
    loaded.run()
    is_wrong_already = unwaived(loaded.report.hazards, loaded.program.waivers)
    circumstances = [] if once or is_wrong_already else loaded.further_trials()
    yield 0, "", not circumstances
    for trial, circumstance in enumerate(circumstances, 1):
        loaded.reset(trial)
        loaded.run()
        yield trial, circumstance, trial == len(circumstances)


def _check_inputs(loaded: LoadedProgram, changed_in_place: list[str]) -> str:
    """Return a mismatch if the run changed an input. Add the in-place buffers that it changed to the given list."""
    for name, storage in loaded.program.storages.items():
        if storage.data is None or (offset := loaded.first_changed_byte(storage)) is None:
            continue
        if storage.role == "input":
            loaded.restore_inputs()  # Other variants share the buffer.
            index = _index_of(offset // storage.dtype.itemsize, storage.shape)
            return f"It changes its input {name}{index}."
        if storage.role == "inout" and name not in changed_in_place:
            changed_in_place.append(name)
    return ""


def _in_context(mismatch: str, was_reordered: bool, circumstance: str, loaded: LoadedProgram) -> str:
    """Return a mismatch as whole sentences that say in which trial it appeared, and why that trial differed."""
    if was_reordered:
        mismatch += ", even with its rows in the reference's order"
    if not circumstance:
        return f"{mismatch}."
    return f"{mismatch}, {circumstance}. {_cause_of_variation(loaded)}".strip()


def _record_determinism(result: Verification, loaded: LoadedProgram, difference: str) -> None:
    """Set `result.deterministic`. A difference between trials is a mismatch if the variant claims to have none."""
    if not difference:
        result.deterministic = True if loaded.can_show_determinism else None
        return
    result.deterministic = False
    cause = _cause_of_variation(loaded)
    if loaded.program.deterministic:
        result.mismatch = f"It claims to be deterministic, but {difference}. {cause}".strip()
    elif cause:
        result.remarks.append(f"Not deterministic. {cause}")


def _cause_of_variation(loaded: LoadedProgram) -> str:
    """Return why the trials gave different results, if the device can tell."""
    if atomics := list(dict.fromkeys(loaded.report.varying_atomics)):
        return f"The order of atomics matters: {'; '.join(atomics[:_MAX_ATOMICS_SHOWN])}."
    return " ".join(loaded.report.hints)


def _reordered_outputs(loaded: LoadedProgram, problem: Problem) -> dict[str, np.ndarray]:
    """Return the outputs whose rows may come in any order, with their rows put in the reference's order."""
    reordered: dict[str, np.ndarray] = {}
    for names, axis in problem.unordered:
        views = {name: view for name, view in loaded.program.outputs.items() if name in names}
        if views and all(loaded.computed_elements(view) is None for view in views.values()):
            columns = [_column(loaded, view, problem.outputs[name]) for name, view in views.items()]
            ordered = in_expected_order(columns, axis, isinstance(problem, UntracedProblem))
            reordered |= zip(views, ordered, strict=True)
    return reordered


def _column(loaded: LoadedProgram, view: View, output: Output) -> Column:
    """Return an output's actual, expected and initial values and its allowances, each for the whole batch."""
    assert output.expected is not None
    data = loaded.program.storages[view.storage].data
    before = None if data is None else np.ndarray(view.shape, output.dtype, data.expand(), view.offset, view.strides)
    return Column(loaded.result(view), output.expected.expand(), output.batch_allowances(), before)


def _first_difference(before: np.ndarray, after: np.ndarray, output: Output) -> list[int] | None:
    """Return the index of the first checked element whose bits differ, if there is one."""
    assert output.expected is not None
    bits = f"u{before.itemsize}" if before.itemsize <= 8 else f"V{before.itemsize}"
    differs = before.view(bits) != after.view(bits)
    if output.allowance is not None and differs.any():
        is_unchecked = np.broadcast_to(np.isinf(output.allowance), output.expected.array.shape)
        differs &= ~Data(is_unchecked, output.expected.index).expand()
    return _index_of(int(differs.argmax()), differs.shape) if differs.any() else None


def _index_of(flat_index: int, shape: tuple[int, ...]) -> list[int]:
    return [int(n) for n in np.unravel_index(flat_index, shape)]


def _distribution(values: np.ndarray) -> Distribution:
    numbers = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0) if values.size else np.zeros(1)
    return Distribution(float(numbers.mean()), float(np.percentile(numbers, 95)), float(numbers.max()))
