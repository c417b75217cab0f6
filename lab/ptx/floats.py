"""Floating-point instructions and conversions. `approx` instructions give the correctly rounded value."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from lab.ptx.integers import flushed
from lab.ptx.rounding import fma, narrow, through_double, to_odd, two_sum
from lab.ptx.rules import F32, F64, FLOAT, INTEGER, PRED, TYPES, U32, U64, Form, Rule, rule, uniform

Array = np.ndarray
_MODES = ("rn", "rz", "rm", "rp")


def _finished(form: Form, plain: Rule) -> Rule:
    """Apply `.ftz` to operands and result, and `.sat` to the result."""
    flush, saturate = form.take("ftz"), form.take("sat")
    narrowest = F32 if F32 in form.types else form.type

    def function(*values: Array) -> Array:
        result = plain.function(*(flushed(v) if flush and v.dtype == narrowest else v for v in values))
        result = flushed(result) if flush and result.dtype == narrowest else result
        return np.where(result > 0, np.minimum(result, 1), 0) if saturate and result.dtype.kind == "f" else result

    return replace(plain, function=function) if flush or saturate else plain


@rule("add sub mul", FLOAT)
def _arithmetic(form: Form) -> Rule:
    mode, one = form.take(*_MODES) or "rn", np.ones(1, form.type)
    nearest, directed = {
        "add": (np.add, lambda a, b: fma(a, one, b, mode)),
        "sub": (np.subtract, lambda a, b: fma(a, one, -b, mode)),
        "mul": (np.multiply, lambda a, b: fma(a, b, np.copysign(0, a * b), mode)),
    }[form.opcode]
    return _finished(form, uniform(form, nearest if mode == "rn" else directed, 2))


@rule("fma mad", FLOAT)
def _fused(form: Form) -> Rule:
    mode = form.need(*_MODES)
    return _finished(form, uniform(form, lambda a, b, c: fma(a, b, c, mode), 3))


_FUNCTIONS: dict[str, Any] = {
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "sin": np.sin,
    "cos": np.cos,
    "lg2": np.log2,
    "ex2": np.exp2,
    "tanh": np.tanh,
}


@rule(" ".join(_FUNCTIONS), FLOAT)
def _function(form: Form) -> Rule:
    mode, exact = form.need(*_MODES, "approx", "full"), _FUNCTIONS[form.opcode]
    if form.type != F64:
        function = exact if mode == "rn" else through_double(exact, mode if mode in _MODES else "rn")
    elif mode == "approx" and "ftz" in form.unread:  # These seed Newton steps, and see only the upper word.
        function = lambda a: _upper_word(exact(_upper_word(a)))  # noqa: E731
    else:
        function = exact if mode in ("rn", "approx") else form.refuse()
    return _finished(form, uniform(form, function, 2 if form.opcode == "div" else 1))


def _upper_word(a: Array) -> Array:
    return (a.view(U64) >> 32 << 32).view(F64)


@rule("neg abs copysign", FLOAT)
def _sign(form: Form) -> Rule:
    table = {"neg": (np.negative, 1), "abs": (np.abs, 1), "copysign": (lambda a, b: np.copysign(b, a), 2)}
    return _finished(form, uniform(form, *table[form.opcode]))  # type: ignore[arg-type]


@rule("min max", FLOAT)
def _extreme(form: Form) -> Rule:
    least, keeps_nan = form.opcode == "min", bool(form.take("NaN"))

    def function(a: Array, b: Array) -> Array:
        first = (a < b if least else a > b) | ((a == b) & (np.signbit(a) == least))
        return np.where(first | np.isnan(a if keeps_nan else b), a, b)

    return _finished(form, uniform(form, function, 2))


_CLASSES: dict[str, Any] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: a == a,
    "notanumber": np.isnan,
    "normal": lambda a: np.isfinite(a) & (flushed(a) == a),
    "subnormal": lambda a: np.isfinite(a) & (flushed(a) != a),
}


@rule("testp", FLOAT)
def _classify(form: Form) -> Rule:
    return Rule(_CLASSES[form.need(*_CLASSES)], [PRED], [form.type])


_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@rule("cvt", INTEGER, FLOAT)
def _convert(form: Form) -> Rule:
    to, origin = form.types if len(form.types) == 2 else form.refuse()
    whole, mode = _TO_WHOLE.get(form.take(*_TO_WHOLE) or "", lambda a: a), form.take(*_MODES) or "rn"
    function: Callable[[Array], Array]
    if origin.kind == "f":
        function = (lambda a: narrow(whole(a), to, mode)) if to.kind == "f" else lambda a: _to_integer(whole(a), to)
    elif to.kind != "f":
        low, high = max(np.iinfo(to).min, np.iinfo(origin).min), min(np.iinfo(to).max, np.iinfo(origin).max)
        function = (lambda a: np.clip(a, low, high).astype(to)) if form.take("sat") else lambda a: a.astype(to)
    elif mode == "rn":
        function = lambda a: a.astype(to)  # noqa: E731
    elif to == F64 and origin.itemsize == 8:
        form.refuse()
    else:
        function = lambda a: narrow(_exact_double(a), to, mode)  # noqa: E731
    return _finished(form, Rule(function, [to], [origin]))


def _exact_double(a: Array) -> Array:
    high = a >> 11 << 11
    return to_odd(*two_sum(high.astype(F64), (a - high).astype(F64)))


def _to_integer(a: Array, to: np.dtype) -> Array:
    """Saturates. NaN gives zero, or the top bit alone if either type has 64 bits."""
    limits, wide = np.iinfo(to), a.astype(F64)
    result = np.where(wide >= float(limits.max), to.type(limits.max), np.maximum(wide, limits.min).astype(to))
    for_nan = np.array(1 << limits.bits - 1 if 8 in (a.itemsize, to.itemsize) else 0, U64).astype(to)
    return np.where(np.isnan(a), for_nan, result)


def in_pairs(form: Form) -> Rule:
    """Arithmetic on two float16 values in one register."""
    half = TYPES["f16"]
    if form.opcode == "cvt" and form.types == [F32] and form.need("rn"):
        return Rule(lambda a, b: np.stack(np.broadcast_arrays(b, a), 1).astype(half).view(U32)[:, 0], [U32], [F32] * 2)
    if form.opcode not in ("add", "sub", "mul", "fma", "neg", "abs", "min", "max"):
        form.refuse()
    form.types = [half]
    single = FLOAT[form.opcode](form)

    def function(*pairs: Array) -> Array:
        return single.function(*(np.array(v).view(half) for v in np.broadcast_arrays(*pairs))).view(U32)

    return Rule(function, [U32], [U32] * len(single.sources))
