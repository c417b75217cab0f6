"""Loads, stores, atomics and address conversions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lab.formats.ptx import Name
from lab.ptx.integers import flushed
from lab.ptx.memory import WINDOWS, Region, by_region, slot_address
from lab.ptx.operands import Action, Operands, parts
from lab.ptx.rules import F32, INTEGER, PRED, U64, Form, Rule, rule, unsigned
from lab.ptx.threads import Group, Subgroup

Array = np.ndarray

_SPACES = ("global", "shared", "shared::cta", "local", "const", "param", "param::entry", "param::func")
# Memory is one array that every thread sees at once, so ordering and cache hints change nothing.
_HINTS = (
    *("weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc", "cta", "gpu", "gl", "sys", "nc", "noftz"),
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1::no_allocate", "L2::64B", "L2::128B", "L2::256B"),
    *(f"L1::evict_{policy}" for policy in ("normal", "unchanged", "first", "last")),
)


def _space(form: Form) -> str | None:
    while form.take(*_HINTS):
        pass
    return (form.take(*_SPACES) or "").partition("::")[0] or None


@rule("cvta", INTEGER)
def _convert_address(form: Form) -> Rule:
    combine, window = np.subtract if form.take("to") else np.add, np.uint64(WINDOWS.get(_space(form) or "", 0))
    return Rule((lambda a: combine(a, window)) if window else lambda a: a, [U64], [U64])


@rule("isspacep", INTEGER)
def _is_in_space(form: Form) -> Rule:
    space = form.need("global", "shared", "local")
    low, high = (WINDOWS[space], WINDOWS[space] + 2**32) if space in WINDOWS else (slot_address(16), 2**63)
    return Rule(lambda a: (a >= low) & (a < high), [PRED], [U64])


def _located(
    form: Form, operands: Operands, kind: str, size: int, perform: Callable[[Group, Region, Array], None]
) -> Action:
    address = operands.address(form.instruction.operands[form.opcode not in ("st", "red")], _space(form))

    def action(group: Group) -> None:
        addresses = address(group)
        if place := group.threads.memory.locate(kind, size, group, addresses):
            perform(group, *place)
        else:
            for part in by_region(group, addresses):
                run_on(part, action, operands.writes)

    return action


def run_on(part: Subgroup, action: Action, results: set[str]) -> None:
    """Run an instruction for some threads of a group. The others keep their registers."""
    action(part)
    for name in results & part.keys():
        merged = part.parent.spread(part.parent[name]).copy()
        merged[part.chosen] = part[name].view(merged.dtype)
        part.parent[name] = merged


def load(form: Form, operands: Operands) -> Action:
    form.take("v2", "v4", "v8")
    item = form.type.itemsize
    writers = [operands.writer(part, form.type) for part in parts(form.instruction.operands[0])]
    shift = item.bit_length() - 1

    def perform(group: Group, region: Region, offsets: Array) -> None:
        index, view = offsets >> shift, region.views[item]
        for n, write in enumerate(writers):
            write(group, view[index + n if n else index])

    return _located(form, operands, "load", item * len(writers), perform)


def store(form: Form, operands: Operands) -> Action:
    form.take("v2", "v4", "v8")
    item = form.type.itemsize
    readers = [operands.reader(part, form.type) for part in parts(form.instruction.operands[1])]
    shift, bits = item.bit_length() - 1, unsigned(form.type)

    def perform(group: Group, region: Region, offsets: Array) -> None:
        index, view = offsets[group.order] >> shift, region.views[item]
        for n, read in enumerate(readers):
            view[index + n if n else index] = group.spread(read(group)).view(bits)[group.order]

    return _located(form, operands, "store", item * len(readers), perform)


UPDATES: dict[str, Any] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def atomic(form: Form, operands: Operands) -> Action:
    update, kind, given = UPDATES[form.need(*UPDATES)], form.type, form.instruction.operands
    returns = form.opcode == "atom"
    readers = [operands.reader(operand, kind) for operand in given[1 + returns :]]
    wanted = returns and isinstance(given[0], Name) and operands.mentions[given[0].text] > 1
    write = operands.writer(given[0], kind) if wanted else None

    def perform(group: Group, region: Region, offsets: Array) -> None:
        view, index = region.words.view(kind), offsets[group.order] // kind.itemsize
        values = [group.spread(read(group))[group.order] for read in readers]
        flushes = kind == F32 and region.space == "global"
        if flushes:
            values, view[index] = [flushed(values[0])], flushed(view[index])
        if write or not isinstance(update, np.ufunc):
            old = np.empty(group.size, kind)
            old[group.order] = _one_by_one(view, index, update, values)
            if write:
                write(group, old)
        else:
            update.at(view, index, *values)
        if flushes:
            view[index] = flushed(view[index])
        if tally := group.threads.memory.tally:
            label = "shared" if region.space == "shared" else "float" if kind.kind == "f" else "integer"
            tally.add(f"{label}_atomics", group.size)

    return _located(form, operands, "atomic", kind.itemsize, perform)


def _one_by_one(view: Array, index: Array, update: Any, values: list[Array]) -> Array:
    """Apply updates in order, and return what each found. The n-th arrivals at all addresses go together."""
    order = np.argsort(index, kind="stable")
    first = np.searchsorted(index[order], index[order])
    old = np.empty(len(index), view.dtype)
    if update is np.add and view.dtype.kind != "f":
        before = np.cumsum(values[0][order], dtype=view.dtype) - values[0][order]
        old[order] = view[index[order]] + before - before[first]
        np.add.at(view, index, values[0])
        return old
    turn = np.arange(len(index)) - first
    for batch in np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1]):
        old[batch] = view[index[batch]]
        view[index[batch]] = update(old[batch], *(value[batch] for value in values))
    return old


def no_effect(form: Form, operands: Operands) -> Action:
    _space(form)
    form.take("L1", "L2")
    return lambda group: None


ACCESSES = {"ld": load, "ldu": load, "st": store, "atom": atomic, "red": atomic}
ACCESSES |= dict.fromkeys(("membar", "fence", "prefetch", "nanosleep"), no_effect)
