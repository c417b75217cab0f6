// The table of ops by name, and how a function of one lane's values becomes an op.
#pragma once
#include "state.h"

using Handler = void (*)(Warp&, const Op&);

template <u32 Bytes> struct Lane {
    using Type = u32;
};
template <> struct Lane<8> {
    using Type = u64;
};
template <class T> using Bits = typename Lane<sizeof(T)>::Type;

// Narrow values sit in the low bits of a lane, and the bits above them mean nothing.
template <class T> T from_bits(Bits<T> bits) {
    if constexpr (sizeof(T) >= 4)
        return as<T>(bits);
    else
        return T(bits);
}

template <class T> Bits<T> to_bits(T value) {
    if constexpr (__is_same(T, bool))
        return -u32(value);
    else if constexpr (sizeof(T) >= 4)
        return as<Bits<T>>(value);
    else
        return u32(value);
}

template <class Function, class Signature = decltype(&Function::operator())> struct Lanewise;

template <class Function, class Result, class... Source>
struct Lanewise<Function, Result (Function::*)(Source...) const> {
    template <class, u32... N> struct Over {
        // All 32 lanes at once, which the compiler turns into vector instructions.
        template <bool KeepsOthers> static void together(Warp& warp, const Op& op) {
            const u8* from[] = {warp.registers + op.from[N]...};
            Bits<Result>* to = warp.at<Bits<Result>>(op.to);
#pragma clang loop vectorize(assume_safety) interleave_count(4)
            for (u32 lane = 0; lane < 32; lane++) {
                Bits<Result> on = KeepsOthers ? s32(warp.on[lane]) : -1;
                Result result = Function{}(from_bits<Source>(((const Bits<Source>*)from[N])[lane])...);
                to[lane] = to_bits(result) & on | to[lane] & ~on;
            }
        }

        static void one_by_one(Warp& warp, const Op& op) {
            FOR_LANES(lane, warp.lanes) {
                Result result = Function{}(from_bits<Source>(warp.at<Bits<Source>>(op.from[N])[lane])...);
                warp.at<Bits<Result>>(op.to)[lane] = to_bits(result);
            }
        }
    };
    static constexpr bool WIDE = sizeof(Result) == 8;
    using Run = __make_integer_seq<Over, u32, sizeof...(Source)>;
};

// An op is named `name.type`, or `name` alone if the type is empty. `run_on_all` may set lanes that are off too.
// The result of one that `is_pure` follows from its sources, and it is `wide` if it has 64 bits.
struct Handlers {
    struct Entry {
        const char *name, *type;
        Handler run, run_on_all;
        bool wide, is_pure;
    };
    List<Entry> entries;

    __attribute__((noinline)) void add(Entry entry) { entries.push(entry); }
    void add(const char* name, const char* type, Handler run, bool wide = false) { add({name, type, run, run, wide}); }

    template <class Function> void pure(const char* name, const char* type, Function) {
        using Run = typename Lanewise<Function>::Run;
        add({name, type, Run::template together<true>, Run::template together<false>, Lanewise<Function>::WIDE, true});
    }

    // For a function that is too slow to waste on lanes that are off, or too rare to be worth compiling well.
    template <class Function> void slow(const char* name, const char* type, Function) {
        using Run = typename Lanewise<Function>::Run;
        add({name, type, Run::one_by_one, Run::one_by_one, Lanewise<Function>::WIDE, true});
    }
};
