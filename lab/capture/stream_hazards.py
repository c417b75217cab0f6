"""Finds the hazards between pieces of a captured program's work: races between streams, and uses of freed memory.

Footprints are compared only if two pieces of work are given the same allocation, and nothing orders them.
A kernel's footprint may depend on its inputs, so those are saved for the latest launches until they are needed.

In a swap, a race between the original kernels is the program's own. One that only a replacement has makes that wrong.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kernel_lab_client.records import Copy, Fill, Routine, SetCondition, Transfer
from lab.capture.allocations import Allocation
from lab.capture.footprints import (
    Conflict,
    Footprint,
    ReplacedWork,
    declared_footprint,
    estimated_footprint,
    first_conflict,
    first_new_conflict,
    source_lines,
    traced_footprint,
)
from lab.capture.launch import DeviceState
from lab.capture.operations import Allocate, Free, HostAccess, Operation
from lab.capture.recorder import Recorder
from lab.capture.stream_order import Clock, Timeline, latest_before
from lab.model.hazards import Hazard, unwaived
from lab.ptx.hazards.streams import ATOMIC, FREED, STREAM_RACE, WRITE
from lab.warp_adapter.kernel_launch import KernelLaunch

_MAX_PENDING = 4096  # How many pieces of work are remembered on each timeline, until the host waits for them.
_MERGE_INTERVAL = 32  # How often, in pieces of work, repetitions are dropped from those.
_MAX_SAVED_LAUNCHES = 16
_MAX_SAVED_BYTES = 64 << 20  # For one launch. A larger one is traced at once, if the program has several streams.
_MAX_SAVED_BYTES_WITH_ONE_STREAM = 256 << 10
_MAX_SETUP_BYTES = 16 << 20  # A GPU fills this much in about the time that the host takes to launch a kernel.


@dataclass(eq=False)
class Execution:
    """One run of an operation."""

    operation: Operation
    timeline: Timeline
    number: int  # Its number on that timeline.
    serial: int  # Its number among all of the program's work.
    earlier_work: int  # How many pieces of work the program had queued when it created this one's stream.
    first_used: list[Allocation] = field(default_factory=list)  # The allocations that no work was given before.
    inputs: dict[Allocation, np.ndarray] | None = None  # A kernel's memory from before it ran, while that is saved.
    footprint: Footprint | None = None  # Of the program's own work, even if a replacement ran instead.
    replaced: ReplacedWork | None = None
    chain: list["Execution"] = field(default_factory=list)  # The earlier launches that its replacement stands for too.


class _Access(NamedTuple):
    """How a message describes one access."""

    subject: str
    verb: str
    where: str
    lines: list[str]

    def to(self, target: str) -> str:
        return f"{self.subject} {self.verb} {target} at {self.where}"


class StreamHazards:
    """Checks the work in the profiled range. Races are looked for only on a simulated device, as within a launch."""

    def __init__(self, state: DeviceState, recorder: Recorder) -> None:
        self.state = state
        self.recorder = recorder
        self.is_simulated = state.device.platform.simulated
        self.has_several_streams = False
        self.pending: dict[Timeline, deque[Execution]] = {}  # The work that the host has not waited for.
        self.saved: deque[Execution] = deque()  # The latest launches whose inputs were saved.

    @contextlib.contextmanager
    def checking(self, execution: Execution, clock: Clock) -> Iterator[None]:
        """Check the work that the body runs, which starts at `clock`."""
        operation = execution.operation
        for allocation in operation.buffers:
            if not allocation.is_used and not isinstance(operation.work, Allocate):
                allocation.is_used = True
                execution.first_used.append(allocation)
        if not self.recorder.is_profiling:
            yield
            return
        invalid = _invalid_memory(operation)
        if self.is_simulated and isinstance(operation.work, KernelLaunch):
            size = sum(allocation.size for allocation in operation.buffers)
            if self.has_several_streams or invalid or size <= _MAX_SAVED_BYTES_WITH_ONE_STREAM:
                execution.inputs = self._read_memory(operation.buffers)
        yield
        if operation.name in self.state.host_fallbacks and execution.inputs is not None:
            self.footprint(execution)  # It is estimated from what the kernel has changed, so it cannot wait.
        self._check_lifetimes(execution, _invalid_memory(operation))  # A kernel may have reached more.
        if self.is_simulated:
            for earlier in self._unordered_before(clock):
                self.check_pair(earlier, execution)
            if not isinstance(operation.work, HostAccess):  # That has finished already.
                self._remember(execution)

    def note_replacement(self, execution: Execution, replaced: ReplacedWork) -> None:
        """Note that a replacement ran in place of the launch that is being checked, and of the rest of its chain."""
        execution.replaced = replaced
        latest = reversed(self.pending.get(execution.timeline, deque()))
        execution.chain = list(itertools.islice(latest, replaced.launches - 1))

    def _unordered_before(self, clock: Clock) -> Iterator[Execution]:
        """Yield the work that may still be running at a point, and forget the work that the host has waited for."""
        for timeline, executions in list(self.pending.items()):
            while executions and executions[0].number <= timeline.completed:
                executions.popleft()
            if not executions:
                self.pending.pop(timeline, None)
            finished = latest_before(clock, timeline)
            if finished < timeline.queued and executions and executions[-1].number > finished:
                yield from [execution for execution in list(executions) if execution.number > finished]

    def _remember(self, execution: Execution) -> None:
        executions = self.pending.setdefault(execution.timeline, deque(maxlen=_MAX_PENDING))
        executions.append(execution)
        if self.has_several_streams and execution.number % _MERGE_INTERVAL == 0:
            self.pending[execution.timeline] = deque(_without_repetitions(list(executions)), _MAX_PENDING)
        if execution.inputs is None:
            return
        if sum(contents.size for contents in execution.inputs.values()) > _MAX_SAVED_BYTES:
            self._drop_inputs(execution)
        else:
            self.saved.append(execution)
        if len(self.saved) > _MAX_SAVED_LAUNCHES:
            self._drop_inputs(self.saved.popleft())

    def _drop_inputs(self, execution: Execution) -> None:
        """Give up a launch's saved inputs. If another stream may yet conflict with it, trace it first."""
        if self.has_several_streams and execution.number > execution.timeline.completed:
            self.footprint(execution)
        execution.inputs = None

    def _read_memory(self, allocations: Iterable[Allocation]) -> dict[Allocation, np.ndarray]:
        """Return a copy of each block of memory, or zeros if it has been released."""
        return {
            allocation: np.zeros(allocation.size, np.uint8)
            if self.state.allocations.is_released(allocation)
            else self.state.device.read(allocation.address, allocation.size)
            for allocation in allocations
            if allocation.kind != "object"
        }

    def footprint(self, execution: Execution) -> Footprint:
        """Return the footprint of a run. A kernel whose inputs were not saved is traced on memory as it is now."""
        if execution.footprint is not None:
            return execution.footprint
        operation = execution.operation
        work = operation.work
        if not isinstance(work, KernelLaunch):
            footprint = declared_footprint(operation)
        elif self.is_simulated and operation.name not in self.state.host_fallbacks:
            saved = execution.inputs or {}
            inputs = saved | self._read_memory(each for each in operation.buffers if each not in saved)
            footprint = traced_footprint(work, inputs, self.state.allocations, self.state.device.platform.gpu)
        else:
            after = self._read_memory(operation.buffers) if execution.inputs else {}
            changed = {allocation: after[allocation] != each for allocation, each in (execution.inputs or {}).items()}
            footprint = estimated_footprint(work, operation.buffers, changed)
        execution.footprint = footprint
        execution.inputs = None
        return footprint

    def _check_lifetimes(self, execution: Execution, invalid: list[Allocation]) -> None:
        """Report each access to memory that was not valid when the work started."""
        operation = execution.operation
        for allocation in invalid:
            footprint = self.footprint(execution)
            accesses = [int(each.accesses[0]) for each in footprint.ranges.get(allocation, []) if each.accesses.size]
            if accesses or not footprint.is_traced:
                access = _describe_access(execution, accesses[0] if accesses else 0)
                text = f"{access.to(_label(operation, allocation))}, but {allocation.invalid_reason}"
                self._report(FREED, text, operation, allocation, access.lines)
        if operation.host_freed_at:
            access = _describe_access(execution, 0)
            cause = f"the program freed that memory at {operation.host_freed_at}. Keep it for as long as the graph"
            self._report(FREED, f"{access.to('host memory')}, but {cause}", operation, None, access.lines)

    def check_pair(self, earlier: Execution, later: Execution) -> None:
        """Report a conflict in each allocation that two unordered pieces of work are both given."""
        for allocation in later.operation.buffers:
            if conflict := self._own_conflict(earlier, later, allocation):
                self._report_race(earlier, later, allocation, conflict)
        if replaced := later.replaced or earlier.replaced:
            self._check_replacement(replaced, earlier, later)

    def _own_conflict(self, earlier: Execution, later: Execution, allocation: Allocation) -> Conflict | None:
        """Return a conflict in an allocation between two pieces of the program's own work."""
        if allocation not in earlier.operation.buffers or allocation not in later.operation.buffers:
            return None
        return first_conflict(self.footprint(earlier), self.footprint(later), allocation)

    def _check_replacement(self, replaced: ReplacedWork, earlier: Execution, later: Execution) -> None:
        """Reject the replacement of one of two pieces of work if they race on a byte, and the originals do not."""
        given_earlier = _buffers_of_chain(earlier)
        for allocation, name in _buffers_of_chain(later).items():
            if allocation not in given_earlier or self._is_setup_for(earlier, later, allocation):
                continue
            conflict = self._replacements_conflict(earlier, later, allocation)
            if not conflict:
                continue
            first = _describe_as_run(earlier, conflict.earlier)
            second = _describe_as_run(later, conflict.later)
            buffer = name if later.replaced else given_earlier[allocation]
            text = (
                f"Race between streams on byte {conflict.offset} of buffer '{buffer}': "
                f"{first.to('it')}, and {second.to('it')}, with nothing to order them."
            )
            hazard = Hazard(STREAM_RACE, replaced.name, buffer, list(dict.fromkeys(first.lines + second.lines)), text)
            if unwaived([hazard], self.state.waivers):
                replaced.reject(text)
            else:
                self.recorder.aggregate.add_hazard(hazard, "")

    def _replacements_conflict(self, earlier: Execution, later: Execution, allocation: Allocation) -> Conflict | None:
        """Return a conflict between two pieces of work as they ran, at a byte where the originals have none."""
        as_run = self._footprint_as_run(earlier), self._footprint_as_run(later)
        if not first_conflict(*as_run, allocation):
            return None
        racing_originals = [
            (self.footprint(first), self.footprint(second))
            for first, second in itertools.product([earlier, *earlier.chain], [later, *later.chain])
            if self._own_conflict(first, second, allocation)
        ]
        return first_new_conflict(as_run, racing_originals, allocation)

    def _footprint_as_run(self, execution: Execution) -> Footprint:
        return execution.replaced.footprint if execution.replaced else self.footprint(execution)

    def _report_race(self, earlier: Execution, later: Execution, allocation: Allocation, conflict: Conflict) -> None:
        """Report a race as a hazard of the later kernel, or of the earlier if the later work is not a kernel."""
        kernels = [each.operation for each in (later, earlier) if isinstance(each.operation.work, KernelLaunch)]
        blamed = kernels[0] if kernels else later.operation
        first = _describe_access(earlier, conflict.earlier)
        second = _describe_access(later, conflict.later)
        byte = _label(blamed, allocation)
        if allocation.kind != "object":
            byte = f"byte {conflict.offset} of {byte}"
        name = earlier.operation.buffers[allocation]
        alias = f"it, as '{name}'," if name not in ("", blamed.buffers[allocation]) else "it"
        accesses = f"on {byte}: {first.to(alias)}, and {second.to('it')}"
        if isinstance(later.operation.work, HostAccess):
            text = f"race with the host {accesses}, before it has waited for that work"
        else:
            text = f"race between streams {accesses}, with nothing to order them"
        lines = first.lines + second.lines
        self._report(STREAM_RACE, text, blamed, allocation, lines, self._is_setup_for(earlier, later, allocation))

    def _is_setup_for(self, earlier: Execution, later: Execution, allocation: Allocation) -> bool:
        """Return whether a race is only with the work that gave a new array its values, and is over in microseconds.

        CUDA does not order those either. But most short programs with streams start so, and it only deserves a note.
        That holds if the other stream was created later, and neither a kernel nor much memory can delay that work.
        """
        if allocation not in earlier.first_used or earlier.serial > later.earlier_work:
            return False
        queue = [each.operation.work for each in self.pending[earlier.timeline] if each.number <= earlier.number]
        transfers = [work for work in queue if isinstance(work, Fill | Copy | Transfer)]
        is_delayed = any(isinstance(work, KernelLaunch | Routine) for work in queue)
        is_small = sum(work.size for work in transfers) <= _MAX_SETUP_BYTES
        return isinstance(earlier.operation.work, Fill | Copy | Transfer) and is_small and not is_delayed

    def _report(
        self,
        kind: str,
        text: str,
        blamed: Operation,
        allocation: Allocation | None,
        lines: list[str],
        harmless: bool = False,
    ) -> None:
        location = blamed.site.location
        if isinstance(blamed.work, KernelLaunch):
            location = blamed.work.kernel.location
        buffer = blamed.buffers[allocation] if allocation else ""
        sentence = f"{text[0].upper()}{text[1:]}."
        hazard = Hazard(kind, blamed.name, buffer, list(dict.fromkeys(lines)), sentence, harmless)
        self.recorder.aggregate.add_hazard(hazard, location)


def _invalid_memory(operation: Operation) -> list[Allocation]:
    """Return the allocations that a piece of work is given and may not use."""
    is_allocator = isinstance(operation.work, Allocate | Free)
    return [] if is_allocator else [each for each in operation.buffers if each.invalid_reason]


def _without_repetitions(executions: list[Execution]) -> list[Execution]:
    """Keep only the last of equal pieces of work. Whatever races with an earlier one also races with that."""
    latest: dict[object, Execution] = {}
    for execution in executions:
        operation = execution.operation
        accesses: object = execution  # A launch that has not been traced equals no other.
        if not isinstance(operation.work, KernelLaunch):
            accesses = tuple(operation.uses)
        elif execution.footprint:
            footprints = [execution.footprint, *([execution.replaced.footprint] if execution.replaced else [])]
            accesses = tuple((allocation, *ranges) for each in footprints for allocation, ranges in each.ranges.items())
        latest[operation.name, operation.site.location, accesses] = execution
    return sorted(latest.values(), key=lambda execution: execution.number)


def _buffers_of_chain(execution: Execution) -> dict[Allocation, str]:
    """Return the allocations that a piece of work is given, with those of the chain that was replaced with it."""
    launches = [*execution.chain, execution]
    return {allocation: name for each in launches for allocation, name in each.operation.buffers.items()}


def _label(operation: Operation, allocation: Allocation) -> str:
    """Return what a message calls an allocation."""
    noun = "object" if allocation.kind == "object" else "buffer"
    name = operation.buffers[allocation]
    return f"{noun} '{name}'" if name else f"the {noun} that was allocated at {allocation.location}"


def _describe_as_run(execution: Execution, access: int) -> _Access:
    """Do what `_describe_access` does, for the replacement if one ran."""
    if not execution.replaced:
        return _describe_access(execution, access)
    called_at = execution.operation.site.location
    return _Access(f"the replacement '{execution.replaced.variant}'", _verb(access), called_at, [called_at])


def _verb(access: int) -> str:
    return "writes" if access & WRITE else "updates" if access & ATOMIC else "reads" if access else "uses"


def _describe_access(execution: Execution, access: int) -> _Access:
    """Describe an access from a footprint. It is 0 if nothing is known about it."""
    operation = execution.operation
    called_at = operation.site.location
    verb = _verb(access)
    match operation.work:
        case KernelLaunch() as launch:
            is_traced = execution.footprint and execution.footprint.is_traced
            lines = (source_lines(launch, access) if is_traced else []) or [launch.kernel.location]
            where = f"{' from '.join(lines) or 'an unknown line'} (launched at {called_at})"
            return _Access(f"kernel '{operation.name}'", verb, where, [*lines, called_at])
        case Allocate():
            subject, verb = "the graph", "allocates"
        case Free():
            subject, verb = "the program", "frees"
        case HostAccess():
            subject = "the host"
        case Routine():
            subject = f"the routine '{operation.name}'"
        case Fill() | Copy() | Transfer() | SetCondition():
            subject = f"a {operation.name.strip('()')}"
    return _Access(subject, verb, called_at, [called_at])
