"""Loops in which a thread may be waiting for another."""

from collections.abc import Sequence

from lab.formats.ptx import Address, Instruction
from lab.ptx.emitter import Emitter
from lab.ptx.flow import Block
from lab.ptx.inline import names_in

_STRONG = {"volatile", "acquire", "relaxed"}


def polls(out: Emitter, instruction: Instruction) -> bool:
    """Whether an instruction can see what another thread has just written."""
    if instruction.opcode == "atom":
        return any(map(out.is_read, names_in(instruction.operands[0])))
    return instruction.opcode == "ld" and bool(_STRONG.intersection(instruction.modifiers))


def spinning_sites(out: Emitter, blocks: Sequence[Block]) -> list[int]:
    """Those that read one place again and again until its value lets them out, and their copies before the loop."""
    code, spun_on = out.flat.instructions, set()
    for latch in blocks:
        candidates = [code[site] for site in latch.loop if polls(out, code[site])]
        if not candidates:
            continue
        body, inside = [code[site] for site in latch.loop], set(latch.loop)
        changing = {name for instruction in body for name in _results(instruction)}
        exits = [
            code[block.sites[-1]].guard
            for block in blocks
            if block.sites and block.sites[-1] in inside and any(_leaves(blocks, n, inside) for n in block.successors)
        ]
        deciding = _feeding({guard.text for guard in exits if guard}, body)
        for instruction in candidates:
            is_fixed = not changing.intersection(name.text for name in names_in(instruction.operands[1]))
            if is_fixed and deciding.intersection(_results(instruction)):
                spun_on.add(instruction.operands[1])
    return [site for site, each in enumerate(code) if spun_on and polls(out, each) and each.operands[1] in spun_on]


def _leaves(blocks: Sequence[Block], successor: int, inside: set[int]) -> bool:
    return successor < 0 or (bool(blocks[successor].sites) and blocks[successor].sites[0] not in inside)


def _results(instruction: Instruction) -> list[str]:
    first = instruction.operands[:1]
    return [] if not first or isinstance(first[0], Address) else [name.text for name in names_in(first)]


def _feeding(registers: set[str], body: Sequence[Instruction]) -> set[str]:
    """These registers, and all in a loop that their values are computed from."""
    size = 0
    while size < len(registers):
        size = len(registers)
        for instruction in body:
            if registers.intersection(_results(instruction)):
                registers.update(name.text for name in names_in(instruction.operands[1:]))
    return registers
