"""Tests the functions that `export` makes of variants, by running a program that calls them."""

import ast

import pytest

from tests.lab.export.programs import run_user
from tests.support import lab, write
from tests.test_docs import blocks

FAMILIES = '''
import numpy as np
from lab import Call, CudaKernel, Family, Fill, Launch, Repeat

SOURCE = """
__constant__ float weights[3];
__device__ float bias;
extern "C" __global__ void blend(const float* points, const int* order, int n, float alpha, double* out) {
    extern __shared__ float staged[];
    const int i = threadIdx.x;
    staged[i] = bias;
    for (int k = 0; k < 3; k++) staged[i] += weights[k] * points[k * n + order[i]];
    out[i] += alpha * staged[i] / 2;
}"""

def make(rng, n=8, alpha=2.0):
    order = np.arange(n, dtype=np.int32)[::-1]
    return {"points": rng.random((n, 3), np.float32), "order": order, "alpha": alpha, "spare": np.ones(1)}

def reference(points, order, alpha):
    return {"lambda": alpha * (points[order] @ [1, 2, 3] + 5) + 0.1}

family = Family("sum", make, reference, dtypes={"lambda": np.float64})

def plan(a, bias=5, limit=2, flag=None):
    out = getattr(a, "lambda")
    symbols = {"weights": np.float32([1, 2, 3]), "bias": np.float32(bias)}
    args = [a.batch_last(a.points), a.table("order", a.order.host), len(out), a.alpha, out]
    launch = Launch(CudaKernel(SOURCE, "blend"), 8, args, block_dim=8, symbols=symbols, shared_bytes=50_000)
    return [Fill(out, 0.1), Repeat([launch], flag, limit)]

@family.variant(name='odd """ \\\\ name')
def odd(a):
    return plan(a)

@family.variant
def wrong(a):
    return plan(a, bias=4)

@family.variant
def looping(a):
    flag = a.scratch("flag", 1, np.int32)
    return [Fill(flag, 1), *plan(a, flag=flag)]

@family.variant
def converted(a):
    a.points = a.layout("with a fourth column", lambda points: np.pad(points, ((0, 0), (0, 1))), a.points)
    padded = a.scratch("padded", 10, np.float64)[:8]
    a.deliver("lambda", padded, "with two spare elements")
    setattr(a, "lambda", padded)
    return plan(a)

@family.variant
def calling(a):
    return [Call(print)]
'''

USER = """
import json
import numpy as np
import warp as wp
import fast_converted
import fast_kernels as fast

def refusal(function, **arguments):
    try:
        function(**arguments)
    except (TypeError, ValueError) as error:
        return str(error)

seen = {}
stream = wp.get_stream()
total = wp.empty(1)
for n in (100, 300):
    x = wp.ones(n)
    fast.total(x=x, total=total)
    seen[f"total of {n}"] = float(total.numpy()[0])
with wp.ScopedCapture() as captured:
    fast.total(x=x, total=total, stream=stream)
x.fill_(2.0)
wp.capture_launch(captured.graph)
seen["in a graph"] = float(total.numpy()[0])

y = wp.empty(1000)
x = wp.ones(1000)
fast.scale(x=x, y=y, stream=stream.cuda_stream)
seen["tuned"] = float(y.numpy().sum())

points = np.arange(24, dtype=np.float32).reshape(8, 3)
order = wp.array(np.arange(8)[::-1], dtype=int)
good = dict(points=wp.array(points.T.copy(), dtype=float), order=order, lambda_=wp.empty(8, dtype=wp.float64))
for alpha in (2.0, 3.0):
    fast.sum_(**good, alpha=alpha)
    seen[f"alpha {alpha}"] = bool(np.allclose(good["lambda_"].numpy(), alpha * (points[::-1] @ [1, 2, 3] + 5) + 0.1))

padded = wp.empty(10, dtype=wp.float64)
converted = wp.array(np.pad(points, ((0, 0), (0, 1))).T.copy(), dtype=float)
fast_converted.sum_(points_converted=converted, order=order, lambda_=padded)
seen["converted"] = bool(np.allclose(padded.numpy()[:8], 2 * (points[::-1] @ [1, 2, 3] + 5) + 0.1))

x = wp.ones(100)
seen["refusals"] = {
    "shape of 'x' is (7,)": refusal(fast.total, x=wp.ones(7), total=total),
    "type of 'x' is <i4": refusal(fast.total, x=wp.ones(100, dtype=int), total=total),
    "not contiguous": refusal(fast.total, x=wp.ones(200)[::2], total=total),
    "modulo 16": refusal(fast.total, x=wp.ones(101)[1:], total=total),
    "overlaps": refusal(fast.total, x=x, total=x[4:5]),
    "'total' is missing": refusal(fast.total, x=x),
    "on the GPU": refusal(fast.total, x=np.ones(100, np.float32), total=total),
    "'points_converted' is missing": refusal(fast_converted.sum_, **good | {"lambda_": padded}),
    "'alpha' is missing": refusal(fast.sum_, **good),
    "'alpha' is 4.0": refusal(fast.sum_, **good, alpha=4.0),
    "'order' has other contents": refusal(fast.sum_, **good | {"order": wp.zeros(8, dtype=int)}, alpha=2.0),
}
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("functions")
    write(folder / "total.py", blocks("docs/families.md", "python")[0])
    write(folder / "scale.py", blocks("docs/tuning.md", "python")[0])
    write(folder / "blend.py", FAMILIES)
    return folder


@pytest.fixture(scope="module")
def used(folder):
    lab(folder, "tune", "scale.py", "--device=predict", "--set=n=1000", "--out=tuned")
    lab(folder, "export", "total.py:atomic", "--set=n=100,300", "--out=fast_total.py")
    lab(folder, "export", "scale.py:strided", "--tuned=tuned", "--arch=90", "--arch=120", "--out=fast_scale.py")
    lab(folder, "export", 'blend.py:odd """ \\ name', "--set=alpha=2,3", "--out=fast_sum.py")
    lab(folder, "export", "blend.py:converted", "--out=fast_converted.py")
    write(folder / "fast_kernels.py", "from fast_total import *\nfrom fast_scale import *\nfrom fast_sum import *")
    return run_user(folder, USER)


def docstring_of(path):
    (function, *_) = (node for node in ast.parse(path.read_text()).body if isinstance(node, ast.FunctionDef))
    return " ".join(ast.get_docstring(function).split())


def test_a_function_gives_the_familys_answer_at_each_exported_size_and_in_a_graph(used):
    assert [used.printed[key] for key in ("total of 100", "total of 300", "in a graph")] == [100, 300, 600]
    assert {row["status"] for row in used.kernels.values()} == {"ok"}


def test_a_function_has_the_tuned_setting(used, folder):
    (winner,) = ast.literal_eval((folder / "tuned" / "best.json").read_text())
    setting = ", ".join(f"{name}={value}" for name, value in winner["parameters"].items())
    assert used.printed["tuned"] == 2000
    assert all(f"sm_{arch} with n=1000, {setting}" in docstring_of(folder / "fast_scale.py") for arch in (90, 120))
    assert f"block=({winner['parameters']['block']}, 1, 1)" in (folder / "fast_scale.py").read_text()


def test_symbols_tables_loops_patterns_and_layouts_are_exported(used, folder):
    assert used.printed["alpha 2.0"] and used.printed["alpha 3.0"]
    text = docstring_of(folder / "fast_sum.py")
    for words in ('\'odd """ \\ name\'', "of shape (3, 8). Its first axis is moved", "optional: spare"):
        assert words in text
    assert "import warp" not in (folder / "fast_sum.py").read_text()


def test_converted_inputs_and_delivered_outputs_are_arguments_in_their_own_layouts(used, folder):
    text = docstring_of(folder / "fast_converted.py")
    assert used.printed["converted"]
    assert "makes of points: with a fourth column" in text and "from byte 0: with two spare elements" in text


def test_other_arguments_are_refused(used):
    assert {words: text for words, text in used.printed["refusals"].items() if words not in (text or "")} == {}


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["blend.py:wrong"], 1, "is wrong on"),
        (["blend.py:calling"], 1, "calls Python"),
        (["blend.py:looping"], 2, "`Repeat` with a flag"),
        (["total.py:atomic", "--set=n=100", "--set=block_dim=32,64"], 2, "has another plan"),
    ],
)
def test_what_cannot_work_is_not_exported(folder, arguments, status, words):
    assert words in lab(folder, "export", *arguments, "--out=refused.py", status=status).text
    assert not (folder / "refused.py").exists()
