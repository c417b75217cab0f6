"""Runs jobs in worker processes on this machine. A process that crashes or passes its deadline is replaced."""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from types import ModuleType
from typing import Any

from lab.errors import Failure
from lab.execution.jobs import Died, Executor, Finished, Job, Message, Raised, Retired, Yielded, run_here
from lab.support import garbage
from lab.support.deadline import Deadline
from lab.support.logs import configure_logging

_GRACE_SECONDS = 1.0  # After its deadline, a case has this long to stop by itself with a better message.
_EXIT_SECONDS = 10.0  # How long a process may take to exit. A profiler writes its data then.
_MAX_IDLE = 3  # Each idle process holds a few hundred megabytes, and perhaps a CUDA context.
_START_LOCK = threading.Lock()  # Starting a process changes global state for a moment.
_BLAS_THREADS = "OPENBLAS_NUM_THREADS"


class _Process:
    """The parent's handle on one worker process."""

    def __init__(self, import_scope: str, forked: bool, initializer: Callable[[], None] | None) -> None:
        context: Any = multiprocessing.get_context("fork" if forked else "spawn")
        self.import_scope = import_scope
        self.platform = ""  # Set by the first job that names one.
        self.deadline: Deadline = context.RawValue(Deadline)
        self.pipe, child_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(child_end, self.deadline, initializer))
        with _START_LOCK, _one_blas_thread(), contextlib.nullcontext() if forked else _main_module_hidden():
            self.process.start()
        child_end.close()

    def can_run(self, job: Job) -> bool:
        """Return whether the job may share this process with the jobs that ran in it before."""
        platforms = {self.platform, job.platform} - {""}
        return self.import_scope == job.import_scope and len(platforms) <= 1

    def ask_to_exit(self) -> None:
        """Ask the process to exit, without waiting for it."""
        with contextlib.suppress(OSError):
            self.pipe.send(None)
        self.pipe.close()

    def stop(self, wait_seconds: float = 0.0) -> None:
        """Ask the process to exit, and kill it if it has not after `wait_seconds`."""
        self.ask_to_exit()
        self.process.join(wait_seconds)
        self.process.kill()
        self.process.join()

    def poll(self) -> Message | None:
        """Return the process's next message without waiting, or None if it is still working."""
        if self.pipe.poll():
            try:
                return self.pipe.recv()
            except (EOFError, ConnectionError):
                self.stop(wait_seconds=5)
                return _crash(self.deadline.case_index, self.process.exitcode or 0)
        if self.deadline.seconds_left < -_GRACE_SECONDS:
            return Died(self.deadline.case_index, Failure.TIMEOUT, "Timed out. It hangs, or needs a larger --timeout.")
        return None


def _crash(case_index: int, exit_code: int) -> Died:
    """Return the message for a process that ended unasked. A negative exit code is a signal's number."""
    if exit_code >= 0:
        return Died(case_index, Failure.CRASH, f"The process exited with status {exit_code}.")
    received = signal.Signals(-exit_code)
    if received is signal.SIGKILL:
        reason = "Killed by SIGKILL, probably for lack of memory."
    else:
        reason = (
            f"Crashed with {received.name} ({signal.strsignal(received)}). "
            "Run it with --device ptx to look for an out-of-bounds access."
        )
    return Died(case_index, Failure.CRASH, reason, received)


@contextlib.contextmanager
def _one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread in a process that is started in the body, unless the user has set a limit.

    Host kernels run on one thread, so a library that is timed against them gets one too.
    A child loads NumPy before any of our code runs in it, so it must inherit the variable.
    """
    with contextlib.ExitStack() as cleanup:
        if _BLAS_THREADS not in os.environ:
            os.environ[_BLAS_THREADS] = "1"
            cleanup.callback(os.environ.pop, _BLAS_THREADS)
        yield


@contextlib.contextmanager
def _main_module_hidden() -> Iterator[None]:
    """Keep a spawned process from running its parent's script again. A user's script may call `run` unguarded."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


@dataclass(eq=False)
class Workers(Executor):
    """A pool of worker processes. They are spawned when jobs need them, and kept for later jobs."""

    forked_scopes: Collection[str] = ()  # Processes for these import scopes are forked, to see this one's objects.
    max_busy: int = 2  # The number of jobs that may run at once.
    initializer: Callable[[], None] | None = None  # Each process calls this as it starts.
    idle: list[_Process] = field(default_factory=list)
    busy: dict[_Process, Job] = field(default_factory=dict)

    def __exit__(self, *_: object) -> None:
        self.close(_EXIT_SECONDS)

    def close(self, wait_seconds: float) -> None:
        """End every process. An idle one has `wait_seconds` to exit by itself."""
        for process in self.busy:
            process.stop()
        for process in self.idle:
            process.ask_to_exit()
        for process in self.idle:
            process.stop(wait_seconds)

    def capacity(self, device: str, alone: bool) -> int:
        # Two forked processes would share the parent's folder of precompiled headers.
        return 1 if alone or self.forked_scopes else self.max_busy

    def run(self, jobs: Iterable[Job], alone: bool = True) -> None:
        """Run every job to its end. A job whose process has died or retired starts again, before any new one."""
        new_jobs = iter(jobs)
        waiting = deque[Job]()
        while True:
            while (free := self.capacity("", alone) - sum(job.memory_shares for job in self.busy.values())) > 0:
                job = waiting.popleft() if waiting else next(new_jobs, None)
                if job is None:
                    break
                if self.busy and job.memory_shares > free:
                    waiting.appendleft(job)
                    break
                self._start(job)
            if not self.busy:
                return
            for job, message in self._poll():
                self.deliver(job, message)
                if isinstance(message, Retired | Died):
                    waiting.append(job)

    def stop_idle(self, platform: str) -> None:
        for process in [process for process in self.idle if process.platform == platform]:
            self.idle.remove(process)
            process.stop(_EXIT_SECONDS)

    def attempt(self, job: Job) -> list[Message]:
        """Run a job once, without restarts, and return its messages instead of delivering them."""
        self._start(job)
        messages = []
        while self.busy:
            messages += [message for _, message in self._poll()]
        return messages

    def _start(self, job: Job) -> None:
        process = self._process_for(job)
        process.platform = job.platform or process.platform
        self.busy[process] = job
        process.pipe.send((job.work, job.argument))

    def _process_for(self, job: Job) -> _Process:
        """Take the most recently used idle process that can run the job, or start a new one.

        A job with several shares of memory needs what the idle processes hold. They end, and it gets a new one.
        """
        is_large = job.memory_shares > 1
        for process in reversed(self.idle):
            if process.can_run(job) and not is_large:
                self.idle.remove(process)
                return process
        while len(self.idle) >= (1 if is_large else _MAX_IDLE):
            self.idle.pop(0).stop(_EXIT_SECONDS)
        return _Process(job.import_scope, job.import_scope in self.forked_scopes, self.initializer)

    def _poll(self) -> Iterator[tuple[Job, Message]]:
        """Wait briefly, and yield the messages of busy processes. A process whose job has ended leaves `busy`."""
        wait([process.pipe for process in self.busy], timeout=0.1)
        for process, job in list(self.busy.items()):
            if (message := process.poll()) is None:
                continue
            if not isinstance(message, Yielded):
                del self.busy[process]
                if isinstance(message, Finished | Raised):
                    self.idle.append(process)
                else:
                    process.stop()
            yield job, message


def _serve(pipe: Connection, deadline: Deadline, initializer: Callable[[], None] | None) -> None:
    """Run the jobs that arrive on the pipe, until None arrives. This is a worker process's main function."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    configure_logging()
    garbage.collect_rarely()
    if initializer:
        initializer()
    with contextlib.suppress(EOFError):
        for work, argument in iter(pipe.recv, None):
            for message in run_here(work, argument, deadline):
                pipe.send(message)
            garbage.release_memory()
    gc.freeze()  # Otherwise Python spends seconds collecting Warp's objects as it exits.


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
