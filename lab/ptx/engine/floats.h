// Ops on floats. Approximate instructions give the correctly rounded value.
// Other rounding than to nearest is the host's own: the op `round` sets its mode around the op that needs it.
#pragma once
#include "integers.h"

template <class T> constexpr T TINY = sizeof(T) == 4 ? T(0x1p-126) : T(0x1p-1022);
template <class T> constexpr Bits<T> SIGN = Bits<T>(1) << (WIDTH<T> - 1);

template <class T> T magnitude(T a) { return __builtin_elementwise_abs(a); }
template <class T> T flushed(T a) { return magnitude(a) < TINY<T> ? as<T>(as<Bits<T>>(a) & SIGN<T>) : a; }

// Negative zero is less than zero, and a number wins over NaN.
template <class T> T least(T a, T b) { return a < b || (a == b && as<Bits<T>>(a) & SIGN<T>) || b != b ? a : b; }
template <class T> T greatest(T a, T b) { return a > b || (a == b && !(as<Bits<T>>(a) & SIGN<T>)) || b != b ? a : b; }

inline f32 from_half(u16 bits) { return as<_Float16>(bits); }
inline u16 to_half(f32 a) { return as<u16>(_Float16(a)); }
inline f32 from_bfloat(u16 bits) { return as<f32>(u32(bits) << 16); }

inline u16 to_bfloat(f32 a) {
    u32 bits = as<u32>(a);
    return a != a ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// `value + lost` as a float32 whose last bit says that it is inexact. Rounding that again is as good as rounding once.
inline f32 to_odd(f64 value, f64 lost) {
    f32 nearest = value;
    f64 error = (value - nearest) + lost;
    u32 bits = as<u32>(nearest);
    if (!(magnitude(error) > 0) || bits & 1) return nearest;
    return as<f32>((error > 0) == !(bits >> 31) ? bits + 1 : bits - 1);
}

inline f32 fused_to_odd(f32 a, f32 b, f32 c) {
    f64 product = f64(a) * b, total = product + c, part = total - product;
    return to_odd(total, (product - (total - part)) + (c - part));
}

// Saturates. NaN gives zero, or the top bit alone if either type has 64 bits.
template <class Whole, class T> Whole to_integer(T a) {
    constexpr Whole lowest = IS_SIGNED<Whole> ? SIGN<Whole> : 0, highest = ~lowest;
    if (a != a) return sizeof(T) == 8 || sizeof(Whole) == 8 ? SIGN<Whole> : 0;
    return a >= T(highest) ? highest : a <= T(lowest) ? lowest : Whole(a);
}

template <class T> void define_arithmetic(Handlers& ops, const char* type) {
    ops.pure("add", type, [](T a, T b) { return a + b; });
    ops.pure("sub", type, [](T a, T b) { return a - b; });
    ops.pure("mul", type, [](T a, T b) { return a * b; });
    ops.pure("div", type, [](T a, T b) { return a / b; });
    ops.pure("fma", type, [](T a, T b, T c) { return __builtin_elementwise_fma(a, b, c); });
    ops.pure("sqrt", type, [](T a) { return __builtin_elementwise_sqrt(a); });
    ops.pure("rsqrt", type, [](T a) { return T(1 / __builtin_elementwise_sqrt(f64(a))); });
    ops.pure("min", type, [](T a, T b) { return least(a, b); });
    ops.pure("max", type, [](T a, T b) { return greatest(a, b); });
    ops.pure("eq", type, [](T a, T b) { return a == b; });
    ops.pure("ne", type, [](T a, T b) { return a < b || a > b; });
    ops.pure("neu", type, [](T a, T b) { return a != b; });
    ops.pure("lt", type, [](T a, T b) { return a < b; });
    ops.pure("le", type, [](T a, T b) { return a <= b; });
    ops.pure("num", type, [](T a, T b) { return a == a && b == b; });
    ops.pure("flush", type, [](T a) { return flushed(a); });
    ops.pure("saturate", type, [](T a) { return a > 0 ? min(a, T(1)) : T(0); });
    ops.pure("rni", type, [](T a) { return __builtin_elementwise_rint(a); });
    ops.pure("rzi", type, [](T a) { return __builtin_elementwise_trunc(a); });
    ops.pure("rmi", type, [](T a) { return __builtin_elementwise_floor(a); });
    ops.pure("rpi", type, [](T a) { return __builtin_elementwise_ceil(a); });
    ops.pure("to_s32", type, [](T a) { return to_integer<s32>(a); });
    ops.slow("to_u32", type, [](T a) { return to_integer<u32>(a); });
    ops.slow("to_s64", type, [](T a) { return to_integer<s64>(a); });
    ops.slow("to_u64", type, [](T a) { return to_integer<u64>(a); });
    ops.pure("from_s32", type, [](s32 a) { return T(a); });
    ops.slow("from_u32", type, [](u32 a) { return T(a); });
    ops.slow("from_s64", type, [](s64 a) { return T(a); });
    ops.slow("from_u64", type, [](u64 a) { return T(a); });
}

inline void define_floats(Handlers& ops) {
    define_arithmetic<f32>(ops, "f32");
    define_arithmetic<f64>(ops, "f64");
    ops.slow("sin", "f32", [](f32 a) { return f32(__builtin_sin(a)); });
    ops.slow("cos", "f32", [](f32 a) { return f32(__builtin_cos(a)); });
    ops.slow("lg2", "f32", [](f32 a) { return f32(__builtin_log2(a)); });
    ops.slow("ex2", "f32", [](f32 a) { return f32(__builtin_exp2(a)); });
    ops.slow("tanh", "f32", [](f32 a) { return f32(__builtin_tanh(a)); });
    // It multiplies by a reciprocal, and that of a divisor above 2¹²⁶ is flushed to zero.
    ops.pure("div_approx", "f32",
             [](f32 a, f32 b) { return magnitude(b) > 0x1p126f ? a * (b > 0 ? 0.f : -0.f) : a / b; });
    ops.slow("fma_odd", "f32", [](f32 a, f32 b, f32 c) { return fused_to_odd(a, b, c); });
    ops.slow("to_odd", "f64", [](f64 a) { return to_odd(a, 0); });
    ops.pure("to_f32", "f64", [](f64 a) { return f32(a); });
    ops.pure("to_f64", "f32", [](f32 a) { return f64(a); });
    ops.pure("to_f32", "f16", [](u16 a) { return from_half(a); });
    ops.pure("to_f16", "f32", [](f32 a) { return to_half(a); });
    ops.pure("to_f32", "bf16", [](u16 a) { return from_bfloat(a); });
    ops.pure("to_bf16", "f32", [](f32 a) { return to_bfloat(a); });
    ops.add("round", "", [](Warp&, const Op& op) { __builtin_set_flt_rounds(op.value); });
}
