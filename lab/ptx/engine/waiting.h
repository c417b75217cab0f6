// When lanes may pass a barrier, a shuffle or a vote. Threads that have exited are not waited for.
#pragma once
#include "state.h"

inline u32 half_of(u64 lanes, u32 half) { return lanes >> 32 * half; }

// The value of a register in the first of some lanes of a wave.
inline u32 first_value(const Wave& wave, u64 lanes, u32 offset) {
    u32 lane = first_of(lanes);
    return wave.warps[lane / 32]->at(offset)[lane % 32];
}

inline Finding finding_on(u32 what, const Block& block, const Wave& wave, Path path) {
    const Launch& launch = *block.launch;
    u32 lane = first_of(path.lanes);
    return wave.warps[lane / 32]->finding(what, launch.ops[launch.codes[path.at].first].site, lane % 32);
}

// Those lanes of a path whose members are all `present`. At a __syncwarp, observers hear that they met.
inline u64 lanes_met(Block& block, Wave& wave, Path path, u64 present) {
    const Code& code = block.launch->codes[path.at];
    u64 met = 0;
    for (u32 half = 0; half < 2; half++) {
        u32 here = half_of(path.lanes, half), late = half_of(wave.alive & ~present, half), ready[32], included[32];
        if (!here) continue;
        Warp& warp = *wave.warps[half];
        const u32* members = warp.at(code.awaited[0]);
        for (u32 lane = 0; lane < 32; lane++) {
            ready[lane] = -u32(!(members[lane] & late));
            included[lane] = members[lane] << (31 - lane);
        }
        if (u32 outside = here & ~packed(included))
            block.log->stop(finding_on(LEFT_OUT, block, wave, {path.at, u64(outside) << 32 * half}));
        here &= packed(ready);
        met |= u64(here) << 32 * half;
        while (here && !block.log->stopped) {
            u32 group = members[first_of(here)], same[32];
            for (u32 lane = 0; lane < 32; lane++) same[lane] = -u32(members[lane] == group);
            if (u32 others = group & half_of(path.lanes, half) & ~packed(same))
                block.log->stop(finding_on(OTHER_MASK, block, wave, {path.at, u64(others) << 32 * half}));
            if (code.wait == SYNCWARP) TELL(block, warp_met(warp, group));
            here &= ~group;
        }
    }
    return met;
}

// The lanes of a path that may run its block now. The others are left waiting.
inline u64 admit(Block& block, Wave& wave, Path path) {
    u64 passing = path.lanes & wave.cleared;
    wave.cleared &= ~passing;
    path.lanes &= ~passing;
    if (!path.lanes) return passing;
    path.lanes |= wave.waiting.take(path.at);
    if (block.launch->codes[path.at].wait <= SYNCWARP) passing |= lanes_met(block, wave, path, path.lanes);
    wave.waiting.put(path.at, path.lanes & ~passing);
    return passing;
}

inline void let_pass(Wave& wave, u64 lanes) {
    Paths& waiting = wave.waiting;
    u32 kept = 0;
    for (Path path : waiting) {
        wave.ready.put(path.at, path.lanes & lanes);
        if (path.lanes & ~lanes) waiting.paths[kept++] = {path.at, path.lanes & ~lanes};
    }
    waiting.size = kept;
    wave.cleared |= lanes;
}

// With no lane ready, free those whose members have since exited, or wait at another __syncwarp.
inline bool regroup(Block& block, Wave& wave) {
    const Code* codes = block.launch->codes;
    u64 syncing = 0, met = 0;
    for (Path path : wave.waiting)
        if (codes[path.at].wait == SYNCWARP) syncing |= path.lanes;
    for (Path path : wave.waiting)
        if (codes[path.at].wait <= SYNCWARP)
            met |= lanes_met(block, wave, path, codes[path.at].wait == SYNCWARP ? syncing : path.lanes);
    if (met) let_pass(wave, met);
    return met;
}

// Who waits at one of a block's 16 barriers. `wanted` is the count that the instruction gives, if it does.
struct Attendance {
    u64 lanes[32] = {};
    u32 threads = 0, agreed = 0, wanted = 0, counted = 0;
    bool apart = false;

    Attendance(Block& block, u32 barrier) {
        counted = block.arrivals[barrier];
        for (u32 n = 0; n < block.wave_count && !(wanted && counted >= wanted); n++) {
            Wave& wave = block.waves[n];
            for (Path path : wave.waiting) {
                const Code& code = block.launch->codes[path.at];
                if (code.wait < BARRIER || first_value(wave, path.lanes, code.awaited[0]) % 16 != barrier) continue;
                wanted = first_value(wave, path.lanes, code.awaited[1]);
                lanes[n] |= path.lanes;
                threads += count_of(path.lanes);
                for (u32 half = 0; half < 2; half++) {
                    u32 here = half_of(path.lanes, half);
                    if (here && code.awaited[2] != ZERO)
                        agreed += count_of(packed(wave.warps[half]->at(code.awaited[2])) & here);
                    apart |= here && code.wait == ALIGNED_BARRIER && here != half_of(wave.alive, half);
                }
            }
            for (u32 half = 0; half < 2; half++)
                counted += half_of(lanes[n], half) && half_of(lanes[n], half) == half_of(wave.alive, half) ? 32 : 0;
        }
    }
};

template <class Visit> void for_warps(Block& block, const u64* lanes, Visit visit) {
    for (u32 n = 0; n < block.wave_count; n++)
        for (u32 half = 0; half < 2; half++)
            if (half_of(lanes[n], half)) visit(*block.waves[n].warps[half]);
}

inline bool open_barrier(Block& block, u32 barrier) {
    Attendance here(block, barrier);
    bool everyone = here.threads == block.alive;
    if (here.apart || !(everyone || (here.wanted && here.counted >= here.wanted))) return false;
    if (everyone && (!here.wanted || here.threads == block.threads)) {
        TELL(block, block_met(block));
    } else {
        for_warps(block, here.lanes, [&](Warp& warp) { TELL(block, arrived(warp, barrier)); });
        for_warps(block, here.lanes, [&](Warp& warp) { TELL(block, passed(warp, barrier)); });
    }
    TELL(block, barrier_reset(block, barrier));
    block.arrivals[barrier] = 0;
    for_warps(block, here.lanes, [&](Warp& warp) { warp.agreed = here.agreed, warp.voters = here.threads; });
    for (u32 n = 0; n < block.wave_count; n++) let_pass(block.waves[n], here.lanes[n]);
    return true;
}

// With no wave able to run, open each barrier that is complete.
inline bool open_barriers(Block& block) {
    u32 awaited = 0;
    for (u32 n = 0; n < block.wave_count; n++)
        for (Path path : block.waves[n].waiting) {
            const Code& code = block.launch->codes[path.at];
            if (code.wait >= BARRIER) awaited |= 1u << first_value(block.waves[n], path.lanes, code.awaited[0]) % 16;
        }
    bool opened = false;
    FOR_LANES(barrier, awaited) opened |= open_barrier(block, barrier);
    return opened;
}

// Nobody can go on. On a GPU, lanes can meet at the same shuffle in two branches, which is not executed here.
inline void report_deadlock(Block& block) {
    const Launch& launch = *block.launch;
    for (Wave& wave : block.waves) {
        if (!wave.waiting.size) continue;
        Path path = wave.waiting.paths[wave.waiting.size - 1];
        bool split = wave.waiting.size > 1;
        for (Path other : wave.waiting)
            split &= launch.codes[other.at].wait == LANES &&
                     launch.ops[launch.codes[other.at].first].run == launch.ops[launch.codes[path.at].first].run;
        return block.log->stop(finding_on(split ? SPLIT_MEETING : DEADLOCK, block, wave, path));
    }
}
