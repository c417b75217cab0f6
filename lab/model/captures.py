"""What `capture` stores about a program. The kernels' costs are in the `CapturedRun` that holds this, by name."""

import shlex
from typing import Literal

from msgspec import Struct, field

from lab.model.hazards import CheckedBlocks, Waiver


class CapturedKernel(Struct, omit_defaults=True):
    """All the profiled launches of one kernel, or of other GPU work such as fills."""

    name: str
    location: str = field(default="", name="place")  # The `file:line` of its definition.
    code: str = ""  # A hash of its compiled code, if the lab compiled it.
    launches: int = 0
    untimed_launches: int = 0  # Those of `launches` that are not in its cost. Older results lack this.
    threads: int = 0  # In all of its launches together. Older results lack this.
    block_threads: int = 0  # In each block. Older results lack this.
    status: Literal["ok", "wrong", "failed", "skipped"] = "ok"  # "skipped" means that it ran, but was not timed.
    reason: str = ""
    atomics: list[str] = []  # Descriptions of the atomics whose order can change its results.
    sampled: bool = False  # It is "partly checked" for hazards and for such atomics.
    blocks: CheckedBlocks = CheckedBlocks()  # Those of all its launches, if the device samples blocks.
    incomplete_check: str = ""  # Why a check for hazards was dropped in one of its launches, if one was.
    unsaved_reason: str = field(default="", name="unsaved")  # Why no launch was saved for `extract`, if none was.


class Caller(Struct, array_like=True):
    """The launches of one kernel from one call path."""

    ranges: tuple[str, ...]  # The open NVTX ranges, from the outermost to the innermost.
    functions: tuple[str, ...]  # The program's functions on the stack, in the same order.
    kernel: str
    launches: int = 0
    cost: float = 0.0  # In warp instructions for the grade "counted", and otherwise in µs.


class Capture(Struct, omit_defaults=True):
    """One run of a captured program."""

    program: list[str]  # A script or `-m` and a module, followed by the arguments.
    exit: int | None = None  # The program's exit status.
    launches: int = 0  # The number of kernel launches, whether or not they were profiled.
    first: int = 1  # The number of the first profiled launch, counted from 1.
    last: int = 0  # The number of the last one.
    kernels: list[CapturedKernel] = []  # With the costliest first.
    callers: list[Caller] = []
    swapped: list[str] = []  # The names of the kernels that were replaced, and of the chains.
    chains: dict[str, list[str]] = {}  # The kernels of each chain of launches that was replaced as a whole.
    waivers: list[Waiver] = []  # From `--waive`. The hazards that they accept are stored with all the others.
    warp: str = ""  # The version of Warp that ran.
    project_warp: str = ""  # The version in the program's environment, if the lab's Warp stood in for it.
    # These have no time, and are in no kernel's entry. Older results have them among their notes.
    transfers: int = 0  # The profiled copies to and from the host.
    transferred_bytes: int = 0
    uncaptured_libraries: list[str] = []  # The GPU libraries that the program imported, and whose work was not seen.

    def without_arguments(self, reason: str) -> str:
        """Return a row's reason without the command line, which may hold a secret. Older results quote it there."""
        return reason.replace(shlex.join(self.program), "The program", 1) if len(self.program) > 1 else reason
