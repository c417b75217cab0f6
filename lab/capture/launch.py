"""Runs one launch of a captured program on a device, in the program's own memory.

A launch becomes a `Program` of one step, so it is loaded and verified like any variant's plan.
If the PTX executor cannot run a kernel, the kernel's host build computes the results instead.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lab.capture.allocations import Allocation, Allocations
from lab.capture.copy_buffer import CopyBuffer
from lab.capture.footprints import ReplacedWork
from lab.capture.launch_memory import LaunchMemory
from lab.capture.linked_memory import LinkedMemory
from lab.capture.snapshots import ArgumentMemory
from lab.checking.verification import Verification
from lab.checking.verify import verify
from lab.devices.base import Device, InPlace, LoadedProgram, host_bytes
from lab.devices.check_budget import CheckBudget
from lab.devices.run_report import RunReport
from lab.devices.unwritten import UnwrittenMemory
from lab.errors import Unsupported
from lab.model.buffers import Data
from lab.model.hazards import Waiver
from lab.model.problem import Problem
from lab.model.program import Parameter, Program
from lab.ptx.translate import translate
from lab.warp_adapter.array_layout import record_pointers
from lab.warp_adapter.kernel_launch import KernelLaunch

# A library may keep all its state in one large allocation. A launch that reaches such a one is never run twice.
_MAX_SAVED_BYTES = 16 << 20


@dataclass
class DeviceState:
    """A device, and what has to last on it from one launch of the program to the next."""

    device: Device
    waivers: Sequence[Waiver] = ()  # They hold for every launch.
    allocations: Allocations = field(default_factory=Allocations)
    unwritten: UnwrittenMemory = field(default_factory=UnwrittenMemory)
    check_budget: CheckBudget = field(default_factory=CheckBudget)
    saved_contents: CopyBuffer = field(default_factory=CopyBuffer)
    # The `__device__` variables of each kernel that the PTX executor has run to its end, by the kernel's name.
    variables: dict[str, dict[Any, Any]] = field(default_factory=dict)
    host_fallbacks: dict[str, str] = field(default_factory=dict)  # Why the executor cannot run a kernel, by its name.
    # Otherwise a launch gets copies of the allocations that no argument points into, as one that is undone needs.
    writes_through_pointers: bool = False
    reorders_threads: bool = False  # See `InPlace`.


@dataclass
class LaunchResult:
    """What was found out about one launch, fill or copy."""

    report: RunReport = field(default_factory=RunReport)  # What the device observed, including the cost.
    verification: Verification = field(default_factory=Verification)
    untimed_reason: str = ""  # Why the cost is unknown, if it is.
    written: set[int] | None = None  # The addresses of the allocations that it wrote, if the device can tell.
    indirect: Sequence[Allocation] = ()  # Those that it accessed although no argument points into them, likewise.
    replaced: ReplacedWork | None = None  # Set if a replacement ran, and can be checked against other streams.


def run_launch(state: DeviceState, launch: KernelLaunch, instrumented: bool) -> LaunchResult:
    """Run a launch. Unless it is `instrumented`, it only computes its results, which is faster."""
    if not state.device.platform.simulated:  # A real GPU takes the program's pointers as they are.
        binary = launch.kernel.binary
        program = Program([launch.op([Parameter(data) for data in launch.arguments])], {}, {binary.key: binary})
        return verify_in_place(state, state.device.load(program, InPlace({}, instrumented)), {})

    name = launch.kernel.name
    if launch.unsupported_feature:
        state.host_fallbacks[name] = f"it uses {launch.unsupported_feature}"
    if name not in state.host_fallbacks and (result := _try_on_executor(state, launch, instrumented)):
        return result
    assert launch.run_on_host
    launch.run_on_host()
    _mark_host_writes(state, launch)
    reason = f"{state.host_fallbacks[name]}, so it ran on the host"
    return LaunchResult(
        RunReport(warnings=["A kernel that runs on the host cannot be checked."]), untimed_reason=reason
    )


def _mark_host_writes(state: DeviceState, launch: KernelLaunch) -> None:
    """Mark as written all that a kernel could reach, since nothing observes the writes of its host build."""
    memory, _ = _memory_of(state, launch, save_contents=False)
    for address in memory.addresses.values():
        state.unwritten.write_allocation(address)


def verify_in_place(
    state: DeviceState, loaded: LoadedProgram, addresses: Mapping[str, int], problem: Problem | None = None
) -> LaunchResult:
    """Run and verify a program whose storages lie at `addresses`, and return what the device observed."""
    verification = verify(loaded, problem, once=True)
    report = loaded.report
    print(*report.printed, sep="", end="", flush=bool(report.printed))
    for workload in report.workloads:
        for access in workload.accesses:
            # A storage's name holds for one launch only, so the model of L2 is given the allocation's address.
            if (address := addresses.get(access.buffer)) is not None:
                allocation = state.allocations.containing(address)
                access.buffer = str(allocation.address if allocation else address)
    written = None if report.written is None else {addresses[name] for name in report.written if name in addresses}
    return LaunchResult(report, verification, written=written)


def trace_byte_uses(
    state: DeviceState, launch: KernelLaunch, memory: ArgumentMemory
) -> tuple[dict[str, np.ndarray], list[Allocation]]:
    """Run a launch, and return flags that say how it used each byte of its arrays. A real GPU gives no flags.

    Also return the allocations that it accessed although no argument points into them.
    """
    reached, unwritten = _memory_of(state, launch, save_contents=False)
    addresses = reached.addresses
    in_place = InPlace(addresses, instrumented=False, unwritten=unwritten, address_space=reached.address_space)
    by_allocation = state.device.trace_byte_uses(reached.program, in_place) or {}
    _keep_marks(state, in_place)
    uses = {}
    for name, size in memory.sizes.items():
        for allocation_name, flags in by_allocation.items():
            offset = memory.addresses[name] - addresses[allocation_name]
            if 0 <= offset < flags.size:
                uses[name] = flags[offset : offset + size]
    return uses, reached.indirect


def _try_on_executor(state: DeviceState, launch: KernelLaunch, instrumented: bool) -> LaunchResult | None:
    """Run a launch on the PTX executor. If it turns out to need the host, undo its writes and return None."""
    name = launch.kernel.name
    binary = launch.kernel.binary
    # Undoing needs a copy of the memory. That is saved only if the executor may give up or run the launch again.
    can_undo = instrumented or name not in state.variables or bool(translate(binary.ptx, binary.symbol).unsupported)
    memory, unwritten = _memory_of(state, launch, save_contents=can_undo)
    variables = state.variables.get(name, {})
    records = record_pointers(launch)
    in_place = InPlace(
        memory.addresses, instrumented, variables, unwritten, state.reorders_threads, memory.address_space, records
    )
    loaded = state.device.load(memory.program, in_place)
    loaded.check_budget = state.check_budget
    try:
        result = verify_in_place(state, loaded, memory.addresses)
    except Unsupported as error:
        if not (can_undo and launch.run_on_host):
            raise
        state.host_fallbacks[name] = str(error).partition(". ")[0].removesuffix(".")  # Its first sentence.
        loaded.restore_inputs()
        return None
    _keep_marks(state, in_place)
    result.indirect = memory.indirect
    state.variables[name] = variables
    return result


def _memory_of(
    state: DeviceState, launch: KernelLaunch, save_contents: bool
) -> tuple[LaunchMemory, dict[str, np.ndarray]]:
    """Return the storages of a launch, and the marks of those with unwritten bytes. Both grow as the launch runs."""
    unwritten: dict[str, np.ndarray] = {}
    copies = []
    state.saved_contents.clear()
    # Whoever undoes a launch restores its linked arrays as it does its arguments, so those need no copies.
    linked = [] if state.writes_through_pointers else LinkedMemory(state.device, state.allocations, launch).program_data
    restored = {state.allocations.containing(array.address) for array in linked}

    def place(name: str, allocation: Allocation, is_argument: bool) -> tuple[int, Data | None]:
        address, size = allocation.address, allocation.size
        if not (is_argument or state.writes_through_pointers or allocation in restored):
            copies.append(state.device.read(address, size))
            return copies[-1].ctypes.data, None
        if (marks := state.unwritten.marks(address, size)) is not None:
            unwritten[name] = marks
        is_saved = save_contents and (size <= _MAX_SAVED_BYTES or (is_argument and launch.kernel.is_warp))
        return address, Data(state.saved_contents.copy(host_bytes(address, size))) if is_saved else None

    memory = LaunchMemory(launch, state.allocations.containing, state.allocations, place)
    memory.program.waivers = list(state.waivers)
    return memory, unwritten


def _keep_marks(state: DeviceState, in_place: InPlace) -> None:
    """Keep what a launch has made of the marks of its allocations' unwritten bytes."""
    for name, marks in in_place.unwritten.items():
        state.unwritten.update(in_place.addresses[name], marks)
