"""Holds the ptx device against that of the first release, which it takes from git.

python benchmarks/executor.py speed      times, on one core, and peak memory
python benchmarks/executor.py plans      bits and counts of every built-in plan
python benchmarks/executor.py programs   the same for random programs. Records some for the tests.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
RELEASE = "5faa0d5"
PROGRAMS, RECORDED = 1000, 120
# Family, variant and axes. The first three are wide and need one trial, and the next two need all.
TIMED = [
    ("transport", "templated", {"tracks": 16384}),
    ("apply_ft", "gather", {"worlds": 4096}),
    ("solver_init", "per_constraint", {"worlds": 512}),
    ("apply_ft", "scatter", {"worlds": 4096}),
    ("jtdaj", "lower", {"worlds": 256}),
    ("jtdaj", "staged", {"worlds": 256}),
    ("solver_init", "per_env", {"worlds": 32}),
    ("transport", "templated", {"tracks": 32}),
]


def ask(tree: Path, question: str, argument: object) -> object:
    """Run `probe.py` with one tree's `lab`."""
    environment = os.environ | {"PYTHONPATH": str(tree), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, Path(__file__).with_name("probe.py"), question]
    done = subprocess.run(
        command, input=json.dumps(argument), env=environment, stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def speed(released: Path) -> None:
    """Print a Markdown table."""
    print("| plan | threads | executing alone, million thread instructions a second | ratio | whole case, s | ratio |")
    print("|---|--:|--:|--:|--:|--:|")
    for case in TIMED:
        old, new = (ask(tree, "times", case) for tree in (released, ROOT))
        rates = " → ".join(f"{new['instructions'] / each['alone'] / 1e6:,.0f}" for each in (old, new))
        alone, whole = (f"{old[name] / new[name]:.1f}×" for name in ("alone", "whole"))
        times = f"{old['whole']:.2f} → {new['whole']:.3f}"
        print(f"| {case[0]} `{case[1]}` | {new['threads']:,} | {rates} | {alone} | {times} | {whole} |", flush=True)
    for blocks in (1_000, 10_000, 100_000):
        print(f"Peak memory with {256 * blocks:,} threads on the same buffers: {ask(ROOT, 'memory', blocks)} MiB")


def plans(released: Path) -> None:
    """Bits are compared where the released executor found them to be the same in every order."""
    old, new = (ask(tree, "plans", None) for tree in (released, ROOT))
    differing = [name for name in old if any(old[name][key] != new[name][key] for key in old[name])]
    settled = sum("bits" in outcome for outcome in old.values())
    print(f"{len(old)} plans, {settled} of them deterministic. They differ in: {differing or 'none'}")


def programs(released: Path) -> None:
    """The recorded expectations are the released executor's."""
    from hypothesis import HealthCheck, Phase, given, settings

    sys.path.insert(0, str(ROOT))
    from tests.lab.ptx.programs import bodies

    drawn = []
    drawing = settings(max_examples=PROGRAMS, derandomize=True, phases=[Phase.generate], deadline=None)
    settings(drawing, suppress_health_check=list(HealthCheck))(given(bodies())(lambda body: drawn.append(body)))()
    old, new = (ask(tree, "programs", drawn) for tree in (released, ROOT))
    differing = [body for body, a, b in zip(drawn, old, new, strict=True) if a != b]
    print(f"{len(differing)} of {len(drawn)} programs differ.", *sorted(differing, key=len)[:5], sep="\n\n")
    opcodes, kept = set(), []
    for body, outcome in sorted(zip(drawn, old, strict=True), key=lambda pair: len(pair[0])):
        own = {word for word in body.split() if "." in word and "%" not in word}
        if len(own - opcodes) > 2 or (own - opcodes and len(kept) < RECORDED):
            opcodes |= own
            kept.append(json.dumps({"body": body, **outcome}))
    (ROOT / "tests/lab/ptx/recorded.jsonl").write_text("\n".join(kept) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        {"speed": speed, "plans": plans, "programs": programs}[sys.argv[1]](Path(folder))
