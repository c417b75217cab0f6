// Atomics and fences. Memory is one array that all threads see at once, so a fence matters only to observers.
#pragma once
#include "floats.h"
#include "memory.h"

// A subnormal operand is lost anyway in a sum this large.
inline f32 add_flushing(f32 a, f32 b) {
    return __builtin_expect(magnitude(a + b) > 0x1p-100f, true) ? a + b : flushed(flushed(a) + flushed(b));
}

template <class T, class Update> void atomic(Warp& warp, const Op& op) {
    visit(warp, op, warp.lanes, sizeof(T), nullptr, [&](const Access& access) {
        const Bits<T>*first = warp.at<Bits<T>>(op.from[1]), *second = warp.at<Bits<T>>(op.from[2]);
        Bits<T>*to = warp.at<Bits<T>>(op.to), changed = 0;
        for (u32 lane : InOrder(warp.launch(), access.lanes)) {
            T& cell = *(T*)(access.bytes + access.offset[lane]);
            T old = cell, a = from_bits<T>(first[lane]), b = from_bits<T>(second[lane]);
            // Float32 addition flushes subnormal numbers in global memory, and not in shared.
            if constexpr (__is_same(T, f32))
                cell = access.space == GLOBAL ? add_flushing(old, a) : old + a;
            else
                cell = Update{}(old, a, b);
            changed |= to_bits(old) ^ to_bits(cell);
            to[lane] = to_bits(old);
        }
        warp.block->changes += changed != 0;
    });
}

template <class T, class Update> void define_atomic(Handlers& ops, const char* name, const char* type, Update) {
    ops.add(name, type, atomic<T, Update>);
}

template <class T> void define_bit_atomics(Handlers& ops, const char* type) {
    define_atomic<T>(ops, "atom_add", type, [](T old, T a, T) { return old + a; });
    define_atomic<T>(ops, "atom_and", type, [](T old, T a, T) { return old & a; });
    define_atomic<T>(ops, "atom_or", type, [](T old, T a, T) { return old | a; });
    define_atomic<T>(ops, "atom_xor", type, [](T old, T a, T) { return old ^ a; });
    define_atomic<T>(ops, "atom_exch", type, [](T, T a, T) { return a; });
    define_atomic<T>(ops, "atom_cas", type, [](T old, T expected, T value) { return old == expected ? value : old; });
}

template <class T> void define_extreme_atomics(Handlers& ops, const char* type) {
    define_atomic<T>(ops, "atom_min", type, [](T old, T a, T) { return min(old, a); });
    define_atomic<T>(ops, "atom_max", type, [](T old, T a, T) { return max(old, a); });
}

inline u32 add_halves(u16 a, u16 b) { return to_half(from_half(a) + from_half(b)); }
inline u32 add_bfloats(u16 a, u16 b) { return to_bfloat(from_bfloat(a) + from_bfloat(b)); }

inline void define_atomics(Handlers& ops) {
    define_bit_atomics<u32>(ops, "b32");
    define_bit_atomics<u64>(ops, "b64");
    define_extreme_atomics<u32>(ops, "u32");
    define_extreme_atomics<s32>(ops, "s32");
    define_extreme_atomics<u64>(ops, "u64");
    define_extreme_atomics<s64>(ops, "s64");
    define_atomic<u16>(ops, "atom_cas", "b16",
                       [](u16 old, u16 expected, u16 value) { return old == expected ? value : old; });
    define_atomic<u32>(ops, "atom_inc", "b32", [](u32 old, u32 limit, u32) { return old >= limit ? 0 : old + 1; });
    define_atomic<u32>(ops, "atom_dec", "b32",
                       [](u32 old, u32 limit, u32) { return old == 0 || old > limit ? limit : old - 1; });
    define_atomic<f32>(ops, "atom_add", "f32", nullptr);
    define_atomic<f64>(ops, "atom_add", "f64", [](f64 old, f64 a, f64) { return old + a; });
    define_atomic<u16>(ops, "atom_add", "f16", [](u16 old, u16 a, u16) { return add_halves(old, a); });
    define_atomic<u16>(ops, "atom_add", "bf16", [](u16 old, u16 a, u16) { return add_bfloats(old, a); });
    define_atomic<u32>(ops, "atom_add", "f16x2",
                       [](u32 old, u32 a, u32) { return add_halves(old, a) | add_halves(old >> 16, a >> 16) << 16; });
    define_atomic<u32>(ops, "atom_add", "bf16x2",
                       [](u32 old, u32 a, u32) { return add_bfloats(old, a) | add_bfloats(old >> 16, a >> 16) << 16; });
    ops.add("fence", "", [](Warp& warp, const Op& op) { TELL(*warp.block, fenced(warp, op.block_scope)); });
}
