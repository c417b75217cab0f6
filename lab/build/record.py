"""Runs existing Warp code with its launches, fills and copies intercepted, and returns them as steps."""

import contextlib
import copy
import ctypes
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import warp as wp
from warp._src import codegen, context, types

from lab.errors import Fault, Unsupported
from lab.frontends.warp.arguments import element_of
from lab.model.buffers import Buffer, Data
from lab.model.plan import Plan
from lab.model.steps import Copy, Fill, Launch, Record, Step

_NATIVE_UTILITIES = (
    *("array_sum", "array_inner", "array_scan", "radix_sort_pairs", "segmented_sort_pairs", "runlength_encode"),
)
_RUNTIME_OBJECTS = ("Mesh", "Bvh", "HashGrid", "Volume")
_GRAPH_FUNCTIONS = ("capture_begin", "capture_launch", "capture_if", "capture_while")
_LAUNCH_SIGNATURE = inspect.signature(wp.launch)
_UNSTEADY: list[Callable[..., Any]] = []  # Later calls of these look steady, but what the first computed is missing.


def record(step: Record, plan: Plan) -> list[Step]:
    """Records the second call, since many functions allocate their workspace in the first."""
    first = _record_once(step, Plan(plan.target, plan.block_dim, plan.folder))
    steps = _record_once(step, plan)
    work = [sum(not isinstance(each, Fill) for each in call) for call in (first, steps)]
    if work[0] != work[1] or step.function in _UNSTEADY:
        _UNSTEADY.append(step.function)
        raise Unsupported("It cannot be recorded: its first call launches other kernels than its second. Use Call.")
    return steps


def _record_once(step: Record, plan: Plan) -> list[Step]:
    recorder = _Recorder(plan, getattr(step.function, "__name__", "the function"))
    annotations = [p.annotation for p in inspect.signature(step.function).parameters.values()]
    arguments = [
        recorder.stand_in(value, annotations[i] if i < len(annotations) else None) for i, value in enumerate(step.args)
    ]
    with recorder.intercepting(step.function):
        step.function(*arguments)
    if recorder.refusal:  # The function may have caught the exception itself.
        raise Unsupported(recorder.refusal)
    return [replace(s, any_block=step.any_block) if isinstance(s, Launch) else s for s in recorder.steps]


class _Recorder:
    """Nothing runs. Arrays are told apart by address, so slices and views find the allocation that they are in."""

    def __init__(self, plan: Plan, name: str) -> None:
        self.plan, self.name = plan, name
        self.steps: list[Step] = []
        self.refusal: str | None = None
        self.regions: list[tuple[int, int, Buffer]] = []
        self.allocations: list[Any] = []
        self.alive: list[Any] = []  # A freed array's address could be given to another.
        self.read_back = wp.array.numpy

    def stand_in(self, value: Any, annotation: Any = None) -> Any:
        """A host `wp.array` with a buffer's geometry. Its pages are never touched, so it costs no memory."""
        if isinstance(value, dict):
            return {name: self.stand_in(member) for name, member in value.items()}
        if not isinstance(value, Buffer):
            return value
        start = next((low for low, _, known in self.regions if known.storage is value.storage), None)
        if start is None:
            self.alive.append(np.empty(value.storage.nbytes + 1, np.uint8))
            start = self.alive[-1].ctypes.data
            self.regions.append((start, start + value.storage.nbytes + 1, value))
        typed = types.is_array(annotation) and not types.type_is_generic(annotation)
        dtype, ndim = (annotation.dtype, annotation.ndim) if typed else (wp.dtype_from_numpy(value.dtype), value.ndim)
        shape, strides = value.shape[:ndim], value.strides[:ndim]
        return wp.array(ptr=start + value.offset, dtype=dtype, shape=shape, strides=strides, device="cpu")

    def _region(self, array: Any) -> tuple[int, int, Buffer] | None:
        return next((region for region in self.regions if region[0] <= (array.ptr or 0) < region[1]), None)

    def buffer(self, array: Any, label: str) -> Buffer:
        if not isinstance(array, wp.array):
            self.refuse(f"uses a {type(array).__name__}, which only Warp's runtime can address")
        scalar, element = element_of(array.dtype)
        if not array.ptr:
            return self.plan.allocate(label, (*array.shape, *element), scalar, "scratch")
        start, _, known = self._region(array) or self._adopt(array, label)
        inner = np.empty(element, scalar).strides
        shape, strides = (*array.shape, *element), (*array.strides, *inner)
        return Buffer(known.storage, shape, scalar, strides, array.ptr - start)

    def _adopt(self, array: Any, label: str) -> tuple[int, int, Buffer]:
        """Memory that the function allocated is scratch. Any other starts every run as it is now."""
        root = next((own for own in self.allocations if own.ptr <= array.ptr < own.ptr + own.capacity), None)
        if root is not None:
            scalar = element_of(root.dtype)[0]
            buffer = self.plan.allocate(label, root.capacity // scalar.itemsize, scalar, "scratch")
        else:
            root = array
            while isinstance(getattr(root, "_ref", None), wp.array):
                root = root._ref
            extent = 1 + sum((n - 1) * stride for n, stride in zip(root.shape, root.strides, strict=True))
            extent += types.type_size_in_bytes(root.dtype) - 1
            with self.unpatched():
                raw = wp.array(ptr=root.ptr, dtype=wp.uint8, shape=(extent,), device=root.device).numpy().copy()
            buffer = self.plan.allocate(label, raw.shape, raw.dtype, "inout", Data(raw))
        self.alive.append(root)
        self.regions.append((root.ptr, root.ptr + buffer.storage.nbytes, buffer))
        return self.regions[-1]

    def argument(self, value: Any, label: str) -> Any:
        if isinstance(value, codegen.StructInstance):
            return {field: self.argument(getattr(value, field), field) for field in value._cls.vars}
        if isinstance(value, np.ndarray) and value.size > 16:
            self.refuse(f"passes a NumPy array as '{label}'")
        if isinstance(value, ctypes.Array | ctypes.Structure):  # Warp takes a vector's value at the launch.
            return type(value).from_buffer_copy(value)
        return self.buffer(value, label) if types.is_array(value) else copy.copy(value)

    def refuse(self, reason: str) -> Any:
        self.refusal = f"'{self.name}' cannot be recorded: it {reason}. Use Call to check and time it as it is."
        raise Unsupported(self.refusal)

    def launch(self, *args: Any, tiled: bool = False, **keywords: Any) -> None:
        given = _LAUNCH_SIGNATURE.bind(*args, **keywords).arguments
        if given.get("adjoint") or given.get("record_cmd"):
            self.refuse("launches with `adjoint` or `record_cmd`")
        kernel, values = given["kernel"], [*given.get("inputs", ()), *given.get("outputs", ())]
        if kernel.is_generic:
            kernel = kernel._add_normalized_overload(kernel.infer_argument_types(values))
        labels = [variable.label for variable in kernel.adj.args]
        if len(labels) != len(values):
            raise Fault(f"Kernel '{kernel.key}' takes {len(labels)} arguments, but got {len(values)}.")
        arguments = [self.argument(value, label) for value, label in zip(values, labels, strict=True)]
        options = {"block_dim": given.get("block_dim"), "max_blocks": given.get("max_blocks", 0)}
        self.steps.append(Launch(kernel, given["dim"], arguments, tiled=tiled, **options))

    def fill(self, array: Any, value: Any) -> None:
        scalar, element = element_of(array.dtype)
        pattern = np.asarray(getattr(value, "value", value), scalar)
        if array in self.allocations:  # The function may keep it for its next call.
            with self.unpatched():
                self.read_back(array)[...] = pattern.reshape(element if pattern.ndim else ())
        if array.size:
            self.steps.append(Fill(self.buffer(array, "temporary"), pattern.reshape(element if pattern.ndim else ())))

    def copy(
        self, dest: Any, src: Any, dest_offset: int = 0, src_offset: int = 0, count: int = 0, stream: Any = None
    ) -> None:
        if not (dest.is_contiguous and src.is_contiguous):
            self.refuse("copies an array that is not contiguous")
        count = count or src.size

        def part(array: Any, first: int) -> Buffer:
            return self.buffer(array, "temporary").reshape(array.size, -1)[first : first + count]

        if count:
            self.steps.append(Copy(part(dest, dest_offset), part(src, src_offset)))

    def numpy(self, array: Any, *args: Any, **keywords: Any) -> Any:
        if self._region(array) or array in self.allocations:
            self.refuse("reads an array back to the host, so what it does next may depend on the data")
        with self.unpatched():
            return self.read_back(array, *args, **keywords)

    @contextlib.contextmanager
    def unpatched(self) -> Iterator[None]:
        self.patches.close()
        try:
            yield
        finally:
            self._patch()

    @contextlib.contextmanager
    def intercepting(self, function: Callable[..., Any]) -> Iterator[None]:
        self.function = function
        self._patch()
        try:
            yield
        finally:
            self.patches.close()

    def _patch(self) -> None:
        allocate, upload, host = wp.array._init_new, wp.array._init_from_data, wp.get_device("cpu")

        def allocating(array: Any, *args: Any) -> None:
            allocate(array, *args)
            if array.ptr:
                self.allocations.append(array)

        def uploading(array: Any, *args: Any) -> None:
            """An array made from host data is a constant, and not scratch."""
            upload(array, *args)
            self.allocations = [own for own in self.allocations if own is not array]

        def refusing(reason: str) -> Callable[..., Any]:
            return lambda *_, **__: self.refuse(reason)

        replacements: list[tuple[Any, str, Any]] = [
            (wp, "launch", self.launch),
            (wp, "launch_tiled", lambda *args, **keywords: self.launch(*args, tiled=True, **keywords)),
            (wp, "copy", self.copy),
            (wp.array, "zero_", lambda array: self.fill(array, 0)),
            (wp.array, "fill_", lambda array, value: self.fill(array, value)),
            (wp.array, "numpy", lambda *args, **keywords: self.numpy(*args, **keywords)),
            (wp.array, "_init_new", allocating),
            (wp.array, "_init_from_data", uploading),
            *((wp.array, name, property(refusing(f"hands an array to another library ({name})")))
              for name in ("__array_interface__", "__cuda_array_interface__", "__dlpack__")),
            (context.runtime, "get_device", lambda *_, **__: host),
            (context.Module, "load", refusing("launches a kernel other than through `wp.launch`")),
            *((wp.utils, name, refusing(f"calls wp.utils.{name}, which is native code")) for name in _NATIVE_UTILITIES),
            *((wp, name, refusing(f"builds a wp.{name}, which lives in Warp's runtime")) for name in _RUNTIME_OBJECTS),
            *((wp, name, refusing(f"controls a graph itself (wp.{name})")) for name in _GRAPH_FUNCTIONS),
        ]  # fmt: skip
        # `from warp import launch` has bound the originals in the function's own module.
        swaps = {id(getattr(owner, name)): new for owner, name, new in replacements if owner in (wp, wp.utils)}
        home = sys.modules.get(getattr(self.function, "__module__", ""))
        replacements += [(home, n, swaps[id(v)]) for n, v in (vars(home) if home else {}).items() if id(v) in swaps]
        self.patches = contextlib.ExitStack()
        for owner, name, new in replacements:
            self.patches.enter_context(mock.patch.object(owner, name, new))
