"""Runs a program under capture, runs it again with any replacements, and stores the results."""

import itertools
import pickle
import signal
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from lab.analysis.kernels import set_swap_speedup
from lab.capture.executable.linkage import validate_executable
from lab.capture.observer import MemoryObserver
from lab.capture.processes import run_processes
from lab.capture.readback import largest_difference
from lab.capture.swap.lookup import find_replacements, validate_distinct
from lab.capture.task import OUTCOME_FILE, READBACK_FILE, TASK_FILE, ChildTask, Outcome, Replacement, swapped_in_name
from lab.devices import choose_devices, device_kind, open_device, resolve_gpu
from lab.errors import Failure, Fault, UsageError, unknown
from lab.execution.workers import Workers
from lab.formats.replacements import REPLACEMENTS_FILE
from lab.model.capture_options import CaptureOptions
from lab.model.grades import Grade
from lab.model.hazards import Waiver
from lab.model.platform import Gpu
from lab.model.results import CapturedRun, Hardware
from lab.ptx.hazards import validate_waivers
from lab.runner import loaders
from lab.runner.store import Store
from lab.support import environment
from lab.support.cache import write_atomically
from lab.support.termination import TERMINATED, Termination

_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)


def choose_device(options: CaptureOptions) -> str:
    """Return the full label of the device to capture on. Raise if it would have to ignore an option."""
    labels = choose_devices([options.device] if options.device else [], arch=options.arch)
    if options.swaps or options.arch is not None or options.is_executable:
        labels = [label for label in labels if device_kind(label).grade is not Grade.HOST]
        if not labels:
            option = "--swap" if options.swaps else "An executable" if options.is_executable else "--arch"
            raise UsageError(f"{option} is for GPU code, which cpu does not run. Use --device predict, ptx or cuda.")
    return min(labels, key=lambda label: device_kind(label).grade.rank)


def capture(
    options: CaptureOptions,
    command: str,
    store: Store,
    termination: Termination,
    observer: MemoryObserver | None = None,
) -> int:
    """Capture a program into `store`. Return the program's exit status.

    If the program succeeds, but a call of it was refused or its run with replacements is wrong or fails, return 1.
    After SIGTERM, the results so far are stored as unfinished, and the status says that the command was terminated.
    """
    assert store.folder
    device = choose_device(options)
    _validate_waivers(options.waivers)
    if options.is_executable:
        validate_executable(Path(options.program[0]))
    with Workers() as workers:  # Use workers, so that this process need not import the heavy packages.
        gpu, hardware = workers.call(_inspect_device, (device, options.arch))
        found = [workers.call(find_replacements, swap, import_scope=swap) for swap in options.swaps]
    replacements = list(itertools.chain(*found))
    validate_distinct(replacements)
    results = store.open()
    results.environment = environment.describe()
    results.command = command
    results.devices = {device: hardware}

    folder = store.folder.resolve()
    task = ChildTask(
        options, device, device_kind(device).grade, gpu, hardware, folder, (), observer or MemoryObserver()
    )
    with tempfile.TemporaryDirectory() as scratch:
        original = _run_child(task, Path(scratch, "original"), termination)
        results.environment = environment.with_program_versions(results.environment, original.versions)
        if replacements and not original.complete:
            original.row.remark("For that reason it was not run again with --swap.")
        status = original.row.capture.exit or int(original.complete and original.row.is_faulty)
        results.complete = original.complete and not replacements
        store.add([original.row])
        store.save()
        if replacements and original.complete:
            swapped = _run_swapped(task, replacements, original, Path(scratch), termination)
            status = status or int(swapped.row.is_faulty)
            results.complete = swapped.complete
            store.add([original.row, swapped.row])
            store.save()
    return TERMINATED if termination.is_requested else status


def _validate_waivers(waivers: Sequence[Waiver]) -> None:
    try:
        validate_waivers(waivers)
    except Fault as error:
        raise UsageError(f"--waive: {error}") from error


def _inspect_device(label_and_arch: tuple[str, int | None]) -> tuple[Gpu, Hardware]:
    """Return the GPU to build for, and a description of the device."""
    label, arch = label_and_arch
    if arch is not None:
        loaders.validate_arch(arch)
    gpu = resolve_gpu([label], lambda label: open_device(label, Gpu()).platform.gpu, arch)
    return gpu, open_device(label, gpu).hardware()


def _run_child(task: ChildTask, message_folder: Path, termination: Termination) -> Outcome:
    """Run the program to its end, and return what was recorded, with the program's exit status."""
    message_folder.mkdir()
    (message_folder / TASK_FILE).write_bytes(pickle.dumps(task))
    code, lab_code = run_processes(task, message_folder, termination)
    try:
        outcome = msgspec.json.decode((message_folder / OUTCOME_FILE).read_bytes(), type=Outcome)
    except FileNotFoundError:
        outcome = Outcome(task.empty_row(), complete=False)

    row = outcome.row
    code = code or lab_code
    row.capture.exit = code if code >= 0 else 128 - code  # As a shell reports death by a signal.
    is_terminated = termination.is_requested or code == -signal.SIGTERM
    outcome.complete &= not is_terminated  # The program may have handled the signal, and have exited as if it was done.
    # The status of a run with replacements is compared with the original's instead.
    if (code or not outcome.complete) and not task.replacements:
        row.status = "failed"
        row.failure = Failure.ERROR if outcome.complete or outcome.write_error else Failure.CRASH
        row.remark(f"The program ended with status {row.capture.exit}.")
        row.remark(row.warning)  # A call that failed is the likely cause.
        row.warning = ""
    if lab_code:
        row.remark(f"The lab's own process ended with status {lab_code}. It may have run out of memory.")
    if outcome.write_error:
        row.remark(f"A part of the capture could not be written: {outcome.write_error}.")
    if is_terminated:
        row.remark("It was stopped by SIGTERM, so these are only its launches up to then.")
    elif code < 0 and -code in _CRASH_SIGNALS and not lab_code:
        row.remark(f"It crashed on the host with {signal.Signals(-code).name}, so its last launches may be missing.")
    elif not (outcome.complete or outcome.write_error):
        row.remark("It ended abruptly or the disk is full, so its last launches may be missing.")
    return outcome


def _run_swapped(
    task: ChildTask, replacements: Sequence[Replacement], original: Outcome, scratch: Path, termination: Termination
) -> Outcome:
    """Run the program with the replacements whose kernels it launches, and compare it with the `original` run."""
    launched = [kernel.name for kernel in original.row.capture.kernels if kernel.code and kernel.status != "skipped"]
    used = [replacement for replacement in replacements if replacement.is_among(launched)]
    if not used:
        raise UsageError(f"Nothing to swap in these launches. {_why_unused(replacements[0], launched)}")
    print(f"Running again, with {swapped_in_name(used).replace('+', ', ')}:", file=sys.stderr, flush=True)
    swapped = _run_child(
        replace(task, options=replace(task.options, keep_mib=0), replacements=used), scratch / "swapped", termination
    )

    # Each launch has been verified. What remains is whether the program as a whole came out the same.
    row = swapped.row
    if not row.is_faulty and (not swapped.complete or row.capture.exit != original.row.capture.exit):
        row.status = "wrong" if swapped.complete else "failed"
        row.failure = None if swapped.complete else Failure.CRASH
        row.remark(
            f"The program ended with status {row.capture.exit} with the replacements, "
            f"and with status {original.row.capture.exit} without them."
        )
    if row.is_faulty:
        row.prediction = row.timing = None
    else:
        _compare_readback(original, swapped, scratch, max(replacement.tolerance for replacement in used))
        set_swap_speedup(original.row, row)
        if (verified := scratch / "swapped" / REPLACEMENTS_FILE).exists():
            _keep_for_export(verified, task.result_folder, row)
    unused = [replacement for replacement in replacements if replacement not in used]
    row.remarks += [
        f"'{each.variant}' was not used: '{each.subject}' was not launched." for each in unused if not each.set_name
    ]
    if skipped := [each.subject for each in unused if each.set_name]:
        row.remarks.append(f"Not launched, and so not replaced: {', '.join(skipped)}.")
    return swapped


def _keep_for_export(verified: Path, result_folder: Path, row: CapturedRun) -> None:
    """Put the file of the replacements that have passed into the result folder. A full disk must not lose the row."""
    try:
        write_atomically(result_folder / verified.name, verified.read_bytes())
    except OSError as error:
        row.remarks.append(f"The replacements could not be saved for `export`: {error.strerror}.")


def _why_unused(replacement: Replacement, launched: Sequence[str]) -> str:
    """Return a sentence that names a kernel that a replacement requires, and that the program has not launched."""
    if replacement.set_name:
        return f"The program launches none of the kernels that '{replacement.set_name}' replaces."
    has_first = 0 in map(replacement.position_of, launched)
    return unknown("kernel", replacement.kernels[-1 if has_first else 0].removesuffix(".*"), launched)


def _compare_readback(original: Outcome, swapped: Outcome, scratch: Path, tolerance: float) -> None:
    """Say in the swapped row how the values that the two runs read back differ. Past `tolerance`, that is a warning."""
    row = swapped.row
    files = (scratch / run / READBACK_FILE for run in ("original", "swapped"))
    difference, location = largest_difference(*files) or (None, "")
    if difference is None:
        row.remarks.append("The program copied nothing back to the host, so only the launches were compared.")
    elif original.readback_hash == swapped.readback_hash:
        row.remarks.append("Everything that the program read back has the same bits.")
    elif difference <= tolerance:
        row.remarks.append(
            f"The last arrays that the program read back differ by at most {difference:.1e}, "
            "relative to each array's largest value."
        )
    else:
        row.warning = (
            f"What the program read back at {location} differs by {difference:.1e} of its largest value. The program "
            f"amplifies rounding errors or depends on the order of some results, "
            f"or else the tolerance is too loose. {row.warning}"
        ).strip()
