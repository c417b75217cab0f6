"""Jobs, the messages that a running job sends back, and the interface of the executors that run jobs."""

import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from lab.errors import Failure, MissingExtra, UsageError, describe_error
from lab.support import source_tracker
from lab.support.deadline import NO_CASE, Deadline

JobFunction = Callable[[Any, Deadline], Iterator[Any]]


class Retire(Exception):
    """A job raises this when its process's memory or CUDA context may be corrupt. It restarts in a new process."""


@dataclass(frozen=True)
class Yielded:
    """The job yielded a value."""

    value: Any
    file_hashes: dict[str, str]  # Of the user's files that the process has read, by path.


@dataclass(frozen=True)
class Finished:
    """The job is done."""


@dataclass(frozen=True)
class Raised:
    """The job raised an exception outside any case. That ends the command."""

    message: str
    is_missing_file: bool  # The exception, or one that caused it, is a FileNotFoundError.
    kind: type[UsageError] = UsageError  # What the parent raises.


@dataclass(frozen=True)
class Retired:
    """The job raised `Retire`."""


@dataclass(frozen=True)
class Died:
    """The job's process crashed, or was killed for passing its deadline."""

    case_index: int  # The case that was running, as given to `Deadline.for_case`, or NO_CASE.
    failure: Failure  # TIMEOUT or CRASH.
    reason: str  # A sentence for the user.
    signal: int | None = None  # The signal that crashed the process, if one did.


Message = Yielded | Finished | Raised | Retired | Died


@dataclass(eq=False)
class Job:
    """A generator to run in a worker process, with the callbacks that get its outcome in the parent."""

    work: JobFunction  # The worker calls `work(argument, deadline)`.
    argument: Any
    receive: Callable[[Any], None]  # Gets each value that `work` yields.

    # Called if the process dies during a case. The job then starts again, so this must change `argument`
    # to leave that case out. Without it, a death ends the command.
    on_death: Callable[[Died], None] | None = None

    # Jobs share a process only if this is equal, because a process can import only one user's `helper.py`.
    import_scope: str = ""

    # "gpu", "host", or "" for either. Jobs for different platforms never share a process,
    # because a user's code may remember whether it was shown a GPU.
    platform: str = ""

    # On this machine, a job that needs the memory of several workers takes that many of their places.
    memory_shares: int = 1

    device: str = ""  # On a cluster, the job runs on a machine that has this device.
    hostname: str = ""  # A cluster sets this to the machine that ran the job, before it calls `receive`.


def call_job(
    function: Callable[[Any], Any],
    argument: Any,
    receive: Callable[[Any], None],
    import_scope: str = "",
    device: str = "",
) -> Job:
    """Return a job that calls `function(argument)` once, and passes the result to `receive`."""
    return Job(functools.partial(_yield_result, function), argument, receive, import_scope=import_scope, device=device)


def _yield_result(function: Callable[[Any], Any], argument: Any, deadline: Deadline) -> Iterator[Any]:
    yield function(argument)


def run_here(work: JobFunction, argument: Any, deadline: Deadline) -> Iterator[Message]:
    """Run a job in this process and yield its messages. The last one says how it ended."""
    source_tracker.start()
    deadline.clear_case()
    try:
        for value in work(argument, deadline):
            yield Yielded(value, source_tracker.current_hashes())
    except Retire:
        yield Retired()
    except Exception as error:
        logging.getLogger("lab").debug("A job raised an exception.", exc_info=True)
        message = str(error) if isinstance(error, UsageError) else describe_error(error)
        yield Raised(message, _is_missing_file(error), MissingExtra if isinstance(error, MissingExtra) else UsageError)
    else:
        yield Finished()


def _is_missing_file(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, FileNotFoundError) or _is_missing_file(error.__cause__))


@dataclass(eq=False)
class Executor(ABC):
    """Runs jobs somewhere. Use it in a `with` statement, which frees its processes or its connection."""

    # The hash of each of the user's files that any job has read, by path.
    files: dict[str, str] = field(default_factory=dict, init=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return None

    def capacity(self, device: str, alone: bool) -> int:
        """Return how many jobs for a device can run at once. `alone` is as for `run`."""
        return 1

    @abstractmethod
    def run(self, jobs: Iterable[Job], alone: bool = True) -> None:
        """Run every job to its end.

        A job is taken from `jobs` only when it can start, so a generator may use the results of earlier jobs.
        With `alone`, jobs do not run side by side, as they would disturb each other's times.
        """

    def stop_idle(self, platform: str) -> None:  # noqa: B027
        """End the idle processes of a `Job.platform` that gets no more jobs, to free their memory."""

    def call(self, function: Callable[[Any], Any], argument: Any, import_scope: str = "", device: str = "") -> Any:
        """Call `function(argument)` in a worker and return its result."""
        results: list[Any] = []
        self.run([call_job(function, argument, results.append, import_scope, device)])
        return results[0]

    def deliver(self, job: Job, message: Message) -> None:
        """Pass a message to the job's callbacks. Raise `UsageError` if the message ends the command."""
        match message:
            case Raised():
                raise message.kind(message.message)
            case Died():
                if job.on_death is None or message.case_index == NO_CASE:
                    raise UsageError(f"The worker died while loading a family or making its inputs. {message.reason}")
                job.on_death(message)
            case Yielded():
                for path, file_hash in message.file_hashes.items():
                    if self.files.setdefault(path, file_hash) != file_hash:
                        raise source_tracker.changed_file_error(path)
                job.receive(message.value)


class InProcess(Executor):
    """Runs jobs in the calling process, so nothing contains a crash or stops a hang."""

    def run(self, jobs: Iterable[Job], alone: bool = True) -> None:
        for job in jobs:
            message: Message = Retired()
            while isinstance(message, Retired):
                for message in run_here(job.work, job.argument, Deadline()):
                    self.deliver(job, message)
