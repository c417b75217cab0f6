"""The interface of a device, through which every command runs programs."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lab.devices.check_budget import CheckBudget
from lab.devices.poison import poison
from lab.devices.run_report import RunReport
from lab.errors import Unsupported
from lab.model.buffers import Data, Storage
from lab.model.dtypes import dtype_from_name
from lab.model.gpus import GpuDescription
from lab.model.grades import Grade
from lab.model.platform import Gpu, Platform
from lab.model.predictions import Prediction
from lab.model.program import Leaf, Parameter, Program, View, cubin_runs_on, unroll
from lab.model.results import Hardware, TimingSetup
from lab.ptx.hazards import validate_waivers
from lab.support.nvtx_ranges import annotate

_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class DeviceKind:
    """A kind of device, such as `cuda`. A device's label is its kind, optionally with a colon and an argument."""

    name: str
    gives: str  # What the device is good for, as `list` shows it.
    grade: Grade
    open: Callable[[str, Gpu], "Device"]  # Takes the label's argument and the target GPU.
    unavailable_reason: Callable[[str], str | None]  # Takes the label's argument. Returns None if it is usable.
    argument_pattern: str | None = None  # A regular expression for the argument, if the kind takes one.
    # Returns the argument that the bare name stands for, given `--arch`. Returns None if none suits that architecture.
    default_argument: Callable[[int | None], str | None] = lambda arch: ""
    sized_as: str = ""  # Another kind, whose axis values in an experiment also apply to this one.

    def platform(self, gpu: Gpu) -> Platform:
        """Return the platform that plans for this kind of device are built for."""
        return Platform(self.name, gpu, on_host=self.grade is Grade.HOST, simulated=not self.grade.is_timed)


class StorageWindow(NamedTuple):
    """The addresses of an application that stand for one storage."""

    name: str  # The storage's.
    origin: int  # The address of its first byte.
    reach: int  # They extend this far on both sides of `origin`.
    label: str  # What messages call it.
    is_constant: bool


class AddressSpace(NamedTuple):
    """Lets kernels on a simulated device use an application's own addresses, such as a pointer stored in an array."""

    # Returns the window of an address. A storage that is new has then been added to the program and to its `InPlace`.
    find: Callable[[int], StorageWindow | None]
    size: int  # The most storages that it may add.
    variables: Mapping[str, int]  # The addresses of the module's variables by symbol, if the application holds them.


@dataclass(frozen=True)
class InPlace:
    """Asks a device to run a program in memory that a captured application owns.

    Every launch then runs in full, because the application needs all of its results.
    """

    addresses: Mapping[str, int]  # By storage name. The device allocates the storages that are not listed.
    instrumented: bool = True  # If false, the device only computes the results, and fills in no report.
    # A simulated device keeps `__device__` variables here. Pass the same dict to let them outlive one program.
    variables: dict[Any, Any] = field(default_factory=dict)
    # For each storage with bytes that the application has never written, their marks. See `Region.unwritten`.
    # A simulated device updates the marks, and adds those of any storage that gets a copy of such bytes.
    unwritten: dict[str, np.ndarray] = field(default_factory=dict)
    reorders_threads: bool = False  # A simulated device uses a very different order. Not if instrumented.
    address_space: AddressSpace | None = None
    sorted_later: Sequence[str] = ()  # The storages of records that are sorted afterwards, so their order is no result.


@dataclass(frozen=True)
class Timer:
    """The functions that time a loaded program. Times are in microseconds."""

    time_plan: Callable[[], float]  # Returns one sample of the time of one run.
    time_steps: Callable[[], dict[str, float]]  # Returns the time of each step.
    # Returns the method in words, and for a GPU as data. Call it last, since timing reveals part of the method.
    describe: Callable[[], tuple[str, TimingSetup | None]]


class LoadedProgram(ABC):
    """A program together with its memory on a device."""

    can_show_determinism = False  # Whether equal results in all trials are evidence that it is deterministic.
    addresses: Mapping[str, int]  # Where kernels find each storage, by its name.

    def __init__(self, program: Program) -> None:
        validate_waivers(program.waivers)
        self.program = program
        self.trace: list[Leaf] = []  # The steps of the latest run in order, with loops unrolled.
        self.report = RunReport()  # What the device observed. Each check starts a new one.
        self.check_budget = CheckBudget()  # Only a device that samples blocks uses it.
        self.wavefront_size = 32  # The number of threads that the counts treat as one warp.

    @abstractmethod
    def write(self, storage: Storage, contents: np.ndarray) -> None:
        """Copy an array of the storage's size into the storage, or fill the storage with a single element."""

    @abstractmethod
    def read(self, name: str, offset: int = 0, size: int | None = None) -> np.ndarray:
        """Return bytes of a storage. They are valid until the next run."""

    @abstractmethod
    def execute(self, op: Leaf) -> None:
        """Run one step, and wait until it has finished."""

    def further_trials(self) -> Sequence[str]:
        """Return a phrase for each trial that the check should run after the first, saying how that trial differs."""
        return ["with other poison"] * 2

    @property
    def has_had_every_trial(self) -> bool:
        """Whether the one trial that has run shows all that a full check would."""
        return False

    def computed_elements(self, view: View) -> np.ndarray | None:
        """Return a mask of the elements that were written if only a sample of the blocks ran, and otherwise None."""
        return None

    def prediction(self, warm_l2: bool) -> Prediction | None:
        """Return the model's time for the latest report, or None if the device has no model."""
        return None

    def overrun_storage(self) -> str | None:
        """Return the name of a storage whose guard bytes were overwritten, if there is one."""
        return None

    def timer(self, restore: Sequence[Storage], flush_l2: bool, per_run: bool) -> Timer:
        """Return a timer for the steps of the latest run. Only devices with a timed grade have one.

        The storages in `restore` get their initial contents back before each run, outside the timed region.
        With `per_run`, each run is timed separately, and not as part of a batch.
        """
        raise NotImplementedError

    def initial_contents(self, storage: Storage) -> np.ndarray:
        """Return what a storage that has data holds at the start of a run. Its pointers are those of this device."""
        assert storage.data
        contents = storage.data.expand()
        if not storage.pointers:
            return contents
        bound = Parameter(contents.tobytes(), pointers=storage.pointers).bound(self.addresses)
        return np.frombuffer(bound, contents.dtype).reshape(contents.shape)

    def first_changed_byte(self, storage: Storage) -> int | None:
        """Return the offset of the first byte at which a storage differs from its initial contents, if any does."""
        assert storage.data
        actual = self.read(storage.name)
        offset = 0
        for piece in [self.initial_contents(storage)] if storage.pointers else _expand_in_pieces(storage.data):
            differs = actual[offset:][: piece.nbytes] != piece.reshape(-1).view(np.uint8)
            if differs.any():
                return offset + int(differs.argmax())
            offset += piece.nbytes
        return None

    def reset(self, trial: int, inputs: bool = False) -> None:
        """Prepare a trial: poison outputs and scratch, and restore in-place buffers, or with `inputs` all inputs."""
        for storage in self.program.storages.values():
            if storage.data is None:
                self.write(storage, poison(storage.dtype, trial))
            elif inputs or storage.role == "inout":
                self.write(storage, self.initial_contents(storage))

    def restore_inputs(self) -> None:
        """Give every storage that has initial contents those contents again."""
        for storage in self.program.storages.values():
            if storage.data is not None:
                self.write(storage, self.initial_contents(storage))

    def run(self) -> None:
        """Run the plan once, and record the steps that ran in `trace`."""
        self.trace = []
        for op in unroll(self.program.ops, self._is_set):
            with annotate(op.name):
                self.execute(op)
            self.trace.append(op)

    def _is_set(self, flag: View) -> bool:
        dtype = dtype_from_name(flag.dtype)
        return bool(self.read(flag.storage, flag.offset, dtype.itemsize).view(dtype)[0])

    def result(self, view: View) -> np.ndarray:
        """Return the contents of a view. They are valid until the next run."""
        dtype = dtype_from_name(view.dtype)
        if 0 in view.shape:
            return np.empty(view.shape, dtype)
        return np.ndarray(view.shape, dtype, self.read(view.storage), view.offset, view.strides)


class Device(ABC):
    """An open device. The default methods suit one whose memory is the host's."""

    platform: Platform
    description: GpuDescription | None = None  # The GPU that the device models, if it predicts times.
    # Set if the outcome of a check depends only on the program and on this hash, so that it can be cached.
    fingerprint: str | None = None

    @abstractmethod
    def load(self, program: Program, in_place: InPlace | None = None) -> LoadedProgram:
        """Give a program its memory. Raise `Unsupported` if the device cannot run it."""

    @abstractmethod
    def hardware(self) -> Hardware:
        """Describe the device for the results."""

    def release(self) -> None:  # noqa: B027
        """Free the memory of all the programs that were loaded."""

    def clock(self) -> tuple[int, bool] | None:
        """Return the GPU's clock in MHz and whether it is throttled, or None if that is not known."""
        return None

    def read(self, address: int, size: int) -> np.ndarray:
        """Return a copy of the bytes at a device address."""
        return host_bytes(address, size).copy()

    def write(self, address: int, contents: np.ndarray) -> None:
        """Copy an array to a device address."""
        assign(host_bytes(address, contents.nbytes), contents)

    def trace_byte_uses(self, program: Program, in_place: InPlace) -> dict[str, np.ndarray] | None:
        """Run a program in place, and return flags for each byte of each storage that say how the program used it.

        The flags say whether the byte was written, and whether its earlier value was needed.
        A device that cannot see this still runs the program, and returns None.
        """
        self.load(program, in_place).run()
        return None


def validate_built_for(program: Program, gpu: Gpu) -> None:
    """Raise `Unsupported` if the program was built for another architecture or another number of multiprocessors."""
    for binary in program.binaries.values():
        stats = binary.stats
        if not cubin_runs_on(stats.arch, gpu.arch):
            raise Unsupported(f"Kernel '{stats.name}' is built for sm_{stats.arch}, not sm_{gpu.arch}.")
    if program.multiprocessors not in (None, gpu.multiprocessors):
        raise Unsupported(
            f"Its grids are sized for {program.multiprocessors} multiprocessors, and this GPU has "
            f"{gpu.multiprocessors}. Pack it with --multiprocessors {gpu.multiprocessors}."
        )


def _expand_in_pieces(data: Data) -> Iterator[np.ndarray]:
    """Yield the contents that `data.expand` returns in consecutive pieces, so that they are never all in memory."""
    if data.index is None:
        elements = data.array.reshape(-1)
        count = max(_PIECE_BYTES // elements.itemsize, 1)
        yield from (elements[start : start + count] for start in range(0, elements.size, count))
    elif data.batch_last:
        rows = data.array.reshape(len(data.array), -1).T
        count = max(_PIECE_BYTES // (data.index.size * rows.itemsize), 1)
        yield from (rows[start : start + count].take(data.index.array, axis=1) for start in range(0, len(rows), count))
    else:
        items = data.index.array
        count = max(_PIECE_BYTES // max(data.array[:1].nbytes, 1), 1)
        yield from (data.array.take(items[start : start + count], axis=0) for start in range(0, len(items), count))


def host_bytes(address: int, size: int) -> np.ndarray:
    """Return a writable view of host memory."""
    if not size:
        return np.empty(0, np.uint8)
    return np.asarray(memoryview((ctypes.c_uint8 * size).from_address(address)))


def assign(target: np.ndarray, contents: np.ndarray) -> None:
    """Copy an array into a byte array of the same size, or fill the byte array with a single element."""
    target.view(contents.dtype)[:] = contents.reshape(-1)
