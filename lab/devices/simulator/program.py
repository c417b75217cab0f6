"""A program that is loaded on the PTX executor."""

import functools
import math
import weakref
import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lab.devices.base import InPlace, LoadedProgram, assign, host_bytes
from lab.devices.poison import poison
from lab.devices.routine_costs import routine_report
from lab.devices.run_report import RunReport
from lab.devices.simulator.launch_limits import validate_launch
from lab.devices.simulator.policy import BlockPolicy, EveryBlock
from lab.devices.simulator.routines import regions_used, update_marks
from lab.errors import Fault, Timeout
from lab.model.buffers import Storage
from lab.model.counts import Counts, LineCounts
from lab.model.dtypes import dtype_from_name
from lab.model.hazards import describe_hazards, unwaived
from lab.model.platform import Gpu
from lab.model.predictions import Prediction
from lab.model.program import CopyOp, FillOp, KernelOp, Leaf, Program, RoutineOp, View
from lab.ptx.convergence import launch_and_check_convergence
from lab.ptx.counts import counts_by_line, total_counts
from lab.ptx.hazards import Rerun
from lab.ptx.launch import (
    NATURAL_ORDER,
    OTHER_ORDERS,
    Grid,
    Instrumentation,
    LaneGrouping,
    Observation,
    Observers,
    shuffled_blocks,
)
from lab.ptx.memory import MappedRegion, Memory, Region
from lab.ptx.printing import printf_output
from lab.ptx.summary import raise_fault, summarize
from lab.ptx.translate import Kernel, translate
from lab.support.deadline import deadline_passed, deadline_paused

_ORDER_BY_TRIAL = (NATURAL_ORDER, *OTHER_ORDERS)
_LANES_APART_BY_TRIAL = {2: LaneGrouping.ALL_APART, 3: LaneGrouping.TWO_GROUPS}
_MAX_PRINTED_LINES = 1001  # The engine's limit for one launch, and the line that says how many more there were.
_REQUEST_BYTES = 128
_SECTOR_BYTES = 32


class SimulatedProgram(LoadedProgram):
    """Runs a program's threads in another order in each trial.

    The first trial is instrumented, and shows whether further ones could give other results.
    Without a race, only atomics can make the order matter, and only a read of poison can make the poison matter.
    So most programs need just one trial.
    """

    def __init__(
        self, program: Program, gpu: Gpu, policy: BlockPolicy | None = None, in_place: InPlace | None = None
    ) -> None:
        super().__init__(program)
        self.gpu = gpu
        self.in_place = in_place or InPlace({})
        self.policy = policy or (EveryBlock() if self.in_place.instrumented else EveryBlock(Observers.NONE))
        self.trial = 0
        self.reruns = Rerun.NONE  # The further trials that the findings so far call for.
        self.has_written_an_input = False
        self.has_varying_routine = False  # A routine's results may vary on a GPU, though they do not here.
        # For each launch with order-dependent atomics, by position: their descriptions, and its first checksum.
        self.launches_with_atomics: dict[int, tuple[list[str], int]] = {}

        with deadline_paused():  # This builds the engine on first use.
            self.memory = Memory()
        self.regions = {name: self._region_for(storage) for name, storage in program.storages.items()}
        self.addresses = {name: region.address for name, region in self.regions.items()}
        for key, variable in self.in_place.variables.items():
            self.memory.adopt(key, variable.name, variable.bytes, variable.label).constant = variable.constant
        # A run that is instrumented may have to be repeated from the start, and then needs the marks as they were.
        unwritten = self.in_place.unwritten
        self.initial_marks = {name: marks.copy() for name, marks in unwritten.items() if self._is_restorable(name)}
        self._track_fresh_memory(unwritten)
        if space := self.in_place.address_space:
            owner = weakref.proxy(self)  # A cycle would keep copies of the application's memory alive.
            self.memory.find = lambda address: owner._find_region(address)
            self.memory.findable_regions = space.size
            self.memory.variable_addresses = dict(space.variables)

    def _is_restorable(self, name: str) -> bool:
        """Return whether an instrumented run can put a storage back. An application's launch must have saved it."""
        is_saved = not self.in_place.address_space or self.program.storages[name].data is not None
        return self.in_place.instrumented and is_saved

    def _find_region(self, address: int) -> MappedRegion | None:
        """Return the region of one of the application's addresses, and add it if it is new."""
        assert self.in_place.address_space
        window = self.in_place.address_space.find(address)
        if window is None:
            return None
        name = window.name
        if name not in self.regions:
            self.regions[name] = self._region_for(self.program.storages[name])
            marks = self.in_place.unwritten.get(name)
            if self.in_place.unwritten:
                self.regions[name].track_fresh_memory(marks)
            if marks is not None and self._is_restorable(name):
                self.initial_marks[name] = marks.copy()
        self.regions[name].label = window.label
        self.regions[name].constant = window.is_constant
        return MappedRegion(self.regions[name], window.origin, window.reach)

    def _track_fresh_memory(self, marks: Mapping[str, np.ndarray]) -> None:
        """Give the regions the marks of the application's unwritten bytes, if it has any."""
        if marks:
            for name in self.in_place.addresses:
                self.regions[name].track_fresh_memory(marks.get(name))

    def _region_for(self, storage: Storage) -> Region:
        """Return a new region for a storage, in the application's memory if it lies there."""
        name = storage.name
        if name in self.in_place.addresses:
            region = self.memory.adopt(name, name, host_bytes(self.in_place.addresses[name], storage.nbytes))
        else:
            region = self.memory.allocate(name, name, storage.nbytes)
        region.may_race = storage.role != "input"
        return region

    @property
    def can_show_determinism(self) -> bool:  # type: ignore[override]
        may_vary_on_a_gpu = Rerun.OTHER_CLOCK in self.reruns or self.has_varying_routine
        return self.policy.instruments_every_block and not may_vary_on_a_gpu

    def reset(self, trial: int, inputs: bool = False) -> None:
        """Prepare a trial. The first starts a new report, and an instrumented one marks poison as unwritten."""
        super().reset(trial, inputs)
        self.trial = trial
        self.memory.poison = int(poison(np.dtype(np.float32), trial).view(np.uint32)[0])
        if trial == 0:
            self.report = RunReport()
            self.reruns = Rerun.NONE
            self.launches_with_atomics = {}
            self._track_fresh_memory({name: marks.copy() for name, marks in self.initial_marks.items()})
        is_instrumented = trial == 0 or (trial == 1 and Rerun.HAZARDS_IN_OTHER_ORDER in self.reruns)
        if is_instrumented and self.in_place.instrumented:
            poisoned = {name for name, storage in self.program.storages.items() if storage.data is None}
            if not (self.policy.instruments_every_block or self.in_place.addresses):
                # Only a sample may run, and the marks then show which elements it wrote.
                poisoned |= {view.storage for view in self.program.outputs.values()}
            for name in poisoned:
                self.regions[name].mark(unwritten=True)

    def run(self) -> None:
        """Run the plan, and run it again if the policy has found a better choice of blocks."""
        self.policy.wants_rerun = False
        variables = {key: own.bytes.tobytes() for key, own in self.memory.named.items() if key not in self.regions}
        self._run_with_inputs_tracked(variables)
        can_rerun = self.policy.wants_rerun and all(map(self._is_restorable, self.regions))
        if can_rerun and not unwaived(self.report.hazards, self.program.waivers):
            self._undo_run(0, variables)
            self._run_with_inputs_tracked(variables)
        self.in_place.variables.update({key: v for key, v in self.memory.named.items() if key not in self.regions})
        if self.in_place.unwritten:
            regions = self.regions.items()
            self.in_place.unwritten.update({name: own.unwritten for name, own in regions if own.unwritten is not None})

    def _run_with_inputs_tracked(self, variables: Mapping[Hashable, bytes]) -> None:
        """Run the plan, and run it again if it wrote to an input, since only then is that input tracked for races.

        Comparing the inputs afterwards is not enough, because the plan may have put their values back.
        """
        self.has_written_an_input = False
        super().run()
        if self.has_written_an_input:
            self._undo_run(self.trial, variables)
            super().run()

    def _undo_run(self, trial: int, variables: Mapping[Hashable, bytes]) -> None:
        """Restore the inputs and the `__device__` variables. `variables` has those that existed before the run."""
        self.reset(trial, inputs=True)
        for key, contents in {**self.memory.initial_values, **variables}.items():
            self.memory.named[key].bytes[:] = np.frombuffer(contents, np.uint8)

    def further_trials(self) -> Sequence[str]:
        """Return only the trials that could give other results than the first did."""
        return self._trials_that_may_differ() if self.policy.instruments_every_block else []

    @property
    def has_had_every_trial(self) -> bool:
        """Whether every block was checked, and neither their order nor poison nor an earlier run can matter."""
        is_fully_checked = self.in_place.instrumented and self.report.blocks.share == 1 and not self.report.warnings
        has_narrow_output = any(dtype_from_name(view.dtype).itemsize <= 2 for view in self.program.outputs.values())
        may_differ = self.reruns != Rerun.NONE or self._trials_that_may_differ() or has_narrow_output
        return is_fully_checked and not (may_differ or self.program.may_keep_state)

    def _trials_that_may_differ(self) -> list[str]:
        phrases = [f"with other poison and threads {order.name}" for order in OTHER_ORDERS]
        if Rerun.OTHER_ORDERS in self.reruns:
            return phrases
        # Poison of one or two bytes may well equal the right answer, so an unwritten element could pass.
        narrow = [view.storage for view in self.program.outputs.values() if dtype_from_name(view.dtype).itemsize <= 2]
        needs_other_poison = (
            Rerun.OTHER_POISON in self.reruns
            or any(np.any(self.regions[name].unwritten) for name in narrow)
            or any(storage.role == "kept" for storage in self.program.storages.values())
            or any(not hazard.harmless for hazard in self.report.hazards)  # These were waived.
        )
        return phrases[:2] if needs_other_poison else []

    def computed_elements(self, view: View) -> np.ndarray | None:
        if view.storage in self.report.partly_written and 0 not in view.shape:
            return self.written_elements(view)
        return None

    def written_elements(self, view: View) -> np.ndarray:
        """Return a mask of the elements of an output that instrumented blocks have written."""
        return np.ndarray(view.shape, np.uint8, self.regions[view.storage].unwritten, view.offset, view.strides) == 0

    def prediction(self, warm_l2: bool) -> Prediction | None:
        return self.policy.prediction(self.report, warm_l2)

    def trace_byte_uses(self) -> dict[str, np.ndarray]:
        """Run the plan, and return for each byte of each storage the flags that say how the plan used it."""
        self.policy = EveryBlock(Observers.BYTE_USES)
        self.restore_inputs()  # This fills in their pointers.
        uses = {name: np.zeros(region.bytes.size, np.uint8) for name, region in self.regions.items()}
        for name, flags in uses.items():
            self.regions[name].uses = flags
        self.run()
        return uses

    def write(self, storage: Storage, contents: np.ndarray) -> None:
        assign(self.regions[storage.name].bytes, contents)

    def read(self, name: str, offset: int = 0, size: int | None = None) -> np.ndarray:
        return self.regions[name].bytes[offset:][:size]

    def execute(self, op: Leaf) -> None:
        """Run one step, and add what was observed to the report."""
        _check_deadline(op.name)
        if isinstance(op, KernelOp):
            binary = self.program.binaries[op.code]
            with deadline_paused():
                kernel = translate(binary.ptx, binary.symbol)
            validate_launch(op, binary, kernel, self.gpu)
            self._record(self.policy.launch(self, op, kernel))
        elif isinstance(op, RoutineOp):
            self._run_routine(op)
        else:
            assert isinstance(op, FillOp | CopyOp)
            self._count(op.name, self._transfer(op))
            self.policy.record_transfer(self.report, op)

    def launch(self, op: KernelOp, kernel: Kernel, instrumentation: Instrumentation) -> Observation:
        """Run one launch in this trial's order of threads. Its symbols are copied in before, and out afterwards."""
        parameters = [parameter.bound(self.addresses) for parameter in op.parameters]
        variables = [
            (self.memory.variable(kernel, kernel.flat.globals[symbol.name]), symbol)
            for symbol in op.symbols
            if symbol.name in kernel.flat.globals
        ]
        for variable, symbol in variables:
            source = symbol.source
            _copy_with_marks(variable, 0, self.regions[source.storage], source.offset, source.nbytes)
        grid = Grid(op.grid, op.block_shape, op.shared_bytes, self.gpu, self.program.binaries[op.code].stats.registers)
        order = OTHER_ORDERS[0] if self.in_place.reorders_threads else _ORDER_BY_TRIAL[self.trial]
        if self.in_place.reorders_threads and not kernel.spins:
            instrumentation = replace(instrumentation, schedule=functools.partial(shuffled_blocks, math.prod(op.grid)))
        if Rerun.LANES_APART in self.reruns and self.trial in _LANES_APART_BY_TRIAL:
            order = replace(order, lane_grouping=_LANES_APART_BY_TRIAL[self.trial])
        observed = launch_and_check_convergence(
            op.name, kernel, grid, parameters, self.memory, order, instrumentation, lambda: _check_deadline(op.name)
        )
        for variable, symbol in variables:
            if target := symbol.copy_back:
                _copy_with_marks(self.regions[target.storage], target.offset, variable, 0, target.nbytes)
        return observed

    def _transfer(self, op: FillOp | CopyOp) -> Counts:
        """Carry out a fill or a copy, and return its counts.

        On a GPU the driver's own kernels do this work, so it is counted as perfectly coalesced accesses.
        """
        target = self.read(op.storage, op.offset, op.nbytes)
        counts = Counts(
            launches=1,
            store_requests=_segments_touched(op.offset, op.nbytes, _REQUEST_BYTES),
            store_sectors=_segments_touched(op.offset, op.nbytes, _SECTOR_BYTES),
        )
        if isinstance(op, FillOp):
            target.view(f"V{len(op.pattern)}")[:] = np.void(op.pattern)
        else:
            target[:] = self.read(op.source, op.source_offset, op.nbytes)
            counts.load_requests = _segments_touched(op.source_offset, op.nbytes, _REQUEST_BYTES)
            counts.load_sectors = _segments_touched(op.source_offset, op.nbytes, _SECTOR_BYTES)
            unwritten = self.regions[op.source].unwritten
            if unwritten is not None and unwritten[op.source_offset :][: op.nbytes].any():
                self.reruns |= Rerun.OTHER_POISON
        self.regions[op.storage].mark(False, op.offset, op.nbytes)
        return counts

    def _run_routine(self, op: RoutineOp) -> None:
        """Run a native routine on the host, and add its estimated cost and its use of memory to the report."""
        arguments = [self.result(each) if isinstance(each, View) else each for each in op.args]
        op.function(*arguments)
        effects = op.effects(*arguments)
        used = regions_used(effects.uses, self.regions)
        estimate = routine_report(op.name, effects, ((region.name, use) for region, use in used))
        self._count(op.name, estimate.counts[op.name])
        self.report.hazards += [hazard for hazard in estimate.hazards if hazard not in self.report.hazards]
        self.policy.record_routine(self.report, estimate.workloads)
        for region in update_marks(used):
            self.reruns |= Rerun.OTHER_POISON
            hint = f"The routine '{op.name}' reads bytes of {region.label} that nothing has written."
            self.report.hints = self.report.hints or [hint]
        self._note_writes([region for region, use in used if use.is_write])
        self.has_varying_routine |= effects.is_order_dependent

    def _note_writes(self, written: Iterable[Region]) -> None:
        """Track the regions that a step has written for races, if they were taken for inputs."""
        for region in written:
            self.has_written_an_input |= not region.may_race
            region.may_race = True

    def _count(self, step: str, counts: Counts) -> None:
        if self.trial == 0:
            self.report.counts[step] = self.report.counts.get(step, Counts()) + counts

    def _record(self, observed: Observation) -> None:
        """Add what was observed in one launch to the report. Raise if the launch faulted."""
        report = self.report
        summary = summarize(observed, self.in_place.sorted_later)
        self.reruns |= summary.reruns
        known = {hazard.identity: hazard for hazard in report.hazards}
        for hazard in summary.hazards:
            known.setdefault(hazard.identity, hazard)
        report.hazards = list(known.values())
        report.written = (report.written or set()) | {region.name for region in observed.written}
        report.warnings = list(dict.fromkeys(report.warnings + summary.warnings))
        try:
            raise_fault(observed)
        except Fault as fault:  # An earlier hazard may be its cause.
            hazards = describe_hazards(unwaived(report.hazards, self.program.waivers))
            fault.args = (" ".join(filter(None, [str(fault), hazards, *report.hints])),)
            raise
        if self.trial == 0:
            report.printed = (report.printed + printf_output(observed))[:_MAX_PRINTED_LINES]
        if not self.in_place.instrumented:
            return
        self._note_writes(observed.written)
        if self.trial == 0:
            self._count(observed.name, total_counts(observed))
            for line, counts in counts_by_line(observed).items():
                report.lines[line] = report.lines.get(line, LineCounts()) + counts
            if not report.partly_written:  # Otherwise poison is left where blocks did not run.
                report.hints = report.hints or (summary.poison_reads + summary.clock_reads)[:1]
        self._record_atomics(observed, summary.order_dependences)

    def _record_atomics(self, observed: Observation, atomics: list[str]) -> None:
        """Note a launch's order-dependent atomics, and in later trials whether their order changed what it wrote."""
        position = len(self.trace)
        if self.trial == 0 and atomics:
            # A launch in an application's memory has no later trials.
            self.launches_with_atomics[position] = atomics, 0 if self.in_place.addresses else _checksum(observed)
            self.report.order_dependent_atomics += atomics
        elif position in self.launches_with_atomics and self.launches_with_atomics[position][1] != _checksum(observed):
            self.report.varying_atomics += self.launches_with_atomics.pop(position)[0]


def _segments_touched(offset: int, size: int, segment_bytes: int) -> int:
    """Return how many aligned segments a range of bytes overlaps."""
    return (offset + size - 1) // segment_bytes - offset // segment_bytes + 1 if size else 0


def _copy_with_marks(target: Region, target_offset: int, source: Region, source_offset: int, size: int) -> None:
    """Copy bytes between regions. Bytes that are marked as unwritten stay marked."""
    target_span = slice(target_offset, target_offset + size)
    source_span = slice(source_offset, source_offset + size)
    target.bytes[target_span] = source.bytes[source_span]
    target.mark(unwritten=source.unwritten is not None, offset=target_offset, size=size)
    if source.unwritten is not None and target.unwritten is not None:
        target.unwritten[target_span] = source.unwritten[source_span]


def _checksum(observed: Observation) -> int:
    """Return a checksum of the regions that a launch wrote to. Poison differs between trials, so it is left out."""
    total = 0
    for region in observed.written:
        marks = region.unwritten
        defined = region.bytes if marks is None or not marks.any() else region.bytes[marks == 0]
        total = zlib.crc32(defined.data, total)
    return total


def _check_deadline(kernel_name: str) -> None:
    if deadline_passed():
        raise Timeout(
            f"Timed out in kernel '{kernel_name}'. It has an endless loop, or the size is too large to simulate. "
            "Choose a smaller size, or raise --timeout."
        )
