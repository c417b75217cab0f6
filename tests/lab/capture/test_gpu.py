"""The GPU code of `capture` and `review`, on the simulated driver, whose events only count launches."""

import ctypes
import itertools
import socket
import threading
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import warp as wp

from kernel_lab_client import protocol, real_gpu, records
from kernel_lab_client.channel import Channel, Remote
from kernel_lab_client.connection import Connection
from lab import Family, Launch
from lab.analysis.regressions import compare
from lab.build.lower import build
from lab.capture.service import Service
from lab.capture.task import OUTCOME_FILE, ChildTask, Outcome
from lab.checking.verify import verify
from lab.devices.base import InPlace, host_bytes
from lab.devices.poison import GUARD_BYTES
from lab.formats.launches import read_launches
from lab.model.capture_options import CaptureOptions
from lab.model.experiment import Experiment
from lab.model.family import Variant
from lab.model.grades import Grade
from lab.model.platform import Gpu
from lab.model.problem import problem_at
from lab.model.results import Hardware, Speedup
from lab.model.reviews import Evidence
from lab.report import compose
from lab.report.document import markdown
from lab.review.paired_timing import time_programs
from lab.warp_adapter.arguments import pack_launch_bounds
from lab.warp_adapter.internals import types
from lab.warp_adapter.kernels import isolate
from tests.lab.devices.test_cuda import assert_nothing_is_called_measured, stand_in_gpu  # noqa: F401
from tests.libraries import support, test_cupy
from tests.simulated_gpu import stand_in
from tests.support import results_of, timed_case

CONTEXT = 1
SITE = records.CallSite((), (), "app.py:1")


@wp.kernel
def add_one(x: wp.array[float], y: wp.array[float]):
    y[wp.tid()] = x[wp.tid()] + 1.0


def make(rng, n=100):
    return {"x": rng.random(n, dtype=np.float32)}


FAMILY = Family("add", make, lambda x: {"y": x + 1})


def launches(count):
    return lambda a: [Launch(add_one, len(a.x), [a.x, a.y])] * count


def raise_error(code):
    raise records.CudaError(code, "The test has made it fail.")


@pytest.fixture
def captured(monkeypatch, tmp_path):
    """A client that is connected to the lab's service for a real GPU, and four numbers in that GPU's memory."""
    api = stand_in.cuda().api
    stand_in.cuda().load_driver()
    contexts_before = len(api.thread.contexts)
    clock = SimpleNamespace(perf_counter_ns=lambda: 0)
    monkeypatch.setattr(real_gpu, "time", clock)
    programs_end, labs_end = socket.socketpair()
    channel = Channel(labs_end, {})
    task = ChildTask(CaptureOptions(["app.py"]), "cuda", Grade.MEASURED, Gpu(), Hardware("stand-in"), tmp_path)
    service = Service(task, tmp_path, Remote(channel, protocol.Program), channel.defer)
    channel.handlers = service.handlers() | {"run": lambda: in_lab.pop()()}
    thread = threading.Thread(target=channel.serve, daemon=True)
    thread.start()
    connection = Connection(programs_end)
    lab = connection.lab
    in_lab = []

    pointer = ctypes.c_uint64()
    real_gpu.load_driver().cuMemAllocManaged(ctypes.byref(pointer), ctypes.c_size_t(16), 1)
    address = pointer.value
    numbers = host_bytes(address, 16).view(np.float32)
    numbers[:] = range(4)
    lab.context_create(CONTEXT)
    lab.mem_alloc(address, 16, "managed", None, 0, SITE, lambda: None)
    function = lab.module_get_function(lab.module_load_warp_kernel(isolate(add_one).description, str), 256)
    parameters = pack_launch_bounds((4,), 1).data + bytes(types.array_t(address, 0, 1, (4,), (4,))) * 2

    def run_in_lab(function):
        in_lab.append(function)
        return connection.channel.call("run")

    def finish():
        connection.finish()
        thread.join()
        service.recorder.finish(service.has_ended)
        return msgspec.json.decode((tmp_path / OUTCOME_FILE).read_bytes(), type=Outcome).row

    yield SimpleNamespace(
        connection=connection,
        api=api,
        pushed_contexts=lambda: len(api.thread.contexts) - contexts_before,
        clock=clock,
        device=service.session.device,
        address=address,
        numbers=numbers,
        launch=lambda: lab.submit(CONTEXT, records.Launch(function.handle, (1, 1, 1), parameters, (4,), 0), SITE),
        run_in_lab=run_in_lab,
        finish=finish,
    )
    connection.finish()


@pytest.mark.simulated_gpu
def test_captured_work_runs_once_in_the_programs_own_memory_and_is_saved(captured, tmp_path):
    captured.launch()
    assert captured.numbers.tolist() == [1, 2, 3, 4]
    captured.connection.lab.submit(CONTEXT, records.Fill(captured.address, 8, np.float32(9).tobytes()), SITE)
    captured.connection.lab.submit(CONTEXT, records.Fill(captured.address, 4, b"\0"), SITE)
    captured.connection.lab.submit(CONTEXT, records.Copy(captured.address + 12, captured.address + 4, 4), SITE)
    assert captured.numbers.tolist() == [0, 9, 3, 9] and captured.pushed_contexts() == 0
    assert captured.finish().timing.steps_us == pytest.approx({"add_one": 1, "(fill)": 2, "(copy)": 1})
    _, (snapshot,) = read_launches(tmp_path / "launches" / "add_one.zip")
    assert (snapshot.before["x"].tolist(), snapshot.after["x"].tolist()) == ([0, 1, 2, 3], [1, 2, 3, 4])


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    ("delays_ms", "status", "total_us"), [([0, 0.5, 0], "ok", 3), ([5, 0, 0], "ok", 2), ([5, 5, 5], "skipped", None)]
)
def test_a_launch_that_waits_for_the_host_has_no_gpu_time(captured, delays_ms, status, total_us):
    for delay_ms in delays_ms:
        captured.clock.perf_counter_ns = itertools.count(0, int(delay_ms * 1e6)).__next__
        captured.launch()
    row = captured.finish()
    assert captured.numbers.tolist() == [3, 4, 5, 6]
    assert (row.capture.kernels[0].status, row.time_us) == (status, pytest.approx(total_us))
    assert ("wait for the host" in markdown(compose.summary(results_of([row])))) == (5 in delays_ms)


@pytest.mark.simulated_gpu
def test_an_error_of_the_driver_fails_the_kernel_and_is_raised_in_the_program(captured, monkeypatch):
    monkeypatch.setattr(captured.api, "describers", [lambda *launch: raise_error(719)])
    with pytest.raises(RuntimeError, match="Launch 1: .*719: .*launch fail"):
        captured.launch()
    assert captured.finish().capture.kernels[0].status == "failed" and captured.pushed_contexts() == 0


@pytest.mark.simulated_gpu
def test_a_replacement_is_checked_in_memory_of_its_own_which_is_freed_again(captured):
    problem = problem_at(FAMILY, {"n": 100})

    def mismatch(plan):
        program = build(Variant("v", plan, False), problem, captured.device.platform)
        return captured.run_in_lab(lambda: verify(captured.device.load(program, InPlace({}, False)), problem).mismatch)

    assert mismatch(launches(1)) == ""
    assert "y[60] is nan" in mismatch(lambda a: [Launch(add_one, 60, [a.x, a.y])])
    reserved, _ = captured.api.lab.memory_get_info()
    captured.launch()
    assert reserved - captured.api.lab.memory_get_info()[0] == 2 * (400 + 2 * GUARD_BYTES)


@pytest.mark.gpu
def test_cupys_kernels_are_timed_on_a_gpu(tmp_path):
    done = support.captured(tmp_path, test_cupy.SOUND, "--device", "cuda")
    assert "last 3.0" in done.text and {"axpy", "square"} <= done.kernels.keys()
    if stand_in.is_installed():
        assert_nothing_is_called_measured(done)
    else:
        assert all(float(done.kernels[name]["median_us"]) > 0 for name in ("axpy", "square"))


@pytest.mark.simulated_gpu
def test_two_revisions_are_sampled_in_turn(stand_in_gpu):  # noqa: F811
    old, new = (stand_in_gpu.load(FAMILY, launches(count))[0].program for count in (2, 1))
    assert time_programs(old, new, stand_in_gpu.device, Experiment("add", seconds=0.01)).value == pytest.approx(2)


@pytest.mark.parametrize(("pair", "passes"), [(None, True), (Speedup(0.93, 0.92, 0.94), False)])
def test_interleaved_rounds_need_no_allowance_for_drift(pair, passes):
    old, new = (results_of([timed_case("v", us, device="cuda")]) for us in (100, 107))
    rounds = {(new.cases[0].identity, ""): pair} if pair else {}
    assert compare(old, new, 0.05, 0.05, Evidence(paired=rounds or {})).passes is passes
