"""What every command sets up before it runs cases: worker processes, experiments, devices and the target GPU."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from lab import devices
from lab.analysis.predictions import finalize_results
from lab.devices import device_kind, device_kinds
from lab.errors import UsageError
from lab.execution.cluster.device_probe import make_probe
from lab.execution.cluster.file_bundle import collect_files
from lab.execution.jobs import Died, Executor, InProcess, Job
from lab.execution.workers import Workers
from lab.formats.packs import Manifest, read_manifest, validate_pack_device
from lab.model.experiment import FamilyInfo, values_of
from lab.model.grades import Grade
from lab.model.platform import Gpu
from lab.model.results import Case, Hardware, Results, Search
from lab.model.run_options import DEFAULT_TIMEOUT, RunOptions
from lab.runner import catalog, loaders
from lab.runner.evaluate import evaluate
from lab.runner.experiments import ResolvedExperiment
from lab.runner.listener import Listener
from lab.runner.resolve_targets import resolve_targets
from lab.runner.store import Store
from lab.runner.tasks import Postponed, Rows, Task, make_tasks
from lab.support import environment

if TYPE_CHECKING:
    from lab.execution.cluster.coordinator import Cluster

MAX_DEFAULT_THREADS = 300_000  # `ptx` skips a larger launch, unless the user named it in `--device`.
_MAX_WORKERS = 8


@dataclass
class RunContext:
    """The state of one command. `open_context` makes it."""

    options: RunOptions
    store: Store
    listener: Listener
    executor: Executor  # Runs the cases.
    local_executor: Executor  # Loads the user's files on this machine. Without a cluster, this is `executor`.
    experiments: list[ResolvedExperiment]
    packs: dict[str, Manifest]  # The targets that are packs, by path.
    unavailable_reason: devices.Availability = devices.unavailable_reason  # Answers for the machines of `executor`.
    gpu: Gpu = Gpu()  # The target GPU, which `set_target_gpu` decides.
    hardware: dict[str, Hardware] = field(default_factory=dict)  # The devices that `open_devices` opened, by label.

    def choose_devices(self, with_model: bool = True) -> list[str]:
        """Return the labels of the devices in `--device`, or else of the default ones that suit the targets."""
        with_model = with_model and not self.packs  # The model needs the CUDA toolkit, and a pack must run without it.
        labels = devices.choose_devices(self.options.devices, with_model, self.unavailable_reason, self.options.arch)
        grades = {device_kind(label).grade for label in labels}
        if self.packs and Grade.HOST in grades:
            if self.options.devices:
                choices = [f"--device {name}" for name, kind in device_kinds().items() if kind.grade is not Grade.HOST]
                raise UsageError(f"A pack holds GPU code only. Use {' or '.join(choices)}.")
            labels = [label for label in labels if device_kind(label).grade is not Grade.HOST]
        self._report_unused_options(grades, wants_model=with_model and not self.options.devices)
        return labels

    def _report_unused_options(self, grades: set[Grade], wants_model: bool) -> None:
        """Tell the user where `--arch` or `--set wave` cannot have its usual effect on devices of these grades."""
        arch = self.options.arch
        models_without_gpu = [name for name, kind in device_kinds().items() if kind.default_argument(arch) is None]
        if models_without_gpu and wants_model and Grade.MEASURED not in grades:
            self.listener.remark(
                f"Not using {models_without_gpu[0]}. No built-in GPU is sm_{arch}. "
                f"Describe one in a file, and pass --device {models_without_gpu[0]}:FILE.toml."
            )
        if arch and grades == {Grade.HOST}:
            self.listener.remark(
                f"No code is compiled for sm_{arch} on cpu, so --arch sets only the GPU that plans are sized for. "
                "Add --device ptx to check the GPU code."
            )
        if "wave" in self.options.axes and grades != {Grade.COUNTED}:
            self.listener.remark("--set wave changes only the counts, which --device ptx gives. Times ignore it.")

    def gpu_of(self, label: str) -> Gpu:
        """Return the GPU that a real or modelled device has. A worker opens the device to find out."""
        return self.executor.call(_gpu_of_device, label, device=label)

    def set_target_gpu(self, labels: Sequence[str]) -> None:
        """Decide the target GPU for a run on the given devices. Raise if they, the packs and `--arch` disagree."""
        arch = self.options.arch
        for path, manifest in self.packs.items():
            if arch and arch != manifest.arch:
                raise UsageError(
                    f"--arch {arch} conflicts with {path}, which is built for sm_{manifest.arch}. "
                    f"Leave out --arch, or pack it again with --arch {arch}."
                )
            for label in labels:
                if device_kind(label).grade is Grade.MEASURED:
                    validate_pack_device(path, manifest, self.gpu_of(label).arch)
        packed_for = next((Gpu(manifest.arch, manifest.multiprocessors) for manifest in self.packs.values()), None)
        multiprocessors = packed_for.multiprocessors if packed_for else self.options.multiprocessors
        self.gpu = devices.resolve_gpu(labels, self.gpu_of, arch, multiprocessors, packed_for)

    def open_devices(self, labels: Sequence[str]) -> None:
        """Open each device in a worker, and add its description to `hardware`."""
        for label in labels:
            self.hardware[label] = self.executor.call(functools.partial(_hardware, label), self.gpu, device=label)

    def make_tasks(
        self, resolved: ResolvedExperiment, device: str, max_threads: int | None = None, sized_for: str = ""
    ) -> list[Task]:
        """Return the tasks of an experiment on a device. They save their kernels in the result folder."""
        folder = self.store.folder and self.store.folder.resolve()
        tasks = make_tasks(resolved, device, self.options, self.gpu, sized_for)
        return [replace(task, result_folder=folder, max_threads=max_threads) for task in tasks]

    def validate_inputs(self, tasks: Sequence[Task]) -> None:
        """Raise now if making the inputs of a task would stop the run later, or if no case could be checked."""
        reasons = []
        for resolved in self.experiments:
            if own_tasks := [task for task in tasks if task.resolved is resolved]:
                reasons.append(self.executor.call(loaders.validate_inputs, own_tasks, resolved.import_scope))
        if reasons and all(reasons):
            raise UsageError(reasons[0])

    @contextlib.contextmanager
    def recording(self, command: str) -> Iterator[None]:
        """Open the store for the body, and save it afterwards. If the body raises, it is saved as incomplete."""
        store = self.store
        results = store.open()
        results.command = command
        results.complete = False
        results.environment = environment.describe()
        for manifest in self.packs.values():
            results.environment |= {f"packed with {name}": value for name, value in manifest.environment.items()}
        if not self.options.devices:
            for name, reason in devices.unavailable_gpus(self.unavailable_reason).items():
                results.environment[f"{name} not used"] = reason
                self.listener.remark(f"Not using {name}. {reason}")
        for label, hardware in self.hardware.items():
            _add_device(results, label, hardware)
        results.experiments |= {resolved.experiment.name: resolved.experiment for resolved in self.experiments}
        for case in results.cases:  # Until this run confirms or replaces a row, it may be of older code.
            case.carried_over = True
        store.adopt(results)
        try:
            yield
            results.complete = True
        finally:
            if store.rows:
                results.cases = list(store.rows.values())
                finalize_results(results)
                store.save()

    def job(self, task: Task, keep: Callable[[Rows], None]) -> Job:
        """Return the job that evaluates a task. `keep` gets each case's row once, and again if its status changes."""
        hardware = self.hardware[task.device]
        task.hardware_key = hardware.key
        task.stored_rows = {}
        for index, blank in enumerate(task.blank_rows()):
            if stored := self.store.rows.get(blank.identity):
                if self.options.cluster and not stored.hardware:
                    # It was made without a cluster, so the machine that hands it back must not be named in it.
                    stored = msgspec.structs.replace(stored, hardware=hardware.name)
                task.stored_rows[index] = stored

        def receive(rows: Rows | Postponed) -> None:
            if isinstance(rows, Postponed):
                task.memory_shares = rows.memory_shares
                task.may_postpone = False
                return
            new_rows = {index: row for index, row in rows.items() if task.finished.get(index) != row.status}
            for index, row in new_rows.items():
                task.finished[index] = row.status
                if job.hostname and not row.hardware:
                    row.hardware = f"{hardware.name}, on {job.hostname}"
            if new_rows:
                keep(new_rows)

        def on_death(died: Died) -> None:
            index = died.case_index
            if task.finished.get(index) == "failed":  # That case did not run this time, so it is not the cause.
                raise UsageError(f"The worker keeps dying outside any case. {died.reason}")
            receive({index: task.new_row(index, "failed", reason=died.reason, failure=died.failure)})

        job = Job(
            evaluate,
            task,
            receive,
            on_death=on_death,
            import_scope=task.resolved.import_scope,
            platform=job_platform(task.device),
            memory_shares=task.memory_shares,
            device=task.device,
        )
        return job


def job_platform(device: str) -> str:
    """Return the `Job.platform` for a device. A variant sees a GPU on every device but the host."""
    return "host" if device_kind(device).grade is Grade.HOST else "gpu"


@contextlib.contextmanager
def open_context(
    options: RunOptions, listener: Listener, store: Store | None = None, max_workers: int = _MAX_WORKERS
) -> Iterator[RunContext]:
    """Start the workers and resolve the targets. With `--cluster`, also connect and send it the user's files."""
    store = store or Store(None)
    with contextlib.ExitStack() as stack:
        cluster = None if options.cluster is None else stack.enter_context(_connect(options, store, listener))
        local = stack.enter_context(_local_executor(options, min(environment.cores(), max_workers)))

        def describe(origin: str) -> list[FamilyInfo]:
            return local.call(catalog.describe_families, origin, catalog.import_scope(origin))

        experiments = resolve_targets(options, describe, listener)
        packs = {each.origin: read_manifest(Path(each.origin)) for each in experiments if each.is_pack}
        if options.arch and not packs:
            local.call(loaders.validate_arch, options.arch)
        if options.inputs and options.axes:
            for resolved in experiments:
                local.call(
                    functools.partial(loaders.validate_set_with_inputs, options), resolved, resolved.import_scope
                )

        context = RunContext(options, store, listener, cluster or local, local, experiments, packs)
        if cluster:
            cluster.send(collect_files(_possible_paths(options, experiments), local.files, catalog.installed_folders()))
            probe = make_probe(catalog.installed_folders)
            context.unavailable_reason = functools.cache(lambda label: cluster.unavailable_reason(label, probe))
        yield context


def _local_executor(options: RunOptions, worker_count: int) -> Executor:
    """Return the executor for this machine.

    A `Family` object reaches a worker only through a fork, and CUDA does not survive a fork.
    So on a GPU, such a family runs in the calling process.
    """
    family_objects = list(filter(catalog.is_family_object, options.targets))
    if family_objects:
        labels = devices.choose_devices(options.devices, arch=options.arch)
        if any(device_kind(label).grade is Grade.MEASURED for label in labels):
            if options.timeout != DEFAULT_TIMEOUT:
                warnings.warn(
                    "`timeout` cannot stop a kernel that hangs on the GPU, because a Family object runs in this "
                    "process there. Pass the family's file instead.",
                    stacklevel=1,
                )
            return InProcess()
    return Workers(family_objects, worker_count)


def _connect(options: RunOptions, store: Store, listener: Listener) -> "Cluster":
    """Return the executor for `--cluster`."""
    if any(map(catalog.is_family_object, options.targets)):
        raise UsageError("A Family object cannot go to a cluster. Name its file.")
    for label in options.devices:
        device_kind(label.lower())  # Report a misspelt device without waiting for a connection.
    if not environment.is_installed("distributed"):
        raise UsageError("--cluster needs Dask. Install the lab with the `cluster` extra.")
    from lab.execution.cluster.coordinator import Cluster

    return Cluster(options.cluster or "", options.timeout, listener.remark, store.folder and store.folder.resolve())


def _possible_paths(options: RunOptions, experiments: Sequence[ResolvedExperiment]) -> list[str]:
    """Return the strings in the options and the experiments that may name files which a cluster needs."""
    strings = [label.partition(":")[2] for label in options.devices] + [str(options.inputs or "")]
    for resolved in experiments:
        if resolved.is_pack:
            strings.append(resolved.origin)
        else:
            tables: list[Mapping[str, Any]] = [
                resolved.family.axes,
                resolved.experiment.axes,
                *resolved.experiment.device.values(),
            ]
            values = [value for table in tables for given in table.values() for value in values_of(given)]
            strings += [value for value in values if isinstance(value, str)]
    return strings


def _gpu_of_device(label: str) -> Gpu:
    return devices.open_device(label, Gpu()).platform.gpu


def _hardware(label: str, gpu: Gpu) -> Hardware:
    return devices.open_device(label, gpu).hardware()


def _add_device(results: Results, label: str, hardware: Hardware) -> None:
    """Record a device in the results. Resumed rows from other hardware with the same label get a new label."""
    earlier = results.devices.get(label)
    if earlier and earlier.name != hardware.name:
        new_label = f"{label}:earlier-{earlier.key[:4]}"
        results.devices[new_label] = earlier
        records: list[Case | Search] = [*results.cases, *results.searches]
        for record in records:
            if record.device == label:
                record.device = new_label
    results.devices[label] = hardware
