"""Why a plan takes its time, in a sentence made from the model's terms."""

from lab.analysis.standings import Explained
from lab.model.predictions import Bound, Prediction, StepPrediction
from lab.report.words import at, number, plural, times

UNITS: dict[Bound, str] = {
    "dram": "DRAM",
    "l2": "L2",
    "l1": "L1",
    "shared": "shared memory",
    "fp32": "float32 arithmetic",
    "fp64": "float64 arithmetic",
    "int": "integer arithmetic",
    "sfu": "special functions",
    "tensor": "tensor cores",
    "issue": "instruction issue",
    "atomics": "atomics",
    "latency": "latency",
    "launch": "launches",
}
_SCATTERED = 8  # Sectors a request. Consecutive words take 4.
_DIVERGENT = 20  # Active lanes.
_MOVED = 1.1


def bound_by(prediction: Prediction) -> str:
    """Such as `bound by shared memory: 32-way bank conflicts at flip.cu:7`."""
    if (step := prediction.main) is None:
        return "launches nothing"
    share = sum(each.us for each in prediction.steps if each.bound == step.bound) / prediction.us
    return f"{'partly ' if share < 0.8 else ''}bound by {UNITS[step.bound]}{_detail(step, prediction)}"


def _detail(step: StepPrediction, prediction: Prediction) -> str:
    facts, where = step.facts, at(step.line) or f" in {step.name}"
    busy = f", busy {min(step.demands.get(step.bound, 0) / step.us, 1):.0%} of the time, most{where}"
    if step.bound == "dram":
        return f", at {facts['dram_share']:.0%} of peak, most{where}"
    if step.bound == "launch":
        launches = sum(each.launches for each in prediction.steps)
        if facts.get("starting_share", 0) > 0.5:
            return f": starting {facts['blocks']:,.0f} short blocks of {step.name}"
        return ": one, with little to do" if launches == 1 else f": {launches}, each with little to do"
    if step.occupancy is None:
        return where
    if step.bound == "latency":
        return f": a block takes {number(facts['block_us'])} µs, most{where}, {_crowding(step)}"
    if step.bound == "atomics":
        return f": they queue on one address{where}" if facts["is_contended"] else busy
    if step.bound == "shared" and facts["conflict_ways"] >= 1.5:
        return f": {facts['conflict_ways']:.0f}-way bank conflicts{where}"
    if step.bound in ("l1", "l2") and facts["sectors_per_request"] > _SCATTERED:
        return f": scattered accesses of {facts['sectors_per_request']:.0f} sectors a request{where}"
    return busy + (
        f", with {facts['active_lanes']:.0f} of 32 lanes active" if facts["active_lanes"] < _DIVERGENT else ""
    )


def _crowding(step: StepPrediction) -> str:
    """Why other blocks do not hide that."""
    waves = step.facts["waves"]
    if waves <= 1:
        return f"with {plural(int(step.facts['resident_warps']), 'warp')} on an SM"
    limit = "" if step.occupancy == 1 else f" at {step.occupancy:.0%} occupancy (limited by {step.limited_by})"
    return f"in {number(waves)} waves{limit}"


def why(explained: Explained, is_baseline: bool) -> str:
    """What bounds a contender. Then, what it saves of the baseline's bound, or how much more it asks of its own."""
    own, baseline = explained.own, explained.baseline
    text = bound_by(own)
    if is_baseline or baseline is None:
        return text
    unit = baseline.bound if own.us < baseline.us else own.bound
    ours, theirs = own.demand(unit), baseline.demand(unit)
    if max(ours, theirs) <= _MOVED * min(ours, theirs):
        return text
    if not ours or not theirs:
        return f"{text}; {'the baseline' if ours else 'it'} needs no {UNITS[unit]}"
    cost = "latency" if unit == "latency" else f"time in {UNITS[unit]}"
    return f"{text}; {times(ours / theirs)} the baseline's {cost}"
