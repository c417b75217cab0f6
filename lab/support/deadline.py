"""Lets a worker publish which case it is running and when that case's time is up.

The parent process reads both, so that it can stop a hang, and charge a hang or a crash to the right case.
"""

import contextlib
import ctypes
import math
import time
from collections.abc import Iterator
from contextvars import ContextVar

NO_CASE = -1


class Deadline(ctypes.Structure):
    """The current case and its time limit. This is a C struct so that a worker can have it in shared memory."""

    _fields_ = [
        ("case_index", ctypes.c_int),  # The index of the case within its job, or NO_CASE.
        ("expires_at", ctypes.c_double),  # A value of `time.monotonic()`, or infinity.
    ]

    def __init__(self) -> None:
        super().__init__(NO_CASE, math.inf)

    @property
    def seconds_left(self) -> float:
        """The time until the deadline, which is negative once it has passed."""
        return self.expires_at - time.monotonic()

    def clear_case(self) -> None:
        """Declare that a crash from here on is not the fault of any case."""
        self.case_index = NO_CASE

    @contextlib.contextmanager
    def for_case(self, case_index: int, seconds: float) -> Iterator[None]:
        """Run the body on behalf of a case, with a time limit.

        The case stays current after the body, because memory that it corrupted may crash the process later.
        """
        self.case_index = case_index
        self.expires_at = time.monotonic() + seconds
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)
            self.expires_at = math.inf


_ACTIVE: ContextVar[Deadline] = ContextVar("the deadline whose `for_case` encloses the running code")


def deadline_passed() -> bool:
    """Return whether the current case is out of time.

    A long loop asks this so that it can stop with a better message than the parent could give after killing it.
    """
    return _ACTIVE.get(Deadline()).seconds_left < 0


@contextlib.contextmanager
def deadline_paused() -> Iterator[None]:
    """Stop the current case's clock while the body runs. Compilation does not count against the time limit."""
    deadline = _ACTIVE.get(Deadline())
    seconds_left = deadline.seconds_left
    deadline.expires_at = math.inf
    try:
        yield
    finally:
        deadline.expires_at = time.monotonic() + seconds_left


@contextlib.contextmanager
def separate_deadline(seconds: float) -> Iterator[None]:
    """Give the body a time limit of its own, and stop the current case's clock meanwhile.

    The parent cannot see this limit, so the body must ask `deadline_passed`.
    """
    with deadline_paused(), Deadline().for_case(NO_CASE, seconds):
        yield
