"""What a captured program and the lab may ask of each other.

`Lab` lists the program's requests, and `Program` the lab's.
The requests follow the CUDA driver API, and only those that say so are particular to Warp.
Every argument and result is plain data, a record of `records.py`, or a function that the other side may call back.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from kernel_lab_client.kernel_code import WarpKernel
from kernel_lab_client.records import (
    AllocationInfo,
    ArrayDescriptor,
    CallSite,
    DriverCall,
    Function,
    KernelInfo,
    LinearMemory,
    MemoryKind,
    NodeAction,
    NodeInfo,
    Settings,
    TextureDescriptor,
    WarpObject,
    Work,
)

VERSION = 4
"""Increase this with every change that a client of the previous version would not survive."""

Method = TypeVar("Method", bound=Callable[..., Any])


def one_way(method: Method) -> Method:
    """Mark a request that returns nothing and never raises. It is put off while another one is in progress.

    So a finalizer can make it at any time. Once the connection is closed, it has no effect.
    """
    method.delivery = "post"  # type: ignore[attr-defined]
    return method


def notice(method: Method) -> Method:
    """Mark a one-way request that the program does not even wait for. The lab cannot call back while it serves one."""
    method.delivery = "notify"  # type: ignore[attr-defined]
    return method


class Cuda(Protocol):
    """The lab's model of a CUDA driver. Methods are named after the functions of the driver API, and fail as they do.

    The caller chooses the handles of contexts, streams and events. A context's handle also names its legacy stream.
    """

    def submit(self, stream: int, work: Work, site: CallSite) -> int:
        """Run work and return 0, or return its new node if the stream is capturing. A fault raises `RuntimeError`."""

    def context_create(self, context: int) -> None:
        """Add a context with its legacy stream, unless it is known."""

    def context_synchronize(self, context: int) -> None:
        """Let the host wait for all streams of a context."""

    def stream_create(self, stream: int, context: int, is_blocking: bool) -> None:
        """Add a stream, unless it is known. A blocking stream is ordered with the legacy stream."""

    @one_way
    def stream_destroy(self, stream: int) -> None:
        """Forget a stream's handle. Its work is not waited for."""

    def stream_synchronize(self, stream: int) -> None:
        """Let the host wait for a stream. A query that finds the stream complete has the same effect."""

    def stream_wait_event(self, stream: int, event: int, external: bool) -> None:
        """Order a stream's further work after an event."""

    def event_record(self, event: int, stream: int, external: bool, run: Callable[[], object] | None) -> None:
        """Record an event. `run` is called when the stream reaches it, unless it only joins nodes of a graph."""

    def event_synchronize(self, event: int) -> None:
        """Let the host wait for an event. A query that finds the event complete has the same effect."""

    def event_elapsed_us(self, start: int, end: int) -> float:
        """Return the time of the work between two events, as the capture has predicted or measured it."""

    @one_way
    def event_destroy(self, event: int) -> None:
        """Forget an event."""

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
        """Track a new allocation, which is stream-ordered if it has a stream. Return its node, or 0 outside a graph.

        The lab calls `release` to really free it, once the program has freed it and no graph can reach it.
        Memory from `memory_reserve` is instead released by the lab itself.
        """

    @one_way
    def mem_free(self, address: int, stream: int | None, site: CallSite) -> None:
        """Free an allocation in the order of a stream that is not capturing, or else after all work."""

    @one_way
    def mem_return_to_pool(self, address: int, site: CallSite) -> None:
        """Free an allocation after all work so far. Unlike `mem_free`, this makes nothing wait for that work."""

    def pointer_get_allocation(self, address: int) -> AllocationInfo | None:
        """Return the allocation that contains an address, unless the program has freed it."""

    @one_way
    def name_allocation(self, address: int, name: str, size: int) -> None:
        """Say what messages call an allocation. A size other than 0 is that of its part which may be accessed."""

    @one_way
    def host_read(self, address: int, size: int, site: CallSite) -> None:
        """Note that the host reads pinned memory."""

    def thread_exchange_capture_mode(self, thread: int, mode: int) -> int:
        """Set which captures forbid a thread to allocate memory, and return its previous mode."""

    def stream_begin_capture(self, stream: int, mode: int, thread: int, graph: int) -> int:
        """Start to capture after the leaves of a graph, or into a new graph if that is 0. Return the graph."""

    def stream_end_capture(self, stream: int, thread: int, join_leaves: bool) -> int:
        """End a capture, and return its graph. With `join_leaves`, its other streams need not have rejoined it."""

    def stream_get_capture_graph(self, stream: int) -> int:
        """Return the graph that a stream is capturing, or 0. This also serves as the ID of the capture."""

    def capturing_streams(self) -> tuple[int, ...]:
        """Return all streams that are capturing."""

    def graph_add_empty_node(self, stream: int) -> int:
        """Add a node that does nothing to a capturing stream, and return it."""

    def graph_add_child_graph_node(self, stream: int, child: int) -> None:
        """Add a node that runs another graph to a capturing stream."""

    def graph_conditional_handle_create(self) -> int:
        """Return a new condition."""

    def graph_add_conditional_node(self, stream: int, condition: int, is_loop: bool) -> tuple[int, int]:
        """Add a conditional node to a capturing stream. Return its empty body, and the one that is its `else`."""

    def graph_add_mem_free_node(self, graph: int, address: int, site: CallSite) -> int:
        """Free memory that a graph has allocated, after all nodes so far that depend on the allocation."""

    def stream_add_mem_free_node(self, address: int, stream: int, site: CallSite) -> None:
        """Free memory that a graph has allocated, after the earlier work of a capturing stream."""

    def graph_validate_conditional_body(self, graph: int) -> None:
        """Raise if a graph has a node that the body of a conditional node may not have."""

    def graph_node_depends_on(self, node: int, other: int) -> bool:
        """Return whether a node is `other`, or runs after it."""

    @one_way
    def graph_node_free_host_memory(self, node: int, site: CallSite) -> None:
        """Note that the program has freed the pageable memory of a node's transfer."""

    def graph_launch(self, graph: int, stream: int, site: CallSite) -> None:
        """Run a graph. It serves as its own executable."""

    @one_way
    def graph_destroy(self, graph: int) -> None:
        """Forget a graph, and the bodies of its conditional nodes."""


class GraphEditing(Protocol):
    """The building of graphs by hand. An edge is a pair of nodes, of which the second depends on the first."""

    def graph_create(self) -> int:
        """Return a new graph."""

    def graph_clone(self, graph: int, predecessor: int) -> int:
        """Return a copy of a graph. Its launches come after those of the graph `predecessor`, unless that is 0."""

    def graph_get_nodes(self, graph: int) -> tuple[NodeInfo, ...]:
        """Return a graph's nodes. Each comes after its dependencies, and a copy has them in the same order."""

    def graph_of_node(self, node: int) -> int:
        """Return the graph that a node is in."""

    def graph_add_node(self, graph: int, dependencies: tuple[int, ...], action: NodeAction, site: CallSite) -> int:
        """Add a node, and return it."""

    def graph_node_set_work(self, node: int, action: NodeAction, site: CallSite) -> None:
        """Replace what a node does."""

    def graph_node_set_enabled(self, node: int, is_enabled: bool) -> None:
        """Say whether a node does its work."""

    def graph_destroy_node(self, node: int) -> None:
        """Remove a node and its edges."""

    def graph_add_dependencies(self, graph: int, edges: tuple[tuple[int, int], ...]) -> None:
        """Add edges."""

    def graph_remove_dependencies(self, graph: int, edges: tuple[tuple[int, int], ...]) -> None:
        """Remove edges."""

    def stream_get_capture_dependencies(self, stream: int) -> tuple[int, ...]:
        """Return the nodes that a capturing stream's next node depends on."""

    def stream_set_capture_dependencies(self, stream: int, nodes: tuple[int, ...]) -> None:
        """Replace those."""


class CudaModules(Protocol):
    """The loading of kernels as CUDA does it. An image is PTX, a cubin or a fat binary."""

    def module_load(self, image: bytes, sources: tuple[bytes, ...]) -> int:
        """Return the handle of a new module. A real GPU loads `image`. Its PTX is that of the images in `sources`."""

    def module_link(self, images: tuple[bytes, ...]) -> bytes:
        """Return the PTX of several images as one text."""

    def module_kernel_symbols(self, module: int) -> tuple[str, ...]:
        """Return the symbols of a module's kernels."""

    def module_get_kernel(self, module: int, symbol: str) -> KernelInfo:
        """Assemble a kernel, unless it is in the lab's cache."""

    def module_get_global(self, module: int, symbol: str) -> tuple[int, int] | None:
        """Return the address and the size of a module's variable, if it has one by that name."""

    def occupancy_max_active_blocks(self, kernel: int, threads: int, shared_bytes: int) -> int:
        """Return how many blocks of a kernel a multiprocessor holds at once, with this much dynamic shared memory."""


class Modules(Protocol):
    """The loading of Warp's kernels."""

    def module_load_warp_kernel(self, kernel: WarpKernel, fingerprint: Callable[[int], str]) -> int:
        """Return the handle of a new module with one kernel of Warp. Nothing is compiled yet.

        `fingerprint` takes the threads per block, and returns the hash by which an exported module knows the kernel.
        """

    def module_get_function(self, module: int, block_threads: int) -> Function:
        """Compile a module's kernel for blocks of one size, unless it is in the lab's cache."""

    def occupancy_max_potential_block_size(self, function: int) -> tuple[int, int]:
        """Return the number of blocks that fills the GPU, and the block size with the highest occupancy."""


class SimulatedMemory(Protocol):
    """The memory of a simulated GPU. Both processes map it at the same addresses."""

    def memory_reserve(self, size: int) -> int:
        """Return the address of `size` zero bytes for `mem_alloc`, or 0 if there is not enough memory."""

    @one_way
    def memory_release(self, address: int) -> None:
        """Give back what `memory_reserve` has returned."""

    def memory_get_info(self) -> tuple[int, int]:
        """Return how many bytes are reserved, and how many the GPU has."""


class SimulatedTextures(Protocol):
    """The CUDA arrays and texture objects of a simulated GPU.

    An array's handle is the address of its texels, which are in row-major order without padding.
    So a copy to or from an array is a `Copy` or a `Transfer` like any other.
    """

    def array_create(self, descriptor: ArrayDescriptor, level_count: int, thread: int, site: CallSite) -> int:
        """Return a new array whose texels are unwritten. With several levels, it is a mipmapped array."""

    def mipmapped_array_get_level(self, array: int, level: int) -> int:
        """Return one level of an array, as an array that need not be destroyed."""

    def array_get_descriptor(self, array: int) -> ArrayDescriptor:
        """Return the shape and format of an array, or of its first level."""

    @one_way
    def array_destroy(self, array: int, site: CallSite) -> None:
        """Free an array with all its levels, after all work."""

    def tex_object_create(
        self, resource: int | LinearMemory, sampling: TextureDescriptor, thread: int, site: CallSite
    ) -> int:
        """Return the handle that kernels take, for a new texture object on an array or on linear memory."""

    @one_way
    def tex_object_destroy(self, texture: int, site: CallSite) -> None:
        """Free a texture object, after all work."""


class Lab(Cuda, GraphEditing, CudaModules, Modules, SimulatedMemory, SimulatedTextures, Protocol):
    """All the requests of a program. The first is `hello`, and the last is `exit`."""

    def hello(self, version: int) -> Settings:
        """Return how to capture the program. Raise if the lab speaks another `VERSION`."""

    def exit(self, other_libraries: tuple[str, ...]) -> None:
        """Note that the program has reached its end, and which of the other GPU libraries it has imported."""

    def cuda_headers(self) -> str:
        """Return the folder of the CUDA headers that are installed with the lab."""

    def real_driver_path(self) -> str:
        """Return the path of NVIDIA's libcuda."""

    def device_get_attributes(self) -> dict[str, int]:
        """Return a simulated GPU's attributes, by their names without `CU_DEVICE_ATTRIBUTE_`."""

    @notice
    def set_profiling(self, is_on: bool) -> None:
        """Record that the program has started or stopped the profiler."""

    @notice
    def record_problem(self, text: str, is_fatal: bool) -> None:
        """Record a call that has failed. One that `is_fatal` fails the capture, and any other is a warning."""

    @notice
    def record_note(self, text: str) -> None:
        """Add a note to the report."""

    @notice
    def record_versions(self, versions: dict[str, str]) -> None:
        """Record the versions of the program's Python and of its packages."""

    @notice
    def record_warp(self, version: str, replaced_version: str) -> None:
        """Record which Warp runs, and the version of the program's own if the lab's stands in for that."""

    @notice
    def record_object(self, created: WarpObject) -> None:
        """Record a new object. It lasts for as long as the allocation that holds it."""

    @notice
    def record_launch(
        self, name: str, location: str, elapsed_us: float | None, untimed_reason: str, site: CallSite
    ) -> None:
        """Record a launch that the program has run by itself, with either its time or the reason why it has none."""

    @notice
    def record_untimed(self, name: str, reason: str, site: CallSite) -> None:
        """Record work that is not a single kernel, and whose cost is unknown."""

    @notice
    def record_readback(self, location: str, dtype: str, data: bytes) -> None:
        """Record values that the program has read from the GPU at a `file:line`."""


class Program(Protocol):
    """The requests of the lab, apart from its calls of the callbacks that it was given."""

    def attach_segment(self, segment: int, address: int) -> None:
        """Map a System V segment of the simulated GPU's memory."""

    def detach_segment(self, address: int) -> None:
        """Unmap such a segment."""

    def call_driver(self, calls: Sequence[DriverCall | Callable[[], object]]) -> tuple[tuple[bytes, ...], int]:
        """Make calls in the real GPU's primary context. Return their outputs, and the nanoseconds that they took."""

    def write_output(self, text: str) -> None:
        """Write to the program's standard output."""
