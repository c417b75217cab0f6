"""The GPU code itself, executed on the host. It gives a check and counts, and never a time."""

import functools
from collections import defaultdict
from pathlib import Path

import numpy as np

import lab.ptx
from lab.devices.base import Device, Kind, Loaded, assign, poison
from lab.errors import Fault, Unsupported
from lab.model.buffers import Storage
from lab.model.counts import Counts
from lab.model.platform import Gpu
from lab.model.program import CopyOp, FillOp, KernelOp, Leaf, Program
from lab.model.results import Hardware
from lab.ptx.counts import Tally
from lab.ptx.launch import NATURAL, PERMUTATIONS, Grid, launch
from lab.ptx.memory import Memory, Region
from lab.ptx.threads import WAVES
from lab.ptx.translate import translate
from lab.support.cache import digest
from lab.support.watch import off_the_clock, time_is_up

_ORDERS = (NATURAL, *PERMUTATIONS)
Words = list[tuple[Region, np.ndarray, np.ndarray]]


@functools.cache
def fingerprint() -> str:
    """Stands for the code that decides what a cached check or count would be."""
    root = Path(lab.__file__).parent
    files = [
        *sorted(root.glob("ptx/*.py")),
        *sorted(root.glob("measure/*.py")),
        *(root / f for f in ("devices/ptx.py", "devices/base.py", "formats/ptx.py")),
    ]
    return digest(*(file.read_bytes() for file in files))


class Ptx(Device):
    """Stands in for a GPU that need not be there."""

    def __init__(self, gpu: Gpu) -> None:
        self.platform, self.fingerprint = KIND.platform(gpu), fingerprint()

    def load(self, program: Program) -> "Lockstep":
        for binary in program.binaries.values():
            if binary.ptx is None:
                raise Unsupported(
                    f"Kernel '{binary.figures.name}' is a cubin. Put its .ptx file beside it, or use a GPU."
                )
        return Lockstep(program)

    def hardware(self) -> Hardware:
        return Hardware(f"sm_{self.platform.gpu.arch} PTX on the host", {"executor": fingerprint()[:12]})


class Lockstep(Loaded):
    """Counts in its first trial, and tries another order of threads in each of the others.

    Where the first trial shows that no thread of a launch touches what another writes, order cannot matter. Later
    trials then copy that launch's result, if all that it read is the same.
    """

    trials = ("", *(f"with {order.name}" for order in PERMUTATIONS))
    shows_determinism = True

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.memory = Memory(0)
        self.regions = {n: self.memory.allocate(n, f"buffer '{n}'", s.nbytes) for n, s in program.storages.items()}
        self.counts = {width: defaultdict(Counts) for width in WAVES}
        self.order = NATURAL
        self.known: dict[tuple[int, int], tuple[Words, Words]] = {}

    def reset(self, trial: int, inputs: bool = False) -> None:
        super().reset(trial, inputs)
        self.order = _ORDERS[trial]
        self.memory.poison = int(poison(np.dtype(np.float32), trial).view(np.uint32)[0])

    def write(self, storage: Storage, contents: np.ndarray) -> None:
        assign(self.regions[storage.name].bytes, contents)

    def read(self, name: str, offset: int = 0, size: int | None = None) -> np.ndarray:
        return self.regions[name].bytes[offset:][:size]

    def execute(self, op: Leaf) -> None:
        _check_time(op.name)
        if isinstance(op, KernelOp):
            counts = self._launch(op)
        else:
            assert isinstance(op, FillOp | CopyOp)
            counts = dict.fromkeys(WAVES, self._move(op))
        for width, counted in counts.items() if self.order is NATURAL else ():
            self.counts[width][op.name] += counted

    def _move(self, op: FillOp | CopyOp) -> Counts:
        """The driver's kernels are not ours to execute. They count as perfectly coalesced 128-byte requests."""

        def pieces(offset: int, size: int) -> int:
            return -(-(offset + op.nbytes) // size) - offset // size if op.nbytes else 0

        span = self.read(op.storage, op.offset, op.nbytes)
        counts = Counts(launches=1, store_requests=pieces(op.offset, 128), store_sectors=pieces(op.offset, 32))
        if isinstance(op, FillOp):
            span.reshape(-1, len(op.pattern))[:] = np.frombuffer(op.pattern, np.uint8)
        else:
            span[:] = self.read(op.source, op.source_offset, op.nbytes)
            counts.load_requests, counts.load_sectors = pieces(op.source_offset, 128), pieces(op.source_offset, 32)
        return counts

    def _launch(self, op: KernelOp) -> dict[int, Counts]:
        place = len(self.trace), id(op)
        read, written = self.known.get(place, (None, []))
        if read is not None and all(np.array_equal(region.words[at], words) for region, at, words in read):
            for region, at, words in written:
                region.words[at] = words
            return {}
        binary = self.program.binaries[op.code]
        with off_the_clock():
            kernel = translate(binary.ptx, binary.symbol)
        counting = self.order is NATURAL
        watching = counting and not kernel.cooperates
        before = {region: region.words.copy() for region in self.memory.named.values()} if watching else {}
        tally = self.memory.tally = Tally(watching) if counting else None
        addresses = {name: region.address for name, region in self.regions.items()}
        parameters = [parameter.bound(addresses) for parameter in op.parameters]
        grid = Grid(op.grid, op.block, op.shared_bytes)
        launch(op.name, kernel, grid, parameters, self.memory, self.order, lambda: _check_time(op.name))
        if tally and tally.footprints is not None and tally.private and tally.footprints.keys() <= before.keys():
            self.known[place] = (
                [(region, f.read_first, before[region][f.read_first]) for region, f in tally.footprints.items()],
                [(region, f.written, region.words[f.written]) for region, f in tally.footprints.items()],
            )
        return tally.result() if tally else {}


def _check_time(name: str) -> None:
    if time_is_up():
        raise Fault(f"Timed out in kernel '{name}': an endless loop, or too large a size for ptx. Raise --timeout.")


KIND = Kind("ptx", "check, counts, order dependence", 2, lambda _, gpu: Ptx(gpu), counts=True)
