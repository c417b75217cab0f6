// Ops that say where a thread is, and where it goes next.
#pragma once
#include "collectives.h"

inline void lane_number(Warp& warp, const Op& op) {
    u32 numbers[32];
    for (u32 lane = 0; lane < 32; lane++) numbers[lane] = lane;
    warp.put(op.to, numbers);
}

// Count this warp at a barrier, without waiting there.
inline void arrive(Warp& warp, const Op& op) {
    u32 barrier = warp.at(op.from[0])[first_of(warp.lanes)] % 16;
    warp.block->arrivals[barrier] += 32;
    TELL(*warp.block, arrived(warp, barrier));
}

inline void define_control(Handlers& ops) {
    ops.add("tid", "", [](Warp& warp, const Op& op) { warp.put(op.to, warp.thread[op.value]); });
    ops.add("ntid", "", [](Warp& warp, const Op& op) { put_everywhere(warp, op.to, warp.launch().block[op.value]); });
    ops.add("ctaid", "", [](Warp& warp, const Op& op) { put_everywhere(warp, op.to, warp.block->index[op.value]); });
    ops.add("nctaid", "", [](Warp& warp, const Op& op) { put_everywhere(warp, op.to, warp.launch().grid[op.value]); });
    ops.add("laneid", "", lane_number);
    ops.add("warpid", "", [](Warp& warp, const Op& op) { put_everywhere(warp, op.to, warp.first / 32); });
    ops.add("array_size", "", [](Warp& warp, const Op& op) {
        Span array = warp.launch().arrays[op.value];
        put_everywhere(warp, op.to, array.end - array.begin);
    });
    ops.add("branch", "", [](Warp& warp, const Op& op) { warp.taken = packed(warp.at(op.from[0])) ^ u32(op.value); });
    ops.add("switch", "", [](Warp& warp, const Op& op) { copy(warp.choice, warp.at(op.from[0]), sizeof warp.choice); });
    ops.add("arrive", "", arrive);
    ops.add("nothing", "", [](Warp&, const Op&) {});
    ops.add("stop", "", [](Warp& warp, const Op& op) {
        warp.block->log->stop(warp.finding(op.value, op.site, first_of(warp.lanes)));
    });
}
