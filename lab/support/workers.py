"""Worker processes. One that crashes or overruns its time is replaced, and its job is told which member did it."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from types import ModuleType
from typing import Any

from lab.errors import UsageError
from lab.support.jobs import Executor, Finished, Job, Retired, perform
from lab.support.watch import NOBODY, Watch

_GRACE_SECONDS = 1.0
_EXIT_SECONDS = 10.0  # A profiler writes its data as the process exits.
_MOST_IDLE = 3  # Each holds a few hundred megabytes, and perhaps a CUDA context.


class _Worker:
    def __init__(self, scope: str, forked: bool) -> None:
        context: Any = multiprocessing.get_context("fork" if forked else "spawn")
        self.scope, self.watch = scope, Watch(context.RawArray("d", Watch().cells))
        self.side = ""
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(other_end, self.watch.cells))
        with contextlib.nullcontext() if forked else _without_main():
            self.process.start()
        other_end.close()

    def stop(self, patience: float = 0.0) -> None:
        with contextlib.suppress(OSError):
            self.pipe.send(None)
        self.pipe.close()
        self.process.join(patience)
        self.process.kill()
        self.process.join()

    def cause_of_death(self) -> str:
        self.stop(patience=5)
        code = self.process.exitcode or 0
        if code >= 0:
            return f"The process exited with status {code}."
        return (
            f"Crashed with {signal.Signals(-code).name} ({signal.strsignal(-code)}). --device ptx names a stray access."
        )


@contextlib.contextmanager
def _without_main() -> Iterator[None]:
    """A spawned process runs its parent's script again, and that may be a user's, which calls `run` at its top."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


class Workers(Executor):
    """Processes on this machine. Those for the `inherited` scopes are forked, and so see this process's objects."""

    def __init__(self, inherited: Collection[str] = ()) -> None:
        super().__init__()
        # A library on the host competes with single-threaded kernels, so it gets one thread too.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        self.inherited = inherited
        self.idle: list[_Worker] = []
        self.busy: dict[_Worker, Job] = {}

    def __exit__(self, *_: object) -> None:
        for worker in self.busy:
            worker.stop()
        for worker in self.idle:
            worker.stop(_EXIT_SECONDS)

    def run(self, jobs: Iterable[Job], width: int = 1) -> None:
        pending = deque(jobs)
        if self.inherited:  # Forked workers would share the parent's folder of precompiled headers.
            width = 1
        while pending or self.busy:
            while pending and len(self.busy) < width:
                job = pending.popleft()
                worker = self._worker_for(job)
                worker.side = job.side or worker.side
                self.busy[worker] = job
                worker.pipe.send((job.work, job.argument))
            wait([worker.pipe for worker in self.busy], timeout=0.1)
            for worker, job in list(self.busy.items()):
                if self._must_restart(worker, job):
                    del self.busy[worker]
                    pending.appendleft(job)

    def _worker_for(self, job: Job) -> _Worker:
        for worker in reversed(self.idle):
            if worker.scope == job.scope and (worker.side == job.side or "" in (worker.side, job.side)):
                self.idle.remove(worker)
                return worker
        while len(self.idle) >= _MOST_IDLE:
            self.idle.pop(0).stop(_EXIT_SECONDS)
        return _Worker(job.scope, forked=job.scope in self.inherited)

    def _must_restart(self, worker: _Worker, job: Job) -> bool:
        if not worker.pipe.poll():
            if worker.watch.overdue_by <= _GRACE_SECONDS:
                return False
            worker.stop()
            return _blame(job, worker.watch.member, "Timed out: it hangs, or needs a larger --timeout.")
        try:
            message = worker.pipe.recv()
        except (EOFError, ConnectionError):
            return _blame(job, worker.watch.member, worker.cause_of_death())
        self.deliver(job, message)
        if isinstance(message, Finished):
            del self.busy[worker]
            self.idle.append(worker)
        elif isinstance(message, Retired):
            worker.stop()
        return isinstance(message, Retired)


def _blame(job: Job, member: int, cause: str) -> bool:
    if job.blame is None or member == NOBODY:
        raise UsageError(f"The worker died while loading a family or making its inputs. {cause}")
    job.blame(member, cause)
    return True


def _serve(pipe: Connection, cells: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError):
        while order := pipe.recv():
            work, argument = order
            for message in perform(work, argument, Watch(cells)):
                pipe.send(message)


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
