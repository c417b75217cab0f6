"""Cuts an experiment into tasks. A task is the cases that are compared with each other, on one device."""

import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lab.errors import UsageError
from lab.model.experiment import Experiment, Point, values_of
from lab.model.results import Case, Status
from lab.runner.targets import Study

MOST_CASES = 100_000


@dataclass(frozen=True)
class Member:
    variant: str
    axes: Point


@dataclass(frozen=True)
class Options:
    """`most_ptx_threads` keeps a run short when `ptx` was not asked for by name."""

    timeout: float = 300.0
    arch: int = 90
    inputs: Path | None = None
    folder: Path | None = None
    most_ptx_threads: int | None = None
    profiled: bool = False


@dataclass
class Task:
    """The first member is the baseline. `sized_for` is the kind of device whose axes and plans it has.

    `settled` members have their row, and `previous` are rows that `--resume` may keep.
    """

    study: Study
    device: str
    sized_for: str
    members: list[Member]
    options: Options
    hardware: str = ""
    settled: dict[int, Status] = field(default_factory=dict)
    previous: dict[int, Case] = field(default_factory=dict)

    @property
    def experiment(self) -> Experiment:
        return self.study.experiment

    def case(self, number: int, status: Status, **details: Any) -> Case:
        member, experiment = self.members[number], self.experiment
        return Case(experiment.name, experiment.family, member.variant, self.device, member.axes, status, **details)


def tasks_of(study: Study, device: str, options: Options, sized_for: str | None = None) -> list[Task]:
    experiment, kind = study.experiment, sized_for or device.partition(":")[0]
    defaults = {} if options.inputs else study.family.axes
    given = {**defaults, **experiment.axes, **experiment.device.get(kind, {})}  # type: ignore[call-overload]
    axes = {axis: values_of(values) for axis, values in given.items()} | {"variant": [*experiment.variants]}
    if (count := math.prod(map(len, axes.values()))) > MOST_CASES:
        raise UsageError(f"Experiment '{experiment.name}' has {count} cases on {device}. The limit is {MOST_CASES}.")
    compared = axes.get(experiment.compare) or [study.defaults[experiment.compare]]
    axes[experiment.compare] = compared[:1]
    compared = sorted(compared, key=lambda value: value != experiment.baseline)
    tasks = []
    for values in itertools.product(*axes.values()):
        points = [dict(zip(axes, values, strict=True)) | {experiment.compare: value} for value in compared]
        tasks.append(Task(study, device, kind, [Member(str(point.pop("variant")), point) for point in points], options))
    return tasks
