"""Runs one replacement in place of a launch or of a chain of launches, and verifies it.

The original runs first, and what it writes is the expected output. The replacement then starts from the same memory,
and the program continues with the replacement's results.

That gives one trial for each launch. The widest launches also get every trial that `run` would make, on a copy.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lab.build.lower import build
from lab.capture.allocations import Allocation
from lab.capture.footprints import ReplacedWork, plan_footprint
from lab.capture.launch import DeviceState, LaunchResult, trace_byte_uses, verify_in_place
from lab.capture.snapshots import (
    ArgumentMemory,
    record_byte_uses,
    record_changes,
    unsupported_access,
    unsupported_argument,
)
from lab.capture.swap.problem import checked_problem, joined_launch, swap_inputs, unchecked_problem
from lab.capture.swap.record import SwapRecord
from lab.capture.swap.verified import PassedLaunch, VerifiedLaunches
from lab.capture.task import Replacement
from lab.checking.verification import Verification
from lab.checking.verify import verify
from lab.devices import open_device
from lab.devices.base import Device, InPlace
from lab.devices.check_budget import CheckBudget, Coverage
from lab.errors import CaseError, Failure, Fault, Unsupported, UsageError, as_case_error
from lab.formats.launches import Snapshot
from lab.model.family import Family, Variant, variants_of
from lab.model.plan import make_plan
from lab.model.problem import Problem
from lab.model.program import Program
from lab.ptx.memory import WRITTEN
from lab.runner import catalog
from lab.warp_adapter.kernel_launch import KernelLaunch

# A program may use a few physics models, each with its own constant arrays.
# If a replacement prepares more different data than this on the host, that is taken to be changing state.
_MAX_PREPARED_DATA = 8


class Swap:
    """One replacement in a running program.

    Once it has been wrong or has failed, the original takes over, so that the program ends as it would have.
    It may also decline a single launch by raising `Unsupported`, which leaves that launch to the original.
    """

    def __init__(self, replacement: Replacement) -> None:
        self.replacement = replacement
        self.record = SwapRecord(replacement)
        self.verified = VerifiedLaunches()
        # Hashes of the data that was read or prepared on the host, by the arrays and the sizes that it depends on.
        self.host_data: dict[object, tuple[str, ...]] = {}
        self.prepared_data: set[tuple[str, ...]] = set()
        self.variables: dict[Any, Any] = {}  # Its `__device__` variables, which outlive a launch.
        # For each set of compiled kernels, the size of the widest launch that has had every trial.
        self.verified_threads: dict[tuple[str, ...], int] = {}

    @functools.cached_property
    def family(self) -> Family:
        return catalog.family_in(self.replacement.origin, self.replacement.family)

    @property
    def variant(self) -> Variant:
        return variants_of(self.family)[self.replacement.variant]

    @property
    def is_active(self) -> bool:
        return not self.record.stop_reason

    def accepts_arguments(self, state: DeviceState, launch: KernelLaunch) -> bool:
        """Return whether a snapshot would hold all the memory that a launch uses.

        If it would not, a member of a set declines the launch, and a replacement that the user has named fails.
        """
        reason = unsupported_argument(state.device, launch, state.allocations)
        if reason and self.replacement.set_name:
            self.record.declined[f"'{launch.kernel.name}' cannot be swapped: {reason}."] += 1
            self.verified.leave_alone(launch)
        elif reason:
            self._stop(f"Kernel '{launch.kernel.name}' cannot be swapped: {reason}.", Failure.ERROR)
        return not reason

    def run(
        self, state: DeviceState, launches: Sequence[KernelLaunch], number: int, is_profiled: bool
    ) -> LaunchResult | None:
        """Run the launches and then the replacement. `number` counts the program's launches from 1.

        If the replacement declines, return None, with the memory as it was.
        """
        name = self.replacement.timed_name(launches[-1].kernel.name)
        whole = joined_launch(launches) if self.replacement.is_chain else launches[0]
        memory = ArgumentMemory(state.device, state.allocations, whole)
        snapshot = memory.snapshot(state.device, number)
        before = dict(snapshot.before)  # Parts of the snapshot's arrays are about to be poisoned.
        unwritten = unwritten_marks(state, memory)
        if self._declines(state.device, swap_inputs(launches, whole.kernel.fields, snapshot)):
            self.verified.leave_alone(launches[0])
            return None

        uses, indirect = _trace_byte_uses(state, launches, memory)
        expected = memory.read(state.device)
        record_changes(snapshot, expected)
        expected = before | snapshot.after  # This frees the second copy of the inputs.
        record_byte_uses(snapshot, uses)
        is_traced = bool(uses)
        del uses
        if reason := unsupported_access(state.device, state.allocations, memory, snapshot, indirect):
            self._stop(f"Kernel '{name}' cannot be swapped: {reason}.", Failure.ERROR)
            return LaunchResult(untimed_reason="it cannot be swapped", indirect=indirect)

        failure = None
        try:
            with as_case_error():
                result = self._run_replacement(state, launches, memory, snapshot, unwritten, is_profiled, is_traced)
        except UsageError as error:
            reason = str(error)
            failure = Failure.ERROR
        except CaseError as error:
            if error.status == "skipped":
                self.record.declined[error.reason] += 1
                self.verified.leave_alone(launches[0])
                memory.write(state.device, before)
                return None
            reason = error.reason
            failure = error.failure
        else:
            reason = result.verification.mismatch
            if not reason:
                # It passed, so its hazards are all waived or harmless. The report lists those that `--waive` accepts.
                hazards = result.report.hazards
                hazards[:] = [hazard for hazard in hazards if any(each.covers(hazard) for each in state.waivers)]
                memory.restore_pointers(state.device)
                result.indirect = indirect
                return result
        self._stop_at(number, name, reason, failure)
        memory.write(state.device, expected)
        return LaunchResult(untimed_reason="its replacement is wrong or has failed")

    def _stop(self, reason: str, failure: Failure | None) -> None:
        self.record.stop_reason = reason
        self.record.failure = failure

    def _stop_at(self, number: int, name: str, reason: str, failure: Failure | None = None) -> None:
        """Stop at a launch of the kernel or the chain `name`, unless an earlier launch has given a reason."""
        member = f" '{self.replacement.variant}'" if self.replacement.set_name else ""
        if self.is_active:
            self._stop(f"At launch {number},{member} in place of '{name}': {reason}", failure)

    def _declines(self, device: Device, inputs: dict[str, Any]) -> bool:
        """Return whether the variant declines these inputs, and count that.

        It is asked before the family's allowances are computed, since those need not suit a launch that it declines.
        Any other error comes again when the replacement is built, and is reported there.
        """
        try:
            with as_case_error():
                make_plan(self.variant, unchecked_problem(self.family, inputs), device.platform, None)
        except CaseError as error:
            if error.status == "skipped":
                self.record.declined[error.reason] += 1
                return True
        except UsageError:
            pass
        return False

    def _run_replacement(
        self,
        state: DeviceState,
        launches: Sequence[KernelLaunch],
        memory: ArgumentMemory,
        snapshot: Snapshot,
        unwritten: dict[str, np.ndarray],
        is_profiled: bool,
        is_traced: bool,
    ) -> LaunchResult:
        """Build the replacement, verify it in the program's memory, and count it if it passes."""
        is_idle = not snapshot.after
        if is_idle:  # The replacement must change nothing either. A problem needs an output, so use the smallest array.
            smallest = min(
                (name for name in snapshot.before if name not in memory.pointers), key=memory.sizes.__getitem__
            )
            snapshot.after = {smallest: snapshot.before[smallest]}
        problem = checked_problem(self.family, swap_inputs(launches, memory.launch.kernel.fields, snapshot), is_traced)
        program = build(self.variant, problem, state.device.platform)
        _validate_drop_in(program)
        self._validate_host_work(state, launches, program, problem, memory)

        addresses = {name: address for name, address in memory.addresses.items() if name in program.storages}
        with_waivers = replace(program, waivers=[*program.waivers, *state.waivers])
        variables_before = {key: replace(own, bytes=own.bytes.copy()) for key, own in self.variables.items()}
        loaded = state.device.load(with_waivers, InPlace(addresses, is_profiled, self.variables, unwritten))
        loaded.check_budget = CheckBudget(lambda kernel: Coverage.ALL)
        result = verify_in_place(state, loaded, addresses, problem)
        verification = result.verification
        code = tuple(program.binaries)
        threads = max(math.prod(launch.dim) for launch in launches)
        has_had_every_trial = loaded.has_had_every_trial
        del loaded  # Its scratch and the executor's records take as much memory as a copy will.
        if not verification.mismatch and not is_idle and threads > 2 * self.verified_threads.get(code, 0):
            self.verified_threads[code] = threads
            if not has_had_every_trial:
                verification.mismatch = _verify_copy(state.device, with_waivers, problem).mismatch
        if not verification.mismatch and is_idle and self.replacement.set_name and not self.record.launches:
            raise Unsupported("The original has written nothing so far, so the replacement is untested.")
        if not verification.mismatch:
            kernels = [launch.kernel.name for launch in launches]
            self.record.add_pass(program, verification, is_profiled, is_idle)
            name = self.replacement.timed_name(kernels[-1])
            self.record.add_kernels(name, kernels, program)
            platform = state.device.platform
            self.verified.add(
                PassedLaunch(launches, memory, self.variant, problem, program, platform, is_idle, is_profiled)
            )
            if is_profiled and platform.simulated:
                footprint = plan_footprint(program, addresses, variables_before, state.allocations, platform.gpu)
                reject = functools.partial(self._stop_at, snapshot.number, name)
                result.replaced = ReplacedWork(self.replacement.variant, name, len(launches), footprint, reject)
        return result

    def _validate_host_work(
        self,
        state: DeviceState,
        launches: Sequence[KernelLaunch],
        program: Program,
        problem: Problem,
        memory: ArgumentMemory,
    ) -> None:
        """Raise if data that the replacement prepares on the host differs between launches on the same arrays.

        That work is not timed, which is fair only if an application could do it once.
        New arrays may be state, and not another model's. So they are limited, and a set's member then declines.
        """
        tables = [each.key for name, each in program.storages.items() if each.data and name not in problem.inputs]
        if program.read_on_host:
            names = ", ".join(program.read_on_host)
            self.record.host_work = f"It reads {names} on the host, as constants, and that is not timed."
        elif tables:
            self.record.host_work = "Its tables are made on the host, and that is not timed."
        # An address alone does not tell an array, since a later allocation may have it too.
        addresses = (memory.addresses[name] for name in program.read_on_host)
        arrays = tuple((state.allocations.containing(address), address) for address in addresses)
        contents = tuple(program.read_on_host.values())
        prepared = (*tables, *contents)
        expected = {arrays: contents, (arrays, *(launch.dim for launch in launches)): prepared}
        has_changed = any(self.host_data.setdefault(key, hashes) != hashes for key, hashes in expected.items())
        is_past_limit = len(self.prepared_data | {prepared}) > _MAX_PREPARED_DATA
        if is_past_limit and self.replacement.set_name and not has_changed:
            raise Unsupported(f"It has made tables for {_MAX_PREPARED_DATA} other models or sizes, which is the limit.")
        if has_changed or is_past_limit:
            raise Fault(
                "Its tables, or the arrays that it reads by `host`, change from one launch to the next. "
                "Do that work in a step, which is timed."
            )
        self.prepared_data.add(prepared)


def unwritten_marks(state: DeviceState, memory: ArgumentMemory) -> dict[str, np.ndarray]:
    """Return a copy of the marks of each storage that has unwritten bytes. Only a simulated device keeps them."""
    if not state.device.platform.simulated:
        return {}
    marks = {name: state.unwritten.marks(memory.addresses[name], size) for name, size in memory.sizes.items()}
    return {name: own.copy() for name, own in marks.items() if own is not None and own.any()}


def _trace_byte_uses(
    state: DeviceState, launches: Sequence[KernelLaunch], memory: ArgumentMemory
) -> tuple[dict[str, np.ndarray], list[Allocation]]:
    """Do what `trace_byte_uses` does, for several launches. A byte that one has written is no input of the next."""
    uses: dict[str, np.ndarray] = {}
    indirect: list[Allocation] = []
    for launch in launches:
        own_uses, own_indirect = trace_byte_uses(state, launch, memory)
        indirect += own_indirect
        for name, flags in own_uses.items():
            if name not in uses:
                uses[name] = flags
            elif flags.any():
                np.bitwise_or(uses[name], flags, out=uses[name], where=(uses[name] & WRITTEN) == 0)
    return uses, indirect


def _verify_copy(device: Device, program: Program, problem: Problem) -> Verification:
    """Verify a program with all of its trials, in memory of its own. Without a GPU, every block is instrumented."""
    gpu = device.platform.gpu
    if device.platform.simulated:
        return verify(open_device("ptx", gpu).load(program), problem, simulated_gpu=gpu)
    return verify(device.load(program, InPlace({}, instrumented=False)), problem, simulated_gpu=gpu)


def _validate_drop_in(program: Program) -> None:
    """Raise unless a plan works on the kernel's own arrays, where the program's next kernel expects the outputs."""
    if program.calls_python:
        raise Fault("A Call step or a native routine cannot be swapped in. Use kernel launches, fills and copies.")
    if program.layout_changes:
        change = program.layout_changes[0]
        raise Fault(f"It does not take the kernel's own arrays ({change}). Convert them in a step, which is timed.")
