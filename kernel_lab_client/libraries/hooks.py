"""Arranges for each library to be hooked when the program imports it."""

import ctypes
import functools
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from kernel_lab_client.callers import is_library_frame
from kernel_lab_client.connection import Connection
from kernel_lab_client.imports import ImportHooks
from kernel_lab_client.libraries.patches import around

if TYPE_CHECKING:
    from kernel_lab_client.cuda_api.install import Cuda

_DRIVER_NAMES = ("libcuda.so", "libcuda.so.1")


class Libraries:
    """Hooks nothing if the capture's device is the host."""

    def __init__(self, connection: Connection, imports: ImportHooks) -> None:
        self.connection = connection
        self.imports = imports

    def hook_on_import(self) -> None:
        hooks: dict[str, Callable[[ModuleType], None]] = {
            "cuda.bindings.cydriver": self._load_driver,
            "cuda.bindings.cyruntime": self._hook_runtime,
            "cupy": self._hook_cupy,
            "numba.cuda": self._hook_numba,
            "quadrants": self._hook_quadrants,
            "genesis.utils.misc": self._hook_genesis,
            "triton": self._hook_triton,
            "torch": self._hook_torch,
        }
        for name, hook in hooks.items():
            self.imports.after_import(name, functools.partial(self._hook_for_gpu, hook))
        around(ctypes.CDLL, "__init__")(self._open_library)

    def _open_library(
        self, original: Callable[..., None], library: Any, name: Any, *others: Any, **keywords: Any
    ) -> None:
        """Give the simulated driver to a program that loads CUDA's through ctypes, as an exported module does."""
        if Path(str(name)).name in _DRIVER_NAMES and not is_library_frame(sys._getframe(2)):
            name = self._simulated_driver_path() or name
        original(library, name, *others, **keywords)

    def _simulated_driver_path(self) -> str:
        from kernel_lab_client.cuda_api.install import api_for

        return api_for(self.connection).path_of() if self.connection.is_open and self._is_simulated else ""

    @functools.cached_property
    def cuda(self) -> "Cuda":
        """The lab's API, which is loaded at its first use."""
        from kernel_lab_client.cuda_api.install import install_cuda

        return install_cuda(self.connection)

    @property
    def _is_simulated(self) -> bool:
        return self.connection.settings.device == "simulated"

    def _hook_for_gpu(self, hook: Callable[[ModuleType], None], module: ModuleType) -> None:
        if self.connection.is_open and self.connection.settings.device != "host":
            hook(module)

    def _load_driver(self, module: ModuleType) -> None:
        self.cuda.load_driver()

    def _hook_runtime(self, cyruntime: ModuleType) -> None:
        from kernel_lab_client.libraries.cuda_bindings import redirect_runtime

        redirect_runtime(self.cuda, cyruntime)

    def _hook_cupy(self, cupy: ModuleType) -> None:
        from kernel_lab_client.libraries import cupy_hooks, cupy_simulation

        cupy_hooks.install(self.cuda)
        if self._is_simulated:
            cupy_simulation.install(self.cuda)

    def _hook_numba(self, numba_cuda: ModuleType) -> None:
        self.cuda.load_driver()
        if getattr(numba_cuda, "implementation", "") == "NVIDIA" and not numba_cuda.config.ENABLE_CUDASIM:
            from kernel_lab_client.libraries import numba_hooks

            numba_hooks.install(self.cuda)

    def _hook_quadrants(self, quadrants: ModuleType) -> None:
        from kernel_lab_client.libraries import quadrants_hooks

        quadrants_hooks.install(self.cuda)
        self._give_torch_a_gpu()

    def _hook_genesis(self, misc: ModuleType) -> None:
        from kernel_lab_client.libraries import genesis_hooks

        if self._is_simulated:
            genesis_hooks.install(self.cuda, misc)

    def _hook_triton(self, triton: ModuleType) -> None:
        """Torch imports Triton for its own compiler, also in programs that use neither. That changes nothing yet."""

        @around(sys.modules["triton.runtime.driver"], "_create_driver")
        def create_driver(original: Callable[[], Any]) -> Any:
            from kernel_lab_client.libraries.torch_hooks import require_gpu_for_torch

            hook()
            require_gpu_for_torch(self.cuda)
            return original()

        @functools.cache
        def hook() -> None:
            from kernel_lab_client.libraries import triton_hooks

            triton_hooks.install(self.cuda)
            self._give_torch_a_gpu()

        importers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        if not any(name.startswith("torch.") for name in importers):
            hook()

    def _give_torch_a_gpu(self) -> None:
        from kernel_lab_client.libraries.torch_hooks import give_torch_a_gpu

        if self._is_simulated:
            self.imports.after_import("torch", functools.partial(give_torch_a_gpu, self.cuda))

    def _hook_torch(self, torch: ModuleType) -> None:
        if self._is_simulated and torch.version.cuda:
            from kernel_lab_client.libraries.torch_hooks import refuse_cuda_build

            around(torch.cuda, "_lazy_init")(lambda _: refuse_cuda_build(self.cuda))
