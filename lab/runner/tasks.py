"""Splits an experiment into tasks. A task is the cases on one device that are compared with each other."""

import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lab.devices import device_kind
from lab.errors import UsageError
from lab.model.experiment import Experiment, Point, Value, values_of
from lab.model.grades import Grade
from lab.model.platform import Gpu
from lab.model.results import Case, Status, TuningCase, TuningStage
from lab.model.run_options import RunOptions
from lab.model.space import Setting
from lab.runner.experiments import ResolvedExperiment

MAX_CASES = 100_000  # For one experiment on one device.
BASELINE = 0  # The index of a task's baseline among its cases.

Rows = dict[int, Case]
"""Rows of the results, by the index of their case in its task."""


@dataclass(frozen=True)
class CaseSpec:
    """Says which case to run: a variant at one point of the axes."""

    variant: str
    axes: Point
    setting: Setting = field(default_factory=dict)  # In `tune`, the parameters to use in place of the defaults.
    stage: TuningStage | None = None  # Set only in `tune`.


@dataclass(frozen=True)
class Postponed:
    """What a task's job yields in place of rows if it needs more memory than it was given."""

    memory_shares: int


@dataclass
class Task:
    """The cases that one job builds, checks and times together. A case is identified by its index in `specs`."""

    resolved: ResolvedExperiment
    specs: list[CaseSpec]
    device: str  # The label of the device that runs the cases.
    sized_for: str  # The kind of device whose axis values and plans are used. It is usually the kind of `device`.
    options: RunOptions
    gpu: Gpu  # The target GPU, which a device without a GPU of its own builds for.
    result_folder: Path | None = None  # If set, the PTX and SASS of the kernels are saved under it.
    max_threads: int | None = None  # A device that counts skips a case with a larger launch, as that would be slow.
    is_profiled: bool = False  # The command runs under Nsight, so each plan runs once for it and is not timed.
    may_postpone: bool = False  # If its checks need more than one share of memory, its job ends before them.
    memory_shares: int = 1  # More than 1 once it has been postponed. See `Job.memory_shares`.
    hardware_key: str = ""  # The `Hardware.key` of the device.
    stored_rows: Rows = field(default_factory=dict)  # From an earlier command. `--resume` may keep them.
    # The cases whose rows the parent already has. After a crash the job starts again, and does not repeat these.
    finished: dict[int, Status] = field(default_factory=dict)

    @property
    def experiment(self) -> Experiment:
        """The experiment that the task is a part of."""
        return self.resolved.experiment

    @property
    def grade(self) -> Grade:
        """The grade of evidence that the device gives."""
        return device_kind(self.device).grade

    def new_row(self, index: int, status: Status = "ok", **fields: Any) -> Case:
        """Return a new row for a case. `fields` are further fields of `Case`."""
        spec = self.specs[index]
        parameters = spec.setting or self.resolved.family.defaults.get(spec.variant, {})
        head = self.experiment.name, self.experiment.family, spec.variant, self.device, spec.axes, status, self.grade
        if spec.stage:
            return TuningCase(*head, stage=spec.stage, parameters=parameters, **fields)
        return Case(*head, parameters=parameters, **fields)

    def blank_rows(self) -> list[Case]:
        """Return a row for each case that says only which case it is."""
        return [self.new_row(index) for index in range(len(self.specs))]

    def must_run(self, variant: str, was_built: bool) -> bool:
        """Return whether the command fails if a variant that this task skipped runs nowhere else either.

        A variant that `--variants` names must run. Any other is excused if it is built in, or if it may only need a
        kind of device that was left out: CUDA C++ cannot be built for `cpu`, nor a `Call` for `ptx` or for a pack.
        """
        family = self.resolved.family
        if variant in self.options.variants:
            return True
        if family.builtin and variant not in family.added:
            return False
        grades = [device_kind(label.lower()).grade for label in self.options.devices]
        runs_python = any(grade.is_timed for grade in grades)
        runs_gpu_code = any(grade is not Grade.HOST for grade in grades)
        has_every_kind = not grades or (runs_python and runs_gpu_code)
        return was_built or (has_every_kind and not self.resolved.is_pack)

    def has_default_setting(self, index: int) -> bool:
        """Return whether a case uses its variant's default parameters, as every case of `run` does."""
        spec = self.specs[index]
        return not spec.setting or spec.setting == self.resolved.family.defaults[spec.variant]


def make_tasks(
    resolved: ResolvedExperiment, device: str, options: RunOptions, gpu: Gpu, sized_for: str = ""
) -> list[Task]:
    """Return a task for each point of an experiment. Its cases differ only in what the experiment compares."""
    experiment = resolved.experiment
    sized_for = sized_for or device_kind(device).name
    axes = _axis_values(resolved, sized_for, options) | {"variant": [*experiment.variants]}
    count = math.prod(map(len, axes.values()))
    if count > MAX_CASES:
        raise UsageError(f"Experiment '{experiment.name}' has {count} cases on {device}. The limit is {MAX_CASES}.")

    compared_values = axes.get(experiment.compare) or [resolved.axis_defaults[experiment.compare]]
    baseline_first = sorted(compared_values, key=lambda value: value != experiment.baseline)
    axes[experiment.compare] = baseline_first[:1]  # The compared axis varies within a task, and not between tasks.
    tasks = []
    for values in itertools.product(*axes.values()):
        points = [dict(zip(axes, values, strict=True)) | {experiment.compare: value} for value in baseline_first]
        specs = [CaseSpec(str(point.pop("variant")), point) for point in points]
        tasks.append(Task(resolved, specs, device, sized_for, options, gpu))
    return tasks


def _axis_values(resolved: ResolvedExperiment, kind: str, options: RunOptions) -> dict[str, list[Value]]:
    """Return the values of each axis on a kind of device. Each source of values below overrides the ones before it."""
    experiment = resolved.experiment
    sized_as = device_kind(kind).sized_as  # `predict` runs at the sizes of `cuda`.
    family_defaults = {} if options.inputs else resolved.family.axes
    axes = {**family_defaults, **experiment.axes, **experiment.device.get(sized_as, {})}
    if not (sized_as and resolved.is_pack):  # A pack has no cases at the model's own sizes.
        axes |= experiment.device.get(kind, {})
    return {axis: values_of(given) for axis, given in axes.items()}
