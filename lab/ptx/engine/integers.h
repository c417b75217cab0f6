// Ops on integers, bits and predicates. Narrower types are extended to 32 bits first.
#pragma once
#include "handlers.h"

template <class T> constexpr bool IS_SIGNED = T(-1) < T(0);
template <class T> constexpr u32 WIDTH = 8 * sizeof(T);

template <class T> u32 bit_length(T bits) { return bits ? 64 - __builtin_clzll(bits) : 0; }

// As in PTX, a shift by the width or more moves everything out.
template <class T> T shifted_left(T a, u32 n) { return n < WIDTH<T> ? T(Bits<T>(a) << n) : T(0); }

template <class T> T shifted_right(T a, u32 n) {
    if constexpr (IS_SIGNED<T>)
        return a >> min(n, WIDTH<T> - 1);
    else
        return n < WIDTH<T> ? a >> n : 0;
}

// Those for which the sign makes no difference.
template <class T> void define_bits(Handlers& ops, const char* type) {
    ops.pure("mov", type, [](T a) { return a; });
    ops.pure("add", type, [](T a, T b) { return a + b; });
    ops.pure("sub", type, [](T a, T b) { return a - b; });
    ops.pure("mul", type, [](T a, T b) { return a * b; });
    ops.pure("mad", type, [](T a, T b, T c) { return a * b + c; });
    ops.pure("and", type, [](T a, T b) { return a & b; });
    ops.pure("or", type, [](T a, T b) { return a | b; });
    ops.pure("xor", type, [](T a, T b) { return a ^ b; });
    ops.pure("shl", type, [](T a, u32 n) { return shifted_left(a, n); });
    ops.pure("selp", type, [](T a, T b, u32 first) { return first ? a : b; });
    ops.pure("eq", type, [](T a, T b) { return a == b; });
    ops.pure("ne", type, [](T a, T b) { return a != b; });
    ops.slow("popc", type, [](T a) { return count_of(a); });
    ops.slow("clz", type, [](T a) { return WIDTH<T> - bit_length(a); });
    ops.slow("brev", type, [](T a) { return T(__builtin_bitreverse64(a) >> (64 - WIDTH<T>)); });
    ops.slow("bfi", type, [](T field, T base, u32 position, u32 length) {
        T mask = shifted_left(T(shifted_left(T(1), length & 255) - 1), position & 255);
        return base & ~mask | shifted_left(field, position & 255) & mask;
    });
}

// PTX leaves division by zero open, and all ones stands out.
template <class T> T quotient(T a, T b) {
    if (b == 0) return ~T(0);
    return IS_SIGNED<T> && b == T(-1) ? T(0 - Bits<T>(a)) : a / b;
}

template <class T> T remainder(T a, T b) { return b ? T(a - Bits<T>(quotient(a, b)) * b) : ~T(0); }

template <class T, class Wide> void define_numbers(Handlers& ops, const char* type) {
    ops.pure("lt", type, [](T a, T b) { return a < b; });
    ops.pure("le", type, [](T a, T b) { return a <= b; });
    ops.pure("min", type, [](T a, T b) { return min(a, b); });
    ops.pure("max", type, [](T a, T b) { return max(a, b); });
    ops.pure("shr", type, [](T a, u32 n) { return shifted_right(a, n); });
    ops.slow("div", type, [](T a, T b) { return quotient(a, b); });
    ops.slow("rem", type, [](T a, T b) { return remainder(a, b); });
    ops.slow("bfind", type, [](T a) { return bit_length(a < 0 ? ~a : a) - 1; });
    ops.slow("bfe", type, [](T a, u32 position, u32 length) {
        u32 spare = WIDTH<T> - min(length & 255, WIDTH<T>);
        return shifted_right(shifted_left(shifted_right(a, position & 255), spare), spare);
    });
    if constexpr (sizeof(T) == 4) {
        ops.pure("mulhi", type, [](T a, T b) { return T(Wide(a) * b >> 32); });
        ops.pure("mulwide", type, [](T a, T b) { return Wide(a) * b; });
        ops.pure("widen", type, [](T a) { return Wide(a); });
    } else {
        ops.slow("mulhi", type, [](T a, T b) { return T(Wide(a) * b >> 64); });
    }
}

inline u32 permuted(u32 a, u32 b, u32 selectors) {
    u32 result = 0;
    for (u32 place = 0; place < 4; place++) {
        u32 selector = selectors >> 4 * place;
        u32 byte = (u64(b) << 32 | a) >> 8 * (selector & 7) & 255;
        result |= (selector & 8 ? (byte >> 7) * 255 : byte) << 8 * place;
    }
    return result;
}

inline u32 by_truth_table(u32 a, u32 b, u32 c, u32 table) {
    u32 result = 0;
    for (u32 row = 0; row < 8; row++)
        result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c) & -(table >> row & 1);
    return result;
}

inline void define_integers(Handlers& ops) {
    define_bits<u32>(ops, "b32");
    define_bits<u64>(ops, "b64");
    define_numbers<u32, u64>(ops, "u32");
    define_numbers<s32, s64>(ops, "s32");
    define_numbers<u64, unsigned __int128>(ops, "u64");
    define_numbers<s64, __int128>(ops, "s64");
    ops.pure("extend", "u8", [](u8 a) { return u32(a); });
    ops.pure("extend", "s8", [](s8 a) { return s32(a); });
    ops.pure("extend", "u16", [](u16 a) { return u32(a); });
    ops.pure("extend", "s16", [](s16 a) { return s32(a); });
    ops.pure("low", "b64", [](u64 a) { return u32(a); });
    ops.pure("high", "b64", [](u64 a) { return u32(a >> 32); });
    ops.pure("join", "b64", [](u32 low, u32 high) { return u64(high) << 32 | low; });
    ops.pure("join", "b32", [](u16 low, u16 high) { return u32(high) << 16 | low; });
    ops.pure("join", "b16", [](u8 low, u8 high) { return u32(high) << 8 | low; });
    ops.pure("prmt", "b32", [](u32 a, u32 b, u32 selectors) { return permuted(a, b, selectors); });
    ops.pure("lop3", "b32", [](u32 a, u32 b, u32 c, u32 table) { return by_truth_table(a, b, c, table); });
}
