"""Finds out which `@wp.kernel` a call of Warp's native launcher is for, and what its arguments are."""

import ctypes
import sys
from collections.abc import Collection
from types import FrameType
from typing import Any

import warp as wp
from warp._src import context

from kernel_lab_client.exported.driver import Gpu, gpu_in_context
from kernel_lab_client.warp.identity import kernel_fingerprint, kernel_name

_PARAMETERS = 8  # The position of the kernel's parameters among the arguments of `wp_cuda_launch_kernel`.
_fingerprints: dict[tuple[bytes, bytes], str] = {}  # By Warp's hashes of a loaded module and of a kernel in it.


def plain_number(argument: Any) -> int:
    """Return the number in an argument of a native call, whether or not Warp has wrapped it in a ctypes object."""
    return getattr(argument, "value", argument) or 0


class WarpLaunch:
    """A launch that Warp has asked for. It keeps the launch's arrays and its module alive."""

    def __init__(self, native_arguments: tuple[Any, ...], caller: dict[str, Any]) -> None:
        """`caller` has the local variables of `wp.launch`, or the like-named attributes of a `wp.Launch`."""
        self.native_arguments = native_arguments
        handle, _, _, max_blocks, self.block_dim, *_, pointers, stream, apic_info = native_arguments
        self.gpu: Gpu = gpu_in_context(plain_number(handle))
        self.stream = plain_number(stream)
        self.max_blocks = max(max_blocks, 0)
        self.is_saved_by_warp = apic_info is not None
        self.name = kernel_name(caller["kernel"])
        self._caller = caller
        self._parameters = list(map(ctypes.string_at, pointers, map(ctypes.sizeof, caller["params"])))
        self.arguments = self._parameters[1:]  # The bytes of each.
        bounds = type(caller["params"][0]).from_buffer_copy(self._parameters[0])
        self.dim = (*bounds.shape, bounds.coord_mult) if bounds.coord_mult > 1 else tuple(bounds.shape)

    def keep_parameters(self) -> None:
        """Let `native_arguments` point to copies of the parameters, since the program may change a struct later."""
        copies = (ctypes.c_char_p * len(self._parameters))(*self._parameters)
        pointers = ctypes.cast(copies, ctypes.POINTER(ctypes.c_void_p))
        self.native_arguments = (
            *self.native_arguments[:_PARAMETERS],
            pointers,
            *self.native_arguments[_PARAMETERS + 1 :],
        )

    @property
    def fingerprint(self) -> str:
        """The kernel's fingerprint. Only the first launch of its code takes time for this."""
        kernel = self._caller["kernel"]
        key = self._caller["module_exec"].module_hash, kernel.hash
        if key not in _fingerprints:
            _fingerprints[key] = kernel_fingerprint(kernel, self.block_dim)
        return _fingerprints[key]

    def owner_of(self, address: int) -> Any:
        """Return the `wp.array` that owns the memory of the argument at an address, or None if that is unknown."""
        values = list(self._caller["fwd_args"] or ())
        while values:
            value = values.pop()
            if isinstance(value, wp.array) and value.ptr == address:
                while isinstance(value._ref, wp.array):  # It is a view of that.
                    value = value._ref
                return value
            if wp.types.is_struct(value):
                values += [getattr(value, name) for name in value._cls.vars]
        return None


def observe_launch(native_arguments: tuple[Any, ...], names: Collection[str]) -> WarpLaunch | None:
    """Return the launch for which `wp_cuda_launch_kernel` is being called, if it is a forward one of a named kernel.

    The call has only a function's handle and pointers to its parameters. The rest is in Warp's calling frame.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals is not vars(context):
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "launch":
        return None
    variables = frame.f_locals
    caller = vars(variables["self"]) if "self" in variables else variables
    pointers = caller.get("params_addr", caller.get("kernel_params"))
    if pointers is not native_arguments[_PARAMETERS] or caller["adjoint"] or kernel_name(caller["kernel"]) not in names:
        return None
    return WarpLaunch(native_arguments, {**caller, "fwd_args": list(caller["fwd_args"] or ())})
