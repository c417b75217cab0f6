"""Runs one task in a worker: builds its cases, checks them, times them, and yields their rows.

A case that is wrong, fails or is skipped gets its row at once and drops out. The others go on to the next phase.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from lab.checking.baseline_reference import OWN_REFERENCE, with_reference
from lab.checking.stale_output import OtherInputs
from lab.checking.verification import Verification
from lab.checking.verify import verify
from lab.devices import open_device
from lab.devices.base import LoadedProgram
from lab.devices.check_budget import CheckBudget, Coverage
from lab.errors import CaseError, Failure, InvalidReference, Unsupported, UsageError, as_case_error
from lab.execution.jobs import Retire
from lab.model.buffers import Storage
from lab.model.counts import Counts, LineCounts
from lab.model.experiment import Point
from lab.model.family import LAUNCH_AXES
from lab.model.grades import Grade
from lab.model.hazards import Hazard
from lab.model.predictions import Prediction
from lab.model.problem import Problem
from lab.model.program import KernelOp, Program, leaves
from lab.model.results import Case, Status, TuningCase
from lab.runner import loaders
from lab.runner.case_rows import add_times, row_before_running
from lab.runner.memory_shares import shares_to_check
from lab.runner.source_lines import source_around, source_of_findings
from lab.runner.tasks import BASELINE, Postponed, Rows, Task
from lab.support import cache, garbage
from lab.support.cache import cached, digest, write_atomically
from lab.support.code_version import code_version
from lab.support.deadline import Deadline
from lab.support.nvtx_ranges import CAPTURE, MEASURE, annotate, safe_name
from lab.timing.rounds import sample_rounds
from lab.toolchain.lines import without_line_info

T = TypeVar("T")

_EXTRA_BUILD_SECONDS = 15  # A variant's function may import packages, which a short `--timeout` must not cut off.

# The point at which this worker first timed each set of plans, by a hash of the set.
_FIRST_TIMED_AT: dict[str, Point] = {}


@dataclass
class _ActiveCase:
    """A case that has been built, and whose row has not been sent yet."""

    row: Case
    problem: Problem
    program: Program
    kept_row: Case | None  # A row that is still valid, and is sent in place of `row`.
    loaded: LoadedProgram | None = None  # Set by the check, on a device that takes times.
    restore: tuple[Storage, ...] = ()  # The buffers that need their initial contents back before each timed run.


class _CheckRecord(Struct):
    """Everything that checking a case produces. It is cached if the device always gives the same outcome."""

    verification: Verification
    counts: dict[str, Counts]
    lines: dict[str, LineCounts]
    hazards: list[Hazard]
    printed: list[str]
    prediction: Prediction | None


@dataclass(eq=False)
class _CaseEnded(Exception):
    """A case is wrong, has failed or is skipped, so it goes no further."""

    index: int
    status: Status
    reason: str
    failure: Failure | None = None
    needs_new_process: bool = False  # The case may have corrupted the worker's memory or its CUDA context.


def evaluate(task: Task, deadline: Deadline) -> Iterator[Rows | Postponed]:
    """Build, check and time the cases of a task, and yield each row as soon as it is final."""
    evaluation = _Evaluation(task, deadline)
    try:
        with annotate(task.experiment.name):
            for index in range(len(task.specs)):
                # After a restart, cases that passed are built again, because one may be the baseline of the others.
                if task.finished.get(index, "ok") == "ok":
                    yield from evaluation.run_phase(evaluation.build, index)
            if task.may_postpone and (shares := evaluation.memory_shares()) > 1:
                yield Postponed(shares)
                return
            for index in list(evaluation.active):
                yield from evaluation.run_phase(evaluation.check, index)
                if task.memory_shares > 1:  # The next case needs the memory that this one has left in the heap.
                    garbage.release_memory()
            while evaluation.active and evaluation.takes_times:  # If a case drops out, the rest are timed again.
                yield from evaluation.run_phase(evaluation.time_all)
        if evaluation.active:  # Cases are left only if a profiler is waiting for them.
            with annotate(CAPTURE), annotate(task.experiment.name):
                for index in list(evaluation.active):
                    yield from evaluation.run_phase(evaluation.run_for_profiler, index)
            yield evaluation.finish(*evaluation.active)
    finally:
        evaluation.active.clear()
        evaluation.device.release()


class _Evaluation:
    """The state of one task in a worker. Each phase is a method, which returns the rows that it has finished."""

    def __init__(self, task: Task, deadline: Deadline) -> None:
        self.task = task
        self.deadline = deadline
        self.device = open_device(task.device, task.gpu)
        self.takes_times = task.grade.is_timed and not task.is_profiled
        self.active: dict[int, _ActiveCase] = {}
        self.statuses = dict(task.finished)  # Of the cases that have ended, in this process or before a restart.

    def run_phase(self, phase: Callable[..., Rows | None], *arguments: int) -> Iterator[Rows]:
        """Call a phase and yield the rows that it has finished, or the row of a case that ended in it."""
        try:
            yield phase(*arguments) or {}
        except _CaseEnded as ended:
            case = self.active.pop(ended.index, None)
            row = case.row if case else self.task.new_row(ended.index)
            row.status = self.statuses[ended.index] = ended.status
            row.reason = ended.reason
            row.failure = ended.failure
            row.warning = ""
            row.must_run = ended.status == "skipped" and self.task.must_run(row.variant, was_built=case is not None)
            if case and ended.status == "failed":
                row.remark(" ".join(case.program.hints))
            yield {ended.index: row}
            if ended.needs_new_process:
                raise Retire from None

    @contextlib.contextmanager
    def _as_case(self, index: int, phase: str, extra_seconds: float = 0) -> Iterator[None]:
        """Run the body under a case's time limit and NVTX ranges. An exception in it ends that case."""
        time_limit = self.deadline.for_case(index, self.task.options.timeout + extra_seconds)
        try:
            with as_case_error(), time_limit, annotate(self.task.new_row(index).label), annotate(phase):
                yield
        except CaseError as error:
            failed_on_gpu = error.status == "failed" and phase != "build" and self.task.grade is Grade.MEASURED
            raise _CaseEnded(index, error.status, error.reason, error.failure, failed_on_gpu) from error
        except UsageError as error:
            if self.task.has_default_setting(index):
                raise
            # A setting may ask for too much scratch memory, for example. The search goes on without it.
            raise _CaseEnded(index, "failed", str(error), Failure.ERROR) from error

    def finish(self, *indices: int) -> Rows:
        """Remove cases from the active ones, and return their rows."""
        cases = {index: self.active.pop(index) for index in indices}
        return {index: case.kept_row or case.row for index, case in cases.items()}

    # Building

    def build(self, index: int) -> None:
        """Make a case's inputs, compile its plan, and add it to the active cases."""
        task = self.task
        self.deadline.clear_case()  # A crash while the inputs are made is the family's fault, and no variant's.
        try:
            problem = loaders.problem_of(task, task.specs[index])
        except InvalidReference as error:
            raise _CaseEnded(index, "failed", str(error), Failure.ERROR) from error
        with self._as_case(index, "build", _EXTRA_BUILD_SECONDS):
            program = self._build_program(index, problem)
            if task.grade is Grade.COUNTED:
                validate_thread_count(program, task.max_threads, task.device)
        own_reference = loaders.is_own_reference(task, task.specs[index], problem)
        if problem.baseline_is_reference:
            with self._as_case(index, "check"):
                problem = self._with_reference(index, problem)
        if task.result_folder:
            _save_code(program, task.result_folder / "code" / safe_name(task.experiment.family))
        baseline = self.active[BASELINE].program if BASELINE in self.active else None
        row = row_before_running(task, index, problem, program, baseline)
        row.own_reference = own_reference
        self.active[index] = _ActiveCase(row, problem, program, self._row_to_keep(index, row))

    def _build_program(self, index: int, problem: Problem) -> Program:
        return loaders.program_of(self.task, self.task.specs[index], problem, self.device.platform.gpu)

    def _with_reference(self, index: int, problem: Problem) -> Problem:
        """Return the problem with expected values. A family without a `reference` gets them from its baseline."""
        task = self.task
        baseline = task.resolved.family.baseline
        baseline_failed = any(
            status == "failed" and task.specs[other].variant == baseline and task.has_default_setting(other)
            for other, status in self.statuses.items()
        )
        if problem.baseline_is_reference and baseline_failed:
            raise Unsupported(f"The baseline '{baseline}' is the reference, and it failed.")
        return with_reference(loaders.family_of(task), problem, task.specs[index].variant, self.device, task.gpu)

    def _row_to_keep(self, index: int, row: Case) -> Case | None:
        """Return an earlier row that is still valid, or None if the case must run. `row` is its new, unfinished row."""
        if index in self.task.finished:  # Its row was sent before a restart, so the parent ignores this one.
            return row
        stored = self.task.stored_rows.get(index)
        # A prediction is always made again. If nothing has changed, it comes from the cache.
        if stored is None or stored.key != row.key or self.task.grade is Grade.PREDICTED:
            return None
        if stored.incomplete_check or stored.own_reference != row.own_reference:
            return None
        stored.carried_over = False
        if stored.status == "wrong" and not row.calls_python:
            return stored
        is_complete = stored.speedup or stored.ignored_axis or not self.takes_times
        return stored if stored.status == "ok" and is_complete else None

    # Checking

    def memory_shares(self) -> int:
        """Return the most shares of memory that a case needs, among those whose verdict is not known yet."""
        cases = [case for case in self.active.values() if not (case.kept_row or self._is_cached(case))]
        return max((shares_to_check(case.program, case.problem) for case in cases), default=1)

    def _is_cached(self, case: _ActiveCase) -> bool:
        key = self._cache_key(case)
        return key is not None and (cache.folder("counts") / key).exists()

    def check(self, index: int) -> Rows:
        """Verify a case and record what the device observed. Return its row, unless it is still to be timed."""
        case = self.active[index]
        # A plan that calls Python is checked even if its row is kept, since no hash covers all that Python can read.
        if case.kept_row and not case.program.calls_python and not self._must_run_again(index):
            return self.finish(index)
        with self._as_case(index, "check"):
            key = self._cache_key(case)
            record = cached("counts", key, _CheckRecord, lambda: self._verify(index))
        if key and record.verification.incomplete_check:  # The next run may have the memory to finish it.
            (cache.folder("counts") / key).unlink(missing_ok=True)
        print(*record.printed, sep="", end="", flush=True)

        verification = record.verification
        row = case.row
        row.counts = record.counts
        row.lines = record.lines
        row.hazards = record.hazards
        row.source_text = source_of_findings(row)
        row.notes += [hazard.text for hazard in record.hazards if hazard.harmless]
        row.error = verification.error
        row.deterministic = verification.deterministic
        row.diagnostics = verification.diagnostics
        if verification.mismatch:
            raise _CaseEnded(index, "wrong", verification.mismatch, needs_new_process=verification.overran)

        if row.own_reference:
            row.error = None
            row.remark(OWN_REFERENCE)
        row.warning = verification.warning
        row.remarks = verification.remarks
        row.remark(" ".join([row.warning, *row.remarks]))
        row.sampled = verification.sampled
        row.blocks = verification.blocks
        row.incomplete_check = verification.incomplete_check
        row.prediction = record.prediction
        if row.prediction:
            row.prediction.source = source_around(row.prediction.lines)
        case.restore = tuple(case.program.storages[name] for name in verification.restore)
        return {} if self._must_run_again(index) else self.finish(index)

    def _must_run_again(self, index: int) -> bool:
        """Return whether a case runs after its check, to be timed or profiled.

        A baseline whose row is kept is still timed if another case is, because a speedup needs both in the same rounds.
        """
        kept_row = self.active[index].kept_row
        if kept_row is None:
            return self.task.grade.is_timed
        has_new_cases = any(case.kept_row is None for case in self.active.values())
        return self.takes_times and index == BASELINE and kept_row.status == "ok" and has_new_cases

    def _cache_key(self, case: _ActiveCase) -> str | None:
        """Return a hash of all that the outcome of a check depends on, or None if it cannot be cached."""
        program = case.program
        if not self.device.fingerprint or program.may_keep_state:
            return None
        return digest(
            (program.key, program.source_key, program.warnings, program.hints),
            case.problem.key,
            self.task.resolved.is_pack,  # A pack's problem has no inputs, so its check gives fewer warnings.
            self.device.fingerprint,
            self.device.platform.gpu,
            case.row.axes.get("wave", 32),
            self.task.experiment.cache if self.task.grade is Grade.PREDICTED else None,
            code_version("lab.checking.verify"),
            self._coverage(case).name,
        )

    def _verify(self, index: int) -> _CheckRecord:
        """Load a case on the device and verify it."""
        task = self.task
        case = self.active[index]
        loaded = self.device.load(case.program)
        loaded.wavefront_size = int(case.row.axes.get("wave", 32))
        loaded.check_budget = CheckBudget(lambda kernel: self._coverage(case))
        if task.grade.is_timed:  # On other devices, its memory is freed as soon as this returns.
            case.loaded = loaded
        other_inputs = None if task.resolved.is_pack else self._other_inputs(index)
        verification = verify(loaded, case.problem, other_inputs, simulated_gpu=self.device.platform.simulated_gpu)
        report = loaded.report
        return _CheckRecord(
            verification,
            counts=report.counts if task.grade is Grade.COUNTED else {},
            lines=report.lines if task.grade is Grade.COUNTED else {},
            hazards=report.hazards,
            printed=report.printed,
            prediction=None if verification.mismatch else loaded.prediction(task.experiment.cache == "warm"),
        )

    def _coverage(self, case: _ActiveCase) -> Coverage:
        """Return which launches have every block checked. A search leaves that to the check of its winner."""
        if case.row.variant in self.task.options.check_in_full:
            return Coverage.ALL
        is_trial = isinstance(case.row, TuningCase) and case.row.stage == "search"
        return Coverage.SHORT if is_trial else Coverage.WIDEST

    def _other_inputs(self, index: int) -> OtherInputs:
        """Return the functions with which `verify` builds a case for a second set of inputs."""
        other_seed = functools.partial(loaders.problem_of, self.task, self.task.specs[index], seed=1)
        return OtherInputs(
            loaders.family_of(self.task),
            self.device,
            build=functools.partial(self._build_program, index),
            add_reference=functools.partial(self._with_reference, index),
            reseed=None if self.task.options.inputs else other_seed,
        )

    # Timing

    def time_all(self) -> Rows:
        """Time all active cases in the same rounds, check them once more, and return their rows."""
        experiment = self.task.experiment
        duplicates = self._duplicate_cases()
        cases = {index: case for index, case in self.active.items() if index not in duplicates}
        flush_l2 = experiment.cache == "flushed"
        per_run = flush_l2 or any(case.restore for case in cases.values())  # All cases must use the same method.
        timers = {}
        for index, case in cases.items():
            assert case.loaded
            with self._as_case(index, MEASURE):
                timers[index] = case.loaded.timer(case.restore, flush_l2, per_run)

        samplers = {index: functools.partial(self._measure, index, timer.time_plan) for index, timer in timers.items()}
        rounds = sample_rounds(samplers, BASELINE, experiment.margin, experiment.seconds, self.device.clock)
        steps_us = {index: self._measure(index, timer.time_steps) for index, timer in timers.items()}
        for index in cases:
            self._check_after_timing(index)

        for index, case in cases.items():
            add_times(case.row, index, rounds, timers[index], steps_us[index], experiment.margin)
        for index, axis in duplicates.items():
            row = self.active[index].row
            row.ignored_axis = axis
            row.remark(f"Not timed again: {row.device} ignores {axis} for this plan.")
        return self.finish(*self.active)

    def _duplicate_cases(self) -> dict[int, str]:
        """Return the cases that need no time of their own, each with the axis that makes no difference to its plan.

        A launch axis (`block_dim` or `wave`) may leave a plan unchanged on a device, as both do on `cpu`.
        """
        if self.task.specs[BASELINE].stage:  # Every search of `tune` needs its own times.
            return {}
        experiment = self.task.experiment
        point = next(iter(self.active.values())).row.axes
        plans = [case.program.key for case in self.active.values()]

        # The whole task may repeat an earlier one.
        family_axes = {axis: value for axis, value in point.items() if axis not in LAUNCH_AXES}
        first_point = _FIRST_TIMED_AT.setdefault(digest(experiment.name, self.task.device, family_axes, plans), point)
        if changed := [axis for axis in point if axis != experiment.compare and point[axis] != first_point[axis]]:
            return dict.fromkeys(self.active, changed[0])

        # If the experiment compares the values of a launch axis, a case may repeat another of this task.
        repeats = [index for position, index in enumerate(self.active) if plans[position] in plans[:position]]
        return dict.fromkeys(repeats, experiment.compare) if experiment.compare in LAUNCH_AXES else {}

    def _measure(self, index: int, measurement: Callable[[], T]) -> T:
        with self._as_case(index, MEASURE):
            return measurement()

    def _check_after_timing(self, index: int) -> None:
        """End a case that has gone wrong while it was timed, so that it gets no time."""
        case = self.active[index]
        assert case.loaded
        with self._as_case(index, "check"):
            verification = verify(case.loaded, case.problem, once=not case.program.may_keep_state)
        if verification.mismatch:
            case.row.error = verification.error
            reason = f"It passes at first, and is wrong after it has been timed: {verification.mismatch}"
            raise _CaseEnded(index, "wrong", reason, needs_new_process=verification.overran)

    def run_for_profiler(self, index: int) -> None:
        """Run a case once, inside the NVTX range that Nsight records."""
        case = self.active[index]
        assert case.loaded
        for storage in case.restore:
            case.loaded.write(storage, case.loaded.initial_contents(storage))
        with self._as_case(index, MEASURE, extra_seconds=math.inf):  # ncu may replay each kernel many times.
            case.loaded.run()
        case.row.remark("Not timed: it ran under a profiler.")


def validate_thread_count(program: Program, max_threads: int | None, device: str) -> None:
    """Raise `Unsupported` if there is a limit on the threads of a launch, and the program exceeds it."""
    threads = max((op.threads for op in leaves(program.ops) if isinstance(op, KernelOp)), default=0)
    if max_threads and threads > max_threads:
        raise Unsupported(f"A launch of {threads} threads would be slow on {device}. Add --device {device} to run it.")


def _save_code(program: Program, folder: Path) -> None:
    """Write the PTX and the SASS of each kernel into a folder."""
    for binary in program.binaries.values():
        folder.mkdir(parents=True, exist_ok=True)
        stem = f"{safe_name(binary.stats.name)}-{binary.stats.hash}"
        for suffix, text in {"ptx": without_line_info(binary.ptx or ""), "sass": binary.sass}.items():
            if text:
                write_atomically(folder / f"{stem}.{suffix}", text.encode())
