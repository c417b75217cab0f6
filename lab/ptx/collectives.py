"""Instructions in which the threads of a warp or a block exchange values. `machine` sees that all have arrived."""

import numpy as np

from lab.ptx.access import UPDATES
from lab.ptx.operands import Action, Operands, Reader, parts
from lab.ptx.rules import PRED, U32, Form
from lab.ptx.threads import Group

Array = np.ndarray
_BITS = np.uint32(1) << np.arange(32, dtype=U32)


def _by_warp(group: Group, values: Array) -> tuple[Array, Array]:
    """A table of warps by lanes, poison where a lane is absent, and each thread's row in it."""
    threads = group.threads
    row = threads.wave[32][group.index]
    table = np.full((row[-1] + 1 - row[0], 32), threads.memory.poison, U32).astype(values.dtype)
    table[row - row[0], threads.lane[group.index]] = values
    return table, row - row[0]


def _members(form: Form, operands: Operands) -> Reader:
    form.need("sync")
    mask = operands.reader(form.instruction.operands[-1], U32)
    return lambda group: mask(group) & group.present


def shuffle(form: Form, operands: Operands) -> Action:
    mode, given = form.need("up", "down", "bfly", "idx"), form.instruction.operands
    form.need("sync")
    value, selector, control = (operands.reader(operand, U32) for operand in given[1:4])
    writers = [operands.writer(part, kind) for part, kind in zip(parts(given[0]), (U32, PRED), strict=False)]

    def action(group: Group) -> None:
        lane, b, c = group.threads.lane[group.index], selector(group) & 31, control(group)
        segment = c >> 8 & 31
        lowest = lane & segment
        limit = lowest | c & 31 & ~segment
        source = (
            lowest | b & ~segment
            if mode == "idx"
            else lane ^ b
            if mode == "bfly"
            else lane - b
            if mode == "up"
            else lane + b
        )
        valid = source >= limit if mode == "up" else source <= limit
        table, row = _by_warp(group, value(group))
        for write, result in zip(writers, (table[row, np.where(valid, source, lane)], valid), strict=False):
            write(group, result)

    return action


def vote(form: Form, operands: Operands) -> Action:
    mode, members = form.need("all", "any", "uni", "ballot"), _members(form, operands)
    write, read = (
        operands.writer(form.instruction.operands[0], form.type),
        operands.reader(form.instruction.operands[1], PRED),
    )

    def action(group: Group) -> None:
        threads, mask = group.threads, members(group)
        ballot = threads.lane_masks(group.index[group.spread(read(group))])[threads.wave[32][group.index]] & mask
        everyone, anyone = ballot == mask, ballot != 0
        write(group, {"ballot": ballot, "all": everyone, "any": anyone, "uni": everyone | ~anyone}[mode])

    return action


def match(form: Form, operands: Operands) -> Action:
    mode, members, given = form.need("any", "all"), _members(form, operands), form.instruction.operands
    writers = [operands.writer(part, kind) for part, kind in zip(parts(given[0]), (U32, PRED), strict=False)]
    read = operands.reader(given[1], form.type)

    def action(group: Group) -> None:
        values, mask = group.spread(read(group)), members(group)
        table, row = _by_warp(group, values)
        same = ((table[row] == values[:, None]) @ _BITS) & mask
        for write, result in zip(
            writers, (same if mode == "any" else same * (same == mask), same == mask), strict=False
        ):
            write(group, result)

    return action


def reduce(form: Form, operands: Operands) -> Action:
    update, members = UPDATES[form.need("add", "min", "max", "and", "or", "xor")], _members(form, operands)
    kind, given = form.type if form.type.kind != "f" else form.refuse(), form.instruction.operands
    write, read = operands.writer(given[0], kind), operands.reader(given[1], kind)
    neutral = {np.minimum: np.iinfo(kind).max, np.maximum: np.iinfo(kind).min, np.bitwise_and: 0xFFFFFFFF}.get(
        update, 0
    )

    def action(group: Group) -> None:
        table, row = _by_warp(group, read(group))
        included = members(group)[:, None] & _BITS != 0
        write(group, update.reduce(table[row], axis=1, dtype=kind, where=included, initial=neutral))

    return action


def active_mask(form: Form, operands: Operands) -> Action:
    write = operands.writer(form.instruction.operands[0], U32)
    return lambda group: write(group, group.present)


def barrier(form: Form, operands: Operands) -> Action:
    for word in ("cta", "warp", "aligned"):
        form.take(word)
    if form.need("sync", "red") == "sync":
        return lambda group: None
    mode, given = form.need("popc", "and", "or"), form.instruction.operands
    write, read = operands.writer(given[0], form.type), operands.reader(given[-1], PRED)

    def action(group: Group) -> None:
        block = group.threads.block[group.index]
        agreed = np.bincount(block, group.spread(read(group))).astype(U32)[block]
        write(group, {"popc": agreed, "and": agreed == np.bincount(block)[block], "or": agreed > 0}[mode])

    return action


COLLECTIVES = {"shfl": shuffle, "vote": vote, "match": match, "redux": reduce, "activemask": active_mask}
COLLECTIVES |= {"bar": barrier, "barrier": barrier}
