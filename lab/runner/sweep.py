"""A whole run: timed tasks one at a time with the machine to themselves, then `ptx` tasks side by side."""

import functools
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from lab.devices.probe import choose
from lab.errors import UsageError
from lab.formats.packs import read_manifest, vet_pack_device
from lab.model.results import Case, Results
from lab.report.terminal import case_line
from lab.runner import catalog, supply
from lab.runner.evaluate import evaluate, hardware_of
from lab.runner.store import Store, claim_folder, earlier_results
from lab.runner.targets import Selection, Study, resolve
from lab.runner.tasks import Options, Task, tasks_of
from lab.support import environment
from lab.support.ranges import under_profiler
from lab.support.workers import Job, Workers

_MOST_DEFAULT_PTX_THREADS = 300_000
_MOST_WORKERS = 8


@dataclass
class Request:
    """What `run` was asked. With `for_profile`, a GPU also runs the sizes that `ptx` counts."""

    targets: Sequence[str] = ()
    selection: Selection = field(default_factory=Selection)
    devices: list[str] = field(default_factory=list)
    out: Path | None = None
    resume: bool = False
    timeout: float = Options.timeout
    arch: int | None = None
    command: str = ""
    for_profile: bool = False


def studies_of(targets: Sequence[str], selection: Selection, workers: Workers) -> list[Study]:
    return resolve(targets, selection, functools.partial(workers.call, catalog.describe))


def run(request: Request, console: Console) -> Store:
    """After Ctrl-C, the results so far are returned, marked as incomplete."""
    devices = choose(request.devices)
    results = earlier_results(request.out, request.resume)
    with Workers() as workers:
        studies = studies_of(request.targets, request.selection, workers)
        if request.for_profile and under_profiler() and len(studies) > 1:
            studies = [study for study in studies if study.experiment.profile]
        results.environment, results.command, results.complete = environment.describe(), request.command, False
        devices, arch = _fit_devices(request, devices, studies, results, workers)
        limit = None if request.devices else _MOST_DEFAULT_PTX_THREADS
        options = Options(request.timeout, arch, request.selection.inputs, None, limit, under_profiler())
        tasks = [task for study in studies for device in devices for task in _tasks(study, device, options, request)]
        if request.targets or request.selection.settings:
            workers.call(supply.vet_inputs, tasks)
        store = Store(claim_folder(request.out), results)
        results.experiments |= {study.experiment.name: study.experiment for study in studies}
        for task in tasks:
            rows = [task.case(number, "ok") for number in range(len(task.members))]
            store.expect(rows)
            task.options, task.hardware = replace(options, folder=store.folder), results.devices[task.device].key
            task.previous = {n: store.rows[row.identity] for n, row in enumerate(rows) if row.identity in store.rows}
        store.mark_carried_over()
        try:
            _work_through(tasks, store, workers, console)
            results.complete = True
        except KeyboardInterrupt:
            console.print("Interrupted. --resume goes on from here.")
        except UsageError:
            if not store.rows:  # Leave nothing that would be in the way of the corrected command.
                shutil.rmtree(store.folder / "code", ignore_errors=True)
            raise
        finally:
            if store.rows:
                store.save()
    return store


def _fit_devices(
    request: Request, devices: list[str], studies: list[Study], results: Results, workers: Workers
) -> tuple[list[str], int]:
    """The devices that suit the targets, entered in the results, and the architecture that `ptx` executes."""
    manifests = {s.origin: read_manifest(Path(s.origin)) for s in studies if s.packed}
    if manifests and "cpu" in devices:
        if request.devices:
            raise UsageError("A pack holds GPU code only. Use --device cuda or --device ptx.")
        devices = ["ptx"]
    arch = request.arch or next((manifest.arch for manifest in manifests.values()), 0)
    if request.arch and not manifests:
        workers.call(supply.vet_arch, request.arch)
    for label in sorted(devices, key=lambda label: label == "ptx"):
        hardware = workers.call(hardware_of, (label, arch or Options.arch))
        if label.startswith("cuda"):
            found = int(hardware.details["architecture"].removeprefix("sm_"))
            arch = arch or found
            for path, manifest in manifests.items():
                vet_pack_device(path, manifest, found)
        if (earlier := results.devices.get(label)) and earlier.name != hardware.name:
            results.cases = _set_aside(results, label)
        results.devices[label] = hardware
    for manifest in manifests.values():
        results.environment |= {f"packed with {name}": value for name, value in manifest.environment.items()}
    return devices, arch or Options.arch


def _set_aside(results: Results, label: str) -> list[Case]:
    """Rows from other hardware stay in the results, under a device label of their own."""
    aside = f"{label}:earlier-{results.devices[label].key[:4]}"
    results.devices[aside] = results.devices[label]
    for case in results.cases:
        case.device = aside if case.device == label else case.device
    return results.cases


def _tasks(study: Study, device: str, options: Options, request: Request) -> list[Task]:
    tasks = tasks_of(study, device, options)
    if request.for_profile and options.profiled and device.startswith("cuda"):
        small = [task for task in tasks_of(study, device, options, "ptx") if task.members[0].axes.get("wave") != 64]
        tasks += [task for task in small if not any(task.members == other.members for other in tasks)]
    return tasks


def _work_through(tasks: list[Task], store: Store, workers: Workers, console: Console) -> None:
    columns = TextColumn("cases"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=1, disable=not console.is_terminal
    ) as progress:
        bar = progress.add_task("", total=sum(len(task.members) for task in tasks))

        def receive(task: Task, rows: dict[int, Case]) -> None:
            rows = {number: case for number, case in rows.items() if task.settled.get(number) != case.status}
            task.settled |= {number: case.status for number, case in rows.items()}
            if rows:
                store.add(rows.values())
            for case in rows.values():
                console.print(case_line(case), soft_wrap=True)
            progress.advance(bar, len(rows))

        def blame(task: Task, number: int, cause: str) -> None:
            if task.settled.get(number) == "failed":
                raise UsageError(f"The worker keeps dying outside any case. {cause}")
            receive(task, {number: task.case(number, "failed", reason=cause)})

        def jobs(chosen: list[Task]) -> list[Job]:
            return [Job(evaluate, t, functools.partial(receive, t), functools.partial(blame, t)) for t in chosen]

        workers.run(jobs([task for task in tasks if task.device != "ptx"]))
        # One execution counts both widths, so tasks at wave 64 go last and find their counts in the cache.
        counted = sorted((t for t in tasks if t.device == "ptx"), key=lambda t: t.members[0].axes.get("wave") == 64)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        workers.run(jobs(counted), min(cores, _MOST_WORKERS))
