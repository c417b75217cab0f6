"""Intercepts Warp's calls to its native library, so that all the GPU work of a captured program reaches the lab.

Warp's own Python code runs unchanged, and takes the same path as it does on a GPU.
"""

import contextlib
import ctypes
import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import warp as wp

from kernel_lab_client.callers import call_site
from kernel_lab_client.channel import ChannelClosed
from kernel_lab_client.connection import Connection
from kernel_lab_client.records import CudaError, Launch
from kernel_lab_client.warp import modules
from kernel_lab_client.warp.allocator import Allocator
from kernel_lab_client.warp.copies import Copies
from kernel_lab_client.warp.graphs import Graphs
from kernel_lab_client.warp.host_hooks import HOOK_LOCK
from kernel_lab_client.warp.identity import kernel_name
from kernel_lab_client.warp.internals import context, types
from kernel_lab_client.warp.kernel_handles import KernelHandle, LoadedFunctions
from kernel_lab_client.warp.kernels import (
    is_in_deterministic_mode,
    isolated_copy,
    kernel_location,
    required_runtime_feature,
)
from kernel_lab_client.warp.launches import launch_grid, unpack_launch_bounds
from kernel_lab_client.warp.native_calls import BUILTIN_PREFIX, NATIVE_CALLS, Fake, Function, Route, refusal, set_output
from kernel_lab_client.warp.objects.calls import Objects
from kernel_lab_client.warp.objects.simulated import SimulatedObjects
from kernel_lab_client.warp.objects.volumes import SimulatedVolumes
from kernel_lab_client.warp.other_libraries import OtherLibraries
from kernel_lab_client.warp.routines import Routines
from kernel_lab_client.warp.streams import Streams
from kernel_lab_client.warp.textures import Textures

NativeDriver = Callable[[str, Any], Function]
"""Takes a symbol and Warp's native library. Returns a function that does the symbol's job before it returns."""

# These return an error code. After a failure, the other functions return false or null.
_RETURN_ERROR_CODE = ("wp_cuda_launch_kernel", "wp_cuda_event_query", "wp_cuda_stream_query")


def real_driver(synchronize: Callable[[], None], symbol: str, library: Any) -> Function:
    """Return Warp's own function, followed by `synchronize` if it can queue work.

    The GPU is then idle between any two pieces of work, so their streams do not matter.
    """
    function = getattr(library, symbol)

    def call_and_wait(*arguments: Any) -> Any:
        result = function(*arguments)
        synchronize()
        return result

    return call_and_wait if NATIVE_CALLS[symbol].synchronizes else function


class Interceptor:
    """Routes Warp's native calls as the table in `native_calls.py` says.

    Each method named `wp_...` replaces the native function of that name.
    Its argument `native` is the driver's version of that function, and the others are Warp's.
    """

    def __init__(self, connection: Connection, driver: NativeDriver) -> None:
        self.connection = connection
        self.lab = cuda = connection.lab
        self.is_simulated = connection.settings.device == "simulated"
        self.driver = driver
        self.library: Any = None  # Warp's native library, once it is loaded.
        self.natives = functools.cache(self._native)
        self.streams = Streams(cuda, self.natives)
        self.allocator = Allocator(cuda, self.streams, self.natives)
        self.routines = Routines(cuda, self.streams, self.natives)
        self.objects = Objects(cuda, self.streams, self.allocator, self.natives, self.is_simulated)
        self.fake_objects = (
            SimulatedObjects(self.allocator, self.natives),
            SimulatedVolumes(self.allocator, self.natives),
        )
        self.handlers = (
            self,
            self.streams,
            self.objects,
            Copies(cuda, self.streams, self.natives),
            Graphs(cuda, self.streams, self.allocator, self.natives),
            Textures(cuda, self.streams, self.natives, self.is_simulated),
        )
        self.other_libraries = OtherLibraries(cuda, self.allocator, self.natives)
        self.functions = LoadedFunctions(self.lab)
        self.kernels_loaded_by_warp: dict[Any, Any] = {}  # The `@wp.kernel` behind each real CUDA function.
        self.errors: dict[bytes, bytes] = {}  # The lab's latest error, keyed by what Warp's latest was at the time.

    def _native(self, symbol: str) -> Function:
        """Return the real or fake function that does a symbol's job before it returns."""
        if self.is_simulated and NATIVE_CALLS[symbol].fake is Fake.OBJECT:
            return _method_named(symbol, self.fake_objects)
        return self.driver(symbol, self.library)

    def install(self) -> None:
        """Route Warp's native calls and its loading of GPU modules through this object. Call it before `wp.init`."""
        original_load_dll = context.Runtime.load_dll
        original_numpy = wp.array.numpy

        def load_dll(runtime: Any, path: str) -> Any:
            library = original_load_dll(runtime, path)
            is_core = hasattr(library, "wp_cuda_launch_kernel")  # Warp also loads a library with its host compiler.
            if not (is_core and self.connection.is_open):  # A process that was forked before this is not captured.
                return library
            self.library = library
            return _LibraryProxy(library, self)

        def load_module(module: Any, device: Any, block_dim: int | None = None, *prebuilt: Any, **keywords: Any) -> Any:
            if wp.get_device(device).is_cpu or self.library is None:
                return modules.original_load(module, device, block_dim, *prebuilt, **keywords)
            block_dim = int(block_dim or module.options["block_dim"])
            module.get_module_hash(block_dim)  # Hashing is also how Warp finds the dimensions of each `wp.tid()`.
            return _LazyModule(self, module, device, block_dim)

        def numpy(array: Any, *arguments: Any, **keywords: Any) -> Any:
            if array.pinned and array.size and array.is_contiguous:
                size = array.size * types.type_size_in_bytes(array.dtype)
                self.lab.host_read(array.ptr, size, call_site())
            return original_numpy(array, *arguments, **keywords)

        context.Runtime.load_dll = load_dll
        wp.array.numpy = numpy
        modules.hook_module_load(load_module)

    def replacement(self, symbol: str) -> Function | None:
        """Return the function that Warp should call for a symbol of its library, or None to leave it unchanged."""
        if symbol not in NATIVE_CALLS:
            is_unknown = symbol.startswith("wp_") and not symbol.startswith(BUILTIN_PREFIX)
            message = f"The lab does not know the function {symbol} of Warp {wp.__version__}, so cannot capture it."
            return refusal(message) if is_unknown else None
        routes: dict[Route, Function] = {
            Route.DRIVER: lambda symbol, native, *arguments: native(*arguments),
            Route.HANDLER: self._call_handler,
            Route.ALLOCATE: self.allocator.allocate,
            Route.FREE: self.allocator.free,
            Route.ROUTINE: self.routines.queue,
            Route.DESTROY: self.objects.destroy,
        }
        route = routes.get(NATIVE_CALLS[symbol].route)
        return functools.partial(self._call, route, symbol) if route else None

    def _call(self, route: Function, symbol: str, *arguments: Any) -> Any:
        """Make a call. Report a `CudaError` as Warp's library would: print it, store it, and return a failure."""
        try:
            with contextlib.nullcontext() if self.is_simulated else self.other_libraries.excluded():
                return route(symbol, self.natives(symbol), *arguments)
        except CudaError as error:
            message = f"Warp {error} (in function {symbol})"
            print(message, file=sys.stderr)
            self.errors = {self.natives("wp_get_error_string")(): message.encode()}
            return error.code if symbol in _RETURN_ERROR_CODE else 0
        except ChannelClosed:
            if NATIVE_CALLS[symbol].route in (Route.FREE, Route.DESTROY):  # At exit, or in a forked process.
                return None
            raise

    def _call_handler(self, symbol: str, native: Function, *arguments: Any) -> Any:
        return _method_named(symbol, self.handlers)(native, *arguments)

    def wp_get_error_string(self, native: Function) -> bytes:
        message: bytes = native()
        return self.errors.get(message, message)

    def wp_cuda_launch_kernel(self, native: Function, *arguments: Any) -> int:
        """Queue a kernel with a copy of its parameters, and return 0 for success."""
        cuda_context, handle, _threads, max_blocks, *_, parameters, stream, _apic_info = arguments
        stream = self.streams.handle(stream, cuda_context)
        if not isinstance(handle, KernelHandle):
            return self._launch_by_warp(handle, stream, functools.partial(native, *arguments))
        function = self.functions.get(handle)
        values = [*map(ctypes.string_at, parameters, function.parameter_sizes)]
        dim = unpack_launch_bounds(values[0], function.axes)
        if 0 not in dim:
            grid = launch_grid(function.grid_stride, math.prod(dim), handle.block_dim, max_blocks)
            launch = Launch(function.handle, grid, b"".join(values), dim, max(max_blocks, 0))
            self.lab.submit(stream, launch, call_site())
        return 0

    def _launch_by_warp(self, function: Any, stream: int, launch: Callable[[], int]) -> int:
        """Launch a real CUDA function that Warp has loaded by itself, and record it as not timed."""
        if self.lab.stream_get_capture_graph(stream):
            raise RuntimeError("A kernel with clusters cannot be captured in a graph.")
        status = launch()
        kernel = self.kernels_loaded_by_warp.get(function)
        name = kernel_name(kernel) if kernel else "(kernel)"
        location = kernel_location(kernel) if kernel else call_site().location
        self.lab.record_launch(name, location, None, "only Warp can launch it", call_site())
        return status

    def wp_cuda_get_suggested_block_size(
        self, native: Function, context: Any, handle: Any, shared_bytes: int, block_out: Any, grid_out: Any
    ) -> bool:
        """Return the block size with the highest occupancy, and the grid that fills the GPU, in the outputs."""
        if not isinstance(handle, KernelHandle):
            return native(context, handle, shared_bytes, block_out, grid_out)
        blocks, block_dim = self.lab.occupancy_max_potential_block_size(self.functions.get(handle).handle)
        set_output(block_out, block_dim)
        set_output(grid_out, blocks)
        return True

    def wp_cuda_get_kernel_properties(self, native: Function, context: Any, handle: Any, out: Any, count: int) -> bool:
        if not isinstance(handle, KernelHandle):
            return native(context, handle, out, count)
        function = self.functions.get(handle)
        out[:2] = function.registers, function.local_bytes
        return True

    def wp_cuda_profiler_start(self, native: Function, context: Any) -> bool:
        self.lab.set_profiling(True)
        return True

    def wp_cuda_profiler_stop(self, native: Function, context: Any) -> bool:
        self.lab.set_profiling(False)
        return True


def _method_named(symbol: str, owners: Sequence[object]) -> Function:
    return next(getattr(owner, symbol) for owner in owners if hasattr(owner, symbol))


@dataclass(eq=False)
class _LibraryProxy:
    """Takes the place of Warp's `ctypes.CDLL`. Each function is looked up at its first use."""

    library: Any
    interceptor: Interceptor

    def __getattr__(self, symbol: str) -> Any:
        function = getattr(self.library, symbol)
        if replacement := self.interceptor.replacement(symbol):
            function = _FunctionProxy(function, replacement)
        setattr(self, symbol, function)
        return function


class _FunctionProxy:
    """Calls a replacement, and passes attributes on to the real function, which needs the `argtypes` that Warp sets."""

    def __init__(self, real: Function, replacement: Function) -> None:
        vars(self).update(_real=real, _replacement=replacement, _lock=HOOK_LOCK)

    def __call__(self, *arguments: Any) -> Any:
        with self._lock:
            return self._replacement(*arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._real, name, value)


@dataclass(eq=False)
class _LazyModule:
    """Takes the place of a module that Warp has loaded on a GPU. It gives out a `KernelHandle` for each kernel."""

    interceptor: Interceptor
    module: Any
    device: Any
    block_dim: int

    # A capture with `apic=True` asks for these, in case the graph is saved.
    binary_path = None
    cuda_compile_artifact = None

    @property
    def module_hash(self) -> bytes:
        return self.module.get_module_hash(self.block_dim)

    @property
    def compile_arch(self) -> int:
        return self.device.arch

    def get_kernel_mangled_name(self, kernel: Any) -> str:
        return kernel.key

    def get_kernel_hooks(self, kernel: Any) -> Any:
        """Return a kernel's forward and backward functions. On a real GPU, Warp loads those that only it can launch."""
        if required_runtime_feature(kernel) and not self.interceptor.is_simulated:
            hooks = modules.original_load(self.module, self.device, self.block_dim).get_kernel_hooks(kernel)
            self.interceptor.kernels_loaded_by_warp |= {hooks.forward: kernel, hooks.backward: kernel}
            return hooks
        has_backward = (kernel.module.options | kernel.options)["enable_backward"]
        backward = KernelHandle(kernel, self.block_dim, True, kernel.hash) if has_backward else None
        hooks = context.KernelHooks(KernelHandle(kernel, self.block_dim, False, kernel.hash), backward)
        if is_in_deterministic_mode(kernel):
            hooks.det_launch_meta = isolated_copy(kernel, False, kernel.hash).deterministic_metadata(self.block_dim)
        return hooks

    def _get_forward_cuda_kernel(self, kernel: Any) -> Any:
        """Return the forward function. Warp calls this method by its name."""
        return self.get_kernel_hooks(kernel).forward
