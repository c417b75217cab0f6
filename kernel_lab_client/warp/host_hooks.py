"""Hooks the kernels that a captured program launches on the host, and the arrays that it reads back from the GPU."""

import functools
import time
from collections.abc import Callable
from typing import Any

import warp as wp

from kernel_lab_client.callers import call_site
from kernel_lab_client.dtypes import dtype_name
from kernel_lab_client.protocol import Lab
from kernel_lab_client.records import Settings
from kernel_lab_client.warp.identity import kernel_name
from kernel_lab_client.warp.internals import codegen, context
from kernel_lab_client.warp.kernels import kernel_location

HOOK_LOCK = codegen._codegen_lock
"""The reentrant lock that every hook holds, so that the lab gets the work of a program's threads one piece at a time.

It is the lock of Warp's code generator, because a second lock could deadlock with that one: a hook may generate code,
and the garbage collector may free an array, and so call a hook, in a thread that is generating code.
"""


def install_host_hooks(lab: Lab, settings: Settings) -> None:
    """Report Warp's work on the host to the lab."""
    time_launches = settings.device == "host"  # Host times must not be added to GPU times.
    original_capture_launch = wp.capture_launch
    original_numpy = wp.array.numpy

    def invoke(original: Callable[..., None], kernel: Any, hooks: Any, parameters: Any, adjoint: bool) -> None:
        """Run a host kernel with Warp's `original` function, and record it."""
        start = time.perf_counter()
        original(kernel, hooks, parameters, adjoint)
        elapsed_us = 1e6 * (time.perf_counter() - start) if time_launches else None
        reason = "" if time_launches else "the program launches it on the device 'cpu'"
        lab.record_launch(kernel_name(kernel, adjoint), kernel_location(kernel), elapsed_us, reason, call_site())

    def capture_launch(graph: Any, *arguments: Any, **keywords: Any) -> None:
        if graph.device.is_cpu:
            reason = "Warp replays a graph for the host in native code"
            lab.record_untimed("(graph on the host)", reason, call_site())
        original_capture_launch(graph, *arguments, **keywords)

    def numpy(array: Any, **keywords: Any) -> Any:
        values = original_numpy(array, **keywords)
        if array.device.is_cuda:
            lab.record_readback(call_site().location, dtype_name(values.dtype), values.tobytes())
        return values

    context.invoke = functools.partial(invoke, context.invoke)
    context.invoke_cpu_blocks = functools.partial(invoke, context.invoke_cpu_blocks)
    wp.capture_launch = capture_launch
    if settings.wants_readback:
        wp.array.numpy = numpy
