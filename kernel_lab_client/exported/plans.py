"""Loads a plan, which is a fixed list of launches, fills and copies, and queues it on a stream."""

import ctypes
import functools
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

from kernel_lab_client.exported.driver import Gpu, call_driver, decode_blob, query_driver

Pointer = tuple[str, int]
"""The name of a buffer, and an offset in it."""


@dataclass(frozen=True)
class Parameter:
    """One parameter of a kernel."""

    data: bytes
    pointers: tuple[tuple[int, Pointer], ...] = ()  # Each is filled in at a position in `data`.
    scalars: tuple[tuple[int, str], ...] = ()  # So is each of these arguments of the launch that is replaced.


@dataclass(frozen=True)
class LaunchStep:
    """A launch of the kernel `symbol` from a fat binary."""

    image: str
    symbol: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    parameters: tuple[Parameter, ...]


@dataclass(frozen=True)
class FillStep:
    """A fill with one byte."""

    to: Pointer
    size: int
    byte: int


@dataclass(frozen=True)
class CopyStep:
    """A copy within the GPU's memory."""

    to: Pointer
    size: int
    source: Pointer


@dataclass(frozen=True, eq=False)
class Plan:
    """The steps, and those of their buffers that the caller does not supply."""

    arch: int
    steps: tuple[LaunchStep | FillStep | CopyStep, ...]
    multiprocessors: int = 0  # Set if the grids are sized for this many.
    tables: dict[str, str] = field(default_factory=dict)  # The contents of each constant buffer.
    scratch: dict[str, int] = field(default_factory=dict)  # The size of each buffer that the steps write.
    variables: dict[str, tuple[str, str]] = field(default_factory=dict)  # The image and the symbol of each variable.
    initial: dict[str, str] = field(default_factory=dict)  # The first contents of some of the scratch and variables.
    has_variables: bool = False  # Its code has variables that it writes or sets, whether or not they are listed.


def _load_module(image: str) -> int:
    return query_driver("cuModuleLoadData", decode_blob(image))


def _allocate(size: int) -> int:
    return query_driver("cuMemAlloc_v2", max(size, 1))


def _upload(address: int, contents: bytes, stream: int) -> None:
    call_driver("cuMemcpyHtoDAsync_v2", address, contents, len(contents), stream)
    call_driver("cuStreamSynchronize", stream)


_shared_modules: dict[tuple[Gpu, str], int] = {}
_shared_tables: dict[tuple[Gpu, str], int] = {}


class LoadedPlan:
    """A plan with scratch memory and variables of its own. Code and tables never change, so all share those."""

    def __init__(self, plan: Plan, gpu: Gpu) -> None:
        self.plan = plan
        launches = [step for step in plan.steps if isinstance(step, LaunchStep)]
        modules = {} if plan.has_variables else _shared_modules
        with gpu.outside_graphs() as stream:
            for step in launches:
                if (gpu, step.image) not in modules:
                    modules[gpu, step.image] = _load_module(step.image)
            self.functions = {
                id(step): gpu.function(modules[gpu, step.image], step.symbol, step.shared_bytes) for step in launches
            }
            self.addresses = {name: _allocate(size) for name, size in plan.scratch.items()}
            for name, (image, symbol) in plan.variables.items():
                self.addresses[name] = query_driver("cuModuleGetGlobal_v2", None, modules[gpu, image], symbol.encode())
            for name, blob in plan.initial.items():
                _upload(self.addresses[name], decode_blob(blob), stream)
            for name, blob in plan.tables.items():
                if (gpu, blob) not in _shared_tables:
                    contents = decode_blob(blob)
                    address = _allocate(len(contents))
                    _upload(address, contents, stream)
                    _shared_tables[gpu, blob] = address
                self.addresses[name] = _shared_tables[gpu, blob]

    def enqueue(self, stream: int, buffers: Mapping[str, int], scalars: Mapping[str, bytes]) -> None:
        """Queue the steps, given the addresses of the caller's buffers and the bytes of the scalars."""
        addresses = {**self.addresses, **buffers}

        def address_of(pointer: Pointer) -> int:
            name, offset = pointer
            return addresses[name] + offset

        def bytes_of(parameter: Parameter) -> bytes:
            data = bytearray(parameter.data)
            for position, pointer in parameter.pointers:
                data[position : position + 8] = address_of(pointer).to_bytes(8, "little")
            for position, name in parameter.scalars:
                data[position : position + len(scalars[name])] = scalars[name]
            return bytes(data)

        for step in self.plan.steps:
            if isinstance(step, FillStep):
                call_driver("cuMemsetD8Async", address_of(step.to), step.byte, step.size, stream)
            elif isinstance(step, CopyStep):
                call_driver("cuMemcpyDtoDAsync_v2", address_of(step.to), address_of(step.source), step.size, stream)
            else:
                parameters = (ctypes.c_char_p * len(step.parameters))(*map(bytes_of, step.parameters))
                shape = *step.grid, *step.block, step.shared_bytes
                call_driver("cuLaunchKernel", self.functions[id(step)], *shape, stream, parameters, None)


@functools.cache
def _load_plan_for(plan: Plan, gpu: Gpu, user: object) -> LoadedPlan:
    return LoadedPlan(plan, gpu)


def load_plan(plan: Plan, gpu: Gpu, stream: int) -> LoadedPlan:
    """Return a plan that is ready for a stream, with memory that no concurrent run of it writes.

    Each stream, thread and captured graph has its own scratch. None is ever freed, since a graph may have been copied.
    """
    if not (plan.scratch or plan.has_variables):
        return _load_plan_for(plan, gpu, None)
    capture = gpu.capture_of(stream)
    return _load_plan_for(plan, gpu, (stream, threading.get_ident(), capture and capture.number))
