"""Records the work of a captured program that lies in the profiled range, and writes it for the parent process."""

import contextlib
import itertools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from kernel_lab_client.records import CallSite, Effects
from lab.capture.aggregate import Aggregate
from lab.capture.launch import LaunchResult
from lab.capture.operations import CONDITION, Operation
from lab.capture.readback import Readback
from lab.capture.snapshot_policy import SnapshotPolicy
from lab.capture.swap.chains import Swaps
from lab.capture.swap.record import report_swaps
from lab.capture.task import OUTCOME_FILE, READBACK_FILE, ChildTask, Outcome
from lab.devices.routine_costs import routine_report
from lab.devices.run_report import RunReport
from lab.errors import Failure
from lab.model.captures import CapturedKernel
from lab.model.gpus import GpuDescription
from lab.model.grades import Grade
from lab.model.program import CodeStats, FillOp
from lab.predict.plans import transfer_workload
from lab.support.cache import write_atomically
from lab.support.disk_space import reserve_space
from lab.support.text import encode_json

_SAVE_INTERVAL = 50  # The wait before the next save, as a multiple of the time that the last one took.


class Recorder:
    """Implements the `record_` requests of `Lab`. `gpu` describes the GPU whose times are predicted, if any."""

    def __init__(self, task: ChildTask, message_folder: Path, gpu: GpuDescription | None) -> None:
        self.task = task
        self.message_folder = message_folder
        self.gpu = gpu
        self.is_on_real_gpu = task.grade is Grade.MEASURED
        self.replay_ranges: tuple[str, ...] = ()
        self.versions: dict[str, str] = {}  # Of the program's Python and packages.
        self.warp = self.replaced_warp = ""  # The version that runs, and the one that it stands in for, if it does.
        self.other_libraries: tuple[str, ...] = ()  # The other GPU libraries that the program has imported.
        self.problems: dict[str, bool] = {}  # The calls that have failed, and whether each fails the capture.
        self.notes: list[str] = []
        self.trial_costs: dict[str, float] = defaultdict(float)
        self.readback = Readback()
        self.swaps = Swaps(task.replacements)
        self.names: dict[tuple[str, object], str] = {}  # See `unique_name`.
        self.launches = 0  # All kernel launches so far, whether or not they were profiled.
        self.profiler_is_on: bool | None = None  # None until the program starts or stops the profiler itself.
        self.next_save = 0.0
        self.reserved_space = reserve_space(message_folder)  # For the last save.
        self.write_error = ""
        self._clear()

    def _clear(self) -> None:
        """Forget the work that has been profiled so far."""
        self.aggregate = Aggregate(self.gpu, self.task.options.waivers)
        self.snapshots = SnapshotPolicy(self.task.options.keep_mib * 2**20)
        self.first_profiled = self.last_profiled = 0
        self.transfers = self.transferred_bytes = 0

    def set_profiling(self, is_on: bool) -> None:
        """Start or stop profiling. A program that begins by starting the profiler wants none of its earlier work."""
        self.swaps.end_chain()
        if is_on and self.profiler_is_on is None:
            self._clear()
        self.profiler_is_on = is_on

    @property
    def is_profiling(self) -> bool:
        """Whether the next launch is in the profiled range. Fills and copies belong to the launch that follows them."""
        options = self.task.options
        is_in_range = options.first_launch <= self.launches + 1 <= (options.last_launch or math.inf)
        return is_in_range and self.profiler_is_on is not False

    def count_launch(self) -> bool:
        """Count a kernel launch, and return whether it is profiled."""
        is_profiled = self.is_profiling
        self.launches += 1
        if is_profiled:
            self.first_profiled = self.first_profiled or self.launches
            self.last_profiled = self.launches
        return is_profiled

    def time_of(self, name: str) -> float:
        """Return the µs of a kernel's profiled launches and trials so far. A device that only counts gives 0."""
        return 0.0 if self.task.grade is Grade.COUNTED else self.aggregate.costs.get(name, 0.0) + self.trial_costs[name]

    def time_trial(self, name: str, result: LaunchResult) -> None:
        """Add the time of a launch that is in no result to `time_of`. The model's L2 is empty for it."""
        self.trial_costs[name] += Aggregate(self.gpu, ()).add_cost(name, result.report)

    def unique_name(self, name: str, identity: object) -> str:
        """Return a kernel's name in the results. Distinct kernels with one name become `name`, `name.2` and so on."""
        if (name, identity) not in self.names:
            taken = set(self.names.values())
            candidates = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
            self.names[name, identity] = next(candidate for candidate in candidates if candidate not in taken)
        return self.names[name, identity]

    def add(
        self, name: str, site: CallSite, result: LaunchResult, location: str = "", stats: CodeStats | None = None
    ) -> None:
        """Add a piece of profiled work to the totals."""
        kernel = self.aggregate.count(name, location, stats)
        ranges = self.replay_ranges + tuple(each for each in site.ranges if each not in self.replay_ranges)
        self.aggregate.add(kernel, site._replace(ranges=ranges), result)
        self.task.observer.recorded(name, site, result)
        if (start := time.monotonic()) >= self.next_save:
            with contextlib.suppress(OSError):  # A full disk must not stop the program. A later save may succeed.
                self._save(complete=False)
            self.next_save = start + _SAVE_INTERVAL * (time.monotonic() - start)

    def record_launch(
        self, name: str, location: str, elapsed_us: float | None, untimed_reason: str, site: CallSite
    ) -> None:
        """Record a launch that a hook has run. Kernels with one name are told apart by their location."""
        self.task.observer.launched_elsewhere(location)
        name = self.unique_name(name, location)
        if self.count_launch():
            result = LaunchResult(RunReport(elapsed_us=elapsed_us), untimed_reason=untimed_reason)
            self.add(name, site, result, location)

    def record_untimed(self, name: str, reason: str, site: CallSite) -> None:
        self.task.observer.wrote_anywhere()
        if self.is_profiling:
            self.add(name, site, LaunchResult(untimed_reason=reason), site.location)

    def record_routine(self, operation: Operation, effects: Effects) -> None:
        """Record a routine that has run on a simulated GPU, with the cost that its passes are estimated to have."""
        self.task.observer.wrote_anywhere()
        if self.is_profiling:
            uses = [(str(allocation.address), use) for allocation, use in operation.uses]
            result = LaunchResult(routine_report(operation.name, effects, uses, operation.site.location))
            self.add(operation.name, operation.site, result, operation.site.location)

    def record_condition(self, site: CallSite) -> None:
        """Record the evaluation of a graph's condition. The host did that here, where a GPU launches one thread."""
        if self.is_on_real_gpu:
            result = LaunchResult(untimed_reason="the host evaluated it, in place of a kernel of one thread")
        else:  # An empty fill costs one launch and nothing else.
            result = LaunchResult(RunReport(workloads=[transfer_workload(FillOp(CONDITION, "", 0, 0, b""))]))
        if self.is_profiling:
            self.add(CONDITION, site, result)

    def record_transfer(self, device_address: int, size: int, to_host: bool) -> None:
        (self.task.observer.read if to_host else self.task.observer.wrote)(device_address, size)
        if self.is_profiling:
            self.transfers += 1
            self.transferred_bytes += size

    def record_problem(self, text: str, is_fatal: bool) -> None:
        self.problems[text] = is_fatal

    def record_note(self, text: str) -> None:
        self.notes.append(text)

    def record_versions(self, versions: dict[str, str]) -> None:
        self.versions |= versions

    def record_warp(self, version: str, replaced_version: str) -> None:
        self.warp = self.versions["warp-lang"] = version
        self.replaced_warp = replaced_version

    @contextlib.contextmanager
    def replaying(self, ranges: tuple[str, ...]) -> Iterator[None]:
        """Nest the work of the body, which launches a graph, in the NVTX ranges that are open at that launch."""
        self.replay_ranges = ranges
        try:
            yield
        finally:
            self.replay_ranges = ()

    def finish(self, has_ended: bool) -> None:
        """Write all the results that fit on the disk. Unless the program `has_ended`, they are marked as unfinished."""
        self.swaps.end_chain()
        self.reserved_space.close()
        with self._noting_write_error():
            self._save(complete=False)  # The process may be killed while it writes the larger files.
        with reserve_space(self.message_folder):
            with self._noting_write_error():
                self.task.observer.finish()
            by_cost = sorted(self.snapshots.kept, key=lambda kernel: -self.aggregate.costs[kernel.name])
            for kernel in by_cost:
                with self._noting_write_error():
                    self.snapshots.write(kernel, self.task.result_folder)
            if self.task.options.swaps:
                with self._noting_write_error():
                    self.readback.write(self.message_folder / READBACK_FILE)
                with self._noting_write_error():
                    self.swaps.write_verified(self.message_folder, self.task.gpu.arch)
        with self._noting_write_error():
            self._save(complete=has_ended and not self.write_error)

    @contextlib.contextmanager
    def _noting_write_error(self) -> Iterator[None]:
        """Go on after the body if it cannot write a file, and keep the reason."""
        try:
            yield
        except OSError as error:
            self.write_error = error.strerror or str(error)
            logging.getLogger(__name__).warning("A part of the capture could not be written: %s", error)

    def _save(self, complete: bool) -> None:
        """Write the program's row as it stands."""
        row = self.task.empty_row()
        row.capture.launches = self.launches
        row.capture.first = self.first_profiled
        row.capture.last = self.last_profiled
        self.aggregate.fill_row(row)
        for kernel in row.capture.kernels:
            kernel.unsaved_reason = self._unsaved_reason(kernel)
        row.capture.transfers = self.transfers
        row.capture.transferred_bytes = self.transferred_bytes
        row.capture.uncaptured_libraries = list(self.other_libraries)
        row.capture.warp = self.warp
        row.capture.project_warp = self.replaced_warp
        row.notes += self.notes
        for text, is_fatal in self.problems.items():
            if is_fatal:
                row.status, row.failure = "failed", Failure.ERROR
                row.remark(text)
            else:
                row.warning = f"{row.warning} {text}".strip()
        report_swaps([swap.record for swap in self.swaps.all], row, complete)
        outcome = Outcome(row, complete, self.readback.hash.hexdigest(), self.write_error, self.versions)
        write_atomically(self.message_folder / OUTCOME_FILE, encode_json(outcome))

    def _unsaved_reason(self, kernel: CapturedKernel) -> str:
        """Return why `extract` will find no launches of a kernel, or an empty string if it will find some."""
        if kernel.status in ("skipped", "failed") or kernel.name not in self.aggregate.code_stats:
            return "only a kernel that ran to its end as GPU code can be extracted"
        if not self.snapshots.max_bytes:
            return "no launches were saved"
        return self.snapshots.unsaved_reason(kernel.name)
