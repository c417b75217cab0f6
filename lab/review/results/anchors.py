"""Finds the anchors of two traces, which are the events that are the same work in both."""

import bisect
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from lab.review.results.trace import Event, Version, Work

_LOOKAHEAD = 2000  # How many anchors of the base are searched for a place at which the two traces go on together.
_NEARBY = 16  # How far away a launch may be that is a better match than the next one with its code.


def _token(event: Event) -> Hashable:
    """Return a value that is equal for events that can be the same work, or None for an event that is no anchor."""
    if event.work in (Work.COPY, Work.HOST_WRITE):
        return None
    return event.work, event.code, *(version.summary.size for version in event.inputs.values())


class _Cursor:
    """A position in the events of one trace that may be anchors."""

    def __init__(self, events: Sequence[Event], other_events: Sequence[Event]) -> None:
        common = set(map(_token, other_events)) - {None}
        self.events = events
        self.indices = [index for index, event in enumerate(events) if _token(event) in common]
        self.tokens = [_token(events[index]) for index in self.indices]
        self.positions = defaultdict(list)
        for position, token in enumerate(self.tokens):
            self.positions[token].append(position)
        self.position = 0

    @property
    def token(self) -> Hashable:
        return self.tokens[self.position] if self.position < len(self.tokens) else None

    def event_at(self, position: int) -> Event:
        return self.events[self.indices[position]]

    def upcoming(self, token: Hashable, limit: int) -> list[int]:
        """Return the next positions of a token, from the present one on."""
        start = bisect.bisect_left(self.positions[token], self.position)
        return self.positions[token][start : start + limit]

    def remaining(self, token: Hashable) -> int:
        return len(self.positions[token]) - bisect.bisect_left(self.positions[token], self.position)

    def loop_length(self) -> float:
        """Return the length of the loop that starts another pass here, or infinity if none does."""
        end = bisect.bisect_left(self.positions[self.token], self.position)
        for start in reversed(self.positions[self.token][max(end - _NEARBY, 0) : end]):
            length = self.position - start
            if self.tokens[start : self.position] == self.tokens[self.position : self.position + length]:
                return length
        return math.inf


def match_anchors(old_events: Sequence[Event], new_events: Sequence[Event]) -> Iterator[tuple[int, int]]:
    """Yield the indices of the events that are the same work in both traces.

    This goes forward and skips as little as it can. A diff would be free to match one time step with another.
    """
    old, new = _Cursor(old_events, new_events), _Cursor(new_events, old_events)
    while old.token and new.token:
        if old.token != new.token:
            _skip_to_next_match(old, new)
        elif _has_better_match(old, new):
            old.position += 1
        elif _has_better_match(new, old):
            new.position += 1
        else:
            yield old.indices[old.position], new.indices[new.position]
            old.position += 1
            new.position += 1


def _skip_to_next_match(old: _Cursor, new: _Cursor) -> None:
    """Skip a further pass of a loop that the other trace has left, or else as few events as possible."""
    old_skip, new_skip = 1, 1
    nearest = math.inf
    for skipped, token in enumerate(old.tokens[old.position : old.position + _LOOKAHEAD]):
        if skipped >= nearest:
            break
        if (found := new.upcoming(token, 1)) and skipped + found[0] - new.position < nearest:
            old_skip, new_skip = skipped, found[0] - new.position
            nearest = old_skip + new_skip
    # If both are in a loop, the inner one is that which has ended in the other trace.
    looping, other = sorted((old, new), key=_Cursor.loop_length)
    length = looping.loop_length()
    # A launch that only the other trace has in its loop is no sign that the loop has ended there.
    follows_loop = looping.remaining(other.token) >= other.remaining(other.token)
    if (
        follows_loop
        and length < other.loop_length()
        and other.token not in looping.tokens[looping.position : looping.position + int(length)]
    ):
        looping.position += int(length)
    else:
        old.position += old_skip
        new.position += new_skip


def _has_better_match(own: _Cursor, other: _Cursor) -> bool:
    """Return whether a later launch of this code in `own` has arrays more like the other's.

    Unless `own` has such launches to spare, they may only have changed places, so the arrays must be equal.
    """
    spare = own.remaining(own.token) - other.remaining(own.token)
    target = other.event_at(other.position)
    if spare <= 0:
        return target.work is Work.LAUNCH and _has_moved(own, target)

    def likeness(position: int) -> int:
        pairs = zip(own.event_at(position).inputs.values(), target.inputs.values(), strict=True)
        return sum(
            2 * (mine.summary.digest == theirs.summary.digest) + (_origin(own, mine) == _origin(other, theirs))
            for mine, theirs in pairs
        )

    first, *later = (at for at in own.upcoming(own.token, min(spare, _NEARBY) + 1) if at <= own.position + _NEARBY)
    return any(likeness(position) > likeness(first) for position in later)


def _has_moved(own: _Cursor, target: Event) -> bool:
    """Return whether a nearby launch has the inputs of the target, and the next one has other arrays."""

    def digests(event: Event) -> list[str]:
        return [version.summary.digest for version in event.inputs.values()]

    def arrays(event: Event) -> list[int]:
        return [version.array for version in event.inputs.values()]

    first, *later = (own.event_at(at) for at in own.upcoming(own.token, _NEARBY) if at <= own.position + _NEARBY)
    wanted = digests(target)
    return digests(first) != wanted and any(digests(each) == wanted and arrays(each) != arrays(first) for each in later)


def _origin(cursor: _Cursor, version: Version) -> tuple[str, str]:
    return cursor.events[version.writer].kernel, version.name
