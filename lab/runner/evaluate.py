"""One task in a worker: build, check and measure its members, and yield their rows."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from lab.devices.base import Loaded
from lab.devices.ptx import Lockstep, fingerprint
from lab.errors import Unsupported, UsageError, explain
from lab.measure.check import Checked, check
from lab.measure.rounds import sample
from lab.model.counts import Counts
from lab.model.family import LAUNCH_AXES
from lab.model.problem import Problem
from lab.model.program import KernelOp, Program, leaves
from lab.model.results import Case, Hardware
from lab.runner import supply
from lab.runner.rows import BASELINE, add_times, new_row, save_code
from lab.runner.tasks import Task
from lab.support.cache import cached, digest
from lab.support.ranges import CAPTURE, MEASURE, annotate, safe_name
from lab.support.watch import NOBODY, WATCH
from lab.support.workers import Retire

T = TypeVar("T")
_PLANNING_SECONDS = 15

# For each set of plans that this worker has timed, the axes at which it did.
_TIMED: dict[str, dict] = {}


@dataclass
class _Entry:
    case: Case
    problem: Problem
    program: Program
    loaded: Loaded | None = None
    checked: Checked | None = None
    kept: bool = False


class _Settled(Exception):
    """A member's row is final, and is not `ok`. With `taints`, the process may have been damaged."""

    def __init__(self, number: int, case: Case, taints: bool = False) -> None:
        self.number, self.case, self.taints = number, case, taints


def hardware_of(label_and_arch: tuple[str, int]) -> Hardware:
    return supply.device_named(*label_and_arch).hardware()


def evaluate(task: Task) -> Iterator[dict[int, Case]]:
    evaluation = _Evaluation(task)
    try:
        with annotate(task.experiment.name):
            for number in range(len(task.members)):
                if task.settled.get(number, "ok") == "ok":
                    yield from evaluation.attempt(evaluation.build, number)
            yield evaluation.keep_unchanged()
            for number in list(evaluation.entries):
                yield from evaluation.attempt(evaluation.check, number)
            while evaluation.entries and evaluation.is_timed:
                yield from evaluation.attempt(evaluation.measure)
        if task.options.profiled and task.device != "ptx" and evaluation.entries:
            with annotate(CAPTURE), annotate(task.experiment.name):
                for number in list(evaluation.entries):
                    yield from evaluation.attempt(evaluation.show_to_profiler, number)
        yield {number: entry.case for number, entry in evaluation.entries.items()}
    finally:
        evaluation.entries.clear()
        evaluation.device.release()


class _Evaluation:
    def __init__(self, task: Task) -> None:
        self.task, self.experiment = task, task.experiment
        self.device = supply.device_named(task.device, task.options.arch)
        self.is_timed = task.device != "ptx" and not task.options.profiled
        self.entries: dict[int, _Entry] = {}
        self.statuses = dict(task.settled)

    def attempt(self, stage: Callable[..., dict[int, Case] | None], *arguments: int) -> Iterator[dict[int, Case]]:
        try:
            yield stage(*arguments) or {}
        except _Settled as settled:
            self.entries.pop(settled.number, None)
            self.statuses[settled.number] = settled.case.status
            yield {settled.number: settled.case}
            if settled.taints:
                raise Retire from None

    @contextlib.contextmanager
    def acting_for(self, number: int, phase: str, extra_seconds: float = 0) -> Iterator[None]:
        """Whatever goes wrong inside is this member's doing."""
        case = self.entries[number].case if number in self.entries else self.task.case(number, "ok")
        try:
            with WATCH.on(number, self.task.options.timeout + extra_seconds), annotate(case.label), annotate(phase):
                yield
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            case.status, case.reason = (
                ("skipped", str(error)) if isinstance(error, Unsupported) else ("failed", explain(error))
            )
            taints = case.status == "failed" and phase != "build" and case.kind == "cuda"
            raise _Settled(number, case, taints) from error

    def build(self, number: int) -> None:
        task, member = self.task, self.task.members[number]
        WATCH.cells[0] = NOBODY
        problem = supply.problem_of(task, member)
        with self.acting_for(number, "build", _PLANNING_SECONDS):
            program = supply.program_of(task, member, problem, self.device.target)
            limit = task.options.most_ptx_threads
            threads = max(
                (math.prod(op.grid) * op.block for op in leaves(program.ops) if isinstance(op, KernelOp)), default=0
            )
            if task.device == "ptx" and limit and threads > limit:
                raise Unsupported(f"{threads} threads take long on ptx. Name --device ptx to run them all the same.")
        if problem.judged_by_baseline:
            with self.acting_for(number, "check"):
                judge = task.study.family.baseline
                if any(s == "failed" and task.members[n].variant == judge for n, s in self.statuses.items()):
                    raise Unsupported(f"The baseline '{judge}' is the judge, and it failed.")
                problem = supply.answered(
                    supply.family_of(task), problem, member.variant, task.device, task.options.arch
                )
        if folder := task.options.folder:
            save_code(program, folder / "code" / safe_name(self.experiment.family))
        baseline = self.entries[BASELINE].program if BASELINE in self.entries else None
        self.entries[number] = _Entry(new_row(task, number, problem, program, baseline), problem, program)

    def keep_unchanged(self) -> dict[int, Case]:
        """Rows that need not be made again. A kept baseline is still sampled, for others to be compared with."""
        for number, entry in self.entries.items():
            old = self.task.previous.get(number)
            measured = old and (not self.is_timed or old.speedup or old.ignores or old.status == "wrong")
            if old and measured and old.key == entry.case.key and old.status in ("ok", "wrong"):
                entry.case, entry.kept, old.carried_over = old, True, False
            entry.kept |= number in self.task.settled
        kept = {number: entry.case for number, entry in self.entries.items() if entry.kept}
        needed = self.is_timed and len(kept) < len(self.entries)
        self.entries = {n: e for n, e in self.entries.items() if not e.kept or (n == BASELINE and needed)}
        return kept

    def check(self, number: int) -> dict[int, Case]:
        entry = self.entries[number]
        case = entry.case
        with self.acting_for(number, "check"):
            if self.task.device == "ptx":
                key = digest(entry.program.key, entry.problem.key, fingerprint())
                kind = tuple[Checked, dict[int, dict[str, Counts]]]
                entry.checked, counts = cached("counts", key, kind, functools.partial(self._count, entry))
                case.counts = counts[int(case.axes.get("wave", 32))]
            else:
                entry.loaded = self.device.load(entry.program)
                entry.checked = check(entry.loaded, entry.problem)
        checked = entry.checked
        case.error, case.deterministic, case.diagnostics = checked.error, checked.deterministic, checked.diagnostics
        if checked.complaint:
            case.status, case.reason = "wrong", checked.complaint
            raise _Settled(number, case, taints=checked.overran)
        return {number: self.entries.pop(number).case} if self.task.device == "ptx" else {}

    def _count(self, entry: _Entry) -> tuple[Checked, dict[int, dict[str, Counts]]]:
        loaded = self.device.load(entry.program)
        assert isinstance(loaded, Lockstep)
        return check(loaded, entry.problem), {width: dict(steps) for width, steps in loaded.counts.items()}

    def _ignored(self) -> dict[int, str]:
        """Members whose plans differ from ones already timed only in a launch axis that changes nothing here."""
        compare, entries = self.experiment.compare, self.entries
        axes = next(iter(entries.values())).case.axes
        plans = [entry.program.key for entry in entries.values()]
        rest = {axis: value for axis, value in axes.items() if axis not in LAUNCH_AXES}
        first = _TIMED.setdefault(digest(self.experiment.name, self.task.device, rest, plans), axes)
        if moved := [axis for axis in axes if axis != compare and axes[axis] != first[axis]]:
            return dict.fromkeys(entries, moved[0])
        repeats = [number for at, number in enumerate(entries) if plans[at] in plans[:at]]
        return dict.fromkeys(repeats, compare) if compare in LAUNCH_AXES else {}

    def measure(self) -> dict[int, Case]:
        ignored = self._ignored()
        timed = {number: entry for number, entry in self.entries.items() if number not in ignored}
        flush = self.experiment.cache == "flushed"
        apart = flush or any(entry.checked and entry.checked.restore for entry in timed.values())
        samplers = {}
        for number, entry in timed.items():
            assert entry.loaded and entry.checked
            restore = [entry.program.storages[name] for name in entry.checked.restore]
            samplers[number] = self._as(number, functools.partial(entry.loaded.sampler, restore, flush, apart))
        takers = {number: functools.partial(self._as, number, sampler.take) for number, sampler in samplers.items()}
        rounds = sample(takers, BASELINE, self.experiment.margin, self.experiment.seconds, self.device.clock)
        steps = {number: self._as(number, sampler.steps) for number, sampler in samplers.items()}
        for number, entry in timed.items():
            if not entry.kept:
                add_times(entry.case, number, rounds, steps[number], samplers[number].method, self.experiment.margin)
        for number, axis in ignored.items():
            case = self.entries[number].case
            case.ignores, case.reason = axis, f"Not timed again: {case.device} ignores {axis} for this plan."
        return {number: self.entries.pop(number).case for number in list(self.entries)}

    def _as(self, number: int, work: Callable[[], T]) -> T:
        with self.acting_for(number, MEASURE):
            return work()

    def show_to_profiler(self, number: int) -> None:
        entry = self.entries[number]
        assert entry.loaded and entry.checked
        for storage in (entry.program.storages[name] for name in entry.checked.restore):
            entry.loaded.write(storage, storage.data.spread())  # type: ignore[union-attr]
        with self.acting_for(number, MEASURE, math.inf):  # A profiler may replay each kernel many times.
            entry.loaded.run()
        entry.case.reason = "Not timed: it ran under a profiler."
