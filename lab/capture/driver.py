"""A model of the CUDA driver's streams, events, graphs and allocations, for programs of any library."""

from collections import Counter
from collections.abc import Callable

from kernel_lab_client.records import (
    CAPTURE_MODE_GLOBAL,
    AllocationInfo,
    CallSite,
    CudaError,
    MemoryKind,
    SetCondition,
    Transfer,
)
from lab.capture import graphs
from lab.capture.allocations import Allocation
from lab.capture.graphs import Child, Conditional, Graph, Node, RecordEvent, WaitEvent
from lab.capture.operations import Allocate, Free, HostAccess, Operation, Work, describe
from lab.capture.session import Session
from lab.capture.stream_capture import Captures
from lab.capture.stream_hazards import Execution, StreamHazards
from lab.capture.stream_order import Clock, Context, Stream, Timeline, complete, join

_INVALID_VALUE = 1
_INVALID_HANDLE = 400
_NOMINAL_US = 1.0  # What simulated work without a predicted time adds to the time between events.
_NOT_LAUNCHED = "a graph allocates that memory at {location}, and has not yet run. Launch the graph first"
_NOT_READY = (
    "The program asks for the time of an event that it has not waited for. "
    "On a GPU, that fails unless the event happens to be complete."
)
_FREED = "the program freed that memory at {location}. Keep a reference to it for as long as a graph uses it"


class WorkListener:
    """Is told of a program's allocations and work, and does nothing."""

    def allocated(self, allocation: Allocation) -> None:
        """Take note of a new allocation."""

    def starting(self, execution: Execution, start: Clock) -> None:
        """Take note of work that is about to run at a point."""

    def finished(self, execution: Execution, start: Clock) -> None:
        """Take note of work that has run. The host has not yet waited for it."""


class Driver:
    """Implements `Cuda`, which documents the methods. Work runs in the session as soon as it is queued."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.allocations = session.allocations
        self.hazards = StreamHazards(session.state, session.recorder)
        self.listener = WorkListener()
        self.captures = Captures()
        self.streams: dict[int, Stream] = {}
        self.events: dict[int, Clock] = {}  # Where each was last recorded, unless that was in a capturing stream.
        self.graphs: dict[int, Graph] = {}
        self.conditions: dict[int, bool] = {}
        self.work_count = 0
        self.latest_timeline: Timeline | None = None
        self.elapsed_us = 0.0  # The sum of the times of all work so far.
        self.event_times: dict[int, float] = {}

    def submit(self, stream: int, work: Work, site: CallSite) -> int:
        queue = self.find_stream(stream)
        operation = describe(work, site, self.allocations)
        if capture := self.captures.use(queue):
            return self.captures.add_node(capture, queue, operation).handle
        self._run_in_order(operation, queue)
        if isinstance(work, Transfer) and work.to_host and operation.is_pageable_transfer:
            complete(queue.clock)  # Such a copy returns only when it has finished.
        return 0

    def _run_in_order(self, operation: Operation, stream: Stream) -> None:
        end = self._run(operation, stream, stream.next_point())
        stream.clock = join([stream.clock, end])

    def _run(self, operation: Operation, stream: Stream, start: Clock) -> Clock:
        """Run and check an operation that starts at a point, and return the point at its end."""
        timeline = stream.advance(start)
        self.work_count += 1
        execution = Execution(operation, timeline, timeline.queued, self.work_count, stream.earlier_work)
        self._end_chain_unless_adjacent(execution)
        self.listener.starting(execution, start)
        with self.hazards.checking(execution, start):
            match operation.work:
                case SetCondition(condition, address):
                    self.conditions[condition] = self.session.evaluate_condition(address, operation.site)
                case Allocate(allocation):
                    allocation.invalid_reason = ""
                    self.session.allocate(allocation)
                case Free(allocation):
                    allocation.invalid_reason = _FREED.format(location=operation.site.location)
                    self.session.free(allocation)
                case _:
                    self._run_and_time(execution)
        self.listener.finished(execution, start)
        return start | {timeline: execution.number}

    def _end_chain_unless_adjacent(self, execution: Execution) -> None:
        """Keep one replacement from standing for work on two streams, or for work that the host has waited for."""
        timeline = execution.timeline
        if timeline is not self.latest_timeline or timeline.completed == execution.number - 1:
            self.session.swaps.end_chain()
        self.latest_timeline = timeline

    def _run_and_time(self, execution: Execution) -> None:
        operation = execution.operation
        recorder = self.session.recorder
        before = recorder.time_of(operation.name)
        if replaced := self.session.run(operation):
            self.hazards.note_replacement(execution, replaced)
        nominal_us = _NOMINAL_US if self.session.device.platform.simulated else 0.0
        self.elapsed_us += recorder.time_of(operation.name) - before or nominal_us

    def find_stream(self, handle: int) -> Stream:
        if handle not in self.streams:
            raise CudaError(_INVALID_HANDLE, "The stream does not exist.")
        return self.streams[handle]

    def context_create(self, context: int) -> None:
        if context not in self.streams:
            self.streams[context] = Context().legacy

    def context_synchronize(self, context: int) -> None:
        legacy = self.find_stream(context)
        self.captures.validate_context_synchronize(legacy)
        legacy.context.synchronize()

    def stream_create(self, stream: int, context: int, is_blocking: bool) -> None:
        if stream in self.streams:
            return
        owner = self.find_stream(context).context
        has_another = any(other.context is owner and not other.is_legacy for other in list(self.streams.values()))
        self.hazards.has_several_streams |= has_another or not is_blocking
        self.streams[stream] = Stream(owner, is_blocking, self.work_count)
        owner.add(self.streams[stream])

    def stream_destroy(self, stream: int) -> None:
        if destroyed := self.streams.pop(stream, None):
            destroyed.context.remove(destroyed)

    def stream_synchronize(self, stream: int) -> None:
        queue = self.find_stream(stream)
        self.captures.validate_uncaptured(queue, "synchronize or query a stream")
        complete(queue.next_point())

    def stream_wait_event(self, stream: int, event: int, external: bool) -> None:
        queue = self.find_stream(stream)
        capture = self.captures.use(queue)
        self.session.swaps.end_chain()
        if capture and external:
            self.captures.add_node(capture, queue, WaitEvent(event))
        elif source := self.captures.of_event(event):
            self.captures.wait_event(queue, event, source)
        elif not capture:
            queue.clock = join([queue.next_point(), self.events.get(event, {})])
        elif event in self.events:
            self.captures.reject_uncaptured_event(capture)

    def event_record(self, event: int, stream: int, external: bool, run: Callable[[], object] | None) -> None:
        queue = self.find_stream(stream)
        capture = self.captures.use(queue)
        if not capture:
            queue.clock = queue.next_point()
            self._record(RecordEvent(event, run), queue.clock)
            return
        if external:
            self.captures.add_node(capture, queue, RecordEvent(event, run))
        else:
            self.events.pop(event, None)
        self.captures.record_event(capture, queue, event)

    def _record(self, record: RecordEvent, clock: Clock) -> None:
        self.session.swaps.end_chain()  # The event must come after the launches so far, and before any others.
        self.captures.events.pop(record.event, None)
        self.events[record.event] = clock
        self.event_times[record.event] = self.elapsed_us
        if record.run:
            record.run()

    def event_synchronize(self, event: int) -> None:
        self.captures.validate_event_synchronize(event)
        complete(self.events.get(event, {}))

    def event_elapsed_us(self, start: int, end: int) -> float:
        if not {start, end} <= self.events.keys():
            raise CudaError(_INVALID_HANDLE, "An event has not been recorded, or only during a graph capture.")
        if any(number > timeline.completed for timeline, number in self.events[end].items()):
            self.session.recorder.record_problem(_NOT_READY, is_fatal=False)
            complete(self.events[end])  # The query has succeeded, and that tells the program so.
        return self.event_times[end] - self.event_times[start]

    def event_destroy(self, event: int) -> None:
        self.event_times.pop(event, None)
        self.events.pop(event, None)
        self.captures.events.pop(event, None)

    def mem_alloc(
        self,
        address: int,
        size: int,
        kind: MemoryKind,
        stream: int | None,
        thread: int,
        site: CallSite,
        release: Callable[[], object],
    ) -> int:
        capture = self.captures.use(self.find_stream(stream)) if stream else None
        if not capture and kind != "object":
            self.captures.validate_allocation(thread)
        allocation = Allocation(address, size, kind, site.location)
        lease = self.allocations.add(allocation, release)
        self.listener.allocated(allocation)
        for each in self.captures.active:
            each.graph.leases.append(lease)
        if not (capture and stream):
            self.session.allocate(allocation)
            return 0
        allocation.invalid_reason = _NOT_LAUNCHED.format(location=site.location)
        operation = describe(Allocate(allocation), site, self.allocations)
        node = self.captures.add_node(capture, self.find_stream(stream), operation)
        capture.graph.allocating_nodes[allocation] = node
        return node.handle

    def mem_free(self, address: int, stream: int | None, site: CallSite) -> None:
        if stream in self.streams:
            self._free(address, site, self.streams[stream])
        elif address in self.allocations.leases:
            for context in {each.context for each in list(self.streams.values())}:
                context.synchronize()
            self.mem_return_to_pool(address, site)

    def mem_return_to_pool(self, address: int, site: CallSite) -> None:
        contexts = {each.context for each in list(self.streams.values())}
        queue = Context().legacy
        queue.clock = join(stream.clock for context in contexts for stream in context.streams)
        self._free(address, site, queue)
        complete({timeline: timeline.queued for timeline in queue.timelines})

    def _free(self, address: int, site: CallSite, queue: Stream) -> None:
        """Free an allocation after the work that a stream follows. An address that is not allocated is ignored."""
        allocation = self.allocations.find(address)
        if allocation and address in self.allocations.leases:
            self._run_in_order(describe(Free(allocation), site, self.allocations), queue)
            del self.allocations.leases[address]

    def pointer_get_allocation(self, address: int) -> AllocationInfo | None:
        found = self.allocations.containing(address)
        if found and found.address in self.allocations.leases:
            return AllocationInfo(found.address, found.size, found.kind)
        return None

    def name_allocation(self, address: int, name: str, size: int) -> None:
        if not (allocation := self.allocations.containing(address)):
            return
        allocation.name = name
        if 0 < size < allocation.size and address == allocation.address:
            allocation.size = size
            self.session.state.unwritten.shrink(address, size)

    def host_read(self, address: int, size: int, site: CallSite) -> None:
        execution = Execution(describe(HostAccess(address, size), site, self.allocations), Timeline(), 0, 0, 0)
        with self.hazards.checking(execution, {}):
            pass

    def thread_exchange_capture_mode(self, thread: int, mode: int) -> int:
        previous = self.captures.thread_modes.get(thread, CAPTURE_MODE_GLOBAL)
        self.captures.thread_modes[thread] = mode
        return previous

    def stream_begin_capture(self, stream: int, mode: int, thread: int, graph: int) -> int:
        target = self.find_graph(graph) if graph else Graph(next(self.captures.handles))
        self.captures.begin(self.find_stream(stream), target, mode, thread)
        self.graphs[target.handle] = target
        target.leases = list({*target.leases, *self.allocations.leases.values()})
        return target.handle

    def stream_end_capture(self, stream: int, thread: int, join_leaves: bool) -> int:
        return self.captures.end(self.find_stream(stream), thread, join_leaves).handle

    def stream_get_capture_graph(self, stream: int) -> int:
        capture = self.captures.of(self.find_stream(stream))
        return capture.graph.handle if capture else 0

    def capturing_streams(self) -> tuple[int, ...]:
        return tuple(handle for handle, stream in list(self.streams.items()) if self.captures.of(stream))

    def find_graph(self, handle: int) -> Graph:
        if handle not in self.graphs:
            raise CudaError(_INVALID_HANDLE, "The graph does not exist.")
        return self.graphs[handle]

    def find_node(self, handle: int) -> Node:
        if node := self.captures.nodes.get(handle):
            return node
        raise CudaError(_INVALID_HANDLE, "The graph node does not exist.")

    def _add_node(self, stream: int, action: graphs.Action) -> int:
        queue = self.find_stream(stream)
        return self.captures.add_node(self.captures.require(queue), queue, action).handle

    def graph_add_empty_node(self, stream: int) -> int:
        return self._add_node(stream, None)

    def graph_add_child_graph_node(self, stream: int, child: int) -> None:
        graphs.validate_child(self.find_graph(child))
        self._add_node(stream, Child(self.find_graph(child)))

    def graph_conditional_handle_create(self) -> int:
        return next(self.captures.handles)

    def graph_add_conditional_node(self, stream: int, condition: int, is_loop: bool) -> tuple[int, int]:
        body, else_body = Graph(next(self.captures.handles)), Graph(next(self.captures.handles))
        self._add_node(stream, Conditional(condition, is_loop, body, else_body))
        self.graphs |= {body.handle: body, else_body.handle: else_body}
        return body.handle, else_body.handle

    def graph_add_mem_free_node(self, graph: int, address: int, site: CallSite) -> int:
        capture = next(each for each in self.captures.active if each.graph.handle == graph)
        allocation = self.allocations.find(address)
        assert allocation
        operation = describe(Free(allocation), site, self.allocations)
        del self.allocations.leases[address]
        return self.captures.add_node_after(capture, capture.graph.allocating_nodes[allocation], operation).handle

    def stream_add_mem_free_node(self, address: int, stream: int, site: CallSite) -> None:
        allocation = self.allocations.containing(address)
        if not any(allocation in graph.allocating_nodes for graph in self.graphs.values()):
            raise CudaError(_INVALID_VALUE, "A graph can free only memory that a graph has allocated.")
        assert allocation
        self._add_node(stream, describe(Free(allocation), site, self.allocations))
        del self.allocations.leases[address]

    def graph_validate_conditional_body(self, graph: int) -> None:
        graphs.validate_conditional_body(self.find_graph(graph))

    def graph_node_depends_on(self, node: int, other: int) -> bool:
        return graphs.depends_on(self.find_node(node), self.find_node(other))

    def graph_node_free_host_memory(self, node: int, site: CallSite) -> None:
        found = self.captures.nodes.get(node)
        if found and isinstance(found.action, Operation):
            found.action.host_freed_at = site.location

    def graph_launch(self, graph: int, stream: int, site: CallSite) -> None:
        queue = self.find_stream(stream)
        self.captures.validate_uncaptured(queue, "launch a graph into a stream")
        launched = self.find_graph(graph)
        launched.last_launch = self._replay(launched, queue, join([queue.next_point(), launched.last_launch]))
        queue.clock = join([queue.clock, launched.last_launch])

    def _replay(self, graph: Graph, stream: Stream, start: Clock) -> Clock:
        """Run the nodes of a graph that starts at a point, and return the point at its end."""
        ends: dict[Node, Clock] = {}
        dependents = Counter(dependency for node in graph.nodes for dependency in node.dependencies)
        for node in graph.nodes:
            clock = join(ends[each] for each in node.dependencies) if node.dependencies else start
            if len(node.dependencies) != 1 or any(dependents[each] > 1 for each in node.dependencies):
                self.session.swaps.end_chain()  # A chain of launches has neither forks nor joins.
            match node.action if node.is_enabled else None:
                case Operation() as operation:
                    clock = self._run(operation, stream, clock)
                case Child(child):
                    clock = self._replay(child, stream, clock)
                case Conditional(condition, True, body, _):
                    while self.conditions.get(condition):
                        clock = self._replay(body, stream, clock)
                case Conditional(condition, False, body, else_body):
                    clock = self._replay(body if self.conditions.get(condition) else else_body, stream, clock)
                case RecordEvent() as record:
                    self._record(record, clock)
                case WaitEvent(event):
                    clock = join([clock, self.events.get(event, {})])
            ends[node] = clock
        self.session.swaps.end_chain()
        return join([start, *(ends[leaf] for leaf in graph.leaves)])

    def graph_destroy(self, graph: int) -> None:
        if destroyed := self.graphs.pop(graph, None):
            for body in destroyed.bodies():
                self.graphs.pop(body.handle, None)
