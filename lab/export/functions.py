"""Checks a variant at the points that the user asks for, and makes a plain function of its programs."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kernel_lab_client.exported.functions import ArrayParameter, FunctionCase
from kernel_lab_client.exported.guards import BufferGuard
from lab import devices
from lab.errors import Fault, Unsupported, UsageError
from lab.export.arguments import Argument, arguments_of
from lab.export.freeze import freeze, hash_of
from lab.export.module import ExportedFunction, Note, function_name, parameter_name
from lab.export.plans import plan_of
from lab.formats.results import read_results
from lab.model.experiment import values_of
from lab.model.family import variants_of
from lab.model.grades import Grade
from lab.model.results import Case
from lab.model.run_options import RunOptions
from lab.runner import loaders
from lab.runner.context import RunContext, open_context
from lab.runner.experiments import ResolvedExperiment
from lab.runner.listener import Listener
from lab.runner.tasks import CaseSpec, Task

_HOW_TO_CALL = (
    "The arrays are on the GPU, contiguous and aligned as a new allocation is. An output must overlap no other. "
    "`stream` is a handle or has `__cuda_stream__`. The default is the stream that the arrays name, or else CUDA's "
    "default stream. The call returns at once, and can be captured in a graph. "
    "Any input that is not listed here is built in, with the value that was checked."
)


@dataclass
class _BuiltCase:
    """What a worker returns for a case that can be exported."""

    case: FunctionCase
    program_key: str
    parameters: list[str]  # All inputs and outputs, including those that it does not use.
    descriptions: list[str]  # A line on each.


def export_function(
    options: RunOptions, archs: Sequence[int], tuned: Path | None, listener: Listener
) -> ExportedFunction:
    """Return the function of the one variant in `options`. Raise `Fault` if it does not pass at every point."""
    (variant,) = options.variants
    with open_context(options, Listener()) as context:
        resolved = _only_family(context.experiments, variant)
        specs = _tuned_specs(resolved, options, tuned) if tuned else _specs(resolved, options)
        function = ExportedFunction(function_name(resolved.family.name), variant, [], [], [])
        function.notes += [
            Note(f"Queue the variant '{variant}' of '{resolved.family.name}' on a stream."),
            Note(_HOW_TO_CALL),
        ]
        for arch in dict.fromkeys(archs or [0]):
            labels = _choose_devices(context, arch)
            for spec in specs:
                tasks = [
                    Task(resolved, [spec], label, devices.device_kind(label).name, options, context.gpu)
                    for label in labels
                ]
                rows = [_check(context, task, listener) for task in tasks]
                _add_case(function, context, tasks, rows)
    return function


def _only_family(experiments: Sequence[ResolvedExperiment], variant: str) -> ResolvedExperiment:
    first, *others = experiments
    if others:
        names = f"'{first.family.name}' and '{others[0].family.name}'"
        raise UsageError(f"The families {names} both have a variant '{variant}'. Rename one of the two.")
    if first.is_pack:
        raise UsageError("A pack cannot be exported. Name the family that it was made from.")
    return first


def _specs(resolved: ResolvedExperiment, options: RunOptions) -> list[CaseSpec]:
    """Return a case for each combination of the values in `--set`. Other axes have the family's defaults."""
    given = {axis: values_of(resolved.experiment.axes[axis]) for axis in options.axes}
    points = (dict(zip(given, values, strict=True)) for values in itertools.product(*given.values()))
    return [CaseSpec(options.variants[0], resolved.family.axes | point) for point in points]


def _tuned_specs(resolved: ResolvedExperiment, options: RunOptions, folder: Path) -> list[CaseSpec]:
    """Return a case for each point at which `tune` found a winner. `--set` selects among them."""
    results = read_results(folder)
    wanted = {axis: values_of(resolved.experiment.axes[axis]) for axis in options.axes}
    specs: dict[str, CaseSpec] = {}
    for search in sorted(results.searches, key=lambda search: search.grade.rank):
        is_of_variant = (results.experiments[search.experiment].family, search.variant) == (
            resolved.family.name,
            options.variants[0],
        )
        point = resolved.axis_defaults | search.axes
        if (
            is_of_variant
            and search.winner is not None
            and all(point[axis] in values for axis, values in wanted.items())
        ):
            specs.setdefault(repr(sorted(point.items())), CaseSpec(search.variant, search.axes, search.winner))
    if not specs:
        where = " at the points in --set" if wanted else ""
        raise UsageError(
            f"{folder} has no winner for '{options.variants[0]}' of '{resolved.family.name}'{where}. Run `tune` for it."
        )
    return list(specs.values())


def _choose_devices(context: RunContext, arch: int) -> list[str]:
    """Set the target GPU, and open and return the devices that can check its code. An `arch` of 0 is the default."""
    if arch:
        context.executor.call(loaders.validate_arch, arch)
    grades = {label: devices.device_kind(label).grade for label in devices.choose_devices([], with_model=False)}
    labels = [label for label, grade in grades.items() if grade is not Grade.HOST]
    context.gpu = devices.resolve_gpu(labels, context.gpu_of, arch or None, context.options.multiprocessors)
    labels = [label for label in labels if grades[label] is Grade.COUNTED or context.gpu_of(label) == context.gpu]
    context.open_devices(labels)
    return labels


def _check(context: RunContext, task: Task, listener: Listener) -> Case:
    """Check the one case of a task as `run` does, and return its row. Raise if it is wrong or fails."""
    listener.remark(f"Checking {_describe_spec(task)} on {task.device}.")
    rows: dict[int, Case] = {}
    context.executor.run([context.job(task, rows.update)])
    (row,) = rows.values()
    if row.is_faulty:
        outcome = "is wrong" if row.status == "wrong" else "failed"
        raise Fault(f"{_describe_spec(task)} {outcome} on {task.device}, so it is not exported. {row.reason}")
    return row


def _describe_spec(task: Task) -> str:
    (spec,) = task.specs
    values = ", ".join(f"{name}={value}" for name, value in (spec.axes | spec.setting).items())
    return f"'{spec.variant}' for sm_{task.gpu.arch}" + (f" with {values}" if values else "")


def _add_case(function: ExportedFunction, context: RunContext, tasks: Sequence[Task], rows: Sequence[Case]) -> None:
    """Add the program that has passed on the best device. On a GPU, Warp code in a `Call` has only that of `ptx`."""
    subject = _describe_spec(tasks[0])
    passed = [(task, row) for task, row in zip(tasks, rows, strict=True) if row.status == "ok" and not row.calls_python]
    if not passed:
        raise Fault(f"{subject} has not run as GPU code alone, so it is not exported. {rows[-1].reason}")
    task, row = passed[0]
    built = context.executor.call(_build_case, task, task.resolved.import_scope)
    if isinstance(built, str):
        raise UsageError(f"{subject} cannot be exported. {built}")
    if built.program_key != row.plan:
        raise UsageError(f"{subject} gives another plan each time that it is called, so none has been checked.")
    case = built.case
    for other in function.cases:
        if (other.arrays, other.scalars, other.plan.arch) == (case.arrays, case.scalars, case.plan.arch):
            if vars(other.plan) == vars(case.plan):
                return
            raise UsageError(
                f"{subject} takes the same arguments as at another point, but has another plan. Export only one."
            )
    checks = [_describe_check(each, context) for _, each in passed if each.plan == row.plan]
    function.cases.append(case)
    function.parameters += [name for name in built.parameters if name not in function.parameters]
    function.notes.append(Note(" ".join([f"{subject}.", *checks]), built.descriptions))


def _describe_check(row: Case, context: RunContext) -> str:
    if row.grade is Grade.COUNTED:
        device = "the lab's simulated GPU, which also looks for hazards"
    else:
        device = f"a GPU ({context.hardware[row.device].name})"
    error = "" if row.error is None else f", with an error of {row.error:.1e} of the largest value"
    return f"It passed on {device}{error}. {row.reason}".strip()


def _build_case(task: Task) -> _BuiltCase | str:
    """Build the one case of a task, or return why it cannot be exported. This runs in a worker."""
    (spec,) = task.specs
    problem = loaders.problem_of(task, spec)
    program = loaders.program_of(task, spec, problem, task.gpu)
    variant = variants_of(loaders.family_of(task))[spec.variant].at(spec.setting)
    platform = devices.device_kind(task.sized_for).platform(task.gpu)
    try:
        arguments = arguments_of(variant, problem, program, platform, int(spec.axes.get("block_dim", 0)) or None)
        frozen = freeze(program, [argument.storage.name for argument in arguments.values()])
    except Unsupported as error:
        return str(error)

    scalars = {name: plain for name, value in problem.scalars.items() if (plain := _plain_scalar(value)) is not None}
    names: dict[str, str] = {}
    for name in {**problem.inputs, **problem.outputs, **arguments, **scalars}:
        names[name] = parameter_name(name, names.values())
    arrays = {names[name]: _parameter(argument) for name, argument in arguments.items()}
    case = FunctionCase(
        arrays,
        plan_of(frozen, program.binaries, task.gpu.arch, {}),
        {names[name]: value for name, value in scalars.items()},
    )
    descriptions = [f"{names[name]}: {' '.join(_describe_argument(each))}" for name, each in arguments.items()]
    descriptions += [f"{name} is {value}, and may be left out." for name, value in case.scalars.items()]
    for group, outcome in ((problem.inputs, "used"), (problem.outputs, "computed")):
        if unused := [names[name] for name in group if name not in arguments]:
            descriptions.append(f"Not {outcome}, and so optional: {', '.join(unused)}.")
    return _BuiltCase(case, program.key, list(names.values()), descriptions)


def _plain_scalar(value: Any) -> Any:
    """Return a number or a tuple of numbers in Python's own types, and None for anything else."""
    if isinstance(value, tuple):
        items = tuple(map(_plain_scalar, value))
        return None if None in items else items
    value = value.item() if isinstance(value, np.generic) else value
    return next((kind(value) for kind in (bool, int, float) if isinstance(value, kind)), None)


def _parameter(argument: Argument) -> ArrayParameter:
    storage = argument.storage
    contents = hash_of(storage.data) if storage.data and storage.read_on_host else ""
    buffer = BufferGuard(storage.name, storage.nbytes, 0, contents, may_overlap=storage.role == "input")
    return ArrayParameter(storage.dtype.str, tuple(map(int, storage.shape)), buffer)


def _describe_argument(argument: Argument) -> Iterator[str]:
    storage = argument.storage
    role = {"input": "an input", "inout": "an input and output"}.get(storage.role, "an output")
    yield f"{role}, {storage.dtype.name} of shape {storage.shape}."
    if argument.layout:
        yield argument.layout
    if storage.read_on_host:
        yield "The code is built for the contents that were checked. Each array is compared once, and must not change."
