// Ops in which the lanes of a warp exchange values. The scheduler has seen to it that all have arrived.
#pragma once
#include "handlers.h"

enum Shuffle { UP, DOWN, BUTTERFLY, INDEX };

// Sources: value, selector, control and members. The op lists where the predicate goes.
template <Shuffle Mode> void shuffle(Warp& warp, const Op& op) {
    u32 source[32], valid[32], absent[32], result[32];
    for (s32 lane = 0; lane < 32; lane++) {
        s32 selector = warp.at(op.from[1])[lane] & 31, control = warp.at(op.from[2])[lane];
        s32 segment = control >> 8 & 31, lowest = lane & segment, limit = lowest | control & 31 & ~segment;
        s32 wanted = Mode == UP          ? lane - selector
                     : Mode == DOWN      ? lane + selector
                     : Mode == BUTTERFLY ? lane ^ selector
                                         : lowest | selector & ~segment;
        bool inside = Mode == UP ? wanted >= limit : wanted <= limit;
        valid[lane] = -u32(inside);
        source[lane] = inside ? wanted : lane;
        absent[lane] = ((warp.at(op.from[3])[lane] & warp.lanes) >> source[lane] & 1) - 1;
    }
    u32 missing = packed(absent) & warp.lanes;
    for (u32 lane = 0; lane < 32; lane++) result[lane] = warp.at(op.from[0])[source[lane]];
    FOR_LANES(lane, missing) result[lane] = warp.lanes >> source[lane] & 1 ? result[lane] : warp.launch().poison;
    if (missing || warp.traced || warp.launch().ordering == ANY) TELL(*warp.block, shuffled(warp, op, source, missing));
    warp.put(op.to, result);
    if (op.items) warp.put(warp.listed(op)[0], valid);
}

// Sources: a value and the members. `pool` gets the values of all lanes, a lane, and its members that are here.
template <class T, class Pool> void pooled(Warp& warp, const Op& op) {
    u32 result[32];
    FOR_LANES(lane, warp.lanes)
        result[lane] = Pool{}(warp.at<T>(op.from[0]), lane, warp.at(op.from[1])[lane] & warp.lanes);
    warp.put(op.to, result);
}

template <class T> struct Equals {
    u32 operator()(const T* values, u32 own, u32 members) const {
        u32 same = 0;
        for (u32 lane = 0; lane < 32; lane++) same |= u32(values[lane] == values[own]) << lane;
        return same & members;
    }
};

template <class T, class Combine> void define_reduction(Handlers& ops, const char* name, const char* type, Combine) {
    auto reduce = [](const T* values, u32 own, u32 members) {
        T total = values[own];
        FOR_LANES(lane, members & ~(1u << own)) total = Combine{}(total, values[lane]);
        return u32(total);
    };
    ops.add(name, type, pooled<T, decltype(reduce)>);
}

inline void put_everywhere(Warp& warp, u32 to, u32 value) {
    u32 values[32];
    for (u32 lane = 0; lane < 32; lane++) values[lane] = value;
    warp.put(to, values);
}

inline void ballot(Warp& warp, const Op& op) {
    u32 votes = packed(warp.at(op.from[0])) & warp.lanes, result[32];
    for (u32 lane = 0; lane < 32; lane++) result[lane] = votes & warp.at(op.from[1])[lane];
    warp.put(op.to, result);
}

inline void define_collectives(Handlers& ops) {
    ops.add("shfl", "up", shuffle<UP>);
    ops.add("shfl", "down", shuffle<DOWN>);
    ops.add("shfl", "bfly", shuffle<BUTTERFLY>);
    ops.add("shfl", "idx", shuffle<INDEX>);
    ops.add("ballot", "", ballot);
    ops.add("match", "b32", pooled<u32, Equals<u32>>);
    ops.add("match", "b64", pooled<u64, Equals<u64>>);
    define_reduction<u32>(ops, "redux_add", "b32", [](u32 a, u32 b) { return a + b; });
    define_reduction<u32>(ops, "redux_and", "b32", [](u32 a, u32 b) { return a & b; });
    define_reduction<u32>(ops, "redux_or", "b32", [](u32 a, u32 b) { return a | b; });
    define_reduction<u32>(ops, "redux_xor", "b32", [](u32 a, u32 b) { return a ^ b; });
    define_reduction<u32>(ops, "redux_min", "u32", [](u32 a, u32 b) { return min(a, b); });
    define_reduction<u32>(ops, "redux_max", "u32", [](u32 a, u32 b) { return max(a, b); });
    define_reduction<s32>(ops, "redux_min", "s32", [](s32 a, s32 b) { return min(a, b); });
    define_reduction<s32>(ops, "redux_max", "s32", [](s32 a, s32 b) { return max(a, b); });
    ops.add("activemask", "", [](Warp& warp, const Op& op) { put_everywhere(warp, op.to, warp.lanes); });
    ops.add("agreed", "", [](Warp& warp, const Op& op) { put_everywhere(warp, op.to, warp.agreed); });
    ops.add("voters", "", [](Warp& warp, const Op& op) { put_everywhere(warp, op.to, warp.voters); });
}
