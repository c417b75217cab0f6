// Follows values that nobody defined, from where they are read to where they are used or thrown away.
//
// Such a value comes from shared memory that nobody wrote, constant data that nobody set, or a shuffle of a lane that
// is not taking part. It is used if it reaches global memory, an address, a branch or an atomic.
// Registers, local memory and buffers that nobody wrote are only STALE: the check runs again with other poison.
#pragma once
#include "memory.h"

class Values : public Observer {
    // A byte of shared or local memory holds DEFINED, NEVER_WRITTEN, or the origin of what was stored in it.
    static constexpr u8 DEFINED = 0, NEVER_WRITTEN = 255;
    // The lanes of a register: undefined ones in the low half of `lanes`, and stale ones in the high half.
    struct Taint {
        u64 lanes;
        u8 origin;
    };
    struct OfWarp {
        Taint* registers;
        u8* local;
    };

    Launch& launch;
    Log& log;
    List<OfWarp> warps;
    List<u8*> shared;
    List<u32> origins;  // Positions in the log.

  public:
    Values(Launch& launch, Log& log) : launch(launch), log(log) {
        traces = true;
        origins.push(0);
    }

    ~Values() {
        for (OfWarp& warp : warps) free(warp.registers), free(warp.local);
        for (u8* bytes : shared) free(bytes);
    }

    void block_started(Block& block) override {
        u8*& bytes = shared.grown_to(block.id);
        if (!bytes) bytes = zeros<u8>(launch.shared_bytes);
        fill(bytes, NEVER_WRITTEN, launch.shared_bytes);
        fill(bytes + launch.reserved_begin, DEFINED, launch.reserved_end - launch.reserved_begin);
    }

    void warp_started(Warp& warp) override {
        OfWarp& own = warps.grown_to(warp.id);
        if (!own.local)
            own = {zeros<Taint>(launch.register_bytes / REGISTER_BYTES), zeros<u8>(32 * local_stride(launch))};
        fill(own.local, NEVER_WRITTEN, 32 * local_stride(launch));
        fill(own.registers, 0, launch.register_bytes / REGISTER_BYTES * sizeof(Taint));
        for (u32 at = launch.undefined_begin; at < launch.undefined_end; at += REGISTER_BYTES) {
            of(warp, at).lanes = u64(ALL_LANES) << 32;
            warp.traced = true;
        }
    }

    void computing(Warp& warp, const Op& op) override {
        u32 lanes = warp.lanes;
        Taint* registers = warps[warp.id].registers;
        u64 any = registers[op.to / REGISTER_BYTES].lanes | op.guard;
        for (u32 offset : op.from) any |= registers[offset / REGISTER_BYTES].lanes;
        if (any) follow(warp, op, lanes);
    }

    __attribute__((noinline)) void follow(Warp& warp, const Op& op, u32 lanes) {
        if (op.guard) {
            use(warp, op, of(warp, op.guard), lanes);
            lanes &= packed(warp.at(op.guard));
        }
        Taint a = of(warp, op.from[0]), b = of(warp, op.from[1]), c = of(warp, op.from[2]), d = of(warp, op.from[3]);
        if (op.flow == SELECTS) {
            u32 first = packed(warp.at(op.from[2]));
            a.lanes &= both(first), b.lanes &= both(~first);
        } else if (op.flow == ZERO_DECIDES || op.flow == ONES_DECIDE) {
            u32 decisive = op.flow == ZERO_DECIDES ? 0 : ~0u;
            u64 decided = both(deciding(warp, op.from[0], decisive) | deciding(warp, op.from[1], decisive));
            a.lanes &= ~decided, b.lanes &= ~decided;
        } else if (op.flow == SHUFFLES) {
            a = {};
        } else if (op.flow == POOLS) {
            a.lanes = pooled(a.lanes & both(lanes), warp.at(op.from[1]), lanes);
        }
        Taint result = merged(merged(a, b, lanes), merged(c, d, lanes), lanes);
        if (op.flow == USES || op.flow == SHUFFLES) use(warp, op, result, lanes), result = {};
        set(warp, op.to, lanes, result);
    }

    void shuffled(Warp& warp, const Op& op, const u32* source, u32 absent) override {
        Taint value = of(warp, op.from[0]), result = {0, value.origin};
        FOR_LANES(lane, warp.lanes & ~absent) result.lanes |= (value.lanes >> source[lane] & both(1)) << lane;
        if (absent) {
            Finding found = warp.finding(ABSENT_LANE, op.site, first_of(absent));
            found.other_thread = source[first_of(absent)];
            result = {result.lanes | absent, origin_of(found)};
        }
        set(warp, op.to, warp.lanes, result);
        if (op.items) set(warp, warp.listed(op)[0], warp.lanes, {});
    }

    void accessed(const Access& access) override {
        if (access.kind == LANDED) return;
        Warp& warp = *access.warp;
        u8* states = access.space == SHARED  ? shared[warp.block->id]
                     : access.space == LOCAL ? warps[warp.id].local
                                             : launch.regions[access.slot].unwritten;
        // Copies and atomics list no registers.
        bool listed = access.op->kind != ASYNC && access.kind != UPDATE;
        if (access.reads()) {
            if (listed && warp.traced)
                for (u32 item = 0; item < access.op->items; item++)
                    set(warp, warp.listed(*access.op)[item], access.lanes, {});
            if (states && any_undefined(access, states)) load(access, states, listed);
        }
        if (access.writes()) {
            if (states) define(access, states);
            if (listed && warp.traced) store(access, states);
        }
    }

  private:
    static constexpr u64 both(u32 lanes) { return lanes * 0x100000001ull; }
    Taint& of(const Warp& warp, u32 offset) const { return warps[warp.id].registers[offset / REGISTER_BYTES]; }

    static Taint merged(Taint a, Taint b, u32 lanes) {
        return {a.lanes | b.lanes, a.lanes & lanes ? a.origin : b.origin};
    }

    // A lane is tainted if any of its members is.
    static u64 pooled(u64 tainted, const u32* members, u32 lanes) {
        u64 result = 0;
        FOR_LANES(lane, lanes)
            result |= (u64(bool(tainted & members[lane])) | u64(bool(tainted >> 32 & members[lane])) << 32) << lane;
        return result;
    }

    // The lanes in which a register is defined and has this value.
    u32 deciding(const Warp& warp, u32 offset, u32 value) const {
        u32 equal[32];
        for (u32 lane = 0; lane < 32; lane++) equal[lane] = -u32(warp.at(offset)[lane] == value);
        u64 tainted = of(warp, offset).lanes;
        return packed(equal) & ~(tainted | tainted >> 32);
    }

    void set(Warp& warp, u32 offset, u32 lanes, Taint taint) {
        Taint& held = of(warp, offset);
        held.lanes = held.lanes & ~both(lanes) | taint.lanes & both(lanes);
        if (taint.lanes & lanes) held.origin = taint.origin, warp.traced = true;
    }

    // Past the number of origins that a byte can name, the last stands for the rest.
    u8 origin_of(const Finding& found) {
        u32 position = log.add(found);
        for (u32 origin = 1; origin < origins.size; origin++)
            if (origins[origin] == position) return origin;
        if (origins.size < NEVER_WRITTEN) origins.push(position);
        return origins.size - 1;
    }

    void use(const Warp& warp, const Op& op, Taint taint, u32 lanes) {
        if (u32 stale = taint.lanes >> 32 & lanes) log.add(warp.finding(STALE, op.site, first_of(stale)));
        if (!(taint.lanes & lanes)) return;
        Finding& found = log.findings[origins[taint.origin]];
        if (!found.used) found.used = 1 + op.site;
    }

    static bool any_undefined(const Access& access, const u8* states) {
        u64 found = 0;
        if (access.size == 4)
            FOR_LANES(lane, access.lanes) found |= *(const u32*)(states + access.offset[lane]);
        else if (access.size < 4)
            FOR_LANES(lane, access.lanes)
                found |= states[access.offset[lane]] | states[access.offset[lane] + access.size - 1];
        else
            for (u32 at = 0; at < access.size; at += 8)
                FOR_LANES(lane, access.lanes) found |= *(const u64*)(states + access.offset[lane] + at);
        return found;
    }

    static void define(const Access& access, u8* states) {
        if (access.size == 4)
            FOR_LANES(lane, access.lanes) *(u32*)(states + access.offset[lane]) = DEFINED;
        else if (access.size < 4)
            FOR_LANES(lane, access.lanes)
                states[access.offset[lane]] = states[access.offset[lane] + access.size - 1] = DEFINED;
        else
            for (u32 at = 0; at < access.size; at += 8)
                FOR_LANES(lane, access.lanes) *(u64*)(states + access.offset[lane] + at) = DEFINED;
    }

    __attribute__((noinline)) void load(const Access& access, const u8* states, bool listed) {
        Warp& warp = *access.warp;
        const Op& op = *access.op;
        u32 items = listed ? op.items : 1, size = access.size / items;
        u32 what = access.space == SHARED ? UNWRITTEN : launch.regions[access.slot].must_be_set ? UNSET : STALE;
        for (u32 item = 0; item < items; item++) {
            Taint taint = {};
            FOR_LANES(lane, access.lanes) {
                u8 state = DEFINED;
                for (u32 byte = 0; byte < size; byte++)
                    state = max(state, states[access.offset[lane] + item * size + byte]);
                if (state == DEFINED) continue;
                Finding found = finding_at(what, access, lane);
                found.offset += item * size;
                if (state == NEVER_WRITTEN && what == STALE) {
                    if (access.space == LOCAL) found.offset -= lane * local_stride(launch);
                    log.add(found);
                    continue;
                }
                taint = {taint.lanes | 1u << lane, state == NEVER_WRITTEN ? origin_of(found) : state};
            }
            if (listed)
                set(warp, warp.listed(op)[item], access.lanes, taint);
            else
                use(warp, op, taint, access.lanes);
        }
    }

    void store(const Access& access, u8* states) {
        const Op& op = *access.op;
        u32 size = access.size / op.items;
        for (u32 item = 0; item < op.items; item++) {
            Taint taint = of(*access.warp, access.warp->listed(op)[item]);
            if (access.space != GLOBAL) {
                FOR_LANES(lane, access.lanes & taint.lanes)
                    fill(states + access.offset[lane] + item * size, taint.origin, size);
                taint.lanes &= u64(ALL_LANES) << 32;
            }
            use(*access.warp, op, taint, access.lanes);
        }
    }
};
