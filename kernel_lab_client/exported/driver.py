"""Calls the CUDA driver."""

import base64
import contextlib
import ctypes
import functools
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

# These are values of the enums in cuda.h.
_MULTIPROCESSOR_COUNT = 16
_COMPUTE_CAPABILITY_MAJOR = 75
_COMPUTE_CAPABILITY_MINOR = 76
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_POINTER_DEVICE_ORDINAL = 9
_CAPTURE_MODE_RELAXED = 2
_CAPTURE_STATUS_ACTIVE = 1
_STREAM_NON_BLOCKING = 1


class DriverError(RuntimeError):
    """A call of the CUDA driver has failed."""


@functools.cache
def _driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def call_driver(function: str, *arguments: Any) -> None:
    """Call a function of the driver. Integers are passed in 64 bits, and a narrower parameter takes the low ones."""
    words = [ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments]
    if status := getattr(_driver(), function)(*words):
        description = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(description))
        raise DriverError(f"{function} failed with CUDA error {status}: {(description.value or b'unknown').decode()}")


def query_driver(function: str, *arguments: Any) -> int:
    """Call a function whose first parameter receives a handle, an address or a count, and return that."""
    result = ctypes.c_uint64()
    call_driver(function, ctypes.byref(result), *arguments)
    return result.value


def decode_blob(blob: str) -> bytes:
    """Return the bytes of code or of a table, which this module holds as compressed text."""
    return zlib.decompress(base64.b64decode(blob))


class StreamCapture(NamedTuple):
    """The graph capture that a stream takes part in."""

    number: int  # No other capture has it. The body of a conditional node is a capture of its own.
    last_nodes: tuple[int, ...]  # The nodes that the stream's next work will follow.


class Gpu:
    """One CUDA context. The methods other than `current` need it to be current."""

    def __init__(self, handle: int) -> None:
        self.handle = handle
        self._shared_limits: dict[int, int] = {}
        with self.current():
            attribute = functools.partial(query_driver, "cuDeviceGetAttribute")
            device = query_driver("cuCtxGetDevice")
            self.arch = 10 * attribute(_COMPUTE_CAPABILITY_MAJOR, device) + attribute(_COMPUTE_CAPABILITY_MINOR, device)
            self.multiprocessors = attribute(_MULTIPROCESSOR_COUNT, device)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current in this thread for the body."""
        call_driver("cuCtxPushCurrent_v2", self.handle)
        try:
            yield
        finally:
            query_driver("cuCtxPopCurrent_v2")

    def capture_of(self, stream: int) -> StreamCapture | None:
        """Return the capture that a stream takes part in, if there is one."""
        status, number, count = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_size_t()
        graph, edges, nodes = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.POINTER(ctypes.c_uint64)()
        outputs = map(ctypes.byref, (status, number, graph, nodes, edges, count))
        call_driver("cuStreamGetCaptureInfo_v3", stream, *outputs)
        if not status.value:
            return None
        is_active = status.value == _CAPTURE_STATUS_ACTIVE  # Otherwise an error has invalidated it.
        return StreamCapture(number.value, tuple(nodes[: count.value]) if is_active else ())

    @contextlib.contextmanager
    def outside_graphs(self) -> Iterator[int]:
        """Let the body load, allocate and copy even while a graph is being captured. Yield a stream for its copies.

        A thread in the relaxed mode may make such calls, and a stream that is not blocking has no ties to the capture.
        """
        mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
        with contextlib.ExitStack() as afterwards:
            call_driver("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
            afterwards.callback(call_driver, "cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
            stream = query_driver("cuStreamCreate", _STREAM_NON_BLOCKING)
            afterwards.callback(call_driver, "cuStreamDestroy_v2", stream)
            yield stream
            call_driver("cuStreamSynchronize", stream)

    def read(self, stream: int, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        """Return the bytes at each address and size, once the work that a stream has been given so far has run."""
        buffers = [ctypes.create_string_buffer(size) for _, size in spans]
        is_capturing = self.capture_of(stream) is not None
        with self.outside_graphs() as side_stream:
            if is_capturing:
                # Neither the stream nor the context may be synchronized, but a free waits for the work that is queued.
                call_driver("cuMemFree_v2", query_driver("cuMemAlloc_v2", 1))
            else:
                call_driver("cuStreamSynchronize", stream)
            for buffer, (address, size) in zip(buffers, spans, strict=True):
                call_driver("cuMemcpyDtoHAsync_v2", buffer, address, size, side_stream)
        return [buffer.raw for buffer in buffers]

    def function(self, module: int, symbol: str, shared_bytes: int) -> int:
        """Return a kernel, and allow it at least this much dynamic shared memory."""
        function = query_driver("cuModuleGetFunction", module, symbol.encode())
        if shared_bytes > self._shared_limits.get(
            function, 0
        ):  # Plans share the kernel, so the limit is never lowered.
            call_driver("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
            self._shared_limits[function] = shared_bytes
        return function


gpu_in_context = functools.cache(Gpu)


def device_holding(address: int) -> int:
    """Return the number of the device that an address belongs to."""
    return query_driver("cuPointerGetAttribute", _POINTER_DEVICE_ORDINAL, address)


@functools.cache
def primary_gpu(device: int) -> Gpu:
    """Return the primary context of a device, which is the one that Warp, CuPy and torch use."""
    return gpu_in_context(query_driver("cuDevicePrimaryCtxRetain", query_driver("cuDeviceGet", device)))
