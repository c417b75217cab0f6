"""Floating-point instructions and conversions. Those on 16-bit floats compute in float32, and round once."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from lab.formats.ptx import Number, Operand
from lab.ptx.emitter import Emitter, Register, literal
from lab.ptx.integers import converted, joined, split
from lab.ptx.rules import F32, F64, FLOAT_RULES, PRED, TYPES, Form, Type, rule

_MODES = {"rz": 0, "rn": 1, "rp": 2, "rm": 3}  # As C's FLT_ROUNDS numbers them.
_SMALLEST_NORMAL = {"f16": 2.0**-14, "bf16": 2.0**-126, "f32": 2.0**-126, "f64": 2.0**-1022}


def number(out: Emitter, value: float, kind: Type) -> Register:
    """A constant of float32 or float64."""
    return out.constant(literal(Number(value), kind), kind is F64)


def element_of(kind: Type) -> Type:
    """The type of each of a pair, or a scalar's own."""
    return TYPES[kind.name.removesuffix("x2")]


def working_type(kind: Type) -> Type:
    """What a float is computed in."""
    return F64 if kind is F64 else F32


def elements(out: Emitter, operand: Operand, kind: Type, flush: bool) -> list[Register]:
    """An operand's one or two floats, in the working type."""
    element, value = element_of(kind), out.read(operand, kind)
    values = [value] if element is kind else split(out, value, 32, 16)
    if element.bits == 16:
        values = [out.op(f"to_f32.{element.name}", value) for value in values]
    return [_flushed(out, value, element) for value in values] if flush else values


def _flushed(out: Emitter, value: Register, kind: Type) -> Register:
    if kind.name != "f16":
        return out.op(f"flush.{working_type(kind).name}", value)
    tiny = out.op("lt.f32", _magnitude(out, value, F32), number(out, _SMALLEST_NORMAL["f16"], F32))
    return out.op("selp.b32", out.op("and.b32", value, _sign(out, F32)), value, tiny)


def _sign(out: Emitter, kind: Type) -> Register:
    return out.constant(1 << kind.bits - 1, kind is F64)


def _magnitude(out: Emitter, value: Register, kind: Type) -> Register:
    return out.op(f"and.{kind.raw}", value, out.constant((1 << kind.bits - 1) - 1, kind is F64))


@contextlib.contextmanager
def _rounding(out: Emitter, mode: str) -> Iterator[None]:
    if mode != "rn":
        out.effect("round", value=_MODES[mode])
    yield
    if mode != "rn":
        out.effect("round", value=_MODES["rn"])


class _Finish:
    """What the modifiers ask for after the arithmetic: `.sat`, `.relu`, rounding to the type, and `.ftz`."""

    def __init__(self, form: Form, out: Emitter) -> None:
        self.out = out
        self.flush, self.saturate, self.rectify = bool(form.take("ftz")), form.take("sat"), form.take("relu")

    def __call__(self, value: Register, kind: Type, flush: bool, mode: str = "rn") -> Register:
        out, working = self.out, working_type(kind)
        if self.saturate:
            value = out.op(f"saturate.{working.name}", value)
        if self.rectify:
            zero = number(out, 0, F32)
            value = out.op("selp.b32", zero, value, out.op("le.f32", value, zero))
        if flush:
            value = _flushed(out, value, kind)
        if kind.bits > 16:
            return value
        if kind.name == "bf16" and mode == "rz":
            return out.op("shr.u32", value, out.constant(16))
        with _rounding(out, mode):
            return out.op(f"to_{kind.name}.f32", value)


def _elementwise(form: Form, out: Emitter, count: int, function: Callable[..., Register]) -> None:
    kind, finish = form.type, _Finish(form, out)
    columns = [elements(out, source, kind, finish.flush) for source in form.sources(count)]
    results = [finish(function(*values), element_of(kind), finish.flush) for values in zip(*columns, strict=True)]
    out.write(form.operands[0], joined(out, results, 16), kind)


@rule("add sub mul fma mad", FLOAT_RULES)
def _arithmetic(form: Form, out: Emitter) -> None:
    mode, fused = form.take(*_MODES) or "rn", form.opcode in ("fma", "mad")
    name = form.opcode if not fused else "fma_odd" if element_of(form.type).bits == 16 else "fma"

    def function(*values: Register) -> Register:
        with _rounding(out, mode):
            return out.op(f"{name}.{working_type(form.type).name}", *values)

    _elementwise(form, out, 3 if fused else 2, function)


@rule("div rcp sqrt rsqrt sin cos lg2 ex2 tanh", FLOAT_RULES)
def _function(form: Form, out: Emitter) -> None:
    mode, kind = form.need(*_MODES, "approx", "full"), working_type(form.type)
    name = {"div": "div_approx" if mode == "approx" else "div", "rcp": "div"}.get(form.opcode, form.opcode)
    # These seed Newton steps, and see only the upper word.
    is_seed = kind is F64 and mode == "approx" and "ftz" in form.unread

    def coarse(value: Register) -> Register:
        return out.op("and.b64", value, out.constant(-1 << 32, wide=True)) if is_seed else value

    def function(*values: Register) -> Register:
        one = [number(out, 1, kind)] if form.opcode == "rcp" else []
        with _rounding(out, mode if mode in _MODES else "rn"):
            return coarse(out.op(f"{name}.{kind.name}", *one, *map(coarse, values)))

    _elementwise(form, out, 2 if form.opcode == "div" else 1, function)


@rule("neg abs copysign", FLOAT_RULES)
def _signs(form: Form, out: Emitter) -> None:
    kind = working_type(form.type)

    def function(a: Register, b: Register | None = None) -> Register:
        if b is not None:
            return out.op(f"or.{kind.raw}", out.op(f"and.{kind.raw}", a, _sign(out, kind)), _magnitude(out, b, kind))
        return _magnitude(out, a, kind) if form.opcode == "abs" else out.op(f"xor.{kind.raw}", a, _sign(out, kind))

    _elementwise(form, out, 2 if form.opcode == "copysign" else 1, function)


@rule("min max", FLOAT_RULES)
def _extreme(form: Form, out: Emitter) -> None:
    kind, keeps_nan = working_type(form.type), form.take("NaN")

    def of_two(a: Register, b: Register) -> Register:
        result = out.op(f"{form.opcode}.{kind.name}", a, b)
        if keeps_nan:
            return out.op(f"selp.{kind.raw}", result, number(out, float("nan"), kind), out.op(f"num.{kind.name}", a, b))
        return result

    _elementwise(form, out, len(form.operands) - 1, lambda *values: functools.reduce(of_two, values))


@rule("testp", FLOAT_RULES)
def _classify(form: Form, out: Emitter) -> None:
    kind, wanted = form.type, form.need("finite", "infinite", "number", "notanumber", "normal", "subnormal")
    size = _magnitude(out, out.read(form.sources(1)[0], kind), kind)

    def test(name: str, bound: float) -> Register:
        return out.op(f"{name}.{kind.name}", size, number(out, bound, kind))

    finite, subnormal = (
        test("lt", float("inf")),
        out.op("and.b32", test("lt", _SMALLEST_NORMAL[kind.name]), test("ne", 0)),
    )
    tests = {"finite": finite, "infinite": test("eq", float("inf")), "number": test("num", 0), "subnormal": subnormal}
    tests |= {"notanumber": out.inverted(tests["number"]), "normal": out.op("xor.b32", finite, subnormal)}
    out.write(form.operands[0], tests[wanted], PRED)


@rule("cvt")
def _convert(form: Form, out: Emitter) -> None:
    to, origin = form.types if len(form.types) == 2 else form.refuse()
    if "f" not in (to.kind, origin.kind):
        value = out.number(form.sources(1)[0], origin)
        return out.write(form.operands[0], converted(out, value, origin, to, bool(form.take("sat"))), to)
    if to.name == "tf32":
        return _to_tf32(form, out)
    whole, mode, finish = form.take("rni", "rzi", "rmi", "rpi"), form.take(*_MODES) or "rn", _Finish(form, out)
    element = element_of(to)
    if element.name == "bf16" and mode not in ("rn", "rz"):
        form.refuse()
    results = []
    for source in reversed(form.sources(1 if element is to else 2)):
        if origin.kind == "f":
            (value,) = elements(out, source, origin, finish.flush and origin is F32)
            value = out.op(f"{whole}.{working_type(origin).name}", value) if whole else value
            value = _from_float(out, value, working_type(origin), element, mode)
        else:
            value = _from_integer(out, out.number(source, origin), origin, element, mode)
        results.append(finish(value, element, finish.flush and to is F32, mode) if to.kind == "f" else value)
    return out.write(form.operands[0], joined(out, results, 16), to)


def _from_float(out: Emitter, value: Register, origin: Type, to: Type, mode: str) -> Register:
    if to.kind != "f":
        return converted(out, out.op(f"to_{to.number}.{origin.name}", value), TYPES[to.number], to, saturates=True)
    if working_type(to) is origin:
        return value
    if to.bits == 16:
        return out.op("to_odd.f64", value)
    with _rounding(out, mode):
        return out.op(f"to_{to.name}.{origin.name}", value)


def _from_integer(out: Emitter, value: Register, origin: Type, to: Type, mode: str) -> Register:
    if to.bits == 16:
        return out.op("to_odd.f64", out.op(f"from_{origin.number}.f64", value))
    # Downwards, the host's sequence for unsigned integers would make a negative zero.
    with _rounding(out, "rz" if mode == "rm" and origin.kind != "s" else mode):
        return out.op(f"from_{origin.number}.{to.name}", value)


def _to_tf32(form: Form, out: Emitter) -> None:
    """Keeps 10 bits of the fraction."""
    value, mode = out.read(form.sources(1)[0], F32), form.need("rna", "rn", "rz")
    half = out.constant({"rna": 0x1000, "rn": 0xFFF, "rz": 0}[mode])
    if mode == "rn":
        half = out.op("add.b32", half, out.op("bfe.u32", value, out.constant(13), out.constant(1)))
    rounded = out.op("and.b32", out.op("add.b32", value, half), out.constant(-1 << 13))
    out.write(
        form.operands[0], out.op("selp.b32", rounded, out.constant(0x7FFFE000), out.op("num.f32", value, value)), F32
    )
