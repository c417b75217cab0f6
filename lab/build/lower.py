"""Turns a variant into a program. Every device, and every pack, gets its launches from here."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lab.build.call_key import call_key
from lab.build.record import record
from lab.build.symbols import SymbolBinder
from lab.errors import Fault, Unsupported
from lab.frontends import frontend_for
from lab.frontends.arguments import buffers_in
from lab.frontends.base import launch_dim
from lab.model.buffers import Buffer, is_contiguous
from lab.model.family import Variant
from lab.model.plan import Plan, make_plan
from lab.model.platform import Platform
from lab.model.problem import Problem
from lab.model.program import (
    CallOp,
    CopyOp,
    FillOp,
    HostCode,
    KernelOp,
    Op,
    Parameter,
    Program,
    RepeatOp,
    RoutineOp,
    View,
)
from lab.model.sizes import validate_sizes
from lab.model.steps import Call, Copy, Fill, Launch, Record, Repeat, Step
from lab.support.cache import digest
from lab.support.deadline import deadline_paused
from lab.toolchain.line_counts import helper_lines, python_lines
from lab.warp_adapter.call_recorder import CallRecorder, uses_warp
from lab.warp_adapter.deterministic import DeterministicRecorder, KernelRun, needs_records
from lab.warp_adapter.early_queries import track_device_queries
from lab.warp_adapter.routines import NativeRoutine


def build(variant: Variant, problem: Problem, platform: Platform, block_dim: int | None = None) -> Program:
    """Call the variant, and compile the plan that it returns."""
    with track_device_queries(inspect.getfile(variant.function)):
        plan = make_plan(variant, problem, platform, block_dim)
    program = Program(
        deterministic=variant.deterministic,
        sources=helper_lines(variant.function),
        # The program shares these lists with the plan, so it also gets what lowering adds to them.
        notes=plan.notes,
        warnings=plan.warnings,
        waivers=plan.waivers,
        layout_changes=plan.layout_changes,
    )
    lowering = _Lowering(plan, program)
    program.ops = lowering.lower(plan.steps)
    lowering.symbols.resolve()
    program.outputs = {name: lowering.use(buffer) for name, buffer in plan.outputs.items()}
    program.diagnostics = {name: lowering.use(buffer) for name, buffer in plan.diagnostics.items()}
    _add_pointer_targets(program, plan)
    kept = [name for name, storage in program.storages.items() if storage.role == "kept"]
    program.hints += [f"It keeps state between calls, in '{name}'." for name in kept]

    # Note what the plan depends on, so that it is not reused for a GPU or for inputs that it was not made for.
    program.multiprocessors = platform.gpu.multiprocessors if plan.sized_by_gpu else None
    program.read_on_host = {storage.name: storage.key for storage in plan.inputs if storage.read_on_host}
    sizes = {name: (storage.shape, storage.dtype.itemsize) for name, storage in program.storages.items()}
    program.planning_key = digest(problem.scalars, sizes, list(program.read_on_host.values()))
    validate_sizes(sizes)
    return program


def _add_pointer_targets(program: Program, plan: Plan) -> None:
    """Add the inputs that a kernel can reach through the pointers in the program's storages."""
    inputs = {storage.name: storage for storage in plan.inputs}
    pending = list(program.storages.values())
    while pending:
        for _, name, _ in pending.pop().pointers:
            if name not in program.storages:
                program.storages[name] = inputs[name]
                pending.append(inputs[name])


class _Lowering:
    """Turns steps into operations, and adds the code and the storages that they use to the program."""

    def __init__(self, plan: Plan, program: Program) -> None:
        self.plan = plan
        self.program = program
        self.symbols = SymbolBinder(plan, self.use)

    def lower(self, steps: Sequence[Step]) -> list[Any]:
        """Return the operations for these steps."""
        return [op for step in steps for op in self._lower_step(step)]

    def use(self, buffer: Buffer) -> View:
        """Add a buffer's storage to the program, and return the view that refers to the buffer."""
        self.program.storages[buffer.storage.name] = buffer.storage
        return View.of(buffer)

    def _lower_step(self, step: Step | KernelRun) -> list[Op]:
        """Return the operations for one step. An empty launch has none, and a `Record` may have many."""
        match step:
            case Launch():
                return self._launch(step)
            case KernelRun(launch, hidden, buffers):
                self.program.storages |= {buffer.storage.name: buffer.storage for buffer in buffers}
                return self._launch(launch, hidden)
            case Fill():
                return [self._fill(step)]
            case Copy():
                return [self._copy(step)]
            case Repeat(body, flag, limit):
                return [RepeatOp(self.lower(body), None if flag is None else self.use(flag), limit)]
            case Call():
                return self._call(step)
            case Record():
                self.program.sources |= python_lines(step.function)
                return self.lower(record(step, self.plan))
        raise Fault(f"A plan is a list of steps such as Launch and Fill, but this one holds a {type(step).__name__}.")

    def _use_span(self, buffer: Buffer) -> View:
        """Do what `use` does, for a buffer that must cover one span of memory. Its axes may be in any order."""
        if not isinstance(buffer, Buffer):
            raise Fault(f"Fill and Copy work on buffers, not on {type(buffer).__name__}.")
        axes_by_stride = np.argsort(buffer.strides, kind="stable")[::-1]
        if not is_contiguous(buffer.transpose(axes_by_stride)):
            raise Unsupported(f"Cannot fill or copy a view of '{buffer.storage.name}' that has gaps. Use a kernel.")
        return self.use(buffer)

    def _fill(self, step: Fill) -> FillOp:
        """Return the operation for a `Fill`. Its value is a number, or an array such as a vector, which is repeated."""
        view = self._use_span(step.buffer)
        if step.buffer.dtype.kind in "iu" and np.any(np.mod(step.value, 1)):
            raise Fault(f"The buffer '{view.storage}' holds integers, and cannot be filled with {step.value}.")
        pattern = np.asarray(step.value, step.buffer.dtype).tobytes()
        if view.nbytes % len(pattern):
            raise Fault(f"The buffer '{view.storage}' does not hold a whole number of copies of {step.value}.")
        return FillOp(step.name or f"fill_{view.storage}", view.storage, view.offset, view.nbytes, pattern)

    def _copy(self, step: Copy) -> CopyOp:
        """Return the operation for a `Copy`."""
        target = self._use_span(step.destination)
        source = self._use_span(step.source)
        if target.nbytes != source.nbytes:
            raise Fault(
                f"Cannot copy {source.nbytes} bytes of '{source.storage}' "
                f"into {target.nbytes} bytes of '{target.storage}'."
            )
        name = step.name or f"copy_{target.storage}"
        return CopyOp(name, target.storage, target.offset, target.nbytes, source.storage, source.offset)

    def _call(self, step: Call) -> list[Op]:
        """Return the operation for a `Call`. A simulated device cannot run Python, so it gets the Warp code in it."""
        name = step.name or getattr(step.function, "__name__", "call").strip("<>_")
        args = [self.use(value) if isinstance(value, Buffer) else value for value in step.args]
        if isinstance(routine := step.function, NativeRoutine):
            return [RoutineOp(name, digest(routine.symbol, args), routine, args, routine.effects)]
        self.program.sources |= python_lines(step.function)
        if not self.plan.platform.simulated:
            return [CallOp(name, call_key(step.function, args), step.function, args)]
        if not uses_warp(step.function):
            raise Unsupported(
                f"Step '{name}' calls Python, and the {self.plan.platform.kind} device runs only kernels, "
                "fills, copies and Warp's routines."
            )
        steps = record(Record(step.function, step.args), self.plan, CallRecorder)
        self.plan.note(f"Without a GPU, the Call '{name}' is recorded as in a CUDA graph, without the host's time.")
        return self.lower(steps)

    def _deterministic_launch(self, step: Launch, block_dim: int) -> list[Op]:
        """Return the fills, launches and routines that Warp's deterministic mode makes of a launch."""
        dim = (*launch_dim(step), block_dim) if step.tiled else launch_dim(step)
        if 0 in dim:
            return []
        hint = "In a graph, Warp's deterministic mode drops the atomics beyond `deterministic_max_records`."
        self.program.hints += [] if hint in self.program.hints else [hint]
        return self.lower(DeterministicRecorder(step, dim, block_dim, self.plan).record())

    def _launch(self, step: Launch, hidden: Sequence[Parameter] = ()) -> list[Op]:
        """Compile a launch's kernel and return its operation, or none if it has no threads.

        In Warp's deterministic mode a launch has several, among which its kernel runs with `hidden` parameters.
        """
        program = self.program
        program.storages |= {buffer.storage.name: buffer.storage for arg in step.args for buffer in buffers_in(arg)}
        with deadline_paused():
            lowered = frontend_for(step.kernel).lower(step, self.plan)
        if not (hidden or self.plan.platform.on_host) and needs_records(step, lowered.block[0]):
            return self._deterministic_launch(step, lowered.block[0])
        parameters = [*lowered.parameters, *hidden]
        code = lowered.code
        name = step.name or lowered.name
        program.sources |= lowered.lines
        program.hints += [hint for hint in lowered.hints if hint not in program.hints]
        if isinstance(code, HostCode):
            program.host_code[code.key] = code
        else:
            program.binaries[code.key] = code
            if ".tf32" in (code.ptx or ""):
                program.hints.append(
                    f"Kernel '{name}' multiplies in tf32, which can explain errors from the third digit."
                )
            sizes = [len(parameter.data) for parameter in parameters]
            if sizes != code.parameters:
                raise Fault(f"Kernel '{name}' declares arguments of {code.parameters} bytes, but got {sizes}.")
        if 0 in launch_dim(step):
            return []
        return [
            KernelOp(
                name=name,
                code=code.key,
                grid=lowered.grid,
                block=math.prod(lowered.block),
                shared_bytes=lowered.shared_bytes + step.shared_bytes,
                parameters=parameters,
                axes=None if lowered.block[1:] == (1, 1) else lowered.block,
                symbols=self.symbols.add_launch(step, lowered),
            )
        ]
