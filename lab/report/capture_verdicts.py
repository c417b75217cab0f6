"""Words what is wrong with a captured program, or was not checked or timed. Reports never leave these out."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from lab.analysis.kernels import kernel_costs, untimed_kernels, was_instrumented
from lab.model.captures import CapturedKernel
from lab.model.hazards import CheckedBlocks, describe_hazards, partly_checked, unwaived
from lab.model.results import CapturedRun
from lab.report import formatting as fmt
from lab.report.document import Toned, Verdict
from lab.support.grouping import group_by


def capture_verdicts(runs: Sequence[CapturedRun]) -> list[Verdict]:
    """Return the verdicts on a program, and on the same program with replacements if there is a second run."""
    found = list(_run_verdicts(runs[0])) if len(runs) == 1 else _swap_verdicts(*runs)
    hazards = {hazard.identity: hazard for run in runs for hazard in run.hazards if not hazard.harmless}
    for waiver in runs[0].capture.waivers:
        if waived := describe_hazards([hazard for hazard in hazards.values() if waiver.covers(hazard)]):
            found.append(Verdict("waived", "caution", waiver.reason, waived))
        else:
            found.append(Verdict("warning", "caution", "", f"{waiver.reason} matched no hazard."))
    return list(dict.fromkeys(found))  # The two runs share most of their kernels.


def _swap_verdicts(original: CapturedRun, swapped: CapturedRun) -> list[Verdict]:
    """Return the verdicts on both runs of a program. Its own come last, and none seems to be a replacement's."""
    # What counts is how well the program with replacements was checked.
    outdated = [] if swapped.is_faulty else list(_gaps(original.capture.kernels))
    own = [
        replace(verdict, reason=f"In the original program: {verdict.reason}") if verdict.tone == "bad" else verdict
        for verdict in _run_verdicts(original)
        if verdict not in outdated
    ]
    already_faulty = {kernel.name for kernel in original.capture.kernels if kernel.status in ("wrong", "failed")}
    return [*_run_verdicts(swapped, already_faulty), *own]


def _run_verdicts(run: CapturedRun, already_faulty: Collection[str] = ()) -> Iterator[Verdict]:
    """Yield the verdicts on one run of a program, but not the faults of kernels that have been reported."""
    kernels = [entry.kernel for entry in kernel_costs(run).values() if entry.kernel.name not in already_faulty]
    if run.is_faulty and run.reason:
        yield Verdict(run.status, "bad", "", run.reason)
    for kernel in kernels:
        if kernel.status in ("wrong", "failed") and kernel.reason not in run.reason:
            yield Verdict(kernel.status, "bad", "" if kernel.name in kernel.reason else kernel.name, kernel.reason)
    if run.warning:
        yield Verdict("warning", "caution", "", run.warning)
    yield from _gaps(run.capture.kernels)
    skipped = (kernel for kernel in untimed_kernels(run) if kernel.status == "skipped")
    for reason, untimed in group_by(skipped, lambda kernel: kernel.reason).items():
        yield Verdict("not timed", "caution", _names(untimed), reason)


def _gaps(kernels: Sequence[CapturedKernel]) -> Iterator[Verdict]:
    """Yield the kernels that were not checked for hazards, and those that were checked only in part."""
    unchecked = [kernel for kernel in kernels if kernel.incomplete_check]
    for reason, group in group_by(unchecked, lambda kernel: kernel.incomplete_check).items():
        yield Verdict("hazards not checked", "caution", _names(group), reason)
    if sampled := [kernel for kernel in kernels if kernel.sampled and not kernel.incomplete_check]:
        least = min(sampled, key=lambda kernel: kernel.blocks.share)
        yield Verdict(partly_checked(_blocks_of(least)), "caution", _names(sampled))


def check_gap(run: CapturedRun, kernels: Collection[str] | None = None) -> str:
    """Name the largest gap in the check of a run or of some of its kernels, or return "" if there is none."""
    chosen = [kernel for kernel in run.capture.kernels if kernels is None or kernel.name in kernels]
    return next((verdict.label for verdict in _gaps(chosen)), "")


def _names(kernels: Sequence[CapturedKernel]) -> str:
    return ", ".join(kernel.name for kernel in kernels)


def _blocks_of(kernel: CapturedKernel) -> CheckedBlocks | None:
    """Return how many of a kernel's blocks were checked, which older results do not say."""
    return kernel.blocks if kernel.blocks.total else None


def hazard_cell(kernel: CapturedKernel, run: CapturedRun) -> str:
    """Return the kinds of a kernel's hazards, or why they are not known."""
    if not was_instrumented(kernel, run) and kernel.name not in run.estimated_steps:
        return Toned("failed", "bad") if kernel.status == "failed" else ""
    hazards = [hazard for hazard in run.hazards if hazard.kernel == kernel.name and not hazard.harmless]
    kinds = [
        hazard.kind if unwaived([hazard], run.capture.waivers) else f"{hazard.kind} (waived)" for hazard in hazards
    ]
    if kinds:
        return Toned(fmt.name_list(kinds), "bad" if kernel.status == "wrong" else "caution")
    if kernel.incomplete_check:
        return Toned("not checked", "caution")
    return Toned(partly_checked(_blocks_of(kernel)), "caution") if kernel.sampled else "none"


def order_cell(kernel: CapturedKernel, run: CapturedRun) -> str:
    """Say whether a kernel's results depend on the order of its atomics, if that is known."""
    if not was_instrumented(kernel, run):
        return ""
    if kernel.atomics:
        return "yes (atomics)"
    return "unknown" if kernel.incomplete_check or kernel.sampled else "no"
