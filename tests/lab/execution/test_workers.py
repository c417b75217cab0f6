import logging
import os
import signal
import time

import pytest

from lab.errors import Failure, UsageError
from lab.execution.jobs import Job
from lab.execution.workers import Workers

CASE_INDEX = 7


def hang():
    time.sleep(60)


def segfault():
    os.kill(os.getpid(), signal.SIGSEGV)


def run_out_of_memory():
    os.kill(os.getpid(), signal.SIGKILL)


def exit_early():
    os._exit(3)


def run_cases(cases, deadline):
    for case in cases:
        with deadline.for_case(CASE_INDEX, seconds=0.1):
            case()
    yield "done"


def test_a_death_is_reported_with_its_kind_and_the_job_starts_again():
    cases = [hang, segfault, run_out_of_memory, exit_early]
    deaths = []
    values = []

    def on_death(died):
        deaths.append(died)
        cases.pop(0)

    with Workers() as workers:
        workers.run([Job(run_cases, cases, values.append, on_death=on_death)])

    assert [(died.case_index, died.failure, died.signal) for died in deaths] == [
        (CASE_INDEX, Failure.TIMEOUT, None),
        (CASE_INDEX, Failure.CRASH, signal.SIGSEGV),
        (CASE_INDEX, Failure.CRASH, signal.SIGKILL),
        (CASE_INDEX, Failure.CRASH, None),
    ]
    assert "lack of memory" in deaths[2].reason
    assert values == ["done"]


@pytest.mark.parametrize(("users_setting", "in_worker"), [(None, "1"), ("4", "4")])
def test_blas_is_limited_to_one_thread_only_in_workers(monkeypatch, users_setting, in_worker):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    if users_setting:
        monkeypatch.setenv("OPENBLAS_NUM_THREADS", users_setting)
    with Workers() as workers:
        assert workers.call(os.getenv, "OPENBLAS_NUM_THREADS") == in_worker
        assert os.getenv("OPENBLAS_NUM_THREADS") == users_setting


def log_and_raise(_):
    logging.getLogger("lab").info("Compiling a kernel.")
    raise ValueError("No.")


@pytest.mark.parametrize("verbose", [True, False])
def test_a_workers_log_and_traceback_reach_the_terminal_only_if_verbose(monkeypatch, capfd, verbose):
    monkeypatch.setenv("LAB_VERBOSE", "1" if verbose else "")
    with Workers() as workers, pytest.raises(UsageError, match="ValueError: No."):
        workers.call(log_and_raise, None)
    printed = capfd.readouterr().err
    assert ("Compiling a kernel." in printed) == verbose
    assert ("Traceback" in printed) == verbose


def own_pid(_, deadline):
    yield os.getpid()


def test_a_job_with_two_shares_of_memory_has_no_process_beside_it():
    seen = []
    with Workers(max_busy=2) as workers:

        def job(shares):
            def receive(pid):
                seen.append((shares, pid, len(workers.busy) + len(workers.idle)))

            return Job(own_pid, None, receive, memory_shares=shares)

        workers.run([job(1), job(2), job(1), job(1)], alone=False)
    first, large, *later = seen
    assert first[0] == 1 and large[0] == 2 and large[1] != first[1] and large[2] == 1
    assert len({pid for _, pid, _ in later}) == 2


def test_stopping_one_platform_keeps_the_processes_of_the_other():
    with Workers() as workers:
        workers.run(Job(own_pid, None, lambda pid: None, platform=platform) for platform in ("host", "gpu"))
        host, gpu = workers.idle
        workers.stop_idle("host")
        assert workers.idle == [gpu] and gpu.process.is_alive() and not host.process.is_alive()
