"""A plan's prediction: its launches one after another, added up by step and by line."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from lab.model.gpus import GpuDescription
from lab.model.predictions import Bound, Prediction, StepPrediction
from lab.model.program import CopyOp, FillOp
from lab.model.results import Speedup, Verdict
from lab.predict.cache import Traffic, dram_traffic
from lab.predict.launches import Timed, time_of
from lab.predict.work import SECTOR, Touch, Work

RATIO_ERROR = 1.5
"""Most validated ratios of two times are within this factor of the measured. docs/validation.md has the shares."""
_LEAST_LINE_SHARE = 0.002


def moving(op: FillOp | CopyOp) -> Work:
    """The driver's own kernels are taken to be bound by memory alone."""
    touches = [Touch(op.storage, 0, op.nbytes, requested=0)]
    if isinstance(op, CopyOp):
        touches.append(Touch(op.source, op.nbytes, 0, requested=op.nbytes))
    return Work(op.name, touches if op.nbytes else [], cycles={"l2": np.array([len(touches) * op.nbytes / SECTOR])})


def predict(works: Sequence[Work], gpu: GpuDescription, is_warm: bool) -> Prediction:
    """From the launches of one run, in order."""
    traffics = dram_traffic(works, gpu, is_warm)
    by_step: dict[str, list[tuple[Work, Traffic, Timed]]] = {}
    lines: Counter[str] = Counter()
    for work, traffic in zip(works, traffics, strict=True):
        timed = time_of(work, traffic, gpu)
        by_step.setdefault(work.name, []).append((work, traffic, timed))
        blame = _blame(work, timed.bound)
        for n in np.flatnonzero(blame):
            lines[work.lines[n]] += timed.us * blame[n] / blame.sum()
    steps = [_step(name, launches, gpu) for name, launches in by_step.items()]
    total = sum(step.us for step in steps)
    shown = {line: round(float(us), 4) for line, us in lines.most_common() if line and us >= _LEAST_LINE_SHARE * total}
    moved = sum(traffic.read + traffic.written for traffic in traffics)
    return Prediction(float(total), steps, shown, sum(work.flops for work in works), float(moved))


def _blame(work: Work, bound: Bound) -> np.ndarray:
    """How much each line asks of the unit that bounds a launch."""
    if bound == "atomics" and work.hottest_line and not work.cycles["atomics"].any():
        return np.array(work.lines) == work.hottest_line
    if bound == "latency" and work.facts:
        return work.facts["waited"] + work.facts["warps"]
    unit = {"dram": work.facts.get("first"), "launch": work.cycles.get("issue")}.get(bound, work.cycles.get(bound))
    return np.zeros(1) if unit is None else unit


def _step(name: str, launches: list[tuple[Work, Traffic, Timed]], gpu: GpuDescription) -> StepPrediction:
    """A step's costliest launch stands for the others in all but time."""
    demands: dict[Bound, float] = {}
    for _, _, timed in launches:
        demands |= {unit: demands.get(unit, 0.0) + float(us) for unit, us in timed.demands.items()}
    us = float(sum(timed.us for _, _, timed in launches))
    bound = Timed(us, demands).bound
    work, traffic, timed = max(launches, key=lambda launch: launch[2].us)
    step = StepPrediction(name, len(launches), us, bound, {unit: round(each, 4) for unit, each in demands.items()})
    facts = {"dram_share": (traffic.read + traffic.written) / (timed.us * gpu.dram_gb_per_s * 1e3)}
    if residency := work.residency:
        fitting, in_use = residency.blocks, residency.in_use(work.blocks, gpu)
        step.occupancy, step.limited_by = (
            fitting * residency.warps_per_block / gpu.gpu.limits.warps,
            residency.limited_by,
        )
        at = int(_blame(work, bound).argmax())
        step.line = work.hottest_line if bound == "atomics" else work.lines[at]
        whole, here = (
            {key: float(pick(each)) for key, each in work.facts.items()} for pick in (np.sum, lambda a: a[at])
        )
        facts |= {
            "blocks": work.blocks,
            "starting_share": 1 - gpu.launch_us / timed.demands["launch"],
            "waves": work.blocks / (fitting * gpu.multiprocessors),
            "resident_warps": in_use * residency.warps_per_block,
            "block_us": timed.demands["latency"] / -(-work.blocks // (fitting * gpu.multiprocessors)),
            "instructions": whole["warps"],
            "active_lanes": whole["threads"] / max(whole["warps"], 1),
            "sectors_per_request": here["sectors"] / max(here["requests"], 1),
            "conflict_ways": here["passes"] / max(here["passes"] - here["conflicts"], 1),
            "is_contended": float(
                work.hottest_cycles / gpu.sm_clock_mhz >= timed.demands.get("atomics", np.inf) * 0.999
            ),
        }
    step.facts = {key: float(f"{value:.4g}") for key, value in facts.items()}
    return step


def judged(baseline_us: float, us: float, is_same_plan: bool) -> tuple[Speedup, Verdict]:
    """A speedup with the model's own error around it, and a verdict only where that leaves no doubt."""
    if is_same_plan or not us or not baseline_us:
        return Speedup(1.0, 1.0, 1.0), "equivalent" if is_same_plan else "inconclusive"
    ratio = baseline_us / us
    verdict: Verdict = "faster" if ratio > RATIO_ERROR else "slower" if ratio < 1 / RATIO_ERROR else "inconclusive"
    return Speedup(ratio, ratio / RATIO_ERROR, ratio * RATIO_ERROR), verdict
