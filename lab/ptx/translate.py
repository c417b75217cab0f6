"""A kernel's PTX as blocks of closures, ready to run."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from lab.errors import Unsupported
from lab.formats.ptx import Instruction, Name, parse
from lab.ptx.access import ACCESSES, run_on
from lab.ptx.collectives import COLLECTIVES
from lab.ptx.floats import in_pairs
from lab.ptx.flow import EXIT, Block, is_barrier, is_jump, is_meeting, ordered_blocks
from lab.ptx.inline import Flat, flatten, names_in
from lab.ptx.memory import Trap
from lab.ptx.operands import CARRY, Action, Operands, Reader, parts
from lab.ptx.rules import FLOAT, INTEGER, PRED, U32, Form
from lab.ptx.threads import Group, Subgroup


@dataclass(eq=False)
class Code:
    """A basic block. With each action go the registers that are dead after it.

    `choose` gives each thread's position in `successors`. An instruction that waits is a block by itself:
    `members` is the mask of lanes that it waits for, or `barrier` its number and perhaps a thread count.
    `enters` are the latches of the loops that begin after this block.
    """

    block: Block
    length: int
    actions: list[tuple[Action, tuple[str, ...]]] = field(default_factory=list)
    choose: Reader | None = None
    members: Reader | None = None
    barrier: list[Reader] = field(default_factory=list)
    enters: list[int] = field(default_factory=list)
    writes: set[str] = field(default_factory=set)
    live_in: set[str] = field(default_factory=set)
    live_out: set[str] = field(default_factory=set)


@dataclass(eq=False)
class Kernel:
    flat: Flat
    code: list[Code]
    registers: set[str]
    constant: set[str]
    cooperates: bool


@functools.lru_cache(maxsize=64)
def translate(ptx: str, symbol: str) -> Kernel:
    flat = flatten(parse(ptx), symbol)
    blocks = ordered_blocks(flat)
    mentions = Counter(name.text for i in flat.instructions for name in names_in((*i.operands, i.guard or ())))
    code = [Code(block, sum(i.opcode != "end" for i in block.instructions)) for block in blocks]
    steps = {each: [_step(each, i, Operands(flat, mentions)) for i in each.block.instructions] for each in code}
    _find_lifetimes(code, steps)
    latches = {block.successors[0]: n for n, block in enumerate(blocks) if block.is_latch}
    for each in code:
        each.enters = [latches[s] for s in each.block.successors if s in latches and not each.block.is_latch]
    used = [operands for block in steps.values() for _, operands in block]
    registers = {name for operands in used for name in operands.reads | operands.writes}
    cooperates = any(space == "shared" for space, _ in flat.places.values()) or any(
        i.opcode in COLLECTIVES for i in flat.instructions
    )
    return Kernel(flat, code, registers, _constants(used, registers), cooperates)


def _constants(used: list[Operands], registers: set[str]) -> set[str]:
    """Registers that are set in one place, from others like them. They cannot differ from one trip to the next."""
    definitions = Counter(name for operands in used for name in operands.writes)
    constant = registers - definitions.keys()
    for operands in used:
        if operands.reads <= constant:
            constant |= {name for name in operands.writes if definitions[name] == 1}
    return constant


def _step(code: Code, instruction: Instruction, operands: Operands) -> tuple[Action | None, Operands]:
    """An unsupported instruction is refused only when reached, since libdevice and Warp bring paths never taken."""
    guard = operands.reader(instruction.guard, PRED) if instruction.guard else None
    action: Action
    try:
        if is_jump(instruction):
            _jump(code, instruction, operands, guard)
            return None, operands
        action = _action(instruction, operands)
        _note_waiting(code, instruction, operands)
    except Unsupported as refusal:
        action = functools.partial(_refuse, str(refusal))
    if guard:
        operands.reads |= operands.writes
        action = _guarded(action, guard, operands.writes)
    return action, operands


def _refuse(what: str, group: Group) -> None:
    raise Unsupported(what)


def _trap(group: Group) -> None:
    raise Trap(f"{group.threads.describe(group.index[0])} reached a trap or a failed assertion")


def _jump(code: Code, instruction: Instruction, operands: Operands, guard: Reader | None) -> None:
    if instruction.opcode == "brx":
        index, last = operands.reader(instruction.operands[0], U32), len(code.block.successors) - 1
        code.choose = (lambda group: np.where(guard(group), index(group), last)) if guard else index
    elif guard:
        code.choose = lambda group: ~guard(group)


def _note_waiting(code: Code, instruction: Instruction, operands: Operands) -> None:
    given = instruction.operands
    if (is_meeting(instruction) or is_barrier(instruction)) and instruction.guard:
        raise Unsupported(f"a predicated '{instruction}'")
    if is_meeting(instruction):
        code.members = operands.reader(given[-1], U32)
    elif is_barrier(instruction):
        code.barrier = [operands.reader(o, U32) for o in (given[1:-1] if "red" in instruction.modifiers else given)]


def _action(instruction: Instruction, operands: Operands) -> Action:
    form = Form(instruction)
    if form.opcode == "trap":
        return _trap
    if " " in form.opcode:
        raise Unsupported(f"a {form.opcode}")
    action = (ACCESSES | COLLECTIVES).get(form.opcode, _computation)(form, operands)
    return form.refuse() if form.unread else action


def _computation(form: Form, operands: Operands) -> Action:
    table = FLOAT if form.types and form.types[-1].kind == "f" else INTEGER
    rule = in_pairs(form) if form.take("f16x2") else table[form.opcode](form) if form.opcode in table else form.refuse()
    destination, *rest = form.instruction.operands
    results, sources = parts(destination), [part for operand in rest for part in parts(operand)]
    if (len(results), len(sources)) != (len(rule.results), len(rule.sources)):
        form.refuse()
    readers = [*map(operands.reader, sources, rule.sources)]
    writers = [*map(operands.writer, results, rule.results)]
    readers += [operands.reader(Name(CARRY), PRED)] if rule.reads_carry else []
    writers += [operands.writer(Name(CARRY), PRED)] if rule.writes_carry else []
    function: Callable[..., np.ndarray] = rule.function
    match readers, writers:
        case [a], [write]:
            return lambda group: write(group, function(a(group)))
        case [a, b], [write]:
            return lambda group: write(group, function(a(group), b(group)))
        case _, [write]:
            return lambda group: write(group, function(*[read(group) for read in readers]))

    def several(group: Group) -> None:
        for write, value in zip(writers, function(*[read(group) for read in readers]), strict=True):
            write(group, value)

    return several


def _guarded(action: Action, guard: Reader, results: set[str]) -> Action:
    def guarded(group: Group) -> None:
        chosen = group.spread(guard(group))
        if chosen.any():
            run_on(Subgroup(group, chosen), action, results)

    return guarded


def _find_lifetimes(code: list[Code], steps: dict[Code, list[tuple[Action | None, Operands]]]) -> None:
    """Only live registers are kept, which is what lets thousands of them run over thousands of threads."""
    for each in code:
        for _, operands in reversed(steps[each]):
            each.live_in = each.live_in - operands.writes | operands.reads
            each.writes |= operands.writes
    changed = True
    while changed:
        changed = False
        for each in reversed(code):
            each.live_out = set().union(*(code[s].live_in for s in each.block.successors if s != EXIT))
            if arriving := each.live_out - each.writes - each.live_in:
                each.live_in |= arriving
                changed = True
    for each in code:
        live = set(each.live_out)
        for action, operands in reversed(steps[each]):
            if action:
                each.actions.append((action, tuple((operands.reads | operands.writes) - live)))
            live -= operands.writes
            live |= operands.reads
        each.actions.reverse()
