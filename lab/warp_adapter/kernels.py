"""Prepares the `@wp.kernel`s that plans launch for compilation."""

from collections.abc import Sequence
from typing import Any

import warp as wp

from kernel_lab_client.warp.identity import kernel_name
from kernel_lab_client.warp.kernels import IsolatedKernel, isolated_copy, required_runtime_feature
from lab.errors import Unsupported
from lab.model.buffers import Buffer
from lab.warp_adapter.modules import init_warp


def resolve_overload(kernel: Any, arguments: Sequence[Any]) -> Any:
    """Return the overload of a generic kernel for these arguments. Any other kernel is returned as it is."""
    if not kernel.is_generic:
        return kernel
    examples = [_empty_array_like(value) if isinstance(value, Buffer) else value for value in arguments]
    return kernel.add_overload(kernel.infer_argument_types(examples))


def _empty_array_like(buffer: Buffer) -> Any:
    return wp.empty((0,) * buffer.ndim, dtype=wp.dtype_from_numpy(buffer.dtype), device="cpu")


def isolate(kernel: Any, arguments: Sequence[Any] = ()) -> IsolatedKernel:
    """Return the isolated copy of a kernel that a plan launches. `arguments` choose the overload of a generic one."""
    init_warp()
    kernel = resolve_overload(kernel, arguments)
    if feature := required_runtime_feature(kernel):
        raise Unsupported(
            f"Kernel '{kernel_name(kernel)}' uses {feature}, which needs Warp's runtime. Launch it in a Call."
        )
    return isolated_copy(kernel, False)


def kernel_hash(kernel: Any) -> bytes:
    """Return Warp's hash of a kernel by itself. It is equal for two closures with the same code and constants."""
    return isolate(kernel).kernel.module.get_module_hash()
