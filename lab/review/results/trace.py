"""The record of all that one run of a program did to its arrays."""

import enum
import pickle
from dataclasses import dataclass, field
from pathlib import Path

from lab.formats.launches import SavedKernel
from lab.review.results.differences import Difference
from lab.review.results.summary import Summary
from lab.support.cache import write_atomically


class Work(enum.Enum):
    """The kind of an event."""

    LAUNCH = enum.auto()
    COPY = enum.auto()  # Also a routine of a library, and the first use of another view of the same memory.
    HOST_WRITE = enum.auto()  # A transfer from the host, a fill, or a write that was not seen.
    HOST_READ = enum.auto()
    BRANCH = enum.auto()  # A graph evaluates the condition of an `if` or a `while`.


@dataclass(eq=False, slots=True)
class Version:
    """The contents of one array, from the event that wrote them to the next one that does."""

    array: int  # The array's number in its trace. Each view of an allocation is an array of its own.
    name: str  # The argument through which it was last used.
    writer: int  # An index into the trace's events.
    summary: Summary


@dataclass(eq=False, slots=True)
class Event:
    """One launch, or other work that reads or writes arrays."""

    work: Work
    inputs: dict[str, Version] = field(default_factory=dict)  # All of its arrays before it, by the argument's name.
    outputs: dict[str, Version] = field(default_factory=dict)  # Those that it wrote, after it.

    # These are set for a launch.
    kernel: str = ""
    code: str = ""
    values: dict[str, bytes] = field(default_factory=dict)  # The arguments that are not arrays.
    size: tuple[int, ...] = ()  # The launch's dimensions, followed by the size of a block.
    # The code of the base's kernel that was also run on these inputs, and how each output differed from that kernel's.
    replayed_code: str = ""
    replay_differences: dict[str, Difference] = field(default_factory=dict)

    unwritten_bytes: int = 0  # For a read by the host: how many of the bytes nothing has written.


@dataclass
class TracedKernel:
    """What it takes to run one of the base's kernels on another revision's arguments."""

    kernel: SavedKernel
    first_launch: Event
    geometry: dict[tuple[int, ...], tuple[tuple[int, int, int], bytes]]  # The grid and the bounds, by shape.
    written: set[int]  # The positions among its arrays of those that it has written.
    shapes: list[tuple[int, ...]]  # Of the arrays of its first launch.


@dataclass
class Trace:
    """One run of a program."""

    events: list[Event] = field(default_factory=list)
    kernels: dict[str, TracedKernel] = field(default_factory=dict)  # By name.
    addresses: dict[int, int] = field(default_factory=dict)  # Of each array.
    temporary: set[int] = field(default_factory=set)  # The arrays that the program had freed by its last launch.
    # The sizes in bytes of the host's reads of memory that no launch had taken, and whose type is therefore unknown.
    untyped_reads: frozenset[int] = frozenset()
    indirect_writers: frozenset[str] = frozenset()  # The kernels that write through a pointer that is in no array.
    untraced_locations: frozenset[str] = frozenset()  # Those of the kernels that ran on the host.
    is_cut_short: bool = False  # The program did more work than a trace holds.

    def write(self, path: Path) -> None:
        """Write the trace for this version of the lab. It is a working file, and not a stored format."""
        write_atomically(path, pickle.dumps(self, pickle.HIGHEST_PROTOCOL))

    @staticmethod
    def read(path: Path) -> "Trace":
        """Return the trace that `write` wrote."""
        return pickle.loads(path.read_bytes())


def last_versions(trace: Trace) -> dict[int, Version]:
    """Return the last version of each array."""
    return {version.array: version for event in trace.events for version in event.outputs.values()}


def used_versions(trace: Trace) -> set[Version]:
    """Return the versions that a later launch or copy takes."""
    events = (event for event in trace.events if event.work is not Work.HOST_READ)
    return {version for event in events for version in event.inputs.values()}
