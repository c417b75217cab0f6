"""Closures that read and write an instruction's operands, and a note of which registers those are."""

from collections.abc import Callable

import numpy as np

from lab.errors import Unsupported
from lab.formats.ptx import Address, Name, Number, Operand
from lab.ptx.inline import Flat
from lab.ptx.memory import PARAMETERS, WINDOWS
from lab.ptx.rules import PRED, TYPES, U32, U64, unsigned
from lab.ptx.threads import SPECIAL, Group

Array = np.ndarray
Reader = Callable[[Group], Array]
Writer = Callable[[Group, Array], None]
Action = Callable[[Group], None]
CARRY = "%carry"


def parts(operand: Operand) -> tuple[Operand, ...]:
    return operand if isinstance(operand, tuple) else (operand,)


def literal(number: Number, dtype: np.dtype) -> Array:
    if dtype.kind == "f" or dtype == PRED:
        return np.array([number.value]).astype(dtype)
    bits = number.bits if number.bits is not None else int(number.value)
    return np.array([bits % 2**64], U64).astype(dtype)


def register_type(flat: Flat, name: str) -> np.dtype:
    if name in flat.registers:
        kind = {"f16x2": "b32", "bf16": "b16", "bf16x2": "b32"}.get(flat.registers[name], flat.registers[name])
        if kind in TYPES:
            return unsigned(TYPES[kind])
        raise Unsupported(f"a register of type '{kind}'")
    if name in SPECIAL or name in flat.globals or name == CARRY:
        return PRED if name == CARRY else U32 if name in SPECIAL else U64
    raise Unsupported(f"the operand '{name}'")


class Operands:
    """`mentions` says how often the kernel names each register: a result named once is never read."""

    def __init__(self, flat: Flat, mentions: dict[str, int]) -> None:
        self.flat, self.mentions = flat, mentions
        self.reads: set[str] = set()
        self.writes: set[str] = set()

    def reader(self, operand: Operand, dtype: np.dtype) -> Reader:
        if isinstance(operand, Name) and operand.text in self.flat.places:
            space, offset = self.flat.places[operand.text]
            operand = Number(offset + operand.offset + (PARAMETERS if space == "param" else 0))
        if isinstance(operand, Number):
            value = literal(operand, dtype)
            return lambda group: value
        if not isinstance(operand, Name):
            raise Unsupported("a vector or address in place of a value")
        name, held = operand.text, register_type(self.flat, operand.text)
        self.reads.add(name)
        if operand.negated:
            return lambda group: ~group[name]
        if operand.offset:
            step = literal(Number(operand.offset), dtype)
            return lambda group: group[name].view(dtype) + step
        if held.itemsize != dtype.itemsize:
            return lambda group: group[name].view(held).astype(unsigned(dtype)).view(dtype)
        return lambda group: group[name].view(dtype)

    def writer(self, operand: Operand, dtype: np.dtype) -> Writer:
        """A register may be wider than the type. The value is then extended, by its sign if it has one."""
        if not isinstance(operand, Name):
            raise Unsupported("a vector or address in place of a register")
        name = operand.text
        if name == "_":
            return lambda group, value: None
        held = register_type(self.flat, name)
        self.writes.add(name)
        if held.itemsize != dtype.itemsize:
            narrow = unsigned(dtype) if dtype.kind == "f" else dtype
            return lambda group, value: group.__setitem__(name, value.view(narrow).astype(held))
        return lambda group, value: group.__setitem__(name, value)

    def address(self, operand: Operand, space: str | None) -> Reader:
        """The generic address of an operand in `space`."""
        if not isinstance(operand, Address):
            raise Unsupported("a texture or surface operand")
        if isinstance(operand.base, Name) and operand.base.text in self.flat.places:
            space = self.flat.places[operand.base.text][0]
        window = WINDOWS.get(space or "", 0)
        if space == "shared":  # These addresses have 32 bits, and wrap.
            short, step = self.reader(operand.base, np.dtype(np.int32)), np.int32(operand.offset)
            return lambda group: np.add(short(group) + step, window, dtype=np.int64).view(U64)
        base, shift = self.reader(operand.base, U64), literal(Number(operand.offset + window), U64)
        return (lambda group: base(group) + shift) if shift[0] else base
