"""Compares two traces from start to end, and decides which of the differences that are left at the end matter."""

from collections.abc import Iterable

from lab.model.reviews import Cause, ChangedResult, Effect, ResultComparison
from lab.review.results.alignment import Alignment, Gap
from lab.review.results.blame import ArrayState, Walk, confirm
from lab.review.results.differences import differ_only_where_zero
from lab.review.results.noise import Noise
from lab.review.results.trace import Event, Trace, Version, Work, last_versions, used_versions


def compare_traces(old: Trace, new: Trace, alignment: Alignment, noise: Noise) -> ResultComparison:
    """Return how the results of the new trace differ from those of the old one."""
    walk = Walk(old, new, noise)
    for step in alignment.steps:
        if isinstance(step, Gap):
            walk.enter_gap(step)
        else:
            walk.take_step(step)
    _compare_final_arrays(walk, alignment)

    outcome = walk.outcome
    outcome.changes = _first_of_each_kernel(change for change in walk.found if change.effect is not Effect.NONE)
    outcome.has_other_inputs = any(change.cause is not Cause.CODE for change in walk.found)
    if not outcome.changes:
        lasting = {id(state.divergence.change) for state in walk.states.values() if state.divergence}
        outcome.without_effect = _first_of_each_kernel(change for change in walk.found if id(change) in lasting)
    _list_changed_kernels(walk)
    return outcome


def _compare_final_arrays(walk: Walk, alignment: Alignment) -> None:
    """Compare what the two programs leave behind."""
    for pair in alignment.final:
        walk.compare(pair, pair.new.name, walk.new.events[pair.new.writer])
    used_in_base = used_versions(walk.old)
    used = used_versions(walk.new)
    for array, state in walk.states.items():
        if not state.divergence or _was_fused_away(state, used_in_base):
            continue
        if not _is_intermediate(walk.new, array, state, used):
            confirm(state.divergence.change, Effect.REMAINS)
    if not walk.outcome.is_cut_short:
        _add_dropped_results(walk, alignment, used_in_base)


def _was_fused_away(state: ArrayState, used_in_base: set[Version]) -> bool:
    """Return whether an array differs only because the kernel that wrote it was fused with the one that read it."""
    assert state.divergence
    is_not_written = state.divergence.change.cause is Cause.MISSING_LAUNCH
    return is_not_written and state.divergence.latest.old in used_in_base and not state.readers


def _is_intermediate(trace: Trace, array: int, state: ArrayState, used: set[Version]) -> bool:
    """Return whether an array that differs to the end only carries values from one kernel to the next."""
    assert state.divergence
    old, new = state.divergence.latest
    is_temporary = array in trace.temporary
    if is_temporary and not used.isdisjoint(trace.events[new.writer].outputs.values()):
        return True
    readers = [step for step in state.readers if step.after or not used.isdisjoint(step.event.outputs.values())]
    # Otherwise the array may be a result too, of which unchanged kernels happen to use only a part.
    return bool(readers) and (
        is_temporary
        or any(step.event.work is Work.LAUNCH and step.anchor is None for step in readers)
        or differ_only_where_zero(old.summary, new.summary)
    )


def _add_dropped_results(walk: Walk, alignment: Alignment, used: set[Version]) -> None:
    """Add the arrays that the base leaves behind, and that the new revision does not compute at all."""
    base = walk.old
    paired = {old for old, _ in alignment.pairs()}
    paired_arrays = {old.array for old in paired}
    paired_roles = {(base.events[old.writer].kernel, old.name) for old in paired}
    for array, version in last_versions(base).items():
        writer = base.events[version.writer]
        if writer.work is not Work.LAUNCH or version in used or array in paired_arrays:
            continue
        # A loop may allocate an array in each pass, so only one that the program keeps is a result by itself.
        is_one_of_many = array in base.temporary or writer in walk.extra_passes
        if is_one_of_many and (writer.kernel, version.name) in paired_roles:
            continue
        is_scratch = array in base.temporary and not used.isdisjoint(writer.outputs.values())
        if not is_scratch and _has_new_contents(version, writer):
            walk.add_change(ChangedResult(writer.kernel, Cause.MISSING_LAUNCH, Effect.NOT_WRITTEN, version.name))


def _has_new_contents(version: Version, writer: Event) -> bool:
    before = next((each for each in writer.inputs.values() if each.array == version.array), version)
    return before.summary.digest != version.summary.digest


def _list_changed_kernels(walk: Walk) -> None:
    """Add to the outcome the changed kernels, and which of them were not compared or only at some launches."""
    outcome = walk.outcome
    trace = walk.new
    launches = [event for event in trace.events if event.work is Work.LAUNCH and event.code not in walk.old_codes]
    outcome.changed_kernels = frozenset(event.kernel for event in launches)
    outcome.indirect_writers = sorted(outcome.changed_kernels & trace.indirect_writers)
    outcome.untraced_locations = trace.untraced_locations
    if not outcome.changes:
        busy = {event.kernel for event in launches if _changes_a_value(event)}
        outcome.idle = sorted(outcome.changed_kernels - busy - trace.indirect_writers)
    for kernel in dict.fromkeys(event.kernel for event in launches if event.outputs):
        if not walk.compared_until[kernel]:
            (outcome.hidden_by_noise if kernel in walk.tried else outcome.without_counterpart).append(kernel)
        elif walk.compared_until[kernel] < walk.launch_counts[kernel] / 2:
            outcome.later_hidden_by_noise.append(kernel)


def _changes_a_value(event: Event) -> bool:
    before = {version.array: version.summary.digest for version in event.inputs.values()}
    return any(version.summary.digest != before.get(version.array) for version in event.outputs.values())


def _first_of_each_kernel(changes: Iterable[ChangedResult]) -> list[ChangedResult]:
    first: dict[str, ChangedResult] = {}
    for change in changes:
        first.setdefault(change.kernel, change)
    return list(first.values())
