"""Breaks a case's cost down by kernel, and computes the speedup of a program whose kernels were swapped."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from lab.model.captures import CapturedKernel
from lab.model.predictions import Bound, Prediction
from lab.model.results import CapturedRun, Case
from lab.timing.interval import predicted_speedup
from lab.timing.speedup import baseline_speedup, speedup_within, verdict_of

_SWAP_MARGIN = 0.03  # A swap that changes a program's time by a smaller share counts as equivalent.


@dataclass
class KernelCost:
    """The cost of one kernel in one case."""

    kernel: CapturedKernel
    cost: float | None  # In warp instructions for the grade "counted", and otherwise in µs. None if it was not timed.
    share: float | None  # Its share of the case's total cost.
    bound: Bound | Literal[""]  # The unit that bounds it, or "" if there is no prediction.
    occupancy: float | None
    is_estimate: bool  # It is a library's routine, whose cost is estimated from its passes.


@dataclass
class UntimedWork:
    """Work of a captured program that is not in its total."""

    name: str
    launches: int | None  # None if they were not even seen.
    reason: str


def kernel_costs(case: Case) -> dict[str, KernelCost]:
    """Return the kernels of a captured program, or the steps of a plan, by name and with the costliest first."""
    predictions = {step.name: step for step in case.prediction.steps} if case.prediction else {}
    costs: dict[str, float] = {name: counts.warp_instructions for name, counts in case.counts.items()}
    costs |= case.timing.steps_us if case.timing else {name: step.us for name, step in predictions.items()}
    if isinstance(case, CapturedRun):
        kernels = case.capture.kernels
    else:
        hashes = {stats.name: stats.hash for stats in case.kernels}
        launches = {name: step.launches for name, step in (predictions or case.counts).items()}
        kernels = [CapturedKernel(name, code=hashes.get(name, ""), launches=launches.get(name, 0)) for name in costs]
    total = sum(costs.values()) or 1
    estimated = set(case.estimated_steps)
    return {
        kernel.name: KernelCost(
            kernel,
            costs.get(kernel.name),
            share=costs[kernel.name] / total if kernel.name in costs else None,
            bound=predictions[kernel.name].bound if kernel.name in predictions else "",
            occupancy=predictions[kernel.name].occupancy if kernel.name in predictions else None,
            is_estimate=kernel.name in estimated,
        )
        for kernel in sorted(kernels, key=lambda kernel: -costs.get(kernel.name, -1))
    }


def prediction_of(run: CapturedRun, kernels: Collection[str]) -> Prediction | None:
    """Return the prediction for some kernels of a program, if they have one."""
    steps = [step for step in run.prediction.steps if step.name in kernels and step.us] if run.prediction else []
    return Prediction(sum(step.us for step in steps), steps) if steps else None


def total_cost(case: Case) -> float:
    """Return the cost of all kernels that were timed or counted."""
    return sum(entry.cost or 0 for entry in kernel_costs(case).values())


def untimed_kernels(run: CapturedRun) -> list[CapturedKernel]:
    """Return the kernels that ran, but whose cost is not known in some or all of their launches."""
    return [kernel for kernel in run.capture.kernels if untimed_launches(kernel)]


def untimed_launches(kernel: CapturedKernel) -> int:
    """Return how many of a kernel's launches are not in its cost. Older results say only whether any is."""
    return kernel.untimed_launches or (kernel.launches if kernel.status == "skipped" else 0)


def untimed_work(run: CapturedRun) -> list[UntimedWork]:
    """Return all that a program's total leaves out: launches of kernels and routines first, and then the rest."""
    kernels = [UntimedWork(kernel.name, untimed_launches(kernel), kernel.reason) for kernel in untimed_kernels(run)]
    return kernels + untimed_besides_kernels(run)


def untimed_besides_kernels(run: CapturedRun) -> list[UntimedWork]:
    """Return the work of other libraries, and the transfers."""
    capture = run.capture
    work = [
        UntimedWork(f"(any kernels of {library})", None, "Not timed: the lab does not see this library's launches.")
        for library in capture.uncaptured_libraries
    ]
    if capture.transfers:
        reason = f"Not timed: they move {capture.transferred_bytes:,} bytes between the host and the GPU."
        work.append(UntimedWork("(transfers)", capture.transfers, reason))
    return work


def estimated_share(case: Case) -> float:
    """Return the share of a case's cost that is an estimate for a library's routines."""
    return sum(entry.share or 0 for entry in kernel_costs(case).values() if entry.is_estimate)


def was_instrumented(kernel: CapturedKernel, run: CapturedRun) -> bool:
    """Return whether the PTX executor ran a kernel to its end, and so checked it for hazards and order dependence."""
    return kernel.status in ("ok", "wrong") and bool(kernel.code) and not run.grade.is_timed


def set_swap_speedup(original: CapturedRun, swapped: CapturedRun) -> None:
    """Store the speedup and the verdict of a program with replacement kernels, against the original program."""
    if not (original.time_us and swapped.time_us and swapped.capture.swapped):
        return
    if swapped.timing:
        # The two programs are separate runs, so the whole time is uncertain by the device's drift.
        swapped.speedup = speedup_within(original.time_us / swapped.time_us, swapped.grade.drift)
        swapped.verdict = verdict_of(swapped.speedup, _SWAP_MARGIN)
        original.speedup = baseline_speedup()
        original.verdict = "baseline"
    elif original.prediction and swapped.prediction:
        swapped.predicted_speedup = predicted_speedup(original.prediction, swapped.prediction)
        swapped.predicted_verdict = verdict_of(swapped.predicted_speedup, _SWAP_MARGIN)
        original.predicted_speedup = baseline_speedup()
        original.predicted_verdict = "baseline"
