"""Runs existing Warp code with its launches, fills, copies and routines intercepted, and turns them into steps.

No kernel runs. Arrays are identified by address, so a slice or a view is found in the allocation that holds it.
"""

import contextlib
import copy
import ctypes
import functools
import gc
import inspect
import itertools
import sys
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
import warp as wp

from kernel_lab_client.warp.argument_fields import declared_arguments, numpy_element_type
from kernel_lab_client.warp.modules import hook_module_load
from kernel_lab_client.warp.native_calls import routine_name
from kernel_lab_client.warp.routine_effects import plain_argument
from lab.errors import Fault, Unsupported
from lab.model.buffers import Buffer, Data, Storage
from lab.model.plan import Plan
from lab.model.steps import Call, Copy, Fill, Launch, Record, Step
from lab.support.source_tracker import is_user_module
from lab.warp_adapter.fake_device import Patch, apply_patches, fake_device_patches, needs_real_gpu
from lab.warp_adapter.internals import codegen, context, types
from lab.warp_adapter.kernels import resolve_overload
from lab.warp_adapter.routines import NativeRoutine, recordable_symbols

# Objects of these classes live in Warp's native runtime, and these methods build them.
_RUNTIME_CLASSES = (wp.Mesh, wp.Bvh, wp.HashGrid, wp.Volume, wp.Texture1D, wp.Texture2D, wp.Texture3D)
_BUILD_METHODS = ("__init__", "build", "rebuild", "refit", "reserve")
_GRAPH_FUNCTIONS = ("capture_begin", "capture_launch", "capture_if", "capture_while")
_LAUNCH_SIGNATURE = inspect.signature(wp.launch)  # This is read before `wp.launch` is replaced.
_MIN_ADDRESS = 1 << 20  # A smaller integer cannot be the address of a runtime object.
_MAX_VALUE_ELEMENTS = 16  # A NumPy argument up to this size is taken for a vector or a matrix.


class _Region(NamedTuple):
    """A range of real memory, and the plan's buffer that stands for it."""

    addresses: range
    buffer: Buffer
    owner: Any  # Keeps the memory allocated. Otherwise another array could get the same address.


@dataclass
class History:
    """What lasts from one call of a recorded function to the next."""

    workspace: list[Any] = field(default_factory=list)  # The arrays that it has allocated.
    memory: dict[Storage, np.ndarray] = field(default_factory=dict)  # Its buffers keep their addresses, as on a device.


class StepRecorder:
    """Records one call of a `Record` step's function.

    `history` has what earlier calls have left. `record` adds to it.
    """

    def __init__(self, step: Record, plan: Plan, history: History) -> None:
        self.step = step
        self.plan = plan
        self.history = history
        self.steps: list[Any] = []
        self.refusal: Unsupported | None = None
        self.regions: list[_Region] = []
        self.allocations: list[Any] = []  # The arrays that this call has allocated.
        self.patches = contextlib.ExitStack()

    def record(self) -> list[Step]:
        """Call the function and return its steps. Raise `Unsupported` if it does something that a plan cannot."""
        parameters = inspect.signature(self.step.function).parameters.values()
        annotations = {position: parameter.annotation for position, parameter in enumerate(parameters)}
        arguments = [self._as_warp(value, annotations.get(position)) for position, value in enumerate(self.step.args)]
        with self.patches:
            self._patch_warp()
            try:
                self.step.function(*arguments)
            except (RuntimeError, ValueError) as error:
                if not self.plan.platform.on_host and needs_real_gpu(error):
                    self.refuse(f"needs Warp's own CUDA runtime ({error})")
                raise
        self.history.workspace += self.allocations
        if self.refusal:  # The function caught the exception and went on.
            raise self.refusal
        return self.steps

    @property
    def function_name(self) -> str:
        return getattr(self.step.function, "__name__", "the function")

    def refusal_text(self, reason: str) -> str:
        return f"'{self.function_name}' cannot be recorded: it {reason}. Use Call to check and time it as it is."

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = Unsupported(self.refusal_text(reason))
        raise self.refusal

    # Conversion between the plan's buffers and Warp's arrays.

    def _as_warp(self, value: Any, annotation: Any = None) -> Any:
        """Return an argument with each buffer replaced by a host `wp.array` of the same shape and strides.

        The array's pages are never touched, so it takes address space and no memory.
        """
        if isinstance(value, dict):
            return {name: self._as_warp(item) for name, item in value.items()}
        if not isinstance(value, Buffer):
            return value
        is_typed = types.is_array(annotation) and not types.type_is_generic(annotation)
        ndim = annotation.ndim if is_typed else value.ndim
        return wp.array(
            ptr=self._memory_of(value).ctypes.data + value.offset,
            dtype=annotation.dtype if is_typed else wp.dtype_from_numpy(value.dtype),
            shape=value.shape[:ndim],
            strides=value.strides[:ndim],
            device="cpu",
        )

    def _memory_of(self, buffer: Buffer) -> np.ndarray:
        """Return the host memory that stands for a buffer's storage."""
        storage = buffer.storage
        # The extra byte gives an empty buffer an address.
        memory = self.history.memory.setdefault(storage, np.empty(storage.nbytes + 1, np.uint8))
        if not self._region_at(memory.ctypes.data):
            self._add_region(memory.ctypes.data, memory.nbytes, buffer, memory)
        return memory

    def _bytes_at(self, address: int, name: str) -> Buffer | None:
        """Return the bytes of a plan's buffer from an address on, or None if no array holds that address."""
        region = self._region_at(address)
        if region is None and address >= _MIN_ADDRESS:
            arrays = itertools.chain(self.allocations, self._other_arrays())
            holder = next((each for each in arrays if each.ptr and 0 <= address - each.ptr < each.capacity), None)
            region = None if holder is None else self._add_allocation(holder, name)
        if region is None:
            return None
        storage = region.buffer.storage
        offset = address - region.addresses.start
        return Buffer(storage, (storage.nbytes - offset,), np.dtype(np.uint8), (1,), offset)

    def _other_arrays(self) -> Iterator[Any]:
        """Yield all of Warp's arrays. A native routine is given only addresses, so its arrays must be found."""
        yield from (value for value in gc.get_objects() if type(value) is wp.array and hasattr(value, "capacity"))

    def _as_buffer(self, array: Any, name: str) -> Buffer:
        """Return the view of a plan's buffer that stands for a Warp array. A new buffer is called `name`."""
        if not isinstance(array, wp.array):
            self.refuse(f"uses a {type(array).__name__}, which only Warp's runtime can address")
        scalar, element_shape = numpy_element_type(array.dtype)
        shape = (*array.shape, *element_shape)
        if not array.ptr:
            return self.plan.allocate(name, shape, scalar, "scratch")
        region = self._region_at(array.ptr) or self._add_allocation(array, name)
        strides = (*array.strides, *np.empty(element_shape, scalar).strides)
        return Buffer(region.buffer.storage, shape, scalar, strides, array.ptr - region.addresses.start)

    def _region_at(self, address: int | None) -> _Region | None:
        return next((region for region in self.regions if (address or 0) in region.addresses), None)

    def _add_region(self, start: int, nbytes: int, buffer: Buffer, owner: Any) -> _Region:
        self.regions.append(_Region(range(start, start + nbytes), buffer, owner))
        return self.regions[-1]

    def _add_allocation(self, array: Any, name: str) -> _Region:
        """Add a buffer to the plan for the whole allocation that holds `array`.

        Memory that this call allocated becomes scratch. Memory that an earlier call allocated keeps its contents from
        one run to the next. Any other memory starts every run with the contents that it has at this moment.
        """
        base = next((own for own in self.allocations if own.ptr <= array.ptr < own.ptr + own.capacity), None)
        if base is not None:
            scalar, _ = numpy_element_type(base.dtype)
            buffer = self.plan.allocate(name, base.capacity // scalar.itemsize, scalar, "scratch")
        else:
            base = array
            while isinstance(getattr(base, "_ref", None), wp.array):  # A view refers to the array that it was cut from.
                base = base._ref
            last_offset = sum((length - 1) * stride for length, stride in zip(base.shape, base.strides, strict=True))
            nbytes = last_offset + types.type_size_in_bytes(base.dtype)
            with self._unpatched():
                contents = wp.array(ptr=base.ptr, dtype=wp.uint8, shape=(nbytes,), device=base.device).numpy().copy()
            if base.dtype == wp.uint64:
                self._refuse_runtime_ids(contents.view(np.uint64))
            is_workspace = any(own.ptr == base.ptr for own in self.history.workspace)
            buffer = self.plan.allocate(name, nbytes, np.uint8, "kept" if is_workspace else "inout", Data(contents))
        return self._add_region(base.ptr, buffer.storage.nbytes, buffer, base)

    def _as_launch_argument(self, value: Any, name: str) -> Any:
        """Return an argument of `wp.launch` as `Launch` takes it. Values are copied, since Warp reads them at once."""
        if isinstance(value, codegen.StructInstance):
            return {label: self._as_launch_argument(getattr(value, label), label) for label in value._cls.vars}
        if isinstance(value, int | np.integer | wp.uint64) and int(value) >= _MIN_ADDRESS:
            self._refuse_runtime_ids([int(value)])
        if isinstance(value, _RUNTIME_CLASSES):
            self._refuse_runtime_ids([vars(value)["id"]])
        if isinstance(value, np.ndarray) and value.size > _MAX_VALUE_ELEMENTS:
            self.refuse(f"passes a NumPy array as '{name}'")
        if isinstance(value, ctypes.Array | ctypes.Structure):
            return type(value).from_buffer_copy(value)
        return self._as_buffer(value, name) if types.is_array(value) else copy.copy(value)

    @functools.cached_property
    def _runtime_objects(self) -> dict[int | None, str]:
        """The class name of each live mesh, hash grid and so on, by its `id`."""
        classes: list[type] = list(_RUNTIME_CLASSES)
        for each in classes:  # The list grows, so this reaches subclasses at every depth.
            classes += each.__subclasses__()
        # An instance refers to its class. This is far quicker than testing each of the process's objects in Python.
        objects = (value for value in gc.get_referrers(*classes) if type(value) in classes)
        return {vars(value).get("id"): type(value).__name__ for value in objects}

    def _refuse_runtime_ids(self, numbers: Container[Any]) -> None:
        """Refuse if a number is the `id` of a runtime object. That is an address in Warp's memory, not the plan's."""
        for address, class_name in self._runtime_objects.items():
            if address and address in numbers:
                self.refuse(f"uses a wp.{class_name}, which lives in Warp's runtime")

    # Replacements for Warp's functions.

    def _launch(self, *args: Any, tiled: bool = False, **keywords: Any) -> None:
        """Record a call of `wp.launch` or `wp.launch_tiled`."""
        call = _LAUNCH_SIGNATURE.bind(*args, **keywords).arguments
        if call.get("adjoint") or call.get("record_cmd"):
            self.refuse("launches with `adjoint` or `record_cmd`")
        values = [*call.get("inputs", ()), *call.get("outputs", ())]
        kernel = resolve_overload(call["kernel"], values)
        names = declared_arguments(kernel)
        if len(names) != len(values):
            raise Fault(f"Kernel '{kernel.key}' takes {len(names)} arguments, but got {len(values)}.")
        self.steps.append(
            Launch(
                kernel,
                call["dim"],
                [self._as_launch_argument(value, name) for value, name in zip(values, names, strict=True)],
                block_dim=call.get("block_dim"),
                tiled=tiled,
                any_block=self.step.any_block,
                max_blocks=call.get("max_blocks", 0),
            )
        )

    def _fill(self, array: Any, value: Any) -> None:
        """Record a call of `array.fill_` or `array.zero_`."""
        scalar, element_shape = numpy_element_type(array.dtype)
        pattern = np.asarray(getattr(value, "value", value), scalar)
        pattern = pattern.reshape(element_shape if pattern.ndim else ())
        if array in self.allocations:  # Really fill it too, because the function may keep it for its next call.
            with self._unpatched():
                array.numpy()[...] = pattern
        if array.size:
            self.steps.append(Fill(self._as_buffer(array, "temporary"), pattern))

    def _copy(
        self, dest: Any, src: Any, dest_offset: int = 0, src_offset: int = 0, count: int = 0, stream: Any = None
    ) -> None:
        """Record a call of `wp.copy`, whose parameters these are."""
        if not (dest.is_contiguous and src.is_contiguous):
            self.refuse("copies an array that is not contiguous")
        count = count or src.size

        def elements(array: Any, first: int) -> Buffer:
            return self._as_buffer(array, "temporary").reshape(array.size, -1)[first : first + count]

        if count:
            self.steps.append(Copy(elements(dest, dest_offset), elements(src, src_offset)))

    def _routine(self, symbol: str, *arguments: Any) -> bool:
        """Record a call of a native routine."""
        numbers = [int(plain_argument(argument)) for argument in arguments]
        buffers = [self._bytes_at(number, "temporary") for number in numbers]
        args = [number if buffer is None else buffer for number, buffer in zip(numbers, buffers, strict=True)]
        self.steps.append(Call(NativeRoutine(symbol), args, name=routine_name(symbol)))
        return True

    def _numpy(self, array: Any, *args: Any, **keywords: Any) -> Any:
        """Handle `array.numpy()`, which is allowed only for arrays that the plan does not use."""
        if self._region_at(array.ptr) or array in self.allocations:
            self.refuse("reads an array back to the host, so what it does next may depend on the data")
        with self._unpatched():
            return array.numpy(*args, **keywords)

    # Installing the replacements.

    @contextlib.contextmanager
    def _unpatched(self) -> Iterator[None]:
        """Restore the real Warp for the recorder's own use."""
        self.patches.close()
        try:
            yield
        finally:
            self._patch_warp()

    @functools.cached_property
    def _user_modules(self) -> list[Any]:
        """The function's module and the user's other modules."""
        own_name = getattr(self.step.function, "__module__", None)
        return [module for name, module in list(sys.modules.items()) if name == own_name or is_user_module(module)]

    def _patch_warp(self) -> None:
        """Replace Warp's functions until `self.patches` is closed."""
        patches = self._replacements()
        # A module that says `from warp import launch` holds the original function, so it is patched as well.
        by_id = {id(getattr(owner, name)): new for owner, name, new in patches if owner is wp}
        for module in self._user_modules:
            patches += [(module, name, by_id[id(value)]) for name, value in vars(module).items() if id(value) in by_id]
        self.patches.enter_context(apply_patches(patches))
        self.patches.callback(hook_module_load(self._refusing("launches a kernel other than through `wp.launch`")))

    def _refusing(self, reason: str) -> Callable[..., Any]:
        return lambda *_, **__: self.refuse(reason)

    def _replacements(self) -> list[Patch]:
        """Return the patches of Warp's own functions."""
        real_allocate = wp.array._init_new
        real_upload = wp.array._init_from_data
        real_copy = wp.copy

        def allocate(array: Any, *args: Any) -> None:
            real_allocate(array, *args)
            if array.ptr:
                self.allocations.append(array)

        def upload(array: Any, *args: Any) -> None:
            with apply_patches([(wp, "copy", real_copy)]):  # Warp 1.19 uploads with `wp.copy`, which must really run.
                real_upload(array, *args)
            # An array that is made from host data holds constants, so it is not scratch.
            self.allocations = [own for own in self.allocations if own is not array]

        refusing = self._refusing
        patches: list[Patch] = [
            (wp, "launch", self._launch),
            (wp, "launch_tiled", functools.partial(self._launch, tiled=True)),
            (wp, "copy", self._copy),
            (wp.array, "zero_", lambda array: self._fill(array, 0)),
            (wp.array, "fill_", lambda array, value: self._fill(array, value)),
            (wp.array, "numpy", lambda array, *args, **keywords: self._numpy(array, *args, **keywords)),
            (wp.array, "_init_new", allocate),
            (wp.array, "_init_from_data", upload),
            *fake_device_patches(self.plan),
            (wp.Stream, "__init__", refusing("makes a stream, and a plan has only one")),
            *(
                (context.runtime.core, symbol, functools.partial(self._routine, routine))
                for symbol, routine in recordable_symbols().items()
            ),
            *((wp, name, refusing(f"controls a graph itself (wp.{name})")) for name in _GRAPH_FUNCTIONS),
        ]
        for name in ("__array_interface__", "__cuda_array_interface__", "__dlpack__"):
            patches.append((wp.array, name, property(refusing(f"hands an array to another library ({name})"))))
        for cls in _RUNTIME_CLASSES:
            refuse = refusing(f"builds a wp.{cls.__name__}, which lives in Warp's runtime")
            patches += [(cls, name, refuse) for name in _BUILD_METHODS if hasattr(cls, name)]
        return patches
