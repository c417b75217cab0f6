"""A whole run: timed tasks one at a time with the machine to themselves, then counted tasks side by side."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lab.analysis.predictions import settle
from lab.devices import choose, device_named, kind_of, kinds, passed_over
from lab.errors import UsageError
from lab.formats.packs import Manifest, read_manifest, vet_pack_device
from lab.model.platform import Gpu
from lab.model.results import Case, Hardware, Results
from lab.runner import supply
from lab.runner.evaluate import evaluate
from lab.runner.session import Listener, executor_for, studies_of
from lab.runner.store import Store
from lab.runner.targets import Selection, Study, Target, names_of
from lab.runner.tasks import Options, Task, tasks_of
from lab.support import environment
from lab.support.jobs import Executor, Job
from lab.support.ranges import under_profiler

_MOST_DEFAULT_THREADS = 300_000
_MOST_WORKERS = 8


@dataclass
class Request:
    """What `run` was asked. With `for_profile`, a GPU also runs the sizes that are counted."""

    targets: Sequence[Target] = ()
    selection: Selection = field(default_factory=Selection)
    devices: Sequence[str] = ()
    timeout: float = Options.timeout
    arch: int | None = None
    for_profile: bool = False

    def words(self) -> list[str]:
        """The same request, as the words of a command."""
        selection = self.selection
        options = {
            "--device": ",".join(self.devices),
            "--variants": ",".join(selection.variants),
            "--inputs": selection.inputs,
            "--timeout": self.timeout if self.timeout != Options.timeout else None,
            "--arch": self.arch,
        }
        settings = [f"--set={axis}={value}" for axis, values in selection.axes.items() for value in values]
        flags = [f"{name}={value}" for name, value in options.items() if value]
        return ["run", *(names_of(self.targets) if self.targets else ()), *flags, *settings]


def run(request: Request, command: str, store: Store, listener: Listener) -> None:
    """Fill the store. Whatever ends the run early, the rows so far are saved, marked as incomplete."""
    devices = choose(request.devices)
    with executor_for(request.targets, devices) as executor:
        studies = studies_of(request.targets, request.selection, executor)
        if request.for_profile and under_profiler() and len(studies) > 1:
            studies = [study for study in studies if study.experiment.profile]
        manifests = {study.origin: read_manifest(Path(study.origin)) for study in studies if study.packed}
        hardware, gpu = _fit_devices(request, devices, manifests, executor)
        limit = None if request.devices else _MOST_DEFAULT_THREADS
        options = Options(request.timeout, gpu, request.selection.inputs, store.folder, limit, under_profiler())
        by_study = [
            [task for label in hardware for task in _tasks(study, label, options, request)] for study in studies
        ]
        if request.targets or request.selection.axes:
            complaints = [executor.call(supply.vet_inputs, tasks, tasks[0].study.scope) for tasks in by_study]
            if all(complaints):
                raise UsageError(complaints[0])

        results = store.open()
        results.environment, results.command, results.complete = _environment(manifests), command, False
        for name, reason in () if request.devices else passed_over().items():
            results.environment[f"{name} not used"] = reason
            listener.remark(f"Not using {name}. {reason}")
        _enter_devices(results, hardware)
        results.experiments |= {study.experiment.name: study.experiment for study in studies}
        store.adopt(results)
        tasks = [task for tasks in by_study for task in tasks]
        for task in tasks:
            rows = [task.case(number, "ok") for number in range(len(task.members))]
            store.expect(rows)
            task.hardware = hardware[task.device].key
            task.previous = {n: store.rows[row.identity] for n, row in enumerate(rows) if row.identity in store.rows}
        store.mark_carried_over()
        try:
            _work_through(tasks, store, executor, listener)
            results.complete = True
        finally:
            if store.rows:
                results.cases = list(store.rows.values())
                settle(results)
                store.save()


def _environment(manifests: dict[str, Manifest]) -> dict[str, str]:
    packed = {f"packed with {name}": value for each in manifests.values() for name, value in each.environment.items()}
    return environment.describe() | packed


def _describe(label_and_gpu: tuple[str, Gpu]) -> tuple[Hardware, Gpu]:
    device = device_named(*label_and_gpu)
    return device.hardware(), device.platform.gpu


def _fit_devices(
    request: Request, devices: list[str], manifests: dict[str, Manifest], executor: Executor
) -> tuple[dict[str, Hardware], Gpu]:
    """The devices that suit the targets, and the GPU that those without one stand in for."""
    if manifests and any(kind_of(label).on_host for label in devices):
        if request.devices:
            fitting = " or ".join(f"--device {name}" for name, kind in kinds().items() if not kind.on_host)
            raise UsageError(f"A pack holds GPU code only. Use {fitting}.")
        devices = [label for label in devices if not kind_of(label).on_host]
    if (manifests or request.for_profile) and not request.devices:  # A model needs the toolkit, and has no profile.
        devices = [label for label in devices if not kind_of(label).predicts]
    gpu = next((Gpu(manifest.arch, manifest.multiprocessors) for manifest in manifests.values()), None)
    if request.arch:
        gpu = Gpu.typical(request.arch)
        if not manifests:
            executor.call(supply.vet_arch, request.arch)
    found = {}
    for label in sorted(devices, key=lambda label: kind_of(label).rank):
        found[label], own = executor.call(_describe, (label, gpu or Gpu()))
        if kind_of(label).predicts and not request.arch:
            gpu = gpu or own
        if kind_of(label).on_gpu:
            gpu = gpu or own
            for path, manifest in manifests.items():
                vet_pack_device(path, manifest, own.arch)
    return {label: found[label] for label in devices}, gpu or Gpu()


def _enter_devices(results: Results, found: dict[str, Hardware]) -> None:
    """Rows from other hardware stay in the results, under a device label of their own."""
    for label, hardware in found.items():
        if (earlier := results.devices.get(label)) and earlier.name != hardware.name:
            aside = f"{label}:earlier-{earlier.key[:4]}"
            results.devices[aside] = earlier
            for case in results.cases:
                case.device = aside if case.device == label else case.device
        results.devices[label] = hardware


def _is_wide(task: Task) -> bool:
    return task.members[0].axes.get("wave") == 64


def _tasks(study: Study, device: str, options: Options, request: Request) -> list[Task]:
    if kind_of(device).predicts and study.experiment.predict is False and not request.devices:
        return []
    tasks = tasks_of(study, device, options)
    if request.for_profile and options.profiled and kind_of(device).on_gpu:
        for counting in (name for name, kind in kinds().items() if kind.counts):
            small = [task for task in tasks_of(study, device, options, counting) if not _is_wide(task)]
            tasks += [task for task in small if not any(task.members == other.members for other in tasks)]
    return tasks


def _work_through(tasks: list[Task], store: Store, executor: Executor, listener: Listener) -> None:
    listener.expect(sum(len(task.members) for task in tasks))

    def receive(task: Task, rows: dict[int, Case]) -> None:
        rows = {number: case for number, case in rows.items() if task.settled.get(number) != case.status}
        task.settled |= {number: case.status for number, case in rows.items()}
        if rows:
            store.add(rows.values())
        for case in rows.values():
            listener.row(case)

    def blame(task: Task, number: int, cause: str) -> None:
        if task.settled.get(number) == "failed":
            raise UsageError(f"The worker keeps dying outside any case. {cause}")
        receive(task, {number: task.case(number, "failed", reason=cause)})

    def job(task: Task) -> Job:
        callbacks = functools.partial(receive, task), functools.partial(blame, task)
        return Job(evaluate, task, *callbacks, task.study.scope, task.kind.side)

    executor.run(job(task) for task in tasks if task.kind.times)
    counted = (task for task in tasks if not task.kind.times)
    executor.run(map(job, counted), min(environment.cores(), _MOST_WORKERS))
