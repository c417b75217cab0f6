// Follows values that nobody defined, from where they are read to where they are used or thrown away.
//
// Such a value comes from shared memory that nobody wrote, constant data that nobody set, or a shuffle of a lane that
// is not taking part. It is used if it reaches global memory, an address, a branch or an atomic.
// Registers, local memory and buffers that nobody wrote are only STALE: the check runs again with other poison.
#pragma once
#include "memory.h"
#include "tensor.h"

class Values : public Observer {
    // A byte of shared or local memory holds DEFINED, NEVER_WRITTEN, or the origin of what was stored in it.
    static constexpr u8 DEFINED = 0, NEVER_WRITTEN = 255;
    // The lanes of a register: undefined ones in the low half of `lanes`, and stale ones in the high half.
    // Of the undefined ones, the lower or the upper half of the bits may be `sound` all the same.
    enum Sound : u8 { NEITHER, LOWER, UPPER };
    struct Taint {
        u64 lanes;
        u8 origin;
        Sound sound;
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
        if (op.flow == MULTIPLIES) return follow_product(warp, op);
        if (op.flow == REARRANGES) return follow_halves(warp, op);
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
        } else if (op.flow == MOVES) {
            return set(warp, op.to, lanes, a);
        } else if (op.flow == LOW_HALF || op.flow == HIGH_HALF) {
            if (a.sound == (op.flow == LOW_HALF ? LOWER : UPPER)) a.lanes &= u64(ALL_LANES) << 32;
        } else if (op.flow == JOINS) {
            Taint result = merged(a, b, lanes);
            result.sound = !(a.lanes & lanes) ? LOWER : !(b.lanes & lanes) ? UPPER : NEITHER;
            return set(warp, op.to, lanes, result);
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

    static Taint of_lane(Taint taint, u32 lane) { return {taint.lanes >> lane & both(1), taint.origin}; }
    static void include(Taint& all, Taint one, u32 lane) {
        all = merged({one.lanes << lane, one.origin}, all, ALL_LANES);
    }

    __attribute__((noinline)) void follow_halves(Warp& warp, const Op& op) {
        const u32 *listed = warp.listed(op), *table = launch.lists + op.value;
        for (u32 item = 0; item < op.items; item++, table += 64) {
            Taint result = {};
            for (u32 half = 0; half < 64; half++)
                include(result, of_lane(of(warp, listed[op.items + table[half] / 64]), table[half] % 64 / 2), half / 2);
            set(warp, listed[item], ALL_LANES, result);
        }
    }

    // An element of D depends on its row of A, its column of B, and itself in C.
    __attribute__((noinline)) void follow_product(Warp& warp, const Op& op) {
        const Product& product = Product::of(warp, op);
        Taint rows[32] = {}, columns[32] = {}, elements[256] = {};
        for (u32 matrix = 1; matrix < 4; matrix++)
            product.each_register(warp.listed(op), matrix, [&](u32 offset, const u32* positions) {
                for (u32 n = 0, count = product.elements_per_lane(matrix); of(warp, offset).lanes && n < 32 * count;
                     n++) {
                    Taint& reached = matrix == 1   ? rows[positions[n] / product.k]
                                     : matrix == 2 ? columns[positions[n] % product.n]
                                                   : elements[positions[n]];
                    include(reached, of_lane(of(warp, offset), n / count), 0);
                }
            });
        product.each_register(warp.listed(op), 0, [&](u32 offset, const u32* positions) {
            Taint result = {};
            for (u32 n = 0, count = product.elements_per_lane(0); n < 32 * count; n++) {
                Taint sources[] = {rows[positions[n] / product.n], columns[positions[n] % product.n],
                                   elements[positions[n]]};
                for (Taint source : sources) include(result, source, n / count);
            }
            set(warp, offset, ALL_LANES, result);
        });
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
        if (taint.lanes & lanes)
            held.sound = held.lanes & ~lanes & ALL_LANES && held.sound != taint.sound ? NEITHER : taint.sound;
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
            bool lower = size >= 4, upper = lower;
            FOR_LANES(lane, access.lanes) {
                u8 state = DEFINED;
                for (u32 byte = 0; byte < size; byte++) {
                    u8 own = states[access.offset[lane] + item * size + byte];
                    state = max(state, own);
                    (byte < size / 2 ? lower : upper) &= own == DEFINED;
                }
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
            taint.sound = lower ? LOWER : upper ? UPPER : NEITHER;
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
            if (size < 4 && taint.sound == LOWER) taint.lanes &= u64(ALL_LANES) << 32;
            u32 first = taint.sound == LOWER ? size / 2 : 0, last = taint.sound == UPPER && size >= 4 ? size / 2 : size;
            if (access.space != GLOBAL) {
                FOR_LANES(lane, access.lanes & taint.lanes)
                    fill(states + access.offset[lane] + item * size + first, taint.origin, last - first);
                taint.lanes &= u64(ALL_LANES) << 32;
            }
            use(*access.warp, op, taint, access.lanes);
        }
    }
};
