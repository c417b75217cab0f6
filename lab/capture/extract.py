"""Turns the saved launches of one captured kernel into a family file, with a zip of the launches beside it."""

import re
from pathlib import Path

import numpy as np

from lab.build.lower import build
from lab.capture.family_template import family_source
from lab.capture.infer_tolerances import Trial, infer_check_settings
from lab.capture.snapshot_policy import launches_file
from lab.capture.snapshots import attribute_name, record_byte_uses, saved_inputs
from lab.checking.outputs import run_for_outputs
from lab.devices import open_device
from lab.devices.base import InPlace
from lab.errors import Fault, Unsupported, UsageError, unknown
from lab.formats.launches import SavedKernel, Snapshot, read_launches, write_launches
from lab.formats.results import read_results
from lab.model.family import Family, Variant
from lab.model.plan import Arguments
from lab.model.platform import Gpu, Platform
from lab.model.problem import problem_from
from lab.model.program import Program
from lab.model.results import CapturedRun
from lab.model.steps import Launch, Step

_ATOMIC_INSTRUCTION = re.compile(r"\b(atom|red)\.")
_TRIALS_IN_OTHER_ORDERS = (1, 2)  # The PTX executor runs the threads in another order in each trial.


def extract(folder: Path, name: str, out: Path) -> str:
    """Write the family of the kernel `name` in a capture's folder to `out`. Return a summary for the user."""
    zip_file = out.with_suffix(".zip")
    if out.suffix != ".py" or out.exists() or zip_file.exists():
        raise UsageError(f"--out must name a new .py file with no {zip_file.name} beside it, and {out} does not.")
    _validate_extractable(folder, name)
    kernel, snapshots = read_launches(launches_file(folder, name))
    try:
        settings = infer_check_settings(_replay(kernel, snapshots))
    except (Fault, Unsupported) as error:
        raise UsageError(f"Kernel '{name}' cannot run by itself on its saved arguments. {error}") from error
    out.parent.mkdir(parents=True, exist_ok=True)
    write_launches(zip_file, kernel, snapshots)
    out.write_text(family_source(kernel, snapshots, settings, zip_file.name), encoding="utf-8")

    summary = f"Wrote {out}, and {len(snapshots)} of the kernel's launches in {zip_file}."
    if settings.wider:
        summary += f" Wider tolerance: {', '.join(settings.wider)}."
    if settings.unordered:
        summary += f" Compared as sets: {'; '.join(', '.join(names) for names in settings.unordered)}."
    if settings.ignored:
        summary += f" Not compared, since they differ from run to run: {', '.join(settings.ignored)}."
    return summary


def _validate_extractable(folder: Path, name: str) -> None:
    """Raise unless the folder holds saved launches of the kernel."""
    captured_run = next((row for row in read_results(folder).cases if isinstance(row, CapturedRun)), None)
    if captured_run is None:
        raise UsageError(f"{folder} holds no captured program. Name a folder that `capture` wrote.")
    kernels = {kernel.name: kernel for kernel in captured_run.capture.kernels}
    if name not in kernels:
        raise UsageError(unknown("kernel", name, kernels))
    if reason := kernels[name].unsaved_reason:
        raise UsageError(f"Cannot extract '{name}': {reason}.")


def replay_program(kernel: SavedKernel, snapshot: Snapshot, platform: Platform) -> Program:
    """Return a program that repeats one saved launch."""

    def original(a: Arguments) -> list[Step]:
        values = [getattr(a, attribute_name(field.name)) for field in kernel.fields]
        block = snapshot.block or kernel.block
        return [
            Launch(
                kernel,
                snapshot.dim,
                values,
                block_dim=block,
                max_blocks=snapshot.max_blocks,
                shared_bytes=snapshot.shared_bytes,
            )
        ]

    # This reference only declares the outputs. Nothing is compared with it.
    outputs = {name: np.zeros(values.shape, values.dtype) for name, values in snapshot.after.items()}
    family = Family(kernel.name, make=lambda rng: {}, reference=lambda: outputs)
    problem = problem_from(family, saved_inputs(kernel, snapshot))
    return build(Variant("original", original, False), problem, platform)


def _replay(kernel: SavedKernel, snapshots: list[Snapshot]) -> list[Trial]:
    """Run each launch again, and if it has atomics also in other orders. Record in the snapshots what they write."""
    device = open_device("ptx", Gpu.typical(kernel.binary.stats.arch))
    trials = []
    for snapshot in snapshots:
        memory = {name: values.copy() for name, values in snapshot.before.items()}
        addresses = {name: values.ctypes.data for name, values in memory.items()}
        uses = device.trace_byte_uses(
            replay_program(kernel, snapshot, device.platform), InPlace(addresses, instrumented=False)
        )
        record_byte_uses(snapshot, uses or {})
        trials.append(Trial(snapshot, memory))

    # An array that any launch writes is an output of every launch.
    outputs = {name for snapshot in snapshots for name in snapshot.after}
    for snapshot in snapshots:
        snapshot.after = {
            name: values for name, values in (snapshot.before | snapshot.after).items() if name in outputs
        }
        if _ATOMIC_INSTRUCTION.search(kernel.binary.ptx or ""):
            loaded = device.load(replay_program(kernel, snapshot, device.platform))
            for number in _TRIALS_IN_OTHER_ORDERS:
                trials.append(Trial(snapshot, run_for_outputs(loaded, number)))
    return trials
