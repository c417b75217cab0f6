"""CUDA's graphs as lists of Python calls, so that each launch of a replay can be watched.

Work runs in the order in which it was queued, whatever its stream. That is one of the orders that a GPU may take.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lab.capture.memory import Allocation, Allocations

Node = Callable[[], object]
_CURRENT = 2**64 - 1  # Warp's name for the stream that is set.


def value_of(argument: Any) -> Any:
    """A number that ctypes may have wrapped."""
    return getattr(argument, "value", argument)


@dataclass(eq=False)
class _Recording:
    """From `capture_begin` to `capture_end`. Work goes to `nodes`, which may be a condition's body."""

    number: int
    holds: list[Allocation]
    nodes: list[Node] = field(default_factory=list)


class Graphs:
    """Has a method for each of Warp's native functions on graphs, named without the `wp_cuda_`.

    `is_set` reads a condition, and `testing` is called once for each kernel that a GPU would launch to read it.
    """

    def __init__(self, allocations: Allocations, is_set: Callable[[int], bool], testing: Callable[[], Node]) -> None:
        self.allocations, self.is_set, self.testing = allocations, is_set, testing
        self.numbers = itertools.count(1)
        self.current: int | None = None
        self.recordings: dict[int | None, _Recording] = {}  # By each stream or event that has joined.
        self.graphs: dict[int, tuple[_Recording, list[Node]]] = {}

    def submit(self, work: Node, stream: Any = _CURRENT) -> bool:
        """Do the work now, or at each replay if its stream is being recorded."""
        if recording := self._recording(stream):
            recording.nodes.append(work)
        else:
            work()
        return True

    def hold(self, allocation: Allocation) -> None:
        """Memory that is allocated while a graph is recorded lasts as long as the graph."""
        for recording in set(self.recordings.values()):
            recording.holds.append(allocation)

    def join(self, joining: Any, other: Any) -> None:
        """A stream or an event that follows a recorded one is recorded too."""
        if recording := self._recording(other):
            self.recordings.setdefault(value_of(joining), recording)

    def _recording(self, stream: Any) -> _Recording | None:
        return self.recordings.get(self.current if value_of(stream) == _CURRENT else value_of(stream))

    def _new(self, recording: _Recording, nodes: list[Node], out: Any) -> list[Node]:
        if out is not None:
            out._obj.value = next(self.numbers)
            self.graphs[out._obj.value] = recording, nodes
        return nodes

    def _body(self, recording: _Recording, out: Any) -> list[Node]:
        return self._new(recording, [], out)

    def stream_is_capturing(self, stream: Any) -> bool:
        return self._recording(stream) is not None

    def stream_get_capture_id(self, stream: Any) -> int:
        recording = self._recording(stream)
        return recording.number if recording else 0

    def graph_begin_capture(self, context: Any, stream: Any, external: int, mode: int) -> bool:
        self.recordings[stream] = _Recording(next(self.numbers), list(self.allocations.held.values()))
        return True

    def graph_end_capture(self, context: Any, stream: Any, out: Any) -> bool:
        recording = self.recordings[stream]
        self.recordings = {key: other for key, other in self.recordings.items() if other is not recording}
        self._new(recording, recording.nodes, out)
        return True

    def graph_pause_capture(self, context: Any, stream: Any, out: Any) -> bool:
        recording = self.recordings.pop(stream)
        self._new(recording, recording.nodes, out)
        return True

    def graph_resume_capture(self, context: Any, stream: Any, graph: Any) -> bool:
        recording, nodes = self.graphs[value_of(graph)]
        self.recordings[stream], recording.nodes = recording, nodes
        return True

    def graph_insert_if_else(
        self, context: Any, stream: Any, arch: int, ptx: bool, condition: Any, on_true: Any, on_false: Any
    ) -> bool:
        recording, address = self.recordings[stream], _address(condition)
        bodies = self._body(recording, on_false), self._body(recording, on_true)
        recording.nodes += [self.testing(), lambda: _replay(bodies[self.is_set(address)])]
        return True

    def graph_insert_while(
        self, context: Any, stream: Any, arch: int, ptx: bool, condition: Any, body: Any, handle: Any
    ) -> bool:
        recording, address = self.recordings[stream], _address(condition)
        nodes = self._body(recording, body)

        def loop() -> None:
            while self.is_set(address):
                _replay(nodes)

        recording.nodes += [self.testing(), loop]
        return True

    def graph_set_condition(self, context: Any, stream: Any, *_: Any) -> bool:
        return self.submit(self.testing(), stream)

    def graph_insert_child_graph(self, context: Any, stream: Any, graph: Any) -> bool:
        child = self.graphs[value_of(graph)]
        return self.submit(lambda: _replay(child[1]), stream)

    def graph_check_conditional_body(self, graph: Any) -> bool:
        return True

    def graph_create_exec(self, context: Any, stream: Any, graph: Any, out: Any) -> bool:
        out._obj.value = value_of(graph)
        return True

    def graph_launch(self, graph: Any, stream: Any) -> bool:
        return self.graph_insert_child_graph(None, stream, graph)

    def graph_destroy(self, context: Any, graph: Any) -> bool:
        recording, _ = self.graphs.get(value_of(graph), (None, None))
        self.graphs = {number: each for number, each in self.graphs.items() if each[0] is not recording}
        return True

    def graph_exec_destroy(self, context: Any, graph: Any) -> bool:
        return True


def _address(pointer: Any) -> int:
    return int.from_bytes(bytes(pointer), "little")


def _replay(nodes: list[Node]) -> None:
    for node in nodes:
        node()
