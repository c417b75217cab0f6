"""The regression gate: two result folders in, a Markdown comment out."""

from dataclasses import dataclass, field

import numpy as np

from lab.errors import UsageError
from lab.measure.statistics import noise
from lab.model.experiment import point_text
from lab.model.results import Case, Results, Timing, figure
from lab.report.words import number, times

# How far the same code's time moves between separate runs. No interval within one run sees this.
DRIFT = {"cpu": 1.35, "cuda": 1.05}
_NOISY = 0.25
_EXACT = ("warp_instructions", "longest_warp", "sectors", "atomics", "launches", "registers", "spill_bytes")


@dataclass
class Comparison:
    """Each list holds rows of a table: the case, what changed, and its old and new value."""

    matched: int = 0
    regressions: list[list[str]] = field(default_factory=list)
    unchecked: list[list[str]] = field(default_factory=list)
    noisy: list[list[str]] = field(default_factory=list)
    improvements: list[list[str]] = field(default_factory=list)
    changes: list[list[str]] = field(default_factory=list)
    unmatched: list[list[str]] = field(default_factory=list)
    identical: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


def compare(old: Results, new: Results, threshold: float, count_threshold: float) -> Comparison:
    found = Comparison()
    before, after = ({_identity(case): case for case in results.cases} for results in (old, new))
    for identity, case in after.items():
        if (earlier := before.get(identity)) is None:
            found.unmatched.append([_name(case), "only in new", case.status])
            if case.status in ("wrong", "failed"):
                found.regressions.append([_name(case), case.reason[:300], "absent", case.status])
            continue
        found.matched += 1
        if _compare_status(earlier, case, found):
            if earlier.code == case.code and not case.calls_python:
                found.identical.append(_name(case))
            if [k.arch for k in earlier.kernels[:1]] == [k.arch for k in case.kernels[:1]] or not (
                earlier.kernels and case.kernels
            ):
                _compare_exactly(earlier, case, count_threshold, found)
            else:
                found.remarks.append("Counts and registers for different architectures are not compared.")
            machines = old.devices[earlier.device].name, new.devices[case.device].name
            if earlier.timing and case.timing and machines[0] != machines[1]:
                found.remarks.append(
                    f"Times on {case.device} are not compared: the hardware differs ({' against '.join(machines)})."
                )
            elif earlier.timing and case.timing:
                _compare_times(earlier, case, earlier.timing, case.timing, threshold, found)
    found.unmatched += [[_name(case), "only in old", case.status] for key, case in before.items() if key not in after]
    if not found.matched:
        raise UsageError("The two folders have no case in common. Run the same targets, devices and axes for both.")
    found.remarks += [f"The {age} run did not finish." for age, r in (("old", old), ("new", new)) if not r.complete]
    return found


def _identity(case: Case) -> tuple[str, ...]:
    experiment, variant, device, axes = case.identity
    return experiment, variant, device.removesuffix(":0"), axes


def _name(case: Case) -> str:
    return f"{case.experiment} {case.variant} on {case.device} ({point_text(case.axes)})".removesuffix(" ()")


def _compare_status(old: Case, new: Case, found: Comparison) -> bool:
    """Whether both are ok, so that there are figures to compare."""
    row = [_name(new), new.reason[:300] or "status", old.status, new.status]
    if new.status in ("wrong", "failed"):
        (found.changes if old.status in ("wrong", "failed") else found.regressions).append(row)
    elif new.status != old.status:
        (found.improvements if new.status == "ok" else found.unchecked).append(row)
    elif old.deterministic is not False and new.deterministic is False:
        found.regressions.append(
            [_name(new), "newly non-deterministic", "deterministic" if old.deterministic else "untested", "not"]
        )
    elif old.deterministic is False and new.deterministic:
        found.improvements.append([_name(new), "newly deterministic", "not", "deterministic"])
    return old.status == new.status == "ok"


def _compare_exactly(old: Case, new: Case, threshold: float, found: Comparison) -> None:
    for metric in _EXACT:
        a, b = figure(old, metric), figure(new, metric)
        if a is not None and b is not None and a != b:
            kind = (
                found.regressions
                if b > a * (1 + threshold)
                else found.improvements
                if a > b * (1 + threshold)
                else found.changes
            )
            kind.append(
                [_name(new), metric.replace("_", " ") + (f", {times(b / a)}" if a else ""), number(a), number(b)]
            )


def _compare_times(old: Case, new: Case, before: Timing, after: Timing, threshold: float, found: Comparison) -> None:
    """Disturbances only add time, so a slowdown must show in the quickest samples, and not just in the median."""
    if new.kind == "cuda" and before.method != after.method:
        found.remarks.append(f"Some times on {new.device} are not compared: they were taken by different methods.")
        return
    quick = float(np.percentile(after.samples_us, 10) / np.percentile(before.samples_us, 10))
    typical, limit = after.median_us / before.median_us, (1 + threshold) * DRIFT[new.kind]
    row = [_name(new), f"time, {times(typical)}", f"{number(before.median_us)} µs", f"{number(after.median_us)} µs"]
    unchanged = old.plan == new.plan and not new.calls_python
    scatter = max(noise(before.samples_us), noise(after.samples_us))
    if not unchanged and quick > limit:
        found.regressions.append(row)
    elif not unchanged and max(quick, typical) < 1 / limit:
        found.improvements.append(row)
    elif scatter > _NOISY or max(typical, 1 / typical) > limit:
        cause = "the plan is identical" if unchanged else f"samples scatter by {scatter:.0%}"
        found.noisy.append([row[0], f"{row[1]}; {cause}", *row[2:]])
