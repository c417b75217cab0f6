"""Runs each kernel, fill and copy of a captured program on the device, and passes the results to the recorder."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from kernel_lab_client.records import CallSite, Copy, CudaError, Fill, HostCall, Routine, Transfer, Use
from lab.capture import work_checks
from lab.capture.allocations import Allocation
from lab.capture.footprints import ReplacedWork
from lab.capture.launch import DeviceState, LaunchResult, run_launch, verify_in_place
from lab.capture.operations import CONDITION, Operation
from lab.capture.recorder import Recorder
from lab.capture.snapshots import ArgumentMemory, record_changes, unsupported_access, unsupported_argument
from lab.capture.swap.chains import HeldLaunch, SavedMemory
from lab.capture.swap.swap import Swap
from lab.devices.base import Device, InPlace
from lab.errors import Fault, Unsupported
from lab.formats.launches import SavedKernel
from lab.model.buffers import Storage
from lab.model.dtypes import dtype_from_name
from lab.model.program import CodeStats, CopyOp, FillOp, Program
from lab.warp_adapter.array_layout import attached_gradients
from lab.warp_adapter.kernel_launch import KernelLaunch

_UNKNOWN_ERROR = 999


class Session:
    """Runs work at once. Work in the profiled range is instrumented, and the rest only computes its results."""

    def __init__(self, device: Device, recorder: Recorder) -> None:
        self.device = device
        self.recorder = recorder
        self.swaps = recorder.swaps
        self.state = DeviceState(device, recorder.task.options.waivers, writes_through_pointers=True)
        self.allocations = self.state.allocations
        self.kernels: dict[str, SavedKernel] = {}
        self.reach_beyond_arguments: set[str] = set()  # The names of such kernels. They get no more snapshots.
        self.observer = recorder.task.observer
        self.observer.start(self.state)

    def register_kernel(self, kernel: SavedKernel) -> SavedKernel:
        """Return a kernel under its unique name. Kernels with the same location, code and block size are one."""
        name = self.recorder.unique_name(kernel.name, (kernel.location, kernel.binary.key, kernel.block))
        named = msgspec.structs.replace(kernel, name=name)
        # A module's kernel has its own symbols, though its code may equal that in another module.
        return self.kernels.setdefault(name, named) if kernel.is_warp else named

    def allocate(self, allocation: Allocation) -> None:
        if allocation.kind == "device":  # The host writes to the other kinds unseen.
            self.state.unwritten.allocate(allocation.address, allocation.size)

    def free(self, allocation: Allocation) -> None:
        self.swaps.end_chain()
        self.state.unwritten.free(allocation.address)

    def run(self, operation: Operation) -> ReplacedWork | None:
        """Run a kernel, a fill, a copy, a transfer or a routine. If a replacement ran instead, return what it did."""
        site = operation.site
        if not isinstance(operation.work, KernelLaunch) or operation.work.is_internal:
            self.swaps.end_chain()
        match operation.work:
            case KernelLaunch(is_internal=True) as launch:
                self._run_internal(launch)
            case HostCall(run):
                run()
            case KernelLaunch() as launch:
                result = self._launch(launch, operation)
                for allocation in result.indirect:
                    operation.buffers.setdefault(allocation, allocation.name)
                return result.replaced
            case Fill(address, size, pattern, is_internal):
                fill = FillOp(operation.name, "to", 0, size, pattern)
                self._run_fill_or_copy(fill, {"to": address}, site, is_internal)
                self.state.unwritten.write(address, size)
                self.observer.wrote(address, size)
            case Copy(to, source, size) as copy:
                op = CopyOp(operation.name, "to", 0, size, "from", 0)
                self._run_fill_or_copy(op, {"to": to, "from": source}, site)
                for hazard in (
                    work_checks.copy_hazards(copy, operation.name, site) if self.recorder.is_profiling else ()
                ):
                    self.recorder.aggregate.add_hazard(hazard, "")
                self.state.unwritten.copy(to, source, size)
                self.observer.wrote(to, size, source)
            case Transfer(to, source, size, to_host, run):
                if not operation.host_freed_at:  # Otherwise it could crash the program. It is reported as a hazard.
                    _raise_if_failed(run())
                self.state.unwritten.write(to, size)
                self.recorder.record_transfer(source if to_host else to, size, to_host)
                if to_host and self.recorder.task.options.swaps:
                    self._record_readback(source, size, site)
            case Routine() as routine:
                self._run_routine(routine, operation)
        return None

    def _record_readback(self, address: int, size: int, site: CallSite) -> None:
        """Keep what the host reads of a module's kernel's results. Warp's hook knows the types of its own arrays."""
        allocation = self.allocations.containing(address)
        if allocation and allocation.dtype:
            dtype = dtype_from_name(allocation.dtype)
            self.recorder.readback.add(
                site.location, self.device.read(address, size - size % dtype.itemsize).view(dtype)
            )

    def _run_routine(self, routine: Routine, operation: Operation) -> None:
        """Have the program run a routine, check the memory that it has used, and record its estimated cost."""
        if error := routine.run():  # Warp only prints the errors of most routines, and the program goes on.
            location = operation.site.location
            self._record_failure(routine.name, location, None, f"'{routine.name}' at {location} failed: {error}")
            raise CudaError(_UNKNOWN_ERROR, error)
        effects = routine.effects() if routine.effects and self.device.platform.simulated else None
        uses = effects.uses if effects and effects.uses else routine.uses
        operation.set_uses(uses, self.allocations)
        self._check_inputs(routine.name, [use for use in uses if use.flow == "used"], operation.site)
        self.state.unwritten.run_routine(uses)
        for allocation, use in operation.uses:
            if use.flow == "scratch":
                allocation.scratch_of = f"'{routine.name}' at {operation.site.location}"
        self.observer.ran_routine(uses)
        if effects is None:
            self.recorder.record_untimed(routine.name, routine.untimed_reason, operation.site)
        else:
            self.recorder.record_routine(operation, effects)

    def _check_inputs(self, name: str, uses: Sequence[Use], site: CallSite) -> None:
        """Check the memory whose values a routine or a graph's condition uses."""
        if not (self.recorder.is_profiling and self.device.platform.simulated):  # A real GPU's writes are not seen.
            return
        for hazard in work_checks.input_hazards(self.state, name, uses, site):
            self.recorder.aggregate.add_hazard(hazard, site.location)

    def _record_failure(self, name: str, location: str, stats: CodeStats | None, reason: str) -> None:
        """Count a launch or a routine that has not run to its end."""
        entry = self.recorder.aggregate.count(name, location, stats)
        entry.status = "failed"
        entry.untimed_launches += 1
        entry.reason = reason

    def _launch(self, launch: KernelLaunch, operation: Operation) -> LaunchResult:
        """Run a kernel or its replacement, and record it. One that may begin a chain is recorded later."""
        is_profiled = self.recorder.count_launch()
        swap = self.swaps.for_launch(launch, is_profiled)
        if swap and not swap.accepts_arguments(self.state, launch):
            self.swaps.end_chain()
            swap = None
        if swap and swap.replacement.ends_with(launch.kernel.name):
            with self._raising_faults(launch):
                replaced = self._replace(swap, launch, operation, is_profiled)
            if replaced:
                return replaced
            swap = None

        before = SavedMemory(self.state, launch) if swap else None
        with self._raising_faults(launch):
            result = self.observer.launch(launch, functools.partial(self._run, launch, is_profiled))
        if is_profiled:
            result.report.hazards += work_checks.record_hazards(self.state, launch)
        record = functools.partial(self._record, launch.kernel, launch, operation, result, is_profiled)
        if swap and before:
            self.swaps.held.append(HeldLaunch(launch, swap, is_profiled, before, record))
        else:
            record()
        return result

    def _replace(
        self, swap: Swap, launch: KernelLaunch, operation: Operation, is_profiled: bool
    ) -> LaunchResult | None:
        """Run a replacement for the held launches and this one, and record it. Return None if it declines."""
        # To run the held launches again would repeat what they print, and what they write outside their arguments.
        after_held = [SavedMemory(self.state, each.launch) for each in self.swaps.held]
        held = self.swaps.undo_held()
        result = swap.run(self.state, [*held, launch], self.recorder.launches, is_profiled)
        if result is None:
            for memory in after_held:
                memory.restore()
            self.swaps.end_chain()
            return None
        self.swaps.drop_held()
        first = (held or [launch])[0]
        kernel = msgspec.structs.replace(first.kernel, name=swap.replacement.timed_name(launch.kernel.name))
        self._record(kernel, first, operation, result, is_profiled)
        return result

    @contextlib.contextmanager
    def _raising_faults(self, launch: KernelLaunch) -> Iterator[None]:
        """Record a kernel's fault, and then raise it in the program as it would be on a GPU."""
        kernel = launch.kernel
        try:
            yield
        except (Fault, Unsupported) as fault:
            self.swaps.end_chain()
            logging.getLogger(__name__).debug("A launch faulted.", exc_info=True)
            reason = work_checks.describe_fault(fault, launch, self.allocations)
            self._record_failure(kernel.name, kernel.location, kernel.binary.stats, reason)
            raise RuntimeError(f"Launch {self.recorder.launches}: {reason}") from None

    def _record(
        self, kernel: SavedKernel, launch: KernelLaunch, operation: Operation, result: LaunchResult, is_profiled: bool
    ) -> None:
        """Add a profiled launch to the results, under the name of `kernel`."""
        if is_profiled:
            work_checks.note_scratch_space(result.report.hazards, operation)
            self.recorder.aggregate.threads[kernel.name] += math.prod(launch.dim)
            self.recorder.aggregate.block_threads[kernel.name] = kernel.block
            self.recorder.add(kernel.name, operation.site, result, kernel.location, kernel.binary.stats)

    def _run_internal(self, launch: KernelLaunch) -> None:
        """Run a kernel that a library launches for its own ends. Unless it is a trial, it only computes its results."""
        try:
            result = run_launch(self.state, launch, instrumented=launch.is_trial)
        except (Fault, Unsupported) as fault:
            raise RuntimeError(str(fault)) from None
        if launch.is_trial:
            self.recorder.time_trial(launch.kernel.name, result)
        self.observer.wrote_anywhere()

    def _run(self, launch: KernelLaunch, is_profiled: bool) -> LaunchResult:
        """Run a launch, with a snapshot if one is wanted."""
        name = launch.kernel.name
        snapshots = self.recorder.snapshots
        if is_profiled and snapshots.max_bytes and name not in self.reach_beyond_arguments:
            if reason := unsupported_argument(self.device, launch, self.allocations):
                snapshots.refusals[name] = reason
            else:
                memory = ArgumentMemory(self.device, self.allocations, launch)
                if snapshots.wants(name, math.prod(launch.dim), sum(memory.sizes.values())):
                    return self._run_with_snapshot(launch, memory)
        return run_launch(self.state, launch, is_profiled)

    def _run_with_snapshot(self, launch: KernelLaunch, memory: ArgumentMemory) -> LaunchResult:
        """Run a profiled launch, and offer its arrays from before and after to the snapshot policy."""
        snapshot = memory.snapshot(self.device, self.recorder.launches)
        result = run_launch(self.state, launch, instrumented=True)
        record_changes(snapshot, memory.read(self.device))
        if reason := unsupported_access(self.device, self.allocations, memory, snapshot, result.indirect):
            self.recorder.snapshots.refusals[launch.kernel.name] = reason
            self.reach_beyond_arguments.add(launch.kernel.name)
        elif not result.untimed_reason:
            costs = dict(self.recorder.aggregate.costs)
            name = launch.kernel.name
            costs[name] = costs.get(name) or math.inf  # A kernel whose cost is not known yet is evicted last.
            cleared = tuple(gradient.path for gradient in attached_gradients(launch) if gradient.is_cleared)
            self.recorder.snapshots.add(_with_cleared_gradients(launch.kernel, cleared), snapshot, costs)
        return result

    def _run_fill_or_copy(
        self, op: FillOp | CopyOp, addresses: dict[str, int], site: CallSite, is_internal: bool = False
    ) -> None:
        is_profiled = self.recorder.is_profiling and not is_internal
        storages = {name: Storage(name, (op.nbytes,), np.dtype(np.uint8), "inout") for name in addresses}
        loaded = self.device.load(Program([op], storages), InPlace(addresses, is_profiled))
        result = verify_in_place(self.state, loaded, addresses)
        if is_profiled:
            self.recorder.add(op.name, site, result)

    def evaluate_condition(self, address: int, site: CallSite) -> bool:
        """Return whether the 32-bit integer at a device address is not zero, for a graph's conditional node."""
        self.swaps.end_chain()
        self.recorder.record_condition(site)
        self._check_inputs(CONDITION, [Use(address, False, 4)], site)
        self.observer.branched(address)
        return bool(self.device.read(address, 4).any())


def _raise_if_failed(error: str) -> None:
    if error:
        raise CudaError(_UNKNOWN_ERROR, error)


@functools.cache  # The snapshot policy tells kernels apart by identity, so equal arguments must give the same object.
def _with_cleared_gradients(kernel: SavedKernel, paths: tuple[str, ...]) -> SavedKernel:
    """Return a kernel that is marked with the arrays whose gradients it clears. Only a backward pass has any."""
    return msgspec.structs.replace(kernel, consumes=list(paths))
