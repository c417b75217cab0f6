"""Pairs the arrays of two traces, at the moments at which they should hold the same values.

Launches of the same code on arrays of the same shapes, and reads by the host, are the anchors.
The arrays of an anchor are paired by their position among its arguments.
Between two anchors lies a gap, in which kernels may have been changed, fused, split or added.
There, arrays are paired as the anchors pair them or else by their names, and their writes are matched by counting.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lab.review.results.anchors import match_anchors
from lab.review.results.links import Links
from lab.review.results.trace import Event, Trace, Version, Work, last_versions
from lab.support.grouping import group_by


class Pair(NamedTuple):
    """Two versions of an array that should hold the same values."""

    old: Version
    new: Version


@dataclass
class Step:
    """One event of the new trace, with all that can be compared around it."""

    event: Event
    anchor: Event | None = None  # The same work in the old trace.
    before: dict[str, Pair] = field(default_factory=dict)  # By the name of the event's argument.
    after: dict[str, Pair] = field(default_factory=dict)


@dataclass
class Gap:
    """The start of a stretch between two anchors."""

    old_events: Sequence[Event]
    new_events: Sequence[Event]
    missing: dict[int, Event]  # For arrays of the new trace that only the old one writes here: the launch that does.


@dataclass
class Alignment:
    """Two traces side by side."""

    steps: list[Step | Gap]
    final: list[Pair]  # The last versions of the paired arrays.

    def pairs(self) -> Iterator[Pair]:
        """Yield every pair in the order of the new trace."""
        for step in self.steps:
            if isinstance(step, Step):
                yield from (*step.before.values(), *step.after.values())
        yield from self.final


def align(old: Trace, new: Trace) -> Alignment:
    """Return the alignment of two traces."""
    anchors = list(match_anchors(old.events, new.events))
    links = Links(old, new)
    for old_index, new_index in reversed(anchors):  # Until an anchor says otherwise, the first one holds.
        links.add_anchor(old.events[old_index], new.events[new_index])
    ends = [*anchors, (len(old.events), len(new.events))]
    gaps = [
        (old.events[old_start + 1 : old_end], new.events[new_start + 1 : new_end])
        for (old_start, new_start), (old_end, new_end) in itertools.pairwise([(-1, -1), *ends])
    ]
    links.add_gaps([gap for gap in gaps if any(gap)])

    steps: list[Step | Gap] = []
    for (old_index, new_index), gap in zip(ends, gaps, strict=True):
        steps += _align_gap(*gap, links)
        if new_index < len(new.events):
            links.add_anchor(old.events[old_index], new.events[new_index])
            steps.append(_anchor_step(old.events[old_index], new.events[new_index]))

    return Alignment(steps, [] if old.is_cut_short or new.is_cut_short else list(_final_pairs(old, new, links)))


def _final_pairs(old: Trace, new: Trace, links: Links) -> Iterator[Pair]:
    """Yield the last versions of the arrays that stand for each other."""
    old_last, new_last = last_versions(old), last_versions(new)
    for new_array, old_array in links.old_of.items():
        pair = Pair(old_last[old_array], new_last[new_array])
        # If one revision swaps two buffers where the other copies back, one of them holds a copy or a stale state.
        works = old.events[pair.old.writer].work, new.events[pair.new.writer].work
        is_spare_buffer = old_array in links.relinked and works.count(Work.COPY) == 1
        if links.new_of[old_array] == new_array and not is_spare_buffer:
            yield pair
    old_copies = _unlinked_copies(old, old_last, links.new_of)
    for description, versions in _unlinked_copies(new, new_last, links.old_of).items():
        if len(old_copies.get(description, ())) == len(versions):
            yield from map(Pair, old_copies[description], versions)


def _unlinked_copies(trace: Trace, last: dict[int, Version], linked: dict[int, int]) -> dict[Hashable, list[Version]]:
    """Return the results that only copies and routines have written, by size and type, in their order in memory."""
    left = sorted(last.keys() - linked.keys() - trace.temporary, key=trace.addresses.__getitem__)
    taken = {version.array for event in trace.events if event.work is Work.LAUNCH for version in event.inputs.values()}
    copies = (
        last[array] for array in left if array not in taken and trace.events[last[array].writer].work is Work.COPY
    )
    return group_by(copies, lambda version: (version.summary.size, version.summary.dtype.str))


def _anchor_step(old: Event, new: Event) -> Step:
    """Pair the arrays of the same work before it, and after it those that either side has written."""
    step = Step(new, old)
    for (old_name, old_input), (name, new_input) in zip(old.inputs.items(), new.inputs.items(), strict=True):
        step.before[name] = Pair(old_input, new_input)
        if old_name in old.outputs or name in new.outputs:
            step.after[name] = Pair(old.outputs.get(old_name, old_input), new.outputs.get(name, new_input))
    return step


def _align_gap(old_events: Sequence[Event], new_events: Sequence[Event], links: Links) -> list[Step | Gap]:
    """Return the steps of the events between two anchors."""
    if not (old_events or new_events):
        return []
    old_writes = _writes_by_array(old_events)
    new_writes = _writes_by_array(new_events)
    steps = {event: Step(event) for event in new_events}
    for array, writes in new_writes.items():
        if counterparts := old_writes.get(links.old_of.get(array, -1)):
            # If one side writes the array twice where the other does so once, every second write has a counterpart.
            count = math.gcd(len(counterparts), len(writes))
            old_stride, new_stride = len(counterparts) // count, len(writes) // count
            matched = zip(counterparts[old_stride - 1 :: old_stride], writes[new_stride - 1 :: new_stride], strict=True)
            for (old_event, old_name), (event, name) in matched:
                steps[event].after[name] = Pair(old_event.outputs[old_name], event.outputs[name])
    missing = {
        links.new_of[array]: writes[-1][0]
        for array, writes in old_writes.items()
        if array in links.new_of and links.new_of[array] not in new_writes
    }
    return [Gap(old_events, new_events, missing), *steps.values()]


def _writes_by_array(events: Sequence[Event]) -> dict[int, list[tuple[Event, str]]]:
    """Return the launches that write each array, each with the name of that argument."""
    writes = defaultdict(list)
    for event in events:
        if event.work is Work.LAUNCH:
            for name, version in event.outputs.items():
                writes[version.array].append((event, name))
    return writes
