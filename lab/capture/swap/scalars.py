"""Finds out whether a replacement only hands a scalar argument on to its kernels, such as a time or a seed.

Its program is then the same for every value, apart from those bytes, and an exported module can fill them in.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import msgspec
import numpy as np

from kernel_lab_client.exported.launch_guards import ScalarGuard
from lab.build.lower import build
from lab.capture.snapshots import attribute_name
from lab.errors import CaseError, UsageError, as_case_error
from lab.export.freeze import unrolled
from lab.formats.replacements import ScalarSlot
from lab.model.dtypes import dtype_from_name
from lab.model.family import Variant
from lab.model.plan import make_plan
from lab.model.platform import Platform
from lab.model.problem import Problem
from lab.model.program import KernelOp, Program
from lab.model.steps import Call, Launch, Record, Repeat, Step, TritonKernel


class _Opaque:
    """Stands for a value that may be passed around, and notes any attempt to look at it."""

    def __init__(self, kind: type) -> None:
        self._kind = kind
        self.was_inspected = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The type of the value, so that `isinstance` sends a variant down its usual path."""
        return self._kind

    def _inspect(self, *_: object) -> NoReturn:
        self.was_inspected = True
        raise TypeError("The value is not known.")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __bool__ = _inspect
    __int__ = __float__ = __index__ = __repr__ = __str__ = __format__ = _inspect
    __len__ = __iter__ = __getitem__ = __getattr__ = _inspect


def slots_of(
    scalar: ScalarGuard, variant: Variant, problem: Problem, program: Program, platform: Platform
) -> list[ScalarSlot]:
    """Return where a program takes a scalar unchanged, or nothing if its value could matter to the plan."""
    first, *others = scalar.name.split(".")
    keys = [attribute_name(first), *others]
    value: Any = problem.scalars
    for key in keys:
        value = value[key]

    def problem_with(stand_in: object) -> Problem:
        return replace(problem, scalars=_replaced(problem.scalars, keys, stand_in))

    with contextlib.suppress(CaseError, UsageError), as_case_error():
        opaque = _Opaque(type(value))
        steps = make_plan(variant, problem_with(opaque), platform, None).steps
        if opaque.was_inspected or _may_inspect_later(steps):
            return []
        probe = _differing_in_every_byte(scalar)
        numbers = np.frombuffer(probe, dtype_from_name(scalar.dtype)).tolist()
        other = build(variant, problem_with(tuple(numbers) if isinstance(value, tuple) else numbers[0]), platform)
        return _slots_that_differ(program, other, scalar.value, probe)
    return []


def _replaced(values: Mapping[str, Any], keys: Sequence[str], value: object) -> dict[str, Any]:
    """Return a copy of nested dicts with one value replaced."""
    first, *others = keys
    return {**values, first: _replaced(values[first], others, value) if others else value}


def _may_inspect_later(steps: Sequence[Step]) -> bool:
    """Return whether a step hands its arguments to the user's Python, or to Triton's, when it is compiled."""
    return any(
        isinstance(step, Record | Call)
        or (isinstance(step, Launch) and isinstance(step.kernel, TritonKernel))
        or (isinstance(step, Repeat) and _may_inspect_later(step.steps))
        for step in steps
    )


def _differing_in_every_byte(scalar: ScalarGuard) -> bytes:
    """Return another value of a scalar's type. It has the other sign, so that a widened copy differs throughout."""
    dtype = dtype_from_name(scalar.dtype)
    items = np.frombuffer(scalar.value, np.uint8).reshape(-1, dtype.itemsize) ^ 1
    if dtype.kind != "b":
        items[:, -1] ^= 0x80
    return items.tobytes()


def _slots_that_differ(program: Program, other: Program, value: bytes, probe: bytes) -> list[ScalarSlot]:
    """Return where `other` has `probe` in place of `value`, or nothing if the programs differ in any other way."""
    if [each.key for each in program.storages.values()] != [each.key for each in other.storages.values()]:
        return []
    slots = []
    for number, (op, other_op) in enumerate(zip(unrolled(program.ops), unrolled(other.ops), strict=True)):
        if isinstance(op, KernelOp) and isinstance(other_op, KernelOp):
            parameters = []
            for position, (own, others) in enumerate(zip(op.parameters, other_op.parameters, strict=True)):
                data = bytearray(own.data)
                for offset in _offsets_of_change(own.data, others.data, value, probe):
                    data[offset : offset + len(probe)] = probe
                    slots.append((number, position, offset))
                parameters.append(msgspec.structs.replace(own, data=bytes(data)))
            op = msgspec.structs.replace(op, parameters=parameters)
        if op != other_op:
            return []
    return slots


def _offsets_of_change(before: bytes, after: bytes, value: bytes, probe: bytes) -> Iterator[int]:
    found = (match.start() for match in re.finditer(re.escape(probe), after))
    return (offset for offset in found if before[offset : offset + len(value)] == value)
