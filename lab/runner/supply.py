"""Where a worker gets a member's problem and program: from its family, or from a pack."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from lab.devices.base import Device
from lab.devices.probe import open_device
from lab.errors import UsageError
from lab.formats.captured import captured_problem
from lab.formats.packs import open_pack
from lab.measure.judge import judged
from lab.model.experiment import Value
from lab.model.family import Family, axes_of, baseline_of, variants_of
from lab.model.plan import Target
from lab.model.problem import Problem, problem_at
from lab.model.program import Program
from lab.runner import catalog
from lab.runner.tasks import Member, Task

device_named: Callable[[str, int], Device] = functools.cache(open_device)


def problem_of(task: Task, member: Member) -> Problem:
    study = task.study
    if study.packed:
        return open_pack(study.origin).problem(study.experiment.name, task.sized_for, member.variant, member.axes)
    axes = {axis: member.axes.get(axis, default) for axis, default in study.family.axes.items()}
    return _problem(study.origin, study.family.name, task.options.inputs, tuple(axes.items()))


@functools.lru_cache(maxsize=2)
def _problem(origin: str, name: str, inputs: Path | None, axes: tuple[tuple[str, Value], ...]) -> Problem:
    family = catalog.family_in(origin, name)
    point = axes_of(family) | dict(axes)
    return captured_problem(family, point, inputs) if inputs else problem_at(family, point)


def program_of(task: Task, member: Member, problem: Problem, target: Target) -> Program:
    study = task.study
    if study.packed:
        return open_pack(study.origin).program(study.experiment.name, task.sized_for, member.variant, member.axes)
    from lab.build.lower import build  # Imports Warp, which a pack does without.

    block_dim = member.axes.get("block_dim")
    variant = variants_of(family_of(task))[member.variant]
    return build(variant, problem, replace(target, kind=task.sized_for), int(block_dim) if block_dim else None)  # type: ignore[arg-type]


def family_of(task: Task) -> Family:
    return catalog.family_in(task.study.origin, task.study.family.name)


def answered(family: Family, problem: Problem, variant: str, device: str, arch: int) -> Problem:
    """The problem with an expected value for every output, from the baseline if the family has no reference."""
    if not problem.judged_by_baseline:
        return problem
    devices = (device_named(label, arch) for label in dict.fromkeys((device, "cpu", "ptx")))
    baseline = variants_of(family)[baseline_of(family)]
    return judged(problem, baseline, devices, for_itself=variant == baseline.name)


def vet_inputs(tasks: list[Task]) -> None:
    """Raise now what making the inputs would raise later."""
    for task in tasks:
        for member in task.members:
            problem_of(task, member)


def vet_arch(arch: int) -> None:
    from lab.frontends.toolchain import toolkit

    if arch not in (known := toolkit.supported_architectures()):
        raise UsageError(f"The compiler knows no sm_{arch}. Choose --arch from: {', '.join(map(str, known))}.")
