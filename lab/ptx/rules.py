"""The table of PTX instructions, and the vocabulary that its entries are written in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from lab.errors import Unsupported
from lab.formats.ptx import Instruction, Operand

if TYPE_CHECKING:
    from lab.ptx.emitter import Emitter


@dataclass(frozen=True)
class Type:
    """A PTX type. `kind` is b for bits, u or s for integers, f for floats and p for predicates."""

    name: str
    kind: str
    bits: int

    @property
    def raw(self) -> str:
        """The engine's type for its bits."""
        return "b64" if self.bits == 64 else "b32"

    @property
    def number(self) -> str:
        """The engine's type for its value, if it is an integer."""
        return f"{'s' if self.kind == 's' else 'u'}{max(self.bits, 32)}"


TYPES = {f"{kind}{bits}": Type(f"{kind}{bits}", kind, bits) for kind in "bus" for bits in (8, 16, 32, 64)}
TYPES |= {name: Type(name, "f", 16) for name in ("f16", "bf16")}
TYPES |= {name: Type(name, "f", 32) for name in ("f32", "tf32", "f16x2", "bf16x2")}
TYPES |= {"f64": Type("f64", "f", 64), "pred": Type("pred", "p", 32)}
PRED, U32, U64, F32, F64 = (TYPES[name] for name in ("pred", "u32", "u64", "f32", "f64"))


class Form:
    """An instruction's modifiers. Whichever of them no rule has asked for makes the instruction unsupported."""

    def __init__(self, instruction: Instruction) -> None:
        self.instruction, self.opcode, self.operands = instruction, instruction.opcode, instruction.operands
        self.types = [TYPES[modifier] for modifier in instruction.modifiers if modifier in TYPES]
        self.unread = [modifier for modifier in instruction.modifiers if modifier not in TYPES]

    @property
    def type(self) -> Type:
        return self.types[0] if self.types else self.refuse()

    def take(self, *choices: str) -> str | None:
        """The modifier among these that the instruction has, if any."""
        for modifier in self.unread:
            if modifier in choices:
                self.unread.remove(modifier)
                return modifier
        return None

    def need(self, *choices: str) -> str:
        """The modifier among these that the instruction must have."""
        return self.take(*choices) or self.refuse()

    def sources(self, count: int) -> tuple[Operand, ...]:
        """The operands after the first, which must be so many."""
        return self.operands[1:] if len(self.operands) == count + 1 else self.refuse()

    def refuse(self) -> NoReturn:
        """The instruction is not one that the engine executes."""
        raise Unsupported(f"the instruction '{self.instruction}'")


NEWER = " (wgmma, TMA and clusters came with sm_90; with --arch 80, compilers do without them)"

Rule = Callable[[Form, "Emitter"], None]
RULES: dict[str, Rule] = {}
FLOAT_RULES: dict[str, Rule] = {}  # These come first for an instruction whose last type is a float.


def rule(opcodes: str, table: dict[str, Rule] = RULES) -> Callable[[Rule], Rule]:
    """Register the function that emits the ops of these instructions."""

    def register(function: Rule) -> Rule:
        table.update(dict.fromkeys(opcodes.split(), function))
        return function

    return register


def parts(operand: Operand) -> tuple[Operand, ...]:
    """The members of a vector, or a scalar alone."""
    return operand if isinstance(operand, tuple) else (operand,)
