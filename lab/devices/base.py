"""What the check and the timer need of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lab.model.buffers import Storage
from lab.model.plan import Target
from lab.model.program import Leaf, Program, View, unroll
from lab.model.results import Hardware
from lab.support.ranges import annotate

GUARD_BYTES = 256
GUARD = 0xC3


@dataclass(frozen=True)
class Sampler:
    """`take` returns the time of one run of the plan in microseconds, and `steps` that of each step."""

    take: Callable[[], float]
    steps: Callable[[], dict[str, float]]
    method: str


class Loaded(ABC):
    """A program with its memory. `trials` describes each run of the check."""

    trials: Sequence[str] = ("", "with other poison", "with other poison")
    shows_determinism = False

    def __init__(self, program: Program) -> None:
        self.program = program
        self.trace: list[Leaf] = []

    @abstractmethod
    def write(self, storage: Storage, contents: np.ndarray) -> None:
        """Set a storage to an array of its size, or fill it with a single element."""

    @abstractmethod
    def read(self, name: str, offset: int = 0, size: int | None = None) -> np.ndarray:
        """A storage's bytes, valid until the next run."""

    @abstractmethod
    def execute(self, op: Leaf) -> None: ...

    def overrun(self) -> str | None:
        """A storage whose surroundings were written to."""
        return None

    def sampler(self, restore: Sequence[Storage], flush: bool, apart: bool) -> Sampler:
        """`restore` are put back before each run, untimed. With `apart`, each run is timed by itself."""
        raise NotImplementedError

    def reset(self, trial: int, inputs: bool = False) -> None:
        for storage in self.program.storages.values():
            if storage.data is None:
                self.write(storage, poison(storage.dtype, trial))
            elif inputs or storage.role == "inout":
                self.write(storage, storage.data.spread())

    def run(self) -> None:
        self.trace = []
        for op in self.steps():
            with annotate(op.name):
                self.execute(op)
            self.trace.append(op)

    def steps(self) -> Iterator[Leaf]:
        return unroll(self.program.ops, self._is_set)

    def _is_set(self, flag: View) -> bool:
        dtype = np.dtype(flag.dtype)
        return bool(self.read(flag.storage, flag.offset, dtype.itemsize).view(dtype)[0])

    def result(self, view: View) -> np.ndarray:
        if 0 in view.shape:
            return np.empty(view.shape, view.dtype)
        return np.ndarray(view.shape, view.dtype, self.read(view.storage), view.offset, view.strides)


class Device(ABC):
    target: Target

    @abstractmethod
    def load(self, program: Program) -> Loaded: ...

    @abstractmethod
    def hardware(self) -> Hardware: ...

    def release(self) -> None:  # noqa: B027
        """Free the memory of all that was loaded."""

    def clock(self) -> tuple[int, bool] | None:
        """The clock in MHz, and whether it is being held down."""
        return None


def poison(dtype: np.dtype, trial: int) -> np.ndarray:
    """NaN spreads through arithmetic but not through min, max or a comparison, so huge values take turns with it."""
    if dtype.kind in "fc":
        huge = np.finfo(dtype).max / 3
        return np.array([(np.nan, huge, -huge)[trial % 3]], dtype)
    if dtype.kind == "b":
        return np.array([trial % 2 == 0])
    return np.full(dtype.itemsize, (0xA5, 0x5A, 0xC7)[trial % 3], np.uint8).view(dtype)


def assign(target: np.ndarray, contents: np.ndarray) -> None:
    """`Loaded.write` for bytes on the host."""
    target.view(contents.dtype)[:] = contents.reshape(-1)
