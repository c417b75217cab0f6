// Finds accesses to one place that nothing orders, whichever of them happened to run first here.
#pragma once
#include "claims.h"
#include "shadow.h"

class Races : public Observer {
    Launch* launch = nullptr;
    Log* log = nullptr;
    Order order;
    Crowds crowds;
    Claims claims;
    List<Shadow> buffers, shared;  // By slot, and by resident block.

    // The access in hand, and the lane and cell that are being looked at.
    const Access* access;
    Shadow* shadow;
    Stamp now;
    u32 lane;
    u64 cell;
    // For quick tests: since when its block has been running, and the block's and the warp's floors.
    u32 turn, floor, warp_floor;
    u32 met;  // The last site that its atomics were found to meet.

  public:
    ~Races() { forget(); }

    // Shadows outlive a launch, so that the next need not clear or allocate them.
    void begin(Launch& next, Log& next_log) {
        launch = &next, log = &next_log;
        if (order.clock > 1u << 30) forget();
        order.begin_launch();
        crowds.clear();
        claims.clear();
        for (u32 slot = FIRST_BUFFER; slot < next.region_count; slot++)
            buffers.grown_to(slot).restart(next.regions[slot].size, order.clock);
    }

    void block_started(Block& block) override {
        order.block_started(block);
        shared.grown_to(block.id).restart(launch->shared_bytes, order.clock);
    }

    void block_resumed(Block& block) override { order.block_resumed(block); }
    void warp_started(Warp& warp) override { order.warp_started(warp); }
    void fenced(Warp& warp, bool block_scope) override { order.fenced(warp, block_scope); }
    void warp_met(Warp& warp, u32 members) override { order.warp_met(warp, members); }
    void shuffled(Warp& warp, const Op&, const u32* source, u32) override { order.shuffled(warp, source); }
    void block_met(Block& block) override { order.block_met(block); }
    void arrived(Warp& warp, u32 barrier) override { order.arrived(warp, barrier); }
    void passed(Warp& warp, u32 barrier) override { order.passed(warp, barrier); }
    void barrier_reset(Block& block, u32 barrier) override { order.of(block).gathered[barrier] = 0; }

    void accessed(const Access& next) override {
        if (next.space != SHARED && !(next.space == GLOBAL && launch->regions[next.slot].may_race)) return;
        const Warp& warp = *next.warp;
        access = &next;
        shadow = next.space == SHARED ? &shared[warp.block->id] : &buffers[next.slot];
        now = {.site = next.op->site, .in_flight = next.kind == ASYNC, .time = order.clock};
        turn = order.of(*warp.block).turn, floor = order.of(*warp.block).floor, warp_floor = order.of(warp).floor;
        if (order.clock > ~0u - 1024 || !shadow->prepare(next.size)) return give_up();
        if (next.kind == LANDED) {
            for_cells(next.lanes, [&] { land(); });
        } else if (next.kind == READ) {
            if (!shadow->use(READS)) return give_up();
            for_cells(next.lanes, [&] { read(); });
        } else if (next.kind == POLL || next.kind == SIGNAL || next.kind == UPDATE) {
            atomically(next.lanes);
        } else {
            if (next.kind == VOLATILE_WRITE && claims.waiters.items.size) for_cells(next.lanes, [&] { claim(); });
            for_cells(next.lanes, [&] { write(); });
            if (next.kind == VOLATILE_WRITE && launch->ordering == ANY)
                FOR_LANES(each, next.lanes) order.synchronise(next, each);
        }
    }

  private:
    void forget() {
        for (Shadow& each : buffers) each.release();
        for (Shadow& each : shared) each.release();
        order.clock = 0;
    }

    void give_up() {
        log->add(finding_at(UNTRACKED, *access, first_of(access->lanes)));
        u64 size = shadow->size;
        shadow->release();
        shadow->restart(size, order.clock);
        if (access->space == GLOBAL) launch->regions[access->slot].may_race = false;
    }

    template <class Visit> __attribute__((always_inline)) void for_cells(u32 lanes, Visit visit) {
        u32 shift = shadow->shift, cells = access->size >> shift;
        FOR_LANES(next, lanes) {
            lane = next;
            now.thread = access->warp->first + next;
            u64 first = access->offset[next] >> shift;
            for (u64 at = first; at < first + cells; at++) cell = at, visit();
        }
    }

    __attribute__((always_inline)) bool ordered(Stamp stamp) {
        if (stamp.time < shadow->since) return true;
        if (stamp.in_flight) return false;
        if (stamp.time >= turn && (stamp.time < floor || stamp.thread == now.thread)) return true;
        if (stamp.time >= turn && stamp.thread / 32 == now.thread / 32 && stamp.time < warp_floor) return true;
        return (launch->ordering != WHOLE || stamp.time < turn && turn != order.of(*access->warp->block).start) &&
               order.before(stamp, *access->warp, lane);
    }

    u64 key(u32 set) const {
        u64 region = access->space == SHARED ? launch->region_count + access->warp->block->id : access->slot;
        return (region * SETS + set) << SLOT_BITS | cell << shadow->shift;
    }

    template <class Test> Stamp find(u32 set, Test test) {
        if (!shadow->has(set)) return {};
        const Pair& pair = shadow->sets[set][cell];
        for (Stamp stamp : pair.stamps)
            if (test(stamp)) return stamp;
        return pair.stamps[1].marked ? crowds.find(key(set), test) : Stamp{};
    }

    Stamp unordered(u32 set) {
        return find(set, [&](Stamp stamp) { return !ordered(stamp); });
    }

    __attribute__((noinline)) void report(u32 what, Stamp other) {
        if (what == RACE && other.in_flight) what = IN_FLIGHT;
        Finding found = finding_at(what, *access, lane);
        found.offset = cell << shadow->shift;
        found.other_site = other.site;
        found.other_thread = other.thread;
        Finding& kept = log->findings[log->add(found)];
        if (kept.times == 1) kept.other_block = order.block_at(other.time);
    }

    __attribute__((always_inline)) void must_follow(u32 set) {
        if (!shadow->has(set)) return;
        if (Stamp other = unordered(set)) report(RACE, other);
    }

    // Where several threads stored the same value, it is enough to follow any one of them.
    __attribute__((always_inline)) void must_follow_write() {
        Stamp last = shadow->writes[cell];
        if (!ordered(last) && !follows_a_repeat()) report(RACE, last);
    }

    __attribute__((noinline)) bool follows_a_repeat() {
        return bool(find(REPEATS, [&](Stamp stamp) { return stamp.time >= shadow->since && ordered(stamp); }));
    }

    __attribute__((always_inline)) void read() {
        must_follow_write();
        must_follow(UPDATES);
        remember(READS);
    }

    bool is(u32 flag, Stamp stamp) const { return launch->algebras[stamp.site] & flag; }

    // A volatile store is a flag to whoever spins on it, and only their order matters.
    __attribute__((noinline)) void must_follow_waiting() {
        for (u32 set = WAITS; set <= UPDATES; set++) {
            auto races = [&](Stamp stamp) { return !ordered(stamp) && !(is(VOLATILE, now) && is(SPINS, stamp)); };
            if (Stamp other = find(set, races))
                report(RACE, other);
            else if (Stamp waiter = unordered(set))
                report(STEERING_ORDER, waiter);
        }
    }

    // Whether this thread has spun on a flag that it now sets in its turn.
    bool takes_its_turn(Stamp rival) {
        if (!is(VOLATILE, now) || !is(VOLATILE, rival)) return false;
        return find(WAITS, [&](Stamp stamp) { return stamp.time >= rival.time && ordered(stamp); }) ||
               has_seen(rival, now.thread) || has_seen(rival, Claims::ANY_THREAD);
    }

    u64 flag() const { return key(WAITS) >> SLOT_BITS << SLOT_BITS | access->offset[lane]; }
    u64 waiter_key(u32 thread) const { return Claims::of_thread(flag(), *access->warp->block, thread); }
    bool at_first_cell() const { return cell == access->offset[lane] >> shadow->shift; }

    u64 value_there() const {
        u64 value = 0;
        const u8* held = access->bytes + access->offset[lane];
        for (u32 n = 0; n < access->size; n++) value = (value << 8 | value >> 56) ^ held[n];
        return value;
    }

    // Whether this access follows a thread's latest wait, and that read from `store`.
    bool has_seen(Stamp store, u32 thread) {
        Waiter waiter = claims.waiters.get(waiter_key(thread));
        return waiter.wait && equal((u8*)&waiter.source, (u8*)&store, sizeof store) && ordered(waiter.wait);
    }

    // Comes before the wait acquires anything, since what it acquires depends on when it happened to run.
    void wait() {
        if (!at_first_cell()) return;
        Waiter& own = claims.waiters[waiter_key(now.thread)];
        u64 value = value_there();
        Stamp earlier = claims.latest.get(Claims::of_value(flag(), value));
        if (value != own.value) own.rival = {};
        if (earlier.time > own.last_wrote && !ordered(earlier)) own.rival = earlier;
        own.wait = now, own.source = shadow->writes[cell], own.value = value, own.may_claim = true;
        own.draws = claims.draws.grown_to(access->warp->id);
        Waiter copy = own;
        if (access->kind == UPDATE) claims.waiters[waiter_key(Claims::ANY_THREAD)] = copy;
    }

    // Waiting for a value and then storing over it is not atomic. So two threads that do so with the same value race,
    // unless something other than the flag keeps the second from seeing it as early as the first did.
    __attribute__((noinline)) void claim() {
        if (!at_first_cell() || !claims.waiters.places.get(waiter_key(now.thread))) return;
        Waiter& own = claims.waiters[waiter_key(now.thread)];
        bool is_blind = is(VOLATILE, now) || (access->kind == SIGNAL && !stores_what_is_there());
        bool has_drawn = own.draws != claims.draws.grown_to(access->warp->id);
        if (is_blind && own.may_claim && !has_drawn && own.value == value_there()) {
            if (own.rival) report(RACE, own.rival);
            claims.latest[Claims::of_value(flag(), own.value)] = now;
        }
        own.may_claim = false, own.rival = {}, own.last_wrote = now.time;
    }

    // A write is `marked` if the place had just been read or written, since a repeat of it could overtake that.
    __attribute__((always_inline)) void write() {
        Stamp& last = shadow->writes[cell];
        Stamp rival = !ordered(last) ? last : shadow->has(REPEATS) ? unordered(REPEATS) : Stamp{};
        if (rival && !takes_its_turn(rival) && repeats(rival, last.marked)) return;
        must_follow(READS), must_follow(POLLS);
        if (shadow->has(WAITS) || shadow->has(UPDATES)) must_follow_waiting();
        u32 recent = access->space == SHARED ? max(floor, shadow->since) : shadow->since;
        if (last.time >= recent && !stores_what_is_there() && shadow->use(FORMERS))
            shadow->sets[FORMERS][cell].stamps[0] = last;
        last = now;
        FOR_LANES(set, shadow->used) {
            Pair& pair = shadow->sets[set][cell];
            if (set <= FORMERS) last.marked |= max<u32>(pair.stamps[0].time, pair.stamps[1].time) >= recent;
            if (pair.stamps[1].marked) crowds.drop(key(set), [](Stamp) { return true; }), pair.stamps[1].marked = false;
            if (set == REPEATS && pair.stamps[0]) pair = {};
        }
    }

    // Memory does not yet hold what earlier lanes of this instruction store.
    bool stores_what_is_there() const {
        u64 within = (cell << shadow->shift) - access->offset[lane];
        const u8* held = access->bytes + access->offset[lane];
        Stamp last = shadow->writes[cell];
        if (last.site == now.site && last.thread != now.thread)
            FOR_LANES(earlier, access->lanes & ((1u << lane) - 1))
                if (access->offset[earlier] == access->offset[lane]) held = access->values + earlier * access->size;
        return equal(held + within, access->values + lane * access->size + within, 1 << shadow->shift);
    }

    // Deals with a write that is not ordered after another. True if it stores the same value.
    __attribute__((noinline)) bool repeats(Stamp rival, bool is_marked) {
        bool same = stores_what_is_there();
        report(same && rival.in_flight == now.in_flight ? SAME_VALUE : RACE, rival);
        if (!same || !shadow->use(REPEATS)) return false;
        if (is_marked) must_follow(READS), must_follow(POLLS), must_follow(FORMERS);
        must_follow_waiting();
        remember(REPEATS);
        return true;
    }

    // A copy counts as written when its thread has waited for it.
    void land() {
        Stamp& last = shadow->writes[cell];
        if (last.in_flight && last.thread == now.thread) {
            last = now;
            if (shadow->has(REPEATS)) shadow->sets[REPEATS][cell] = {};
        } else if (shadow->use(REPEATS)) {
            remember(REPEATS);
        }
    }

    void atomically(u32 lanes) {
        u32 own = access->kind != POLL ? UPDATES : is(SPINS, now) ? WAITS : POLLS;
        met = ~0u;
        if (!shadow->use(own)) return give_up();
        if (own == UPDATES && access->op->returns) claims.draws.grown_to(access->warp->id)++;
        for (u32 next : InOrder(*launch, lanes)) {
            if (is(SPINS, now))
                for_cells(1u << next, [&] { wait(); });
            else if (own == UPDATES && claims.waiters.items.size)
                for_cells(1u << next, [&] { claim(); });
            if (launch->ordering == ANY) order.synchronise(*access, next);
            for_cells(1u << next, [&] {
                Stamp last = shadow->writes[cell];
                if (!is(SPINS, now) || !is(VOLATILE, last))
                    must_follow_write();
                else if (!ordered(last))
                    report(STEERING_ORDER, last);
                meets(UPDATES);
                if (own == UPDATES) must_follow(READS), meets(POLLS), meets(WAITS);
                if (own == UPDATES && access->op->returns) forget_updates();
                remember(own);
            });
        }
    }

    // An atomic whose result is used has seen all those before it, so whatever follows it follows them.
    void forget_updates() {
        Pair& pair = shadow->sets[UPDATES][cell];
        if (pair.stamps[1].marked) crowds.drop(key(UPDATES), [](Stamp) { return true; });
        pair = {};
    }

    // Atomics do not race with each other, unless one is atomic only within its block. Their order may still matter.
    // That holds for those that a fence has ordered too, since they could have run the other way round.
    void meets(u32 set) {
        if (!shadow->has(set)) return;
        u32 own = launch->algebras[now.site];
        for (Stamp other : shadow->sets[set][cell].stamps) {
            if (other.time < shadow->since || (other.time >= turn && other.thread == now.thread) ||
                order.settled(other, *access->warp))
                continue;
            u32 others = launch->algebras[other.site];
            if (other.site == met && !((own | others) & BLOCK_SCOPE)) continue;
            met = other.site;
            if ((own | others) & BLOCK_SCOPE && !order.is_in(*access->warp->block, other.time) && !ordered(other))
                report(RACE, other);
            else if ((own | others) & STEERS)
                report(STEERING_ORDER, other);
            else if (own != others || own & ROUNDS)
                report(ORDER, other);
        }
    }

    // Put the access into a set, in place of any that it follows. Two that it does not follow stand for it as well,
    // if only whole warps and blocks synchronise and they are not all in one warp.
    __attribute__((always_inline)) void remember(u32 set) {
        Stamp* stamps = shadow->sets[set][cell].stamps;
        if (ordered(stamps[0]))
            stamps[0] = now;
        else if (ordered(stamps[1]))
            replace_second(stamps);
        else if (launch->ordering != WHOLE || set == REPEATS)
            crowd(set, stamps);
        else if (in_one_warp(stamps) && stamps[0].thread / 32 != now.thread / 32)
            replace_second(stamps);
    }

    bool in_one_warp(const Stamp* stamps) const {
        return stamps[0].thread / 32 == stamps[1].thread / 32 && min<u32>(stamps[0].time, stamps[1].time) >= turn;
    }

    void replace_second(Stamp* stamps) const {
        bool more = stamps[1].marked;
        stamps[1] = now;
        stamps[1].marked = more;
    }

    __attribute__((noinline)) void crowd(u32 set, Stamp* stamps) {
        if (launch->ordering == PARTS_OF_WARPS && set != REPEATS) {
            if (!in_one_warp(stamps)) return;
            if (stamps[0].thread / 32 != now.thread / 32) return replace_second(stamps);
        }
        u32 oldest = launch->ordering == ANY ? shadow->since : turn;
        crowds.drop(key(set), [&](Stamp stamp) { return stamp.time < oldest || order.settled(stamp, *access->warp); });
        stamps[1].marked = true;
        if (!crowds.add(key(set), now)) log->add(finding_at(UNTRACKED, *access, lane));
    }
};
