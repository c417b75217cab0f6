"""The options for capturing a program, which `capture` and `review` share."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from lab.errors import UsageError
from lab.model.hazards import Waiver

DEFAULT_KEEP_MIB = 512


@dataclass(frozen=True)
class CaptureOptions:
    """What to capture, and how."""

    program: Sequence[str]  # An executable, a script, or `-m` and a module, followed by the arguments.
    device: str | None = None  # None stands for a GPU if there is one, and otherwise for a model of one.
    arch: int | None = None  # The GPU architecture to build for, such as 90.
    first_launch: int = 1  # The first launch to profile, counted from 1.
    last_launch: int | None = None  # The last launch to profile, or None for all that follow.
    keep_mib: int = DEFAULT_KEEP_MIB  # The size limit for the launch snapshots that `extract` uses.
    swaps: Sequence[str] = ()  # The variants to swap in, each as FILE.py:VARIANT, or sets of them.
    waivers: Sequence[Waiver] = ()
    # The absolute path of the Python to run it in, and its options. An executable has none.
    interpreter: Sequence[str] = (sys.executable,)

    @property
    def is_executable(self) -> bool:
        return not self.interpreter

    def command_line(self, out: str) -> list[str]:
        """Return the arguments of the `capture` command that has these options, and writes to the folder `out`."""
        flags = {
            "--out": out,
            "--device": self.device,
            "--arch": self.arch,
            "--launches": f"{self.first_launch}:{self.last_launch or ''}",
            "--keep": self.keep_mib,
        }
        given = [f"{flag}={value}" for flag, value in flags.items() if value is not None]
        given += [f"--swap={swap}" for swap in self.swaps]
        given += [f"--waive={waiver.kind}:{waiver.where}" for waiver in self.waivers]
        return ["capture", *given, "--", *self.interpreter, *self.program]


def parse_waiver(text: str) -> Waiver:
    """Return the waiver in a value of `--waive`. Its location may hold a colon, as a `file:line` does."""
    kind, _, where = map(str.strip, text.partition(":"))
    if not (kind and where):
        raise UsageError(f"--waive takes KIND:WHERE, such as race:my_kernel or race:app.py:12, not '{text}'.")
    return Waiver(kind, where, f"--waive {kind}:{where}")


def parse_launch_range(text: str) -> tuple[int, int | None]:
    """Return the first and the last launch in the value of `--launches`."""
    if match := re.fullmatch(r"(\d*):(\d*)", text.strip()):
        first = int(match[1] or 1)
        last = int(match[2]) if match[2] else None
        if first >= 1 and (last is None or last >= first):
            return first, last
    raise UsageError(f"--launches takes FIRST:LAST, counted from 1, such as 100: or 100:200, not '{text}'.")
