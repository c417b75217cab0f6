"""`profile`: an ordinary run for times and counts, then the same cases under Nsight, joined by NVTX range."""

import itertools
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from lab.devices.probe import choose, why_not
from lab.errors import UsageError
from lab.formats.results import read_results
from lab.model.results import Case, Profiled
from lab.nsight import tools
from lab.nsight.imports import grouped, read_export
from lab.nsight.metrics import COLLECTED, Launched
from lab.nsight.nsys import HOST_RANGE
from lab.runner.store import Store
from lab.runner.sweep import Request
from lab.support.ranges import CAPTURE, DOMAIN, MEASURE, safe_name

_OPTIONS = {
    "ncu": [
        *("--nvtx", "--nvtx-include", f"{DOMAIN}@{MEASURE}/", "--clock-control", "none", "--cache-control", "all"),
        *("--target-processes", "all", "--metrics", ",".join(COLLECTED)),
    ],
    "nsys": [
        *("profile", "-t", "cuda,nvtx", "-s", "none", "--cpuctxsw=none", "--cuda-graph-trace=node"),
        *("-c", "nvtx", "-p", f"{CAPTURE}@{DOMAIN}", "--capture-range-end=repeat::sync", "--kill=none"),
    ],
}
_REMEDIES = {
    "ERR_NVGPUCTRPERM": "You lack permission to read GPU counters. Run as root (in a container, with CAP_SYS_ADMIN), "
    "or load the driver with NVreg_RestrictProfilingToAdminUsers=0. --tool nsys needs no such permission.",
    "resource (is |was )?unavailable": "Another profiler or DCGM holds the counters. Stop or pause it.",
    "failed to connect to the CUDA driver": "ncu found no usable driver. See what nvidia-smi says.",
}


def vet(tool: str, request: Request) -> list[str]:
    """The devices to profile. Whatever would stop the profiler is raised before the ordinary run."""
    tools.require(tool)
    devices = [device for device in choose(request.devices) if device != "ptx"]
    if tool == "ncu":
        devices = [device for device in devices if device != "cpu"]
        if not devices:
            raise UsageError(
                f"ncu needs a GPU. {why_not('cuda') or 'Pass --device cuda.'} --tool nsys also traces a cpu run."
            )
    if not devices:
        raise UsageError("The ptx device has nothing to profile. Pass --device cuda or --device cpu.")
    return devices


def profile(tool: str, request: Request, devices: list[str], store: Store, console: Console) -> None:
    folders = (store.folder / (tool if n == 1 else f"{tool}-{n}") for n in itertools.count(1))
    (folder := next(folder for folder in folders if not folder.exists())).mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        inner = _run_command(replace(request, devices=devices, out=Path(scratch)))
        command = [str(tools.require(tool)), *_OPTIONS[tool], "-o", str(folder / "lab").replace("%", "%%"), *inner]
        console.print(f"LC_ALL=C {shlex.join(command)}", soft_wrap=True)
        with (folder / "log.txt").open("w") as log:
            status = subprocess.run(command, stdout=log, stderr=log, env=tools.in_c_locale(), check=False).returncode
        output = (folder / "log.txt").read_text(errors="replace")
        kept = f"The run without the profiler is in {store.folder}, and the tool's output in {folder / 'log.txt'}."
        if remedy := next((text for sign, text in _REMEDIES.items() if re.search(sign, output)), None):
            raise UsageError(f"{tool} failed. {remedy} {kept}")
        if not Path(scratch, "results.json").exists():
            raise UsageError(f"{tool} exited with status {status}: {output.strip()[-400:]}\n{kept}")
        cases = read_results(Path(scratch)).cases
    launches = [launch for report in sorted(folder.glob("*-rep")) for launch in read_export(report)]
    profiled = attribute(tool, launches, cases, store)
    if not profiled:
        raise UsageError(
            f"{tool} captured no kernels. See that a case is ok, and that the tool supports this GPU and driver. {kept}"
        )
    store.add(profiled)
    console.print(f"{tool} profiled {len(profiled)} cases. Its own reports are in {folder}.", soft_wrap=True)


def _run_command(request: Request) -> list[str]:
    selection = request.selection
    options = {
        "--device": ",".join(request.devices),
        "--variants": ",".join(selection.variants),
        "--inputs": selection.inputs,
        "--timeout": request.timeout,
        "--out": request.out,
    }
    flags = [f"{name}={value}" for name, value in options.items() if value] + [f"--set={s}" for s in selection.settings]
    return [sys.executable, "-m", "lab", "run", *request.targets, *flags, "--for-profile"]


def attribute(tool: str, launches: Sequence[Launched], cases: Sequence[Case], store: Store) -> list[Case]:
    """The stored cases, or for sizes that only the profiler ran, `cases`, each with the launches in its ranges."""

    def path(launch: Launched) -> tuple[str, ...]:
        return *(name for domain, name in launch.ranges if domain == DOMAIN and name != CAPTURE), launch.kernel

    found: dict[tuple[str, str], list[tuple[str, Launched]]] = {}
    for names, launch in grouped(launches, path).items():
        if len(names) == 5 and names[2] == MEASURE:
            found.setdefault((names[0], names[1]), []).append((names[3], launch))
    profiled = []
    for case in cases:
        steps = found.get((safe_name(case.experiment), safe_name(case.label)), [])
        if steps := [(step, each) for step, each in steps if each.kernel != HOST_RANGE or case.kind == "cpu"]:
            case = store.rows.get(case.identity, case)
            others = [entry for entry in case.profile if entry.tool != tool]
            case.profile = others + [
                Profiled(tool, step, each.kernel, each.calls, each.metrics) for step, each in steps
            ]
            profiled.append(case)
    return profiled
