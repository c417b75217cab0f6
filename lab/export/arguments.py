"""Works out which arrays the function of a variant takes, and in which layouts."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lab.errors import Unsupported
from lab.model.buffers import Buffer, Storage
from lab.model.family import Variant
from lab.model.plan import Arguments, Plan
from lab.model.platform import Platform
from lab.model.problem import Problem
from lab.model.program import Program


@dataclass(frozen=True)
class Argument:
    """An input or an output, and the storage that the caller supplies for it."""

    storage: Storage
    layout: str = ""  # A sentence on how the storage differs from the family's array, if it does.


class _LayoutRecorder(Arguments):
    """A variant's `a` that notes its changes of layout."""

    def __init__(self, problem: Problem, plan: Plan) -> None:
        super().__init__(problem, plan)
        self._moved: list[tuple[Storage, Storage]] = []  # Each storage that has its batch axis moved, with the new one.
        self._converted: dict[str, Argument] = {}
        self._delivered: dict[str, tuple[Buffer, str]] = {}

    def layout(self, note: str, convert: Callable[..., np.ndarray], *inputs: Buffer) -> Buffer:
        """Make the converted array an argument. Its name is a new one, so that no caller passes the original."""
        converted = super().layout(note, convert, *inputs)
        name = f"{inputs[0].storage.name}_converted"
        while name in self._converted or name in self._values:
            name += "_"
        code = getattr(getattr(convert, "func", convert), "__code__", None)  # `func` is that of a `partial`.
        function = f"the function at {Path(code.co_filename).name}:{code.co_firstlineno}" if code else "the variant"
        sources = ", ".join(buffer.storage.name for buffer in inputs)
        self._converted[name] = Argument(converted.storage, f"It is what {function} makes of {sources}: {note}.")
        return converted

    def batch_last(self, buffer: Buffer) -> Buffer:
        view = super().batch_last(buffer)
        self._moved.append((buffer.storage, view.storage))
        return view

    def deliver(self, name: str, view: Buffer | None, note: str) -> None:
        super().deliver(name, view, note)
        if view is not None:
            self._delivered[name] = view, note


def arguments_of(
    variant: Variant, problem: Problem, program: Program, platform: Platform, block_dim: int | None
) -> dict[str, Argument]:
    """Return the arrays that a program needs, by name. Raise `Unsupported` if a caller could not supply them."""
    a = _LayoutRecorder(problem, Plan(platform, block_dim, Path(inspect.getfile(variant.function))))
    originals = {name: Argument(a._values[name].storage) for name in {**problem.inputs, **problem.outputs}}
    variant.function(a, **variant.setting)

    arguments = {}
    for name, original in (originals | a._converted).items():
        layouts = {original.storage: original.layout}
        for old, new in a._moved:
            if old in layouts:
                layouts[new] = f"{layouts[old]} Its first axis is moved to the end.".strip()
        if name in a._delivered:
            view, note = a._delivered[name]
            layouts[view.storage] = (
                f"The result is its view of shape {view.shape} with strides {view.strides}, from byte {view.offset}: "
                f"{note}."
            )
        used = [storage for storage in layouts if storage.name in program.storages or storage.read_on_host]
        if len(used) > 1:
            raise Unsupported(f"It uses '{name}' in two layouts at once.")
        if used:
            arguments[name] = Argument(used[0], layouts[used[0]])
    _validate_arguments(arguments)
    return arguments


def _validate_arguments(arguments: dict[str, Argument]) -> None:
    """Raise `Unsupported` if the caller could not supply these storages."""
    names: dict[Storage, str] = {}
    for name, argument in arguments.items():
        if (other := names.setdefault(argument.storage, name)) != name:
            raise Unsupported(f"It delivers '{other}' and '{name}' in one buffer.")
        if argument.storage.read_on_host and argument.storage.role != "input":
            raise Unsupported(f"It reads '{name}' on the host, and also writes it.")
