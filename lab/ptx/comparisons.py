"""`setp` and `set`, on integers and floats."""

from lab.ptx.emitter import Emitter, Register
from lab.ptx.floats import element_of, elements, working_type
from lab.ptx.integers import joined
from lab.ptx.rules import PRED, Form, Type, parts, rule

# Each is one of the engine's comparisons, perhaps with its operands swapped, and perhaps inverted.
_PLAIN = {"eq": ("eq", False), "ne": ("ne", False), "num": ("num", False), "lt": ("lt", False), "le": ("le", False)}
_PLAIN |= {"gt": ("lt", True), "ge": ("le", True), "neu": ("neu", False)}
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_OPPOSITE = {"ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "equ": "ne", "nan": "num"}
_ONE = {"f16": 0x3C00, "bf16": 0x3F80, "f32": 0x3F800000}


@rule("setp set")
def _compare(form: Form, out: Emitter) -> None:
    kind, name, logic = form.types[-1], form.need(*_PLAIN, *_UNSIGNED, *_OPPOSITE), form.take("and", "or", "xor")
    sources, flush = form.sources(3 if logic else 2), bool(form.take("ftz"))
    columns = [
        elements(out, each, kind, flush) if kind.kind == "f" else [out.number(each, kind)] for each in sources[:2]
    ]
    results = [_test(out, name, kind, a, b) for a, b in zip(*columns, strict=True)]
    targets = parts(form.operands[0])
    if len(targets) > len(results):
        results.append(out.inverted(results[0]))
    if logic:
        results = [out.op(f"{logic}.b32", result, out.read(sources[2], PRED)) for result in results]
    if form.opcode == "set":
        truth = out.constant(_ONE.get(element_of(form.type).name, -1))
        out.write(targets[0], joined(out, [out.op("and.b32", result, truth) for result in results], 16), form.type)
    else:
        for target, result in zip(targets, results, strict=False):
            out.write(target, result, PRED)


def _test(out: Emitter, name: str, kind: Type, a: Register, b: Register) -> Register:
    if name in _OPPOSITE:
        return out.inverted(_test(out, _OPPOSITE[name], kind, a, b))
    test, swapped = _PLAIN[_UNSIGNED.get(name, name)]
    suffix = working_type(kind).name if kind.kind == "f" else kind.raw if test in ("eq", "ne") else kind.number
    return out.op(f"{test}.{suffix}", *((b, a) if swapped else (a, b)))
