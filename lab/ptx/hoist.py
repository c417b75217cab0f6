"""Takes out of a kernel the ops whose result is the same for every warp, such as reading its parameters."""

from collections import Counter
from dataclasses import dataclass, field

from lab.ptx.emitter import Emitter, Op, Register

_OF_THE_LAUNCH = ("parameter", "ntid", "nctaid", "laneid", "by_lane", "array_size")


@dataclass
class Hoisted:
    """`ops` run once for each set of registers. A register in `aliases` has the value, and the place, of another."""

    ops: list[Op] = field(default_factory=list)
    aliases: dict[Register, Register] = field(default_factory=dict)


def hoist(out: Emitter, spans: list[range]) -> tuple[Hoisted, list[range]]:
    """Remove those ops from `out`, and return them with the blocks' new spans."""
    definitions = Counter(register for op in out.ops for register in (op.to, *op.results))
    fixed = {register: register for register in (*out.constants.values(), *out.addresses.values())}
    hoisted, known, kept, new_spans = Hoisted(), dict[tuple[object, ...], Register](), list[Op](), []
    for span in spans:
        start = len(kept)
        for op in out.ops[span.start : span.stop]:
            is_rounded = len(kept) > start and kept[-1].name == "round"
            is_pure = out.handlers[op.name].is_pure or op.name.startswith(_OF_THE_LAUNCH)
            if (
                not is_pure
                or is_rounded
                or op.guard
                or definitions[op.to] > 1
                or not all(r in fixed for r in op.sources)
            ):
                kept.append(op)
                continue
            sources = [fixed[register] for register in op.sources]
            same = (
                sources[0]
                if op.name.startswith("mov.")
                else known.setdefault((op.name, op.value, op.table, *sources), op.to)
            )
            fixed[op.to] = same
            if same == op.to:
                hoisted.ops.append(op)
            else:
                hoisted.aliases[op.to] = same
        new_spans.append(range(start, len(kept)))
    out.ops = kept
    return hoisted, new_spans
