"""Turns a variant into a program. `cuda`, `ptx` and packs all get their launches from here."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lab.build.record import record
from lab.errors import Fault, Unsupported
from lab.frontends import cuda as cuda_kernels
from lab.frontends.toolchain.sources import file_key, helper_lines, python_lines
from lab.frontends.warp import arguments as warp_arguments
from lab.frontends.warp import kernels as warp_kernels
from lab.model.buffers import Buffer, is_contiguous
from lab.model.family import LAUNCH_AXES, Variant
from lab.model.plan import Plan, Target, make_plan
from lab.model.problem import Problem, refuse_oversize
from lab.model.program import CallOp, CopyOp, FillOp, KernelOp, Op, Program, RepeatOp, View
from lab.model.steps import Call, Copy, CudaKernel, Fill, Launch, Record, Repeat, Step
from lab.support.cache import digest
from lab.support.watch import WATCH


def build(variant: Variant, problem: Problem, target: Target, block_dim: int | None = None) -> Program:
    warp_kernels.start()
    plan = make_plan(variant, problem, target, block_dim)
    lowering = _Lowering(plan, Program(deterministic=variant.deterministic, sources=helper_lines(variant.function)))
    program = lowering.program
    program.ops = lowering.lower(plan.steps)
    program.outputs = {name: lowering.view(buffer) for name, buffer in plan.outputs.items()}
    program.diagnostics = {name: lowering.view(buffer) for name, buffer in plan.diagnostics.items()}
    program.notes = plan.notes
    refuse_oversize({name: (storage.shape, storage.dtype.itemsize) for name, storage in program.storages.items()})
    return program


class _Lowering:
    def __init__(self, plan: Plan, program: Program) -> None:
        self.plan, self.program = plan, program

    def lower(self, steps: Sequence[Step]) -> list[Op]:
        ops: list[Op] = []
        for step in steps:
            match step:
                case Launch():
                    ops += self._launch(step)
                case Fill(buffer, value):
                    storage, offset, nbytes = self._span(buffer)
                    if buffer.dtype.kind in "iu" and np.any(np.mod(value, 1)):
                        raise Fault(f"The buffer '{storage}' holds integers, and cannot be filled with {value}.")
                    pattern = np.asarray(value, buffer.dtype).tobytes()
                    if nbytes % len(pattern):
                        raise Fault(f"The value {value} does not divide the buffer '{storage}'.")
                    ops.append(FillOp(step.name or f"fill_{storage}", storage, offset, nbytes, pattern))
                case Copy(destination, source):
                    to, origin = self._span(destination), self._span(source)
                    if to[2] != origin[2]:
                        raise Fault(f"Cannot copy {origin[2]} bytes of '{origin[0]}' into {to[2]} bytes of '{to[0]}'.")
                    ops.append(CopyOp(step.name or f"copy_{to[0]}", *to, *origin[:2]))
                case Repeat(body, flag, limit):
                    inner: list[Any] = self.lower(body)
                    ops.append(RepeatOp(inner, None if flag is None else self.view(flag), limit))
                case Call():
                    ops.append(self._call(step))
                case Record():
                    self.program.sources |= python_lines(step.function)
                    ops += self.lower(record(step, self.plan))
                case _:
                    raise Fault(
                        f"A plan is a list of steps such as Launch and Fill, but it holds a {type(step).__name__}."
                    )
        return ops

    def view(self, buffer: Buffer) -> View:
        self._use(buffer)
        return View.of(buffer)

    def _use(self, value: Any) -> None:
        if isinstance(value, Buffer):
            self.program.storages[value.storage.name] = value.storage
        elif isinstance(value, dict):
            for member in value.values():
                self._use(member)

    def _span(self, buffer: Buffer) -> tuple[str, int, int]:
        if not isinstance(buffer, Buffer):
            raise Fault(f"Fill and Copy work on buffers, not on {type(buffer).__name__}.")
        ordered = buffer.transpose(np.argsort(buffer.strides, kind="stable")[::-1])
        if not is_contiguous(ordered):
            raise Unsupported(f"Cannot fill or copy a view of '{buffer.storage.name}' that has gaps. Use a kernel.")
        return self.view(buffer).storage, buffer.offset, buffer.size * buffer.dtype.itemsize

    def _call(self, step: Call) -> CallOp:
        name = step.name or getattr(step.function, "__name__", "call").strip("<>_")
        if self.plan.target.kind == "ptx":
            raise Unsupported(f"Step '{name}' calls Python, and the ptx device runs only kernels, fills and copies.")
        args = [self.view(value) if isinstance(value, Buffer) else value for value in step.args]
        self.program.sources |= python_lines(step.function)
        key = digest(file_key(step.function), [a for a in args if isinstance(a, View | int | float | str)])
        return CallOp(name, key, step.function, args)

    def _launch(self, step: Launch) -> list[Op]:
        dim = tuple(int(n) for n in np.atleast_1d(step.dim))
        block = step.block_dim or self.plan.block_dim or LAUNCH_AXES["block_dim"]
        if not 1 <= block <= 1024 or min(dim) < 0:
            raise Fault(f"Cannot launch dim={dim} in blocks of {block}: a block has 1 to 1024 threads.")
        for value in step.args:
            self._use(value)
        if isinstance(step.kernel, CudaKernel):
            lower = self._cuda_launch
        elif hasattr(step.kernel, "adj") and hasattr(step.kernel, "is_generic"):
            lower = self._warp_launch
        else:
            raise Fault(f"Launch needs a @wp.kernel or a CudaKernel, not {type(step.kernel).__name__}.")
        with WATCH.paused():
            op = lower(step, dim, block)
        if binary := self.program.binaries.get(op.code):
            sizes = [len(parameter.data) for parameter in op.parameters]
            if sizes != binary.parameters:
                raise Fault(f"Kernel '{op.name}' declares arguments of {binary.parameters} bytes, but got {sizes}.")
        return [op] if math.prod(dim) else []

    def _cuda_launch(self, step: Launch, dim: tuple[int, ...], block: int) -> KernelOp:
        target = self.plan.target
        if target.kind == "cpu":
            raise Unsupported("CUDA C++ does not run on the host. Use --device ptx, or a GPU.")
        if len(dim) > 3:
            raise Fault("A CUDA grid has at most three dimensions.")
        binary, lines = cuda_kernels.compile_kernel(step.kernel, self.plan.folder, target.arch)
        self.program.binaries[binary.key] = binary
        self.program.sources |= lines
        x, y, z = (*dim, 1, 1)[:3]
        grid = (x if step.tiled else math.ceil(x / block), y, z)
        parameters = cuda_kernels.pack_arguments(binary, step.args)
        return KernelOp(step.name or step.kernel.name, binary.key, grid, block, step.shared_bytes, parameters)

    def _warp_launch(self, step: Launch, dim: tuple[int, ...], block: int) -> KernelOp:
        own = warp_kernels.isolate(step.kernel, step.args)
        self.program.sources |= own.lines
        on_host = self.plan.target.kind == "cpu"
        if on_host and step.any_block:
            block = 1
        if step.tiled:
            dim = (*dim, block)
        if on_host:
            block = block if own.cooperates else 1
            code = warp_kernels.for_host(own, block)
            self.program.host_code[code.key] = code
            key, grid, shared_bytes = code.key, (1, 1, 1), 0
        else:
            compiled_for = block if own.cooperates else LAUNCH_AXES["block_dim"]
            binary, shared_bytes = warp_kernels.for_gpu(own, compiled_for, self.plan.target.arch)
            self.program.binaries[binary.key] = binary
            key, grid = binary.key, warp_arguments.grid(own.kernel, max(math.prod(dim), 1), block, step.max_blocks)
        parameters = warp_arguments.pack_arguments(own.kernel, own.name, dim, step.args)
        return KernelOp(step.name or own.name, key, grid, block, shared_bytes + step.shared_bytes, parameters)
