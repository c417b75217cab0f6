"""Tests the modules that `export` writes from `capture --swap`, by running programs that import them."""

import ast
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from tests.client.test_environments import environment_for
from tests.lab.export.programs import run_user, swap
from tests.support import ROOT, lab, write

CHAIN = "scale to add"
STORED = Path(__file__).parents[1] / "stored"

# Each scene runs twice: as it is, and with `replacing` in place of `block`. The results must agree.
SCENES = """
import contextlib, ctypes, gc, json, sys, threading, types, warnings
import fast_kernels
from kernels import *

def graph_of(work):
    with wp.ScopedCapture() as captured:
        work()
    return captured.graph

def inside(work):
    def scene(block):
        with block():
            work()
    return scene

def around_a_graph(block):
    with block():
        graph = graph_of(lambda: (chain(), pick()))
    wp.capture_launch(graph)
    wp.capture_launch(graph)

def within_a_graph(block):
    fresh = wp.array(np.arange(N)[::-1], dtype=int)
    with wp.ScopedCapture() as captured, block():
        chain(lambda: kept.append(wp.empty(8)))
        pick(order=fresh)
    wp.capture_launch(captured.graph)

@wp.kernel
def count_down(n: wp.array[int]):
    n[0] = n[0] - 1

def in_a_loop():
    left = wp.full(1, 3, dtype=int)
    body = lambda: (chain(), pick(), wp.launch(count_down, 1, [left]))
    wp.capture_launch(graph_of(lambda: wp.capture_while(left, body)))

def on_two_streams():
    other, stream = wp.zeros(N), wp.Stream()
    wp.synchronize()
    pick()
    pick(9.0, out=other, stream=stream)
    wp.synchronize()
    wp.copy(shifted, other)

def in_two_graphs():
    other, stream = wp.zeros(N), wp.Stream()
    graphs = graph_of(pick), graph_of(lambda: pick(9.0, out=other))
    wp.synchronize()
    wp.capture_launch(graphs[0])
    wp.capture_launch(graphs[1], stream)
    wp.synchronize()
    wp.copy(shifted, other)

def recorded():
    command = pick(record_cmd=True)
    command.launch()
    command.set_param_by_name("out", shifted)
    command.launch()

def edited():
    own = wp.clone(order)
    pick(order=own)
    own.fill_(5)
    pick(order=own, out=shifted)

def reused_address():
    memory = wp.clone(order)
    pick(order=wp.array(ptr=memory.ptr, dtype=int, shape=N))
    gc.collect()
    wp.launch(count_down, 1, [memory])
    pick(order=wp.array(ptr=memory.ptr, dtype=int, shape=N), out=shifted)

def written_by_the_graph():
    own = wp.clone(order)
    wp.capture_launch(graph_of(lambda: (own.zero_(), pick(order=own))))

def raising(block):
    with contextlib.suppress(ZeroDivisionError), block():
        chain(lambda: 1 / 0)

def in_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()

def with_another_library(work):
    sys.modules["jax"] = types.ModuleType("jax")
    try:
        work()
    finally:
        del sys.modules["jax"]

def differentiated():
    source, out = wp.clone(x, requires_grad=True), wp.zeros(N, requires_grad=True)
    with wp.Tape() as tape:
        pick(x=source, out=out)
    tape.backward(grads={out: wp.ones(N)})
    wp.copy(picked, source.grad)

def nested(block):
    with block(), block():
        chain()

kept = []
scenes = {
    "eager": inside(lambda: (chain(), chain(shifts=False), pick(), pick(gain=3))),
    "any time": inside(lambda: pick(-123.5)),
    "around a graph": around_a_graph,
    "within a graph": within_a_graph,
    "in a loop": inside(in_a_loop),
    "two streams": inside(on_two_streams),
    "two graphs": inside(in_two_graphs),
    "recorded": inside(recorded),
    "equal closure": inside(lambda: chain(scale=scaling(3.0))),
    "allocation": inside(lambda: chain(lambda: kept.append(wp.empty(8)))),
    "library and graph": inside(lambda: with_another_library(lambda: wp.capture_launch(graph_of(chain)))),
    "nested": nested,
    "declined before": inside(lambda: pick(dim=N // 2)),
    "other thread": inside(lambda: in_a_thread(pick)),
    "constant": inside(lambda: chain(scale=scaling(4.0))),
    "dim": inside(lambda: pick(dim=7)),
    "block": inside(lambda: pick(block_dim=32)),
    "scalar": inside(lambda: pick(gain=4)),
    "shape": inside(lambda: pick(x=ramp(2 * N))),
    "strides": inside(lambda: pick(x=ramp(2 * N)[::2])),
    "alignment": inside(lambda: pick(x=ramp(N + 1)[1:])),
    "overlap": inside(lambda: (wp.launch(scale, N, [x, scaled]), wp.launch(add, N, [scaled, x]), wp.copy(x, ramp()))),
    "aliasing": inside(lambda: (wp.launch(scale, N, [x, scaled]), wp.launch(add, N, [shifted, total]))),
    "contents": inside(lambda: pick(order=wp.array(np.arange(N), dtype=int))),
    "edited": inside(edited),
    "reused address": inside(reused_address),
    "written by the graph": inside(written_by_the_graph),
    "fill": inside(lambda: chain(scaled.zero_)),
    "launch": inside(lambda: chain(lambda: pick(x=scaled))),
    "read": inside(lambda: chain(lambda: kept.append(scaled.numpy().sum()))),
    "free": inside(lambda: chain(lambda: wp.empty(8))),
    "thread": inside(lambda: chain(lambda: in_a_thread(scaled.zero_))),
    "end": inside(lambda: wp.launch(scale, N, [x, scaled])),
    "exception": raising,
    "library": inside(lambda: with_another_library(chain)),
    "tape": inside(differentiated),
}

def results_of(scene, block):
    for array in (scaled, shifted, total, picked):
        array.zero_()
    scene(block)
    return np.array([array.numpy() for array in (scaled, shifted, total, picked)])

@contextlib.contextmanager
def replacing():
    with fast_kernels.replacing() as report:
        reports.append(report)
        yield

seen = {}
library = wp._src.context.runtime.core
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for name, scene in scenes.items():
        reports = []
        agrees = np.allclose(results_of(scene, contextlib.nullcontext), results_of(scene, replacing), rtol=1e-6)
        seen[name] = [bool(agrees), reports[-1].replaced, reports[-1].not_replaced]
caught = [each for each in caught if each.category is fast_kernels.NotReplacedWarning]
seen["warnings"] = [[each.filename.rpartition("/")[2], str(each.message)] for each in caught]

def fill_through_the_driver():
    words = map(ctypes.c_uint64, (scaled.ptr, 0, 4, wp.get_stream().cuda_stream))
    assert not ctypes.CDLL("libcuda.so.1").cuMemsetD8Async(*words)

try:
    with fast_kernels.replacing():
        graph_of(lambda: chain(fill_through_the_driver))
except RuntimeError as error:
    seen["overtaken"] = str(error)
seen["is undone"] = wp._src.context.runtime.core is library
print(json.dumps(seen))
"""

SHORT = """
import importlib.util, json
import fast_kernels
from kernels import *
with fast_kernels.replacing() as report:
    chain()
    pick(1.0)
print(json.dumps({
    "replaced": report.replaced, "reasons": report.not_replaced, "has lab": bool(importlib.util.find_spec("msgspec")),
    "sums": [float(total.numpy().sum()), float(picked.numpy().sum())],
}))
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    swap(folder)
    done = lab(folder, "export", "swapped")
    done.folder = folder
    return done


@pytest.fixture(scope="module")
def used(exported):
    return run_user(exported.folder, SCENES)


@pytest.mark.parametrize(
    ("scene", "chains", "gathers"),
    [
        ("eager", 2, 2),
        ("any time", 0, 1),
        ("around a graph", 1, 1),
        ("within a graph", 1, 1),
        ("in a loop", 1, 1),
        ("two streams", 0, 2),
        ("two graphs", 0, 2),
        ("recorded", 0, 2),
        ("equal closure", 1, 0),
        ("allocation", 1, 0),
        ("library and graph", 1, 0),
        ("nested", 1, 0),
        ("declined before", 0, 0),
        ("other thread", 0, 0),
    ],
)
def test_verified_launches_are_replaced_without_a_warning(used, scene, chains, gathers):
    agrees, replaced, not_replaced = used.printed[scene]
    assert (agrees, replaced.get(CHAIN, 0), replaced.get("gather", 0), not_replaced) == (True, chains, gathers, {})


@pytest.mark.parametrize(
    ("scene", "name", "reason", "replaced"),
    [
        ("constant", CHAIN, "code, constants and options of 'scale'", 0),
        ("dim", "gather", "dim of 'gather' is (7,), and was (64,)", 0),
        ("block", "gather", "block_dim of 'gather' is 32, and was 256", 0),
        ("scalar", "gather", "'gain' is 4, and was 2", 0),
        ("shape", "gather", "shape of 'x' is (128,), and was (64,)", 0),
        ("strides", "gather", "strides of 'x' is (8,), and was (4,)", 0),
        ("alignment", "gather", "address of 'x' modulo 16 is 4", 0),
        ("overlap", CHAIN, "overlaps", 0),
        ("aliasing", CHAIN, "'add.x' does not share memory with 'scale.out'", 0),
        ("contents", "gather", "'clock_order' has other contents", 0),
        ("edited", "gather", "'clock_order' has other contents", 1),
        ("reused address", "gather", "'clock_order' has other contents", 1),
        ("written by the graph", "gather", "a graph allocates or writes 'clock_order'", 0),
        ("fill", CHAIN, "wp_memset_device", 0),
        ("launch", CHAIN, "a launch that is not in the chain", 0),
        ("read", CHAIN, "ends early", 0),
        ("free", CHAIN, "wp_free_device", 0),
        ("thread", CHAIN, "wp_memset_device", 0),
        ("end", CHAIN, "the end of the `with` block", 0),
        ("exception", CHAIN, "the end of the `with` block", 0),
        ("library", CHAIN, "imported jax", 0),
        ("tape", "gather", "wp.Tape", 0),
    ],
)
def test_any_other_launch_runs_as_it_is_and_in_order(used, scene, name, reason, replaced):
    agrees, counts, not_replaced = used.printed[scene]
    assert (agrees, counts.get(name, 0)) == (True, replaced)
    assert reason in not_replaced[name]


def test_each_replacement_warns_once_at_the_programs_line(used):
    assert [file for file, _ in used.printed["warnings"]] == ["kernels.py"] * 2
    assert all("capture --swap" in text for _, text in used.printed["warnings"])


def test_a_graph_in_which_another_library_overtakes_a_chain_is_refused(used):
    assert "out of order" in used.printed["overtaken"] and used.printed["is undone"]


def test_the_exported_kernels_ran_without_a_hazard(used):
    assert int(used.kernels["fused"]["launches"]) >= 10 and int(used.kernels["by_table"]["launches"]) >= 10
    assert {row["status"] for row in used.kernels.values()} == {"ok"}
    assert used.kernels["fused"]["caller"].endswith("chain")


def test_the_module_says_what_it_holds_and_leaks_nothing(exported):
    text = (exported.folder / "fast_kernels.py").read_text()
    tree = ast.parse(text, feature_version=(3, 10))
    head = " ".join(ast.get_docstring(tree).split())
    for words in ("Verified in app.py", "simulated GPU", "any value of clock.time", "contents of clock_order"):
        assert words in head
    assert "only for the values of 'gain'" in head and "only for the values of 'gain'" in exported.text
    assert not any(secret in text for secret in ("unpublished", str(exported.folder), str(ROOT), sys.prefix))
    imported = [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    imported += [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"warp"}


def test_one_module_serves_several_gpus_and_releases_of_warp_without_the_lab(exported, tmp_path):
    python = [environment_for("1.18") / "bin" / "python"]
    swap(tmp_path, "--arch=80", python=python)
    shutil.copy(exported.folder / "fast_kernels.py", tmp_path)
    seen = run_user(tmp_path, SHORT, "--arch=80", python=python, out="before").printed
    assert not seen["replaced"] and "Warp is 1.18" in seen["reasons"]["gather"]
    lab(tmp_path, "export", exported.folder / "swapped", "swapped")
    seen = run_user(tmp_path, SHORT, "--arch=80", python=python).printed
    assert seen == {
        "replaced": {CHAIN: 1, "gather": 1},
        "reasons": {},
        "has lab": False,
        "sums": pytest.approx([288, 384]),
    }


def test_another_gpu_gets_the_originals(exported):
    seen = run_user(exported.folder, SHORT, "--arch=80", out="ampere").printed
    assert not seen["replaced"] and "the GPU is sm_80, and was sm_90" in seen["reasons"][CHAIN]


def test_nothing_is_exported_from_a_run_in_which_a_replacement_was_wrong(tmp_path):
    swap(tmp_path, "--swap", "swaps.py:fused", name="swaps.py:forgets_the_time", status=1)
    assert not (tmp_path / "swapped" / "replacements.zip").exists()
    assert "did not pass" in lab(tmp_path, "export", "swapped", status=1).text
    assert not (tmp_path / "fast_kernels.py").exists()


def test_bad_command_lines_are_refused(exported, tmp_path):
    folder = exported.folder / "swapped"
    write(tmp_path / "mine.py", "print('precious')")
    assert "did not write it" in lab(tmp_path, "export", folder, "--out", "mine.py", status=2).text
    assert "as it was captured" in lab(tmp_path, "export", folder, "--arch", "80", status=2).text
    assert "neither a result folder" in lab(tmp_path, "export", "absent", status=2).text
    earlier = STORED / "format_2"
    assert "has no replacements.zip" in lab(tmp_path, "export", earlier / "swap", status=2).text
    assert "--tuned" in lab(tmp_path, "export", earlier / "tune", status=2).text


LEFT_OUT = """
from kernels import *

@wp.kernel
def clip(x: wp.array[float]):
    if x[wp.tid()] > 100.0:
        x[wp.tid()] = 100.0

wp.launch(clip, N, [x])
for gain in range(18):
    pick(gain=gain)
"""

CLIPPING = """
from lab import Family

family = Family("clipping", replaces="clip")

@family.variant
def nothing(a):
    return []
"""


def test_launches_that_tested_nothing_or_are_too_many_are_left_out(tmp_path):
    write(tmp_path / "clipping.py", CLIPPING)
    swap(tmp_path, "--swap", "clipping.py:nothing", program=LEFT_OUT)
    text = lab(tmp_path, "export", "swapped").text
    assert "'clip' is left out. The original wrote nothing" in text and "over 16 different values of 'gain'" in text
    assert (tmp_path / "fast_kernels.py").read_text().count("ReplacementCase(") == 16


def test_replacements_of_format_1_are_exported(tmp_path):
    assert "replaces scale to add, gather" in lab(tmp_path, "export", STORED / "swapped").text
    module = runpy.run_path(str(tmp_path / "fast_kernels.py"))
    assert [len(case.launches) for case in module["_REPLACEMENTS"]] == [3, 2, 1, 1]
