"""Gets the problem and the program of a case, from its family or from a pack. All of this runs in a worker."""

import functools
from collections.abc import Callable
from pathlib import Path

from lab.checking import baseline_reference
from lab.devices import device_kind
from lab.errors import InvalidReference, UsageError
from lab.formats.packs import open_pack
from lab.formats.saved_inputs import problem_from_file
from lab.model.experiment import Point, Value, values_of
from lab.model.family import Family, axes_of, variants_of
from lab.model.platform import Gpu
from lab.model.problem import Problem, problem_at
from lab.model.program import Program
from lab.model.run_options import RunOptions
from lab.runner import catalog
from lab.runner.experiments import ResolvedExperiment
from lab.runner.tasks import CaseSpec, Task
from lab.support import source_tracker

_MAX_FILE_NAME = 255  # The file system raises an error when it is asked about a longer name.


def family_of(task: Task) -> Family:
    """Return the task's family, and import it if this worker has not yet."""
    return catalog.family_in(task.resolved.origin, task.resolved.family.name)


def problem_of(task: Task, spec: CaseSpec, seed: int = 0) -> Problem:
    """Return a case's inputs and expected outputs."""
    if task.resolved.is_pack:
        return open_pack(task.resolved.origin).problem(*_key_in_pack(task, spec))
    return _problem_at(task.resolved, spec.axes, task.options.inputs, seed)


def program_of(task: Task, spec: CaseSpec, problem: Problem, gpu: Gpu) -> Program:
    """Return a case's compiled plan, for the kind of device that the task is sized for."""
    if task.resolved.is_pack:
        return open_pack(task.resolved.origin).program(*_key_in_pack(task, spec))
    from lab.build.lower import build  # This imports Warp, which a pack must run without.

    variant = variants_of(family_of(task))[spec.variant].at(spec.setting)
    block_dim = spec.axes.get("block_dim")
    return build(variant, problem, device_kind(task.sized_for).platform(gpu), int(block_dim) if block_dim else None)


def is_own_reference(task: Task, spec: CaseSpec, problem: Problem) -> bool:
    """Return whether a case's variant is the source of its expected values. `problem` is from `problem_of`."""
    if task.resolved.is_pack:
        return baseline_reference.reference_note(spec.variant) in problem.notes
    return baseline_reference.is_own_reference(family_of(task), problem, spec.variant)


def _key_in_pack(task: Task, spec: CaseSpec) -> tuple[str, str, str, Point]:
    """Return the arguments with which a pack looks up a case. `predict` uses the cases that were packed for `cuda`."""
    return task.experiment.name, device_kind(task.sized_for).sized_as or task.sized_for, spec.variant, spec.axes


def _problem_at(resolved: ResolvedExperiment, point: Point, inputs: Path | None, seed: int = 0) -> Problem:
    """Return the family's problem at a point. An axis that the point lacks has its default."""
    axes = tuple((axis, point.get(axis, default)) for axis, default in resolved.family.axes.items())
    return _problems_by_seed(resolved.origin, resolved.family.name, axes, inputs)(seed)


@functools.lru_cache(maxsize=1)
def _problems_by_seed(
    origin: str, name: str, axes: tuple[tuple[str, Value], ...], inputs: Path | None
) -> Callable[[int], Problem]:
    """Return a function that makes a point's problem once for each seed, since the cases of a task share them.

    The problems of the previous point are freed before it is called.
    """
    return functools.cache(functools.partial(_make_problem, origin, name, axes, inputs))


def _make_problem(
    origin: str, name: str, axes: tuple[tuple[str, Value], ...], inputs: Path | None, seed: int
) -> Problem:
    """Make a problem from the file of `--inputs` if there is one, and otherwise from a seed."""
    family = catalog.family_in(origin, name)
    point = axes_of(family) | dict(axes)
    for value in point.values():
        if isinstance(value, str) and Path(value[:_MAX_FILE_NAME]).is_file():  # Such as the file of a model.
            source_tracker.track(value)
    return problem_from_file(family, point, inputs) if inputs else problem_at(family, point, seed)


def validate_inputs(tasks: list[Task]) -> str:
    """Make the inputs of every case, so that any error in them is raised before the run starts.

    Return why the expected values are unusable if that is so for every case, and otherwise an empty string.
    """
    reasons = []
    for task in tasks:
        for spec in task.specs:
            try:
                problem_of(task, spec)
                reasons.append("")
            except InvalidReference as error:
                reasons.append(str(error))
    return reasons[0] if all(reasons) else ""


def validate_set_with_inputs(options: RunOptions, resolved: ResolvedExperiment) -> None:
    """Raise if `--set` names an axis that the file of `--inputs` overrides.

    An axis still has an effect where it decides something that the file lacks, such as a scalar.
    """

    def contents(problem: Problem) -> tuple[object, ...]:
        return problem.key, repr(problem.scalars), [data.key for data in problem.inputs.values()]

    for axis in sorted(options.axes.keys() & resolved.family.axes.keys()):
        unchanged = _problem_at(resolved, {}, options.inputs)
        values = values_of(resolved.experiment.axes[axis])
        if values == [unchanged.scalars.get(axis)]:  # It asks for the value that is used anyway.
            continue
        if all(contents(_problem_at(resolved, {axis: v}, options.inputs)) == contents(unchanged) for v in values):
            raise UsageError(
                f"--set {axis} would have no effect, because the inputs come from {options.inputs}. "
                "Leave out --set or --inputs."
            )


def validate_arch(arch: int) -> None:
    """Raise unless the compiler supports the architecture."""
    from lab.toolchain import toolkit

    supported = toolkit.supported_architectures()
    if arch not in supported:
        raise UsageError(f"The compiler knows no sm_{arch}. Choose --arch from: {', '.join(map(str, supported))}.")
