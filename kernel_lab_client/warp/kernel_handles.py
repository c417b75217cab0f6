"""The objects that Warp holds in place of CUDA functions in a captured program.

Warp would compile a whole module at once. With these handles, each kernel is compiled by itself, at its first launch.
"""

import functools
from typing import Any, NamedTuple

from kernel_lab_client.protocol import Modules
from kernel_lab_client.records import Function
from kernel_lab_client.warp.identity import kernel_fingerprint
from kernel_lab_client.warp.kernels import IsolatedKernel, isolated_copy


class KernelHandle(NamedTuple):
    """The forward or backward pass of a `@wp.kernel`, at one block size."""

    kernel: Any
    block_dim: int
    is_backward: bool
    version: bytes  # Warp's hash of the kernel, which changes with the constants that it uses.


class LoadedFunctions:
    """The kernels that the lab has been given."""

    def __init__(self, lab: Modules) -> None:
        self.lab = lab
        self.modules: dict[IsolatedKernel, int] = {}
        self.functions: dict[KernelHandle, Function] = {}

    def get(self, handle: KernelHandle) -> Function:
        """Return the lab's function for a handle. The first call has the lab compile it."""
        if handle not in self.functions:
            isolated = isolated_copy(handle.kernel, handle.is_backward, handle.version)
            if isolated not in self.modules:
                fingerprint = functools.partial(kernel_fingerprint, handle.kernel)
                self.modules[isolated] = self.lab.module_load_warp_kernel(isolated.description, fingerprint)
            self.functions[handle] = self.lab.module_get_function(self.modules[isolated], handle.block_dim)
        return self.functions[handle]
