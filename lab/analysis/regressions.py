"""The regression gate: what changed between two result folders, and whether that passes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lab.devices import kind_of
from lab.errors import UsageError
from lab.measure.statistics import noise
from lab.model.results import Case, Hardware, Results, Timing, figure

_NOISY = 0.25
_EXACT = ("warp_instructions", "longest_warp", "sectors", "atomics", "launches", "registers", "spill_bytes")


@dataclass
class Change:
    """`what` is `status`, `deterministic`, `time`, `predicted_time` or a metric. A time has its `scatter`."""

    case: Case
    what: str
    old: Any
    new: Any
    scatter: float | None = None


@dataclass
class Comparison:
    """Of the `matched` cases, `compared` are ok in both. A case in `unmatched` has None for the side that lacks it."""

    threshold: float
    count_threshold: float
    matched: int = 0
    compared: int = 0
    regressions: list[Change] = field(default_factory=list)
    unchecked: list[Change] = field(default_factory=list)
    noisy: list[Change] = field(default_factory=list)
    improvements: list[Change] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    unmatched: list[Change] = field(default_factory=list)
    identical: list[Case] = field(default_factory=list)
    stale: list[Case] = field(default_factory=list)
    doubtful: list[Case] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)
    other_hardware: dict[str, tuple[str, str]] = field(default_factory=dict)
    other_methods: set[str] = field(default_factory=set)
    other_models: set[str] = field(default_factory=set)
    other_architectures: bool = False

    @property
    def passes(self) -> bool:
        """A gate that checked less than before, or nothing, is not passed."""
        checked = self.compared or any(change.new == "ok" for change in self.improvements)
        return bool(checked) and not (self.regressions or self.unchecked or self.unfinished)


def compare(old: Results, new: Results, threshold: float, count_threshold: float) -> Comparison:
    """`threshold` is the share by which a time may grow beyond the drift, and `count_threshold` that for counts."""
    found = Comparison(threshold, count_threshold)
    found.unfinished = [age for age, results in (("old", old), ("new", new)) if not results.complete]
    before, after = ({_identity(case): case for case in results.cases} for results in (old, new))
    if not before.keys() & after.keys():
        raise UsageError("The two folders have no case in common. Run the same targets, devices and axes for both.")
    for identity, case in after.items():
        if (earlier := before.get(identity)) is None:
            found.unmatched.append(Change(case, "status", None, case.status))
            if case.is_faulty:
                found.regressions.append(Change(case, "status", "absent", case.status))
            continue
        found.matched += 1
        _compare_status(earlier, case, found)
        if case.carried_over:
            found.stale.append(case)
        elif earlier.status == case.status == "ok":
            _compare_figures(earlier, case, (old.devices[earlier.device], new.devices[case.device]), found)
    found.unmatched += [Change(case, "status", case.status, None) for key, case in before.items() if key not in after]
    return found


def _identity(case: Case) -> tuple[str, ...]:
    experiment, variant, device, axes = case.identity
    return experiment, variant, device.removesuffix(":0"), axes


def _compare_status(old: Case, new: Case, found: Comparison) -> None:
    status = Change(new, "status", old.status, new.status)
    determinism = Change(new, "deterministic", old.deterministic, new.deterministic)
    if new.is_faulty:
        (found.changes if old.is_faulty else found.regressions).append(status)
    elif new.status != old.status:
        (found.improvements if new.status == "ok" else found.unchecked).append(status)
    elif old.deterministic is not False and new.deterministic is False:
        found.regressions.append(determinism)
    elif old.deterministic is False and new.deterministic:
        found.improvements.append(determinism)


def _compare_figures(old: Case, new: Case, machines: tuple[Hardware, Hardware], found: Comparison) -> None:
    found.compared += 1
    if new.doubt:
        found.doubtful.append(new)
    if old.code == new.code and not new.calls_python:
        found.identical.append(new)
    if old.kernels and new.kernels and old.kernels[0].arch != new.kernels[0].arch:
        found.other_architectures = True
    else:
        _compare_exactly(old, new, found)
    if old.prediction and new.prediction and machines[0].key != machines[1].key:
        found.other_models.add(new.device)
    elif old.prediction and new.prediction:
        _weigh(Change(new, "predicted_time", old.prediction.us, new.prediction.us), found.threshold, found)
    if not (old.timing and new.timing):
        return
    if machines[0].name != machines[1].name:
        found.other_hardware[new.device] = machines[0].name, machines[1].name
    elif kind_of(new.device).on_gpu and _method(old.timing) != _method(new.timing):
        found.other_methods.add(new.device)
    else:
        _compare_times(old, new, old.timing, new.timing, found)


def _method(timing: Timing) -> str:
    """Stored results may leave unsaid that a graph's host time is hidden."""
    return timing.method.replace(" (host time hidden)", "")


def _compare_exactly(old: Case, new: Case, found: Comparison) -> None:
    for metric in _EXACT:
        before, after = figure(old, metric), figure(new, metric)
        if before is not None and after is not None:
            _weigh(Change(new, metric, before, after), found.count_threshold, found)


def _weigh(change: Change, threshold: float, found: Comparison) -> None:
    """For a figure that has no noise."""
    if change.new > change.old * (1 + threshold):
        found.regressions.append(change)
    elif change.old > change.new * (1 + threshold):
        found.improvements.append(change)
    elif change.old != change.new:
        found.changes.append(change)


def _compare_times(old: Case, new: Case, before: Timing, after: Timing, found: Comparison) -> None:
    """Disturbances only add time, so a slowdown must show in the quickest samples, and not just in the median."""
    quick = float(np.percentile(after.samples_us, 10) / np.percentile(before.samples_us, 10))
    typical, limit = after.median_us / before.median_us, (1 + found.threshold) * kind_of(new.device).drift
    unchanged = old.plan == new.plan and not new.calls_python
    scatter = max(noise(before.samples_us), noise(after.samples_us))
    change = Change(new, "time", before.median_us, after.median_us, None if unchanged else scatter)
    if not unchanged and quick > limit:
        found.regressions.append(change)
    elif not unchanged and max(quick, typical) < 1 / limit:
        found.improvements.append(change)
    elif scatter > _NOISY or max(typical, 1 / typical) > limit:
        found.noisy.append(change)
