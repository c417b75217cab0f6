"""Tells the parent process which case a worker is on and when its time is up, so that hangs and crashes have a name."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

NOBODY = -1


class Watch:
    """`cells` are the member of the group being worked on and its deadline. A worker's are in shared memory."""

    def __init__(self) -> None:
        self.cells: Any = [NOBODY, math.inf]

    @property
    def member(self) -> int:
        return int(self.cells[0])

    @property
    def overdue_by(self) -> float:
        return time.monotonic() - self.cells[1]

    @contextlib.contextmanager
    def on(self, member: int, seconds: float) -> Iterator[None]:
        self.cells[:] = [member, time.monotonic() + seconds]
        try:
            yield
        finally:
            self.cells[1] = math.inf

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For compilation, which does not count against a case's time."""
        left, self.cells[1] = -self.overdue_by, math.inf
        try:
            yield
        finally:
            self.cells[1] = time.monotonic() + left


WATCH = Watch()
