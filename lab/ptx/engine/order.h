// Which earlier accesses are ordered before a thread's next one.
//
// A clock ticks whenever threads synchronise, and every access is stamped with it. Barriers and __syncwarp raise a
// floor, below which all accesses of the block or the warp are ordered. Fences with atomics, and barriers of part of
// a block, pass on what one thread knows as nodes of a graph, which is searched only when the floors do not suffice.
#pragma once
#include "state.h"

struct Stamp {
    u64 site : 20, thread : 10, in_flight : 1, marked : 1, time : 32;
    explicit operator bool() const { return time; }
};

// What some `lanes` of a warp knew at one moment: all of their own before `time`, all of its warp and its block before
// their floors, each lane of its warp before a time in `row`, and what it had acquired.
struct Knowledge {
    u32 time, warp_floor, block_floor, row, serial, warp, lanes;
    u32 parents[2];
};

// Fences come in two scopes: 0 for any, and 1 for those that other blocks can see. `fenced` is what the threads had
// fenced before they met, which an atomic by any of them then passes on.
struct BlockOrder {
    u32 start, turn, floor, acquired, fenced[2];
    u32 gathered[16];
};

// `known` is as of the lane's last fence in each scope.
struct LaneOrder {
    u32 acquired, last_acquired[2], fenced[2];
    u64 last_released;
    Knowledge known[2];
};

struct Row {
    u32 times[32];
};

struct WarpOrder {
    u32 floor, untold_warp, untold_block;  // The lanes whose last fence has not been pooled with the others'.
    bool has_rows, has_lanes;
    Row rows[32];
    LaneOrder lanes[32];
};

class Order {
    struct Node {
        Knowledge known;
        u32 previous, made, walk, next_of_block;
    };
    // From `time` on, one block was running.
    struct Turn {
        u32 time, serial;
        u64 number;
    };
    struct Reached {
        u32 walk, first;
    };

    List<Node> nodes;
    List<Row> rows;
    List<Turn> turns;
    List<BlockOrder> blocks;
    List<WarpOrder> warps;
    Table released;         // For each address, the latest node of its chain.
    List<Reached> reached;  // For each block, its nodes that the last walk reached.
    List<u32> stack;
    u32 walk = 0, walked_from[2] = {}, walked_to = 0;

  public:
    u32 clock = 0, launch_start = 0;

    void begin_launch() {
        launch_start = ++clock;
        nodes.size = rows.size = turns.size = 0;
        nodes.grown_to(0);
        rows.grown_to(0);
        released.clear();
        walked_from[0] = walked_from[1] = 0;
    }

    BlockOrder& of(const Block& block) const { return blocks[block.id]; }
    WarpOrder& of(const Warp& warp) const { return warps[warp.id]; }
    u64 block_at(u32 time) const { return turn_at(time).number; }
    bool is_in(const Block& block, u32 time) const {
        return time >= of(block).turn || (time >= of(block).start && turn_at(time).serial == block.serial);
    }

    void block_started(Block& block) {
        blocks.grown_to(block.id) = {.start = clock + 1};
        block_resumed(block);
    }

    void block_resumed(Block& block) {
        of(block).turn = ++clock;
        turns.push({clock, block.serial, block.number});
    }

    void warp_started(Warp& warp) {
        WarpOrder& own = warps.grown_to(warp.id);
        if (own.has_rows) fill(own.rows, 0, sizeof own.rows);
        if (own.has_lanes) fill(own.lanes, 0, sizeof own.lanes);
        own.floor = own.untold_warp = own.untold_block = own.has_rows = own.has_lanes = 0;
    }

    // Whether the floors show that an access of this launch came before all that the warp does next.
    bool settled(Stamp stamp, const Warp& warp) const {
        bool below =
            stamp.time < of(*warp.block).floor || (stamp.thread / 32 == warp.first / 32 && stamp.time < of(warp).floor);
        return below && is_in(*warp.block, stamp.time);
    }

    // Whether an access of this launch is ordered before what a lane does next.
    bool before(Stamp stamp, const Warp& warp, u32 lane) {
        const WarpOrder& own = of(warp);
        const BlockOrder& block = of(*warp.block);
        if (is_in(*warp.block, stamp.time)) {
            if (stamp.time < block.floor || stamp.thread == warp.first + lane) return true;
            if (stamp.thread / 32 == warp.first / 32 &&
                stamp.time < max(own.floor, own.rows[lane].times[stamp.thread % 32]))
                return true;
        }
        return (own.lanes[lane].acquired || block.acquired) &&
               was_passed_on(stamp, own.lanes[lane].acquired, block.acquired);
    }

    void block_met(Block& block) {
        BlockOrder& own = of(block);
        own.floor = ++clock;
        for (u32 n = 0; n < block.wave_count; n++)
            for (Warp* warp : block.waves[n].warps) {
                if (!warp || !of(*warp).has_lanes) continue;
                own.acquired = join(own.acquired, acquired_by(*warp, ALL_LANES));
                for (u32 far = 0; far < 2; far++)
                    own.fenced[far] = pooled_fences(*warp, of(*warp).untold_block, far, own.fenced[far]);
                for (LaneOrder& lane : of(*warp).lanes) lane.acquired = 0, lane.last_released = 0;
                of(*warp).untold_warp = of(*warp).untold_block = 0;
            }
    }

    void warp_met(Warp& warp, u32 members) {
        WarpOrder& own = of(warp);
        clock++;
        if (own.has_lanes) {
            u32 pooled = acquired_by(warp, members);
            FOR_LANES(lane, members) own.lanes[lane].acquired = pooled;
            for (u32 far = 0; far < 2 && own.untold_warp & members; far++) {
                u32 fenced =
                    pooled_fences(warp, own.untold_warp & members, far, own.lanes[first_of(members)].fenced[far]);
                FOR_LANES(lane, members) own.lanes[lane].fenced[far] = fenced, own.lanes[lane].last_released = 0;
            }
            own.untold_warp &= warp.launched & ~members ? ALL_LANES : 0;
        }
        if (!(warp.launched & ~members)) {
            own.floor = clock;
            return;
        }
        Row pooled = {};
        FOR_LANES(lane, members)
            for (u32 other = 0; other < 32; other++)
                pooled.times[other] = max(pooled.times[other], own.rows[lane].times[other]);
        FOR_LANES(lane, members) pooled.times[lane] = clock;
        FOR_LANES(lane, members) own.rows[lane] = pooled;
        own.has_rows = true;
    }

    // A shuffle orders nothing between its lanes. But one lane may run an atomic for its warp and hand round the
    // result, as cooperative groups do, and what it acquired goes with that.
    void shuffled(Warp& warp, const u32* source) {
        WarpOrder& own = of(warp);
        if (!own.has_lanes) return;
        u32 before[32];
        for (u32 lane = 0; lane < 32; lane++) before[lane] = own.lanes[lane].acquired;
        FOR_LANES(lane, warp.lanes) own.lanes[lane].acquired = join(before[lane], before[source[lane]]);
    }

    void arrived(Warp& warp, u32 barrier) {
        Knowledge known = knowledge(warp, 0, ++clock);
        known.warp_floor = clock;
        known.parents[0] = acquired_by(warp, ALL_LANES);
        u32& gathered = of(*warp.block).gathered[barrier];
        gathered = node(known, gathered);
    }

    void passed(Warp& warp, u32 barrier) {
        of(warp).has_lanes = true;
        of(warp).floor = clock;
        for (LaneOrder& lane : of(warp).lanes) lane.acquired = of(*warp.block).gathered[barrier];
    }

    void fenced(Warp& warp, bool block_scope) {
        WarpOrder& own = of(warp);
        own.has_lanes = true;
        own.untold_warp |= warp.lanes;
        own.untold_block |= warp.lanes;
        clock++;
        FOR_LANES(lane, warp.lanes) {
            LaneOrder& state = own.lanes[lane];
            state.known[0] = knowledge(warp, lane, clock);
            if (!block_scope) state.known[1] = state.known[0];
            state.last_released = 0;
        }
    }

    // An atomic access: one that returns a value takes what was released at the place, and one that writes adds what
    // the lane knew at its last fence. A store starts the place's chain anew.
    void synchronise(const Access& access, u32 lane) {
        WarpOrder& own = of(*access.warp);
        LaneOrder& state = own.lanes[lane];
        const BlockOrder& block = of(*access.warp->block);
        if (!released.size && !own.has_lanes && !block.fenced[0]) return;
        u64 place = u64(access.slot) << SLOT_BITS | access.offset[lane];
        u64 keys[2] = {(place * 0xD6E8FEB86659FD93 + access.warp->block->serial) | 1ull << 63, place};
        for (u32 far = 0; far <= (access.space == GLOBAL && !access.op->block_scope); far++) {
            u32 chain = released.get(keys[far]);
            if (chain && chain != state.last_acquired[far] && (access.kind == POLL || access.op->returns)) {
                state.acquired = join(state.acquired, state.last_acquired[far] = chain);
                own.has_lanes = true;
            }
            if (!access.writes() || (access.kind == UPDATE && state.last_released == place)) continue;
            u32 head = join(join(state.fenced[far], block.fenced[far]), access.kind == UPDATE ? chain : 0);
            if (state.known[far].time) head = node(state.known[far], head);
            if (head != chain) released[keys[far]] = head;
        }
        if (access.writes()) state.last_released = place, own.has_lanes = true;
    }

  private:
    const Turn& turn_at(u32 time) const {
        u64 low = 0, high = turns.size;
        while (high - low > 1) (turns[(low + high) / 2].time <= time ? low : high) = (low + high) / 2;
        return turns[low];
    }

    Knowledge knowledge(const Warp& warp, u32 lane, u32 time) {
        const WarpOrder& own = of(warp);
        const BlockOrder& block = of(*warp.block);
        if (own.has_rows) rows.push(own.rows[lane]);
        u32 row = own.has_rows ? rows.size - 1 : 0;
        return {time,
                own.floor,
                block.floor,
                row,
                warp.block->serial,
                warp.first / 32,
                1u << lane,
                {own.lanes[lane].acquired, block.acquired}};
    }

    u32 node(const Knowledge& known, u32 previous) {
        nodes.push({known, previous, clock});
        return nodes.size - 1;
    }

    u32 join(u32 a, u32 b) { return !a || a == b ? b : !b ? a : node({.parents = {a, b}}, 0); }

    // Adds to a chain what some lanes knew at their last fences, in a node for each fence.
    u32 pooled_fences(const Warp& warp, u32 lanes, u32 far, u32 chain) {
        const LaneOrder* states = of(warp).lanes;
        while (lanes) {
            Knowledge known = states[first_of(lanes)].known[far];
            FOR_LANES(lane, lanes) {
                const Knowledge& other = states[lane].known[far];
                if (other.time != known.time) continue;
                known.lanes |= 1u << lane;
                known.parents[0] = join(known.parents[0], other.parents[0]);
            }
            lanes &= ~known.lanes;
            if (known.time) chain = node(known, chain);
        }
        return chain;
    }

    u32 acquired_by(const Warp& warp, u32 lanes) {
        u32 pooled = 0, previous = 0;
        FOR_LANES(lane, lanes) {
            u32 acquired = of(warp).lanes[lane].acquired;
            if (acquired != previous) pooled = join(pooled, previous = acquired);
        }
        return pooled;
    }

    __attribute__((noinline)) bool was_passed_on(Stamp stamp, u32 own, u32 common) {
        bool same_start = walked_from[0] == own && walked_from[1] == common;
        if (!same_start || stamp.time < walked_to) {
            walk_back(own, common, same_start ? stamp.time - min<u32>(stamp.time, clock - stamp.time) : stamp.time);
        }
        const Reached& block = reached.grown_to(turn_at(stamp.time).serial);
        for (u32 at = block.walk == walk ? block.first : 0; at; at = nodes[at].next_of_block) {
            const Knowledge& known = nodes[at].known;
            u32 covered = known.block_floor, lane = stamp.thread % 32;
            if (stamp.thread / 32 == known.warp)
                covered = known.lanes >> lane & 1 ? known.time
                                                  : max(covered, max(known.warp_floor, rows[known.row].times[lane]));
            if (stamp.time < covered) return true;
        }
        return false;
    }

    // Sort by block the nodes that two others lead to. One made before `limit` knows nothing later, and is left out.
    void walk_back(u32 own, u32 common, u32 limit) {
        walk++;
        walked_from[0] = own, walked_from[1] = common, walked_to = limit;
        stack.push(own);
        stack.push(common);
        while (stack.size) {
            u32 at = stack[--stack.size];
            Node& found = nodes[at];
            if (!at || found.walk == walk || found.made <= limit) continue;
            found.walk = walk;
            if (found.known.time) {
                Reached& block = reached.grown_to(found.known.serial);
                found.next_of_block = block.walk == walk ? block.first : 0;
                block = {walk, at};
            }
            stack.push(found.previous);
            for (u32 parent : found.known.parents) stack.push(parent);
        }
    }
};
