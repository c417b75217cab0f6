"""The table of instructions that compute a value from values, and the vocabulary that its entries are written in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lab.errors import Unsupported
from lab.formats.ptx import Instruction

TYPES = {
    f"{letter}{8 * n}": np.dtype(f"{code}{n}") for letter, code in zip("bus", "uui", strict=True) for n in (1, 2, 4, 8)
}
TYPES |= {"f16": np.dtype("f2"), "f32": np.dtype("f4"), "f64": np.dtype("f8"), "pred": np.dtype(bool)}
PRED, U32, S32, U64, F32, F64 = (TYPES[name] for name in ("pred", "u32", "s32", "u64", "f32", "f64"))


def unsigned(dtype: np.dtype) -> np.dtype:
    return dtype if dtype == PRED else TYPES[f"u{8 * dtype.itemsize}"]


class Form:
    """An instruction's modifiers. Whichever of them no rule has asked for makes the instruction unsupported."""

    def __init__(self, instruction: Instruction) -> None:
        self.instruction, self.opcode = instruction, instruction.opcode
        self.types = [TYPES[modifier] for modifier in instruction.modifiers if modifier in TYPES]
        self.unread = [modifier for modifier in instruction.modifiers if modifier not in TYPES]

    @property
    def type(self) -> np.dtype:
        return self.types[0] if self.types else self.refuse()

    def take(self, *choices: str) -> str | None:
        found = next((modifier for modifier in self.unread if modifier in choices), None)
        if found:
            self.unread.remove(found)
        return found

    def need(self, *choices: str) -> str:
        return self.take(*choices) or self.refuse()

    def refuse(self) -> Any:
        raise Unsupported(f"the instruction '{self.instruction}'")


@dataclass(frozen=True)
class Rule:
    """`function` takes arrays of the types in `sources`. With several `results` it returns a tuple."""

    function: Callable[..., Any]
    results: Sequence[np.dtype]
    sources: Sequence[np.dtype]
    reads_carry: bool = False
    writes_carry: bool = False


Entry = Callable[[Form], Rule]
INTEGER: dict[str, Entry] = {}
FLOAT: dict[str, Entry] = {}


def rule(opcodes: str, *tables: dict[str, Entry]) -> Callable[[Entry], Entry]:
    def register(entry: Entry) -> Entry:
        for table in tables:
            table |= dict.fromkeys(opcodes.split(), entry)
        return entry

    return register


def uniform(form: Form, function: Callable[..., Any], operands: int) -> Rule:
    """A rule whose result and operands all have the instruction's type."""
    return Rule(function, [form.type], [form.type] * operands)
