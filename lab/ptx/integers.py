"""Integer, bit and predicate instructions."""

from typing import Any

import numpy as np

from lab.ptx.rules import FLOAT, INTEGER, PRED, TYPES, U32, U64, Form, Rule, rule, uniform, unsigned

Array = np.ndarray


def _quotient(a: Array, b: Array) -> Array:
    """Rounds toward zero. PTX leaves division by zero open, and all ones stands out."""
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)


_PLAIN: dict[str, tuple[Any, int]] = {
    "and": (np.bitwise_and, 2),
    "or": (np.bitwise_or, 2),
    "xor": (np.bitwise_xor, 2),
    "not": (np.invert, 1),
    "cnot": (lambda a: (a == 0).astype(a.dtype), 1),
    "neg": (np.negative, 1),
    "abs": (np.abs, 1),
    "min": (np.minimum, 2),
    "max": (np.maximum, 2),
    "div": (_quotient, 2),
    "rem": (lambda a, b: np.where(b == 0, ~np.zeros_like(a), np.fmod(a, b)), 2),
    "sad": (lambda a, b, c: c + np.where(a < b, b - a, a - b), 3),
}


@rule(" ".join(_PLAIN), INTEGER)
def _plain(form: Form) -> Rule:
    return uniform(form, *_PLAIN[form.opcode])


@rule("selp", INTEGER, FLOAT)
def _select(form: Form) -> Rule:
    return Rule(lambda a, b, p: np.where(p, a, b), [form.type], [form.type, form.type, PRED])


@rule("add sub addc subc", INTEGER)
def _add(form: Form) -> Rule:
    combine = np.add if form.opcode.startswith("add") else np.subtract
    return _with_carry(form, lambda a: a, combine, 2) or uniform(form, combine, 2)


@rule("mul mad madc", INTEGER)
def _multiply(form: Form) -> Rule:
    part, kind = form.need("lo", "hi", "wide"), form.type
    result = np.dtype(f"{kind.kind}{2 * kind.itemsize}") if part == "wide" else kind
    product: Any = {"lo": np.multiply, "hi": _high, "wide": lambda a, b: np.multiply(a, b, dtype=result)}[part]
    if form.opcode == "mul":
        return Rule(product, [result], [kind, kind])
    plain = Rule(lambda a, b, c: product(a, b) + c, [result], [kind, kind, result])
    return _with_carry(form, product, np.add, 3) or plain


def _with_carry(form: Form, first: Any, combine: Any, operands: int) -> Rule | None:
    """Extended precision: `first` of all operands but the last, combined with the last and the carry."""
    reads, writes, bits = form.opcode.endswith("c"), bool(form.take("cc")), unsigned(form.type)

    def function(*values: Array) -> Any:
        a, b = first(*values[: operands - 1]).view(bits), values[operands - 1].view(bits)
        partial = combine(a, b)
        total = combine(partial, values[operands].astype(bits)) if reads else partial
        carry = (partial < a) | (total < partial) if combine is np.add else (partial > a) | (total > partial)
        return (total, carry) if writes else total

    return Rule(function, [form.type], [form.type] * operands, reads, writes) if reads or writes else None


def _high(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        return (np.multiply(a, b, dtype=f"{a.dtype.kind}8") >> 8 * a.itemsize).astype(a.dtype)
    (a1, a0), (b1, b0) = (np.divmod(x.view(U64), 1 << 32) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    high = (a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFFFFFF) >> 32)).view(a.dtype)
    return high - np.where(a < 0, b, 0) - np.where(b < 0, a, 0) if a.dtype.kind == "i" else high


@rule("mul24", INTEGER)
def _multiply_24(form: Form) -> Rule:
    kind, shift = form.type, 16 * (form.need("lo", "hi") == "hi")
    return uniform(form, lambda a, b: (np.multiply(a << 8 >> 8, b << 8 >> 8, dtype="i8") >> shift).astype(kind), 2)


@rule("shl shr", INTEGER)
def _shift(form: Form) -> Rule:
    """NumPy, like PTX, shifts everything out when the amount is the width or more."""
    kind, shift = form.type, np.left_shift if form.opcode == "shl" else np.right_shift
    return Rule(lambda a, n: shift(a, np.minimum(n, 64).astype(kind)), [kind], [kind, U32])


def _joined(low: Array, high: Array) -> Array:
    return high.astype(U64) << 32 | low


@rule("shf", INTEGER)
def _funnel_shift(form: Form) -> Rule:
    left, clamp = form.need("l", "r") == "l", form.need("clamp", "wrap") == "clamp"

    def function(low: Array, high: Array, n: Array) -> Array:
        n = np.minimum(n, 32) if clamp else n & 31
        return (_joined(low, high) >> (32 - n if left else n)).astype(U32)

    return uniform(form, function, 3)


def _bit_length(a: Array) -> Array:
    for step in (1, 2, 4, 8, 16, 32):
        a = a | a >> step
    return np.bitwise_count(a).astype(U32)


@rule("popc clz bfind", INTEGER)
def _count_bits(form: Form) -> Rule:
    width, from_top = 8 * form.type.itemsize, form.take("shiftamt")

    def find(a: Array) -> Array:
        length = _bit_length(np.where(a < 0, ~a, a))
        return np.where(length == 0, np.uint32(0xFFFFFFFF), width - length if from_top else length - 1)

    table = {"popc": lambda a: np.bitwise_count(a).astype(U32), "clz": lambda a: width - _bit_length(a), "bfind": find}
    return Rule(table[form.opcode], [U32], [form.type])


@rule("brev", INTEGER)
def _reverse(form: Form) -> Rule:
    def function(a: Array) -> Array:
        return np.packbits(np.unpackbits(a.byteswap().view(np.uint8)), bitorder="little").view(a.dtype)

    return uniform(form, function, 1)


@rule("bfe", INTEGER)
def _extract(form: Form) -> Rule:
    kind, width = form.type, 8 * form.type.itemsize

    def function(a: Array, position: Array, length: Array) -> Array:
        spare = width - np.minimum(length & 255, width).astype(kind)
        return (a >> (position & 255).astype(kind)) << spare >> spare

    return Rule(function, [kind], [kind, U32, U32])


@rule("bfi", INTEGER)
def _insert(form: Form) -> Rule:
    kind = form.type

    def function(field: Array, base: Array, position: Array, length: Array) -> Array:
        mask = (kind.type(1) << (length & 255)) - 1 << (position & 255)
        return base & ~mask | field << (position & 255) & mask

    return Rule(function, [kind], [kind, kind, U32, U32])


@rule("prmt", INTEGER)
def _permute(form: Form) -> Rule:
    def function(a: Array, b: Array, selectors: Array) -> Array:
        result: Any = 0
        for place in range(4):
            selector = selectors >> 4 * place
            byte = (_joined(a, b) >> 8 * (selector & 7)).astype(U32) & 255
            result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
        return result

    return uniform(form, function, 3)


@rule("lop3", INTEGER)
def _truth_table(form: Form) -> Rule:
    def function(a: Array, b: Array, c: Array, table: Array) -> Array:
        terms = (
            (a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) & -(table >> n & 1) for n in range(8)
        )
        return np.bitwise_or.reduce(list(terms))

    return uniform(form, function, 4)


_ORDER = {"eq": np.equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_OPPOSITE = {"ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "neu": "eq"}
_COMPARISONS: dict[str, Any] = {
    **_ORDER,
    **{name: _ORDER[same] for name, same in {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.items()},
    **{name: lambda a, b, test=_ORDER[opposite]: ~test(a, b) for name, opposite in _OPPOSITE.items()},
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


@rule("setp set", INTEGER, FLOAT)
def _compare(form: Form) -> Rule:
    kind, name, logic = form.types[-1], form.need(*_COMPARISONS), form.take("and", "or", "xor")
    test = np.not_equal if name == "ne" and kind.kind != "f" else _COMPARISONS[name]
    if form.take("ftz"):
        test = lambda a, b, exact=test: exact(flushed(a), flushed(b))  # noqa: E731
    merge: Any = _PLAIN[logic][0] if logic else lambda p: p
    sources = [kind, kind, PRED] if logic else [kind, kind]
    if form.opcode == "set":
        truth = np.ones(1, form.type) if form.type.kind == "f" else ~np.zeros(1, form.type)
        return Rule(lambda a, b, *c: merge(test(a, b), *c) * truth, [form.type], sources)
    if isinstance(form.instruction.operands[0], tuple):
        return Rule(lambda a, b, *c: (merge(test(a, b), *c), merge(~test(a, b), *c)), [PRED, PRED], sources)
    return Rule((lambda a, b, c: merge(test(a, b), c)) if logic else test, [PRED], sources)


def flushed(a: Array) -> Array:
    """Subnormal floats as zeros of the same sign."""
    return np.where(np.abs(a) < np.finfo(a.dtype).tiny, a * 0, a)


@rule("mov", INTEGER, FLOAT)
def _move(form: Form) -> Rule:
    to, origin = form.instruction.operands
    parts = next((len(operand) for operand in (to, origin) if isinstance(operand, tuple)), 1)
    if parts == 1:
        return uniform(form, lambda a: a, 1)
    bits = 8 * form.type.itemsize // parts
    part, whole = TYPES[f"u{bits}"], unsigned(form.type)
    if isinstance(to, tuple):
        return Rule(lambda a: tuple((a >> bits * n).astype(part) for n in range(parts)), [part] * parts, [whole])
    return Rule(lambda *v: sum(a.astype(whole) << bits * n for n, a in enumerate(v)), [whole], [part] * parts)
