"""Decides which array of one trace stands for which array of another."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from lab.review.results.trace import Event, Trace, Work, last_versions, used_versions


class Links:
    """Which array of the new trace stands for which of the old one."""

    def __init__(self, old: Trace, new: Trace) -> None:
        self.old_of: dict[int, int] = {}
        self.new_of: dict[int, int] = {}
        self.relinked: set[int] = set()  # The old arrays for which several new ones have stood.
        # The arrays whose last version no later launch takes. Those are what a program leaves behind.
        self.old_results, self.new_results = (
            {array for array, version in last_versions(trace).items() if version not in used}
            for trace, used in ((old, used_versions(old)), (new, used_versions(new)))
        )

    def add(self, old_array: int, new_array: int) -> None:
        if self.new_of.get(old_array, new_array) != new_array:
            self.relinked.add(old_array)
        self.old_of[new_array] = old_array
        self.new_of[old_array] = new_array

    def add_anchor(self, old: Event, new: Event) -> None:
        for old_version, new_version in zip(old.inputs.values(), new.inputs.values(), strict=True):
            self.add(old_version.array, new_version.array)

    def add_gaps(self, gaps: Sequence[tuple[Sequence[Event], Sequence[Event]]]) -> None:
        """Link the arrays that no anchor has. The best evidence is used first.

        A launch may have moved past an anchor, so its arrays are also looked for in the other gaps.
        """
        old_events, new_events = ([event for gap in gaps for event in gap[side]] for side in (0, 1))
        for keys_in_gap, keys_across_gaps in _LINK_KEYS:
            for gap in gaps:
                self._add_by_likeness(*gap, keys_in_gap)
            self._add_by_likeness(old_events, new_events, keys_across_gaps)

    def _add_by_likeness(
        self, old_events: Sequence[Event], new_events: Sequence[Event], keys: Sequence["_LinkKey"]
    ) -> None:
        for key in keys:
            old_groups = _group_arrays(old_events, self.new_of, self.old_results, key)
            for description, new_arrays in _group_arrays(new_events, self.old_of, self.new_results, key).items():
                # If one side has more, as after a kernel was split, its last ones hold the finished values.
                for old_array, new_array in zip(old_groups[description][::-1], new_arrays[::-1], strict=False):
                    if old_array not in self.new_of and new_array not in self.old_of:
                        self.add(old_array, new_array)


class _Use(NamedTuple):
    """How a launch uses an array."""

    kernel: str
    argument: str
    size: int
    dtype: str
    is_written: bool
    is_result: bool


_LinkKey = Callable[[_Use, Event], Hashable]


def _same_work(use: _Use, event: Event) -> Hashable:
    return use.argument, event.code, *event.values.values(), *(each.summary.digest for each in event.inputs.values())


def _same_inputs(use: _Use, event: Event) -> Hashable:
    """Tell apart the launches of one kernel on several sets of arrays, and kernels that share a name."""
    digests = (version.summary.digest for version in event.inputs.values())
    return use.is_result and (use._replace(kernel=use.kernel.partition(".")[0]), *digests)


# Each round has the keys that hold within one gap, and then those that hold across all gaps.
_LINK_KEYS: Sequence[tuple[Sequence[_LinkKey], Sequence[_LinkKey]]] = (
    ([_same_work], [_same_work]),
    ([lambda use, _: use], [_same_inputs, lambda use, _: use.is_written and use.is_result and use]),
    (
        [
            lambda use, _: use._replace(kernel=""),
            lambda use, _: use.is_written and use.is_result and use._replace(kernel="", argument=""),
            lambda use, _: (use.kernel, use.argument),
            lambda use, _: (use.argument, use.size),
            lambda use, _: use.is_written and use._replace(kernel="", argument=""),
        ],
        [lambda use, _: use.is_written and use.is_result and use._replace(kernel="")],
    ),
)


def _group_arrays(
    events: Sequence[Event], linked: dict[int, int], results: set[int], key: _LinkKey
) -> dict[Hashable, list[int]]:
    """Return the arrays that have no link yet, grouped by the key of each use, and in the order of their first use."""
    groups: dict[Hashable, dict[int, None]] = defaultdict(dict)
    for event in events:
        if event.work is not Work.LAUNCH:
            continue
        for name, version in event.inputs.items():
            if version.array not in linked:
                argument = name.removesuffix("_in").removesuffix("_out")
                summary = version.summary
                is_written = name in event.outputs
                use = _Use(
                    event.kernel, argument, summary.size, summary.dtype.str, is_written, version.array in results
                )
                if description := key(use, event):
                    groups[description][version.array] = None
    return defaultdict(list, {description: list(arrays) for description, arrays in groups.items()})
