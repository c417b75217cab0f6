"""The argument that a variant receives, and the plan that results from calling the variant."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from lab.errors import Fault, unknown
from lab.model.buffers import Buffer, Data, Role, Storage, full_view
from lab.model.dtypes import dtype_from_name
from lab.model.family import Variant
from lab.model.hazards import Waiver
from lab.model.platform import Platform
from lab.model.problem import Problem
from lab.model.program import View
from lab.model.steps import Step


@dataclass
class Plan:
    """The steps and buffers of one variant, for one problem on one platform."""

    platform: Platform
    block_dim: int | None
    file: Path  # The file that defines the variant. Relative paths start there.
    outputs: dict[str, Buffer] = field(default_factory=dict)
    diagnostics: dict[str, Buffer] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    steps: Sequence[Step] = ()
    names: set[str] = field(default_factory=set)  # The storage names that are taken.
    inputs: list[Storage] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # Reasons why passing the check would prove little.
    waivers: list[Waiver] = field(default_factory=list)
    sized_by_gpu: bool = False  # The plan depends on the number of multiprocessors.
    layout_changes: list[str] = field(default_factory=list)

    def allocate(self, name: str, shape: Any, dtype: Any, role: Role, data: Data | None = None) -> Buffer:
        """Return a new buffer. If its name is taken, a number is appended."""
        label = name
        copies = 1
        while label in self.names:
            copies += 1
            label = f"{name}_{copies}"
        self.names.add(label)
        return full_view(Storage(label, tuple(int(n) for n in np.atleast_1d(shape)), np.dtype(dtype), role, data))

    def note(self, text: str) -> None:
        """Add a remark for the report, unless it is there already."""
        if text not in self.notes:
            self.notes.append(text)

    def change_layout(self, note: str) -> None:
        """Record that the plan does not use the family's arrays as they are, and say so in the report."""
        self.layout_changes.append(note)
        self.note(note)

    def multiprocessors(self) -> int:
        """Return the GPU's number of multiprocessors. Asking for it ties the plan to GPUs that have as many."""
        self.sized_by_gpu = True
        return self.platform.gpu.multiprocessors


class PlatformView:
    """The facts about the device that a variant sees as `a.target`."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.kind = plan.platform.kind
        self.arch = plan.platform.gpu.arch
        self.on_host = plan.platform.on_host
        self.simulated = plan.platform.simulated

    @property
    def multiprocessors(self) -> int:
        return self._plan.multiprocessors()


@dataclass(frozen=True)
class ReplacedLaunch:
    """What a variant may know of a captured launch besides its arguments, so that it can decline that launch."""

    kernel: str
    dim: tuple[int, ...]
    constants: Mapping[str, Any]  # The numbers, flags and strings from outside a Warp kernel that are compiled into it.
    source_hash: str  # Of the kernel's own source text.
    irregular_arrays: tuple[str, ...]  # The arguments that are not contiguous, or not aligned to 16 bytes.


class Arguments:
    """The argument `a` of a variant.

    Its attributes are the family's inputs and outputs. Arrays appear as buffers, and scalars as they are.
    """

    replaced_launches: Mapping[str, ReplacedLaunch] = {}  # By kernel. It is empty unless the inputs were captured.

    def __init__(self, problem: Problem, plan: Plan) -> None:
        self._plan = plan
        self._values: dict[str, Any] = dict(problem.scalars)
        for name, data in problem.inputs.items():
            role: Role = "inout" if name in problem.outputs else "input"
            self._values[name] = plan.allocate(name, data.shape, data.array.dtype, role, data)
            plan.inputs.append(self._values[name].storage)
            self._values[name].storage.pointers = problem.pointers.get(name, ())
        for name, output in problem.outputs.items():
            if name not in problem.inputs:
                self._values[name] = plan.allocate(name, output.shape, output.dtype, "output")
            plan.outputs[name] = self._values[name]
        self._values |= {name: self._with_buffers(value) for name, value in problem.scalars.items()}
        vars(self).update(self._values)  # An input with the name of a method below hides that method.

    def _with_buffers(self, value: Any) -> Any:
        """Return a scalar input with each `View` in it turned into a buffer.

        The argument of a captured launch may be a view of an input, or a struct that holds such views.
        """
        if isinstance(value, View):
            storage = self._values[value.storage].storage
            return Buffer(storage, value.shape, dtype_from_name(value.dtype), value.strides, value.offset)
        return {name: self._with_buffers(each) for name, each in value.items()} if type(value) is dict else value

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(unknown("buffer", name, vars(self).get("_values", ())))

    @property
    def target(self) -> PlatformView:
        """The device's `kind`, `arch` and `multiprocessors`, and whether it is `on_host` or `simulated`."""
        return PlatformView(self._plan)

    @property
    def block_dim(self) -> int | None:
        """The value of the `block_dim` axis, if it is set."""
        return self._plan.block_dim

    def note(self, text: str) -> None:
        """Add a remark to the report."""
        self._plan.note(text)

    def waive(self, kind: str, where: str | Buffer, reason: str) -> None:
        """Accept the hazards of one `kind` in a kernel, a buffer, a shared array or a `file:line`.

        The report still lists them, with `reason`.
        """
        location = where if isinstance(where, str) else where.storage.name
        if not (location and reason.strip()):
            raise Fault("A waiver needs a location and a reason. Give `where` and `reason` some text.")
        self._plan.waivers.append(Waiver(kind, location, reason))

    def scratch(self, name: str, shape: int | Sequence[int], dtype: Any = np.float32) -> Buffer:
        """Return a buffer of working memory. It holds poison until the plan writes it."""
        return self._plan.allocate(name, shape, dtype, "scratch")

    def table(self, name: str, values: Any, dtype: Any = None) -> Buffer:
        """Return a constant buffer with values that were prepared on the host. Preparing them is not timed."""
        array = np.ascontiguousarray(values, dtype)
        return self._plan.allocate(name, array.shape, array.dtype, "input", Data(array))

    def diagnostic(self, name: str, shape: int | Sequence[int], dtype: Any = np.int32) -> Buffer:
        """Return a scratch buffer that is not checked, but whose mean, 95th percentile and maximum are reported."""
        self._plan.diagnostics[name] = self.scratch(name, shape, dtype)
        return self._plan.diagnostics[name]

    def layout(self, note: str, convert: Callable[..., np.ndarray], *inputs: Buffer) -> Buffer:
        """Return the inputs in another layout, which `convert` makes on the host. The conversion is not timed.

        `convert` must keep the batch axis first.
        """
        sources = [buffer.storage.data for buffer in inputs]
        arrays = [data.array for data in sources if data and not data.batch_last]
        if len(arrays) < len(inputs):
            raise Fault("`layout` converts inputs only, and comes before `batch_last`.")
        index = next((data.index for data in sources if data and data.index), None)
        data = Data(np.ascontiguousarray(convert(*arrays)), index)
        self._plan.change_layout(f"input layout: {note}")
        return self._plan.allocate(inputs[0].storage.name, data.shape, data.array.dtype, "input", data)

    def batch_last(self, buffer: Buffer) -> Buffer:
        """Return a replacement for a buffer, with the same shape but with its first axis last in memory.

        Threads that work on neighbouring items of the batch then make coalesced accesses.
        """
        old = buffer.storage
        data = old.data and replace(old.data, batch_last=True)
        if data and data.index is None:
            data = Data(np.ascontiguousarray(np.moveaxis(data.array, 0, -1)))
        moved = self._plan.allocate(old.name, (*old.shape[1:], old.shape[0]), old.dtype, old.role, data)
        view = moved.transpose(-1, *range(moved.ndim - 1))
        for results in (self._plan.outputs, self._plan.diagnostics):
            results.update({name: view for name, result in results.items() if result is buffer})
        self._plan.change_layout("layout: batch index last")
        return view

    def deliver(self, name: str, view: Buffer | None, note: str) -> None:
        """Declare that the output `name` is found in `view`, such as a part of a padded buffer.

        A `view` of None declares that the variant does not compute that output.
        """
        declared = self._plan.outputs[name]
        if view is None:
            del self._plan.outputs[name]
        elif (view.shape, view.dtype) != (declared.shape, declared.dtype):
            raise Fault(f"'{name}' is {declared.dtype}{declared.shape}, but the view is {view.dtype}{view.shape}.")
        else:
            self._plan.outputs[name] = view
        self._plan.change_layout(f"'{name}' is not computed: {note}" if view is None else f"output layout: {note}")


def make_plan(variant: Variant, problem: Problem, platform: Platform, block_dim: int | None) -> Plan:
    """Call a variant's function, and return its plan."""
    plan = Plan(platform, block_dim, Path(inspect.getfile(variant.function)))
    steps = variant.function(Arguments(problem, plan), **variant.setting)
    if not isinstance(steps, list | tuple):
        raise Fault(f"Variant '{variant.name}' returned {type(steps).__name__}. It must return a list of steps.")
    if not plan.outputs:
        raise Fault(f"Variant '{variant.name}' delivers no output, so there is nothing to check.")
    plan.steps = steps
    return plan
