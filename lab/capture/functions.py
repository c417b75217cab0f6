"""The kernels that a captured program has loaded, and the translation of its launches into the lab's terms."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from kernel_lab_client.kernel_code import WarpKernel
from kernel_lab_client.records import Function, Launch
from lab.capture.session import Session
from lab.errors import Fault
from lab.formats.launches import SavedKernel
from lab.support import source_tracker
from lab.warp_adapter.compiler import compile_for_gpu, compile_for_host, max_potential_block_size
from lab.warp_adapter.cpu_launch import bind_host_kernel
from lab.warp_adapter.kernel_launch import KernelLaunch


@dataclass
class _Compiled:
    """A kernel that is compiled for one block size."""

    code: WarpKernel
    kernel: SavedKernel
    fingerprint: str  # It is taken only if the kernel has a replacement.
    is_registered: bool = False  # Whether `kernel` has its unique name. It gets that at its first launch.


class Functions:
    """Implements `Modules`, which documents the methods. A handle is an index into one of the lists."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.gpu = session.device.platform.gpu
        self.modules: list[tuple[WarpKernel, Callable[[int], str]]] = []
        self.functions: list[_Compiled] = []

    def module_load_warp_kernel(self, kernel: WarpKernel, fingerprint: Callable[[int], str]) -> int:
        source_tracker.add_foreign_files(function.file for function in kernel.functions)
        self.modules.append((kernel, fingerprint))
        return len(self.modules) - 1

    def module_get_function(self, module: int, block_threads: int) -> Function:
        code, take_fingerprint = self.modules[module]
        try:
            kernel = compile_for_gpu(code, block_threads, self.gpu.arch)
        except Fault:  # The program gets the compiler's message, and may carry on.
            text = f"Kernel '{code.name}' ({code.location}) does not compile. The program's output says why."
            self.session.recorder.record_problem(text, is_fatal=False)
            raise
        may_be_exported = self.session.swaps.may_replace(code.name) and not code.is_backward
        fingerprint = take_fingerprint(block_threads) if may_be_exported else ""
        self.functions.append(_Compiled(code, msgspec.structs.replace(kernel, constants=code.constants), fingerprint))
        return Function(
            handle=len(self.functions) - 1,
            parameter_sizes=tuple(kernel.binary.parameters),
            registers=kernel.binary.stats.registers or 0,
            local_bytes=kernel.binary.stats.stack_bytes or 0,
            axes=kernel.axes,
            grid_stride=kernel.grid_stride,
        )

    def occupancy_max_potential_block_size(self, function: int) -> tuple[int, int]:
        kernel = self.functions[function].kernel
        block_threads, resident_blocks = max_potential_block_size(kernel.binary, kernel.shared_bytes, self.gpu)
        return resident_blocks * self.gpu.multiprocessors, block_threads

    def kernel_launch(self, launch: Launch) -> KernelLaunch:
        """Return a launch with its kernel in place of the handle, and with its parameters apart."""
        function = self.functions[launch.function]
        if not function.is_registered:
            function.kernel = self.session.register_kernel(function.kernel)
            function.is_registered = True
        offsets = itertools.accumulate(function.kernel.binary.parameters, initial=0)
        bounds, *arguments = (launch.parameters[start:end] for start, end in itertools.pairwise(offsets))
        return KernelLaunch(
            kernel=function.kernel,
            grid=launch.grid,
            bounds=bounds,
            arguments=arguments,
            dim=launch.dim,
            max_blocks=launch.max_blocks,
            is_backward=function.code.is_backward,
            unsupported_feature=function.code.unsupported_feature,
            run_on_host=functools.partial(_run_on_host, function, bounds, arguments),
            fingerprint=function.fingerprint,
        )


def _run_on_host(function: _Compiled, bounds: bytes, arguments: list[bytes]) -> None:
    """Have the program run a kernel's host build, since it has clusters or an instruction that the executor lacks."""
    code = compile_for_host(function.code, function.kernel.block)
    aligned = [(data, field.alignment) for data, field in zip(arguments, function.kernel.fields, strict=True)]
    count = len(aligned) // 2 if function.code.is_backward else len(aligned)  # Any further arguments are adjoints.
    bind_host_kernel(code, bounds, aligned[:count], aligned[count:])()
