"""The messages between the `capture` command and the lab's process that serves the captured program.

They are files in a temporary folder, which the program is not told about.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Struct

from lab.capture.observer import MemoryObserver
from lab.model.capture_options import CaptureOptions
from lab.model.captures import Capture
from lab.model.grades import Grade
from lab.model.platform import Gpu
from lab.model.results import CapturedRun, Hardware
from lab.support.text import escape_surrogates

_UNCHANGED = "original"  # The variant of a program without replacements.
_ANY_NUMBER = ".*"
TASK_FILE = "task.pickle"
OUTCOME_FILE = "outcome.json"
READBACK_FILE = "readback.npz"


@dataclass(frozen=True)
class Replacement:
    """A variant that is swapped in for one of the program's kernels, or for a chain of consecutive launches."""

    origin: str  # The path of the family's file, or the name of a built-in family.
    family: str
    variant: str
    # In a chain, the first and the last are required, and any other may be missing.
    # `name.*` stands for every kernel of that name: `name`, `name.2` and so on.
    kernels: tuple[str, ...]
    tolerance: float
    set_name: str = ""  # The set of replacements that it is from, if the user named one.

    @property
    def is_chain(self) -> bool:
        return len(self.kernels) > 1

    @property
    def subject(self) -> str:
        """What it replaces, as messages name that."""
        first, last = (kernel.removesuffix(_ANY_NUMBER) for kernel in (self.kernels[0], self.kernels[-1]))
        return f"{first} to {last}" if self.is_chain else first

    def position_of(self, kernel: str) -> int | None:
        """Return where a kernel comes in its chain, or None if it does not replace that kernel."""
        names = (kernel, kernel_stem(kernel) + _ANY_NUMBER)
        return next((position for position, name in enumerate(self.kernels) if name in names), None)

    def may_follow(self, previous: str, kernel: str) -> bool:
        """Return whether `kernel` comes later in the chain than `previous` does."""
        return (self.position_of(kernel) or 0) > (self.position_of(previous) or 0)

    def ends_with(self, kernel: str) -> bool:
        return self.position_of(kernel) == len(self.kernels) - 1

    def is_among(self, kernels: Sequence[str]) -> bool:
        """Return whether these kernels include all that it requires."""
        return {0, len(self.kernels) - 1} <= set(map(self.position_of, kernels))

    def timed_name(self, last_kernel: str) -> str:
        """Return the name under which the results hold its time."""
        return self.subject if self.is_chain else last_kernel


def kernel_stem(name: str) -> str:
    """Return a kernel's name without the number that tells it from others of that name, and without `.*`."""
    return re.sub(r"\.(\d+|\*)$", "", name)


def swapped_in_name(replacements: Sequence[Replacement]) -> str:
    """Return what the results call these replacements together. A set's members go by the name of the set."""
    names = (f"{each.set_name} replacements" if each.set_name else each.variant for each in replacements)
    return "+".join(dict.fromkeys(names))


@dataclass(frozen=True)
class ChildTask:
    """One run of the program: the user's options, and what the command has resolved them to."""

    options: CaptureOptions
    device: str  # The device's full label.
    grade: Grade
    gpu: Gpu  # The GPU that `ptx` builds for.
    hardware: Hardware
    result_folder: Path  # Where the launch snapshots go.
    replacements: Sequence[Replacement] = ()
    observer: MemoryObserver = field(default_factory=MemoryObserver)

    def empty_row(self) -> CapturedRun:
        """Return the row of this run, with nothing recorded in it yet."""
        program = [escape_surrogates(word) for word in self.options.program]
        name = Path(program[1] if program[0] == "-m" else program[0]).name
        swapped_in = swapped_in_name(self.replacements)
        # An extracted family has a variant of this name, whose row must not replace that of the program as it is.
        variant = f"swapped {_UNCHANGED}" if swapped_in == _UNCHANGED else swapped_in or _UNCHANGED
        capture = Capture(program, waivers=list(self.options.waivers))
        return CapturedRun("capture", name, variant, self.device, {}, "ok", self.grade, capture=capture)


class Outcome(Struct):
    """What the lab's process has recorded. It is rewritten from time to time, so that a crash loses little."""

    row: CapturedRun
    complete: bool  # The program has ended, and every file has been written.
    readback_hash: str = ""  # Covers all the values that the program has read from the GPU.
    write_error: str = ""  # Why some files could not be written, if that is so.
    versions: dict[str, str] = {}  # Of the program's Python and packages.
