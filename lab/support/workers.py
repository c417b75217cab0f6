"""Worker processes. One that crashes or overruns its time is replaced, and its job is told which member did it."""

import inspect
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from lab.errors import UsageError, explain
from lab.support.watch import NOBODY, WATCH, Watch

_GRACE_SECONDS = 1.0


class Retire(Exception):
    """Raised in a worker whose memory or CUDA context can no longer be trusted. Its job starts again in a new one."""


@dataclass
class Job:
    """`function(argument)` runs in a worker. `receive` gets what it returns, or each thing that it yields.

    `blame` gets the member and the cause when the worker dies. It must change `argument`, for the job starts again.
    """

    function: Callable[[Any], Any]
    argument: Any
    receive: Callable[[Any], None]
    blame: Callable[[int, str], None] | None = None


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.watch = Watch()
        self.watch.cells = context.RawArray("d", self.watch.cells)
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(other_end, self.watch.cells))
        self.process.start()
        other_end.close()

    def stop(self, patience: float = 0.0) -> None:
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


class Workers:
    def __init__(self) -> None:
        # A library on the host competes with single-threaded kernels, so it gets one thread too.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        self.idle: list[_Worker] = []
        self.busy: dict[_Worker, Job] = {}

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.busy:
            worker.stop()
        for worker in self.idle:
            worker.stop(patience=10)  # A profiler writes its data as the process exits.

    def call(self, function: Callable[[Any], Any], argument: Any) -> Any:
        answers: list[Any] = []
        self.run([Job(function, argument, answers.append)])
        return answers[0]

    def run(self, jobs: Iterable[Job], width: int = 1) -> None:
        pending = deque(jobs)
        while pending or self.busy:
            while pending and len(self.busy) < width:
                worker, job = self.idle.pop() if self.idle else _Worker(), pending.popleft()
                self.busy[worker] = job
                worker.pipe.send((job.function, job.argument))
            wait([worker.pipe for worker in self.busy], timeout=0.1)
            for worker, job in list(self.busy.items()):
                if self._must_restart(worker, job):
                    del self.busy[worker]
                    pending.appendleft(job)

    def _must_restart(self, worker: _Worker, job: Job) -> bool:
        try:
            kind, content = worker.pipe.recv() if worker.pipe.poll() else (None, None)
        except (EOFError, ConnectionError):
            return _blame(job, worker.watch.member, worker.cause_of_death())
        if kind == "value":
            job.receive(content)
        elif kind == "done":
            del self.busy[worker]
            self.idle.append(worker)
        elif kind == "refused":
            raise UsageError(content)
        elif kind == "retire":
            worker.stop()
            return True
        elif worker.watch.overdue_by > _GRACE_SECONDS:
            worker.stop()
            return _blame(job, worker.watch.member, "Timed out: it hangs, or needs a larger --timeout.")
        return False


def _blame(job: Job, member: int, cause: str) -> bool:
    if job.blame is None or member == NOBODY:
        raise UsageError(f"The worker died while loading a family or making its inputs. {cause}")
    job.blame(member, cause)
    return True


def _serve(pipe: Connection, cells: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    WATCH.cells = cells
    while True:
        try:
            function, argument = pipe.recv()
        except EOFError:
            return
        cells[0] = NOBODY
        try:
            answer = function(argument)
            for value in answer if inspect.isgenerator(answer) else [answer]:
                pipe.send(("value", value))
            pipe.send(("done", None))
        except Retire:
            pipe.send(("retire", None))
        except Exception as error:
            pipe.send(("refused", str(error) if isinstance(error, UsageError) else explain(error)))


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
