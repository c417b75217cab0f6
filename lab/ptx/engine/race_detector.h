// Finds data races: two accesses to one byte, at least one of them a write, that no synchronisation orders.
//
// This is a dynamic happens-before detector with shadow memory, of the same family as FastTrack (Flanagan and Freund).
// It finds a race whichever access happened to run first here. As in FastTrack, a cell remembers its last write as one
// epoch (a thread and a time), and remembers several reads only while they are concurrent. It departs from FastTrack
// in these ways:
//
// - Threads have no vector clocks. happens_before.h uses barrier times and a graph of releases instead.
// - Concurrent reads are kept as two epochs and not as a vector clock. Two are enough if only whole warps and whole
//   blocks synchronise. Other kernels use an overflow list as well. See `record`.
// - Writes of the same value are reported separately, because they are harmless.
// - Atomics do not race with each other. It reports where their order can change the result.
// - A volatile store to a flag that another thread spins on is synchronisation, and not a race.
// - It finds spin locks that are not taken atomically. See spin_locks.h.
// - An asynchronous copy is a write that stays unordered until its thread has waited for it, or until an mbarrier
//   passes it on.
// - A `wgmma` reads shared memory until it is waited for. See wgmma_reads.h.
//
// lab/ptx/hazards/races.py describes its findings.
#pragma once
#include "shadow_packing.h"
#include "spin_locks.h"
#include "wgmma_reads.h"

// The few times that tell, for most earlier accesses, that they happen before an access of the running warp.
struct BarrierTimes {
    u32 start_time;  // Of the region's shadow.
    u32 resume_time;
    u32 block_sync_time;
    u32 warp_sync_time;

    // Return whether an earlier access is empty, is by the same thread, or lies before a barrier that both passed.
    __attribute__((always_inline)) bool orders(Epoch earlier, Epoch current) const {
        if (earlier.time < start_time) return true;
        if (earlier.in_flight || earlier.time < resume_time) return false;
        if (earlier.time < block_sync_time || earlier.thread == current.thread) return true;
        return earlier.warp() == current.warp() && earlier.time < warp_sync_time;
    }

    // Return whether both accesses of a pair are by the same warp of the running block.
    bool is_from_one_warp(const Epoch* pair) const {
        return pair[0].warp() == pair[1].warp() && min<u32>(pair[0].time, pair[1].time) >= resume_time;
    }
};

class RaceDetector : public Observer {
    HappensBefore order;
    ShadowOverflow overflow;
    SpinLocks spin_locks;
    WgmmaReads wgmma_reads{order};
    List<Shadow> buffer_shadows;  // By slot. They outlive a launch, so that the next need not allocate them.
    List<Shadow> shared_shadows;  // By `Block::id`.
    ShadowPacker packer{buffer_shadows};

    // The access that is being checked.
    const Access* access;
    Shadow* shadow;  // The shadow of its region.
    Epoch current;   // Its epoch, for `lane`.
    u32 lane;        // The lane that is being checked.
    u64 cell;        // The cell that is being checked.
    BarrierTimes times;
    u32 last_compared_site;  // The last site that `check_atomic_order` compared it with.

  public:
    ~RaceDetector() { release_shadows(); }

    void on_launch_start() override {
        if (order.clock > 1u << 30) release_shadows();  // Start again long before the clock can overflow.
        order.on_launch_start();
        overflow.clear();
        spin_locks.clear();
        packer.on_launch_start();
        for (u32 slot = FIRST_BUFFER; slot < launch->region_count; slot++)
            buffer_shadows.at_or_grow(slot).restart(launch->regions[slot].size, order.clock);
    }

    void on_block_start(Block& block) override {
        order.on_block_start(block);
        wgmma_reads.on_block_start(block);
        shared_shadows.at_or_grow(block.id).restart(launch->shared_bytes, order.clock);
    }

    void on_block_resume(Block& block) override { order.on_block_resume(block); }
    void on_warp_start(Warp& warp) override { order.on_warp_start(warp); }
    void on_fence(Warp& warp, bool block_scope) override { order.on_fence(warp, block_scope); }
    void on_syncwarp(Warp& warp, u32 members) override { order.on_syncwarp(warp, members); }
    void on_shuffle(Warp& warp, const Op&, const u32* sources, u32) override { order.on_shuffle(warp, sources); }
    void on_syncthreads(Block& block) override { order.on_syncthreads(block); }
    void on_barrier_arrive(Warp& warp, u32 barrier) override { order.on_barrier_arrive(warp, barrier); }
    void on_barrier_pass(Warp& warp, u32 barrier) override { order.on_barrier_pass(warp, barrier); }
    void on_barrier_reset(Block& block, u32 barrier) override { order.on_barrier_reset(block, barrier); }
    void on_mbarrier_pass(Warp& warp, u32 lanes, u32 phase) override { order.on_mbarrier_pass(warp, lanes, phase); }
    void on_proxy_fence(Warp& warp) override { wgmma_reads.on_proxy_fence(warp); }
    void on_wgmma_wait(Warp& warp, u32 completed_groups) override { wgmma_reads.on_wait(warp, completed_groups); }

    void on_mbarrier_arrive(Warp& warp, u32 lanes, u32 phase, u32 flags) override {
        order.on_mbarrier_arrive(warp, lanes, phase, flags);
    }

    void on_wgmma(Warp& warp, const Op& op, const SharedOperands& operands) override {
        check_wgmma_operand(warp, op, operands.a);
        check_wgmma_operand(warp, op, operands.b);
    }

    void on_access(const Access& next) override {
        bool is_checked = next.space == SHARED || (next.space == GLOBAL && launch->regions[next.slot].may_race);
        if (!is_checked || !begin_access(next)) return;
        if (next.space == SHARED && next.writes() && wgmma_reads.is_used_by(*next.warp->block)) check_against_wgmma();

        if (next.kind == COPY_COMPLETE) {
            for_each_cell(next.lanes, [&] { complete_copy(); });
        } else if (next.kind == READ) {
            if (!shadow->start_using(READS)) return give_up_on_region();
            for_each_cell(record_ordered_reads(), [&] { check_read(); });
        } else if (next.kind == STRONG_READ || next.kind == STRONG_WRITE || next.kind == ATOMIC) {
            check_strong_access();
        } else {
            bool is_volatile = next.kind == VOLATILE_WRITE;
            if (is_volatile && !spin_locks.spinners.is_empty()) for_each_cell(next.lanes, [&] { check_claim(); });
            for_each_cell(next.lanes, [&] { check_write(); });
            if (is_volatile && launch->sync_level == SYNC_ARBITRARY)
                FOR_LANES(each, next.lanes) order.acquire_and_release(next, each);
        }
    }

  private:
    void release_shadows() {
        for (Shadow& each : buffer_shadows) each.release();
        for (Shadow& each : shared_shadows) each.release();
        order.clock = 0;
    }

    // Make an access the current one. Return false if its region cannot be checked.
    __attribute__((always_inline)) bool begin_access(const Access& next) {
        const Warp& warp = *next.warp;
        access = &next;
        shadow = next.space == SHARED ? &shared_shadows[warp.block->id] : &buffer_shadows[next.slot];
        // A region may have been added since the launch started.
        if (!shadow->size) shadow->restart(launch->regions[next.slot].size, shadow->start_time);
        if (ShadowPacker::handles(*shadow)) packer.prepare_for(next);
        current = {.site = next.op->site, .in_flight = next.kind == ASYNC_COPY, .time = order.clock};
        const BlockSync& block = order.of(*warp.block);
        times = {shadow->start_time, block.resume_time, block.sync_time, order.of(warp).sync_time};
        bool clock_is_exhausted = order.clock > ~0u - 1024;
        if (!clock_is_exhausted && shadow->fit_cells_to(next.size)) return true;
        give_up_on_region();
        return false;
    }

    // Start using a set that the check can go on without. If memory runs out, report that and return false.
    bool start_using(u32 set) {
        if (shadow->start_using(set)) return true;
        log->add(access->finding("incomplete_check", lowest_bit(access->lanes)));
        return false;
    }

    // Report that the check is incomplete, and free the region's shadow. A buffer is not checked again in this launch.
    void give_up_on_region() {
        log->add(access->finding("incomplete_check", lowest_bit(access->lanes)));
        u64 size = shadow->size;
        shadow->release();
        shadow->restart(size, order.clock);
        if (access->space == GLOBAL) launch->regions[access->slot].may_race = false;
    }

    // ---- Helpers for the current access, lane and cell ----

    // Call `visit()` for each cell that some lanes of the access touch, with `lane`, `current` and `cell` set.
    template <class Visit> __attribute__((always_inline)) void for_each_cell(u32 lanes, Visit visit) {
        u32 cell_bits = shadow->cell_bits;
        u32 cells_per_lane = access->size >> cell_bits;
        FOR_LANES(next_lane, lanes) {
            lane = next_lane;
            current.thread = access->warp->first_thread + next_lane;
            u64 first_cell = access->offset[next_lane] >> cell_bits;
            for (u64 next_cell = first_cell; next_cell < first_cell + cells_per_lane; next_cell++) {
                cell = next_cell;
                visit();
            }
        }
    }

    // Return whether an earlier access happens before the current one. An empty epoch does.
    __attribute__((always_inline)) bool is_ordered(Epoch earlier) {
        if (times.orders(earlier, current)) return true;
        if (only_barriers_order()) return false;
        if (earlier.in_flight) return order.has_acquired(earlier, *access->warp, lane);
        return order.is_ordered(earlier, *access->warp, lane);
    }

    // Return whether `times` is exact: the kernel has only simple barriers, and this block has not been suspended.
    __attribute__((always_inline)) bool only_barriers_order() const {
        bool was_suspended = times.resume_time != order.of(*access->warp->block).start_time;
        return launch->sync_level == SYNC_WHOLE_GROUPS && !was_suspended;
    }

    // Return whether the site of an access has one of the `SiteFlags`.
    bool site_has(Epoch epoch, u32 flag) const { return launch->site_flags[epoch.site] & flag; }

    // Return a key for a byte of the current region in one set. Each resident block's shared memory is its own region.
    u64 key_at(u32 set, u64 offset) const {
        u64 region = access->space == SHARED ? launch->region_count + access->warp->block->id : access->slot;
        return (region * SET_COUNT + set) << SLOT_BITS | offset;
    }
    u64 overflow_key(u32 set) const { return key_at(set, cell << shadow->cell_bits); }

    // Return an access in one of the cell's sets for which `test` is true, or an empty epoch.
    template <class Test> __attribute__((always_inline)) Epoch find(u32 set, Test test) {
        if (!shadow->uses(set)) return {};
        const EpochPair& pair = shadow->sets[set][cell];
        for (Epoch epoch : pair.epochs)
            if (test(epoch)) return epoch;
        return pair.overflows() ? overflow.find(overflow_key(set), test) : Epoch{};
    }

    Epoch find_unordered(u32 set) {
        return find(set, [&](Epoch epoch) { return !is_ordered(epoch); });
    }

    // Report a finding about the current access and an earlier one.
    __attribute__((noinline)) void report(const char* type, Epoch other) {
        Finding found = access->finding(type, lane);
        found.offset = cell << shadow->cell_bits;
        found.has_other = true;
        found.other_site = other.site;
        found.other_thread = other.thread;
        Finding& recorded = log->findings[log->add(found)];
        if (recorded.count == 1) recorded.other_block = order.block_running_at(other.time);
    }

    __attribute__((noinline)) void report_race(Epoch other) {
        report(other.in_flight ? "race_with_async_copy" : "race", other);
    }

    // Report a race unless all accesses in one of the cell's sets happen before the current one.
    __attribute__((always_inline)) void check_against(u32 set) {
        if (!shadow->uses(set)) return;
        if (Epoch other = find_unordered(set)) report_race(other);
    }

    // Report a race unless the cell's last write happens before the current access.
    // If several threads wrote the same value, it is enough that one of them does.
    __attribute__((always_inline)) void check_against_last_write() {
        Epoch last_write = shadow->last_writes[cell];
        if (!is_ordered(last_write) && !follows_same_value_write()) report_race(last_write);
    }

    __attribute__((noinline)) bool follows_same_value_write() {
        auto is_followed = [&](Epoch epoch) { return epoch.time >= shadow->start_time && is_ordered(epoch); };
        return bool(find(SAME_VALUE_WRITES, is_followed));
    }

    // ---- Plain reads and writes ----

    __attribute__((always_inline)) void check_read() {
        check_against_last_write();
        check_against(ATOMICS);
        record(READS);
    }

    // The fast path of `check_read`, for a kernel with only simple barriers. It keeps all its state in registers.
    // Record the lanes up to the first one that may race, and return the lanes from that one on.
    __attribute__((noinline)) u32 record_ordered_reads() const {
        u32 cell_bits = shadow->cell_bits;
        if (access->size != 1u << cell_bits || shadow->uses(ATOMICS) || !only_barriers_order()) return access->lanes;
        const BarrierTimes known = times;
        const Epoch* last_writes = shadow->last_writes;
        EpochPair* reads = shadow->sets[READS];
        const u64* offsets = access->offset;
        u32 first_thread = access->warp->first_thread;
        Epoch read = current;
        u64 previous = ~0ull;
        u64 before_previous = ~0ull;
        for (u32 remaining = access->lanes; remaining; remaining &= remaining - 1) {
            u32 next_lane = lowest_bit(remaining);
            u64 next_cell = offsets[next_lane] >> cell_bits;
            if (next_cell == previous && next_cell == before_previous) continue;  // Two lanes stand for their warp.
            before_previous = previous;
            previous = next_cell;
            read.thread = first_thread + next_lane;
            if (!known.orders(last_writes[next_cell], read)) return remaining;
            Epoch* pair = reads[next_cell].epochs;
            if (known.orders(pair[0], read))
                pair[0] = read;
            else if (known.orders(pair[1], read) || (known.is_from_one_warp(pair) && pair[0].warp() != read.warp()))
                pair[1] = read;
        }
        return 0;
    }

    // Check a write against the cell's earlier accesses, and make it the cell's last write.
    __attribute__((always_inline)) void check_write() {
        Epoch& last_write = shadow->last_writes[cell];
        Epoch unordered_write = {};
        if (!is_ordered(last_write))
            unordered_write = last_write;
        else if (shadow->uses(SAME_VALUE_WRITES))
            unordered_write = find_unordered(SAME_VALUE_WRITES);
        if (unordered_write && !has_waited_for(unordered_write)) {
            bool is_same_value = check_unordered_writes(unordered_write, last_write.marked);
            if (is_same_value) return;
        }
        check_against(READS);
        check_against(STRONG_READS);
        if (shadow->uses(SPIN_READS) || shadow->uses(ATOMICS)) check_against_spins_and_atomics();

        // No later access can race with one from before this time.
        u32 oldest_relevant = max(times.start_time, access->space == SHARED ? times.block_sync_time : 0);
        if (last_write.time >= oldest_relevant && !writes_same_value() && start_using(OVERWRITTEN))
            shadow->sets[OVERWRITTEN][cell].epochs[0] = last_write;
        last_write = current;
        FOR_BITS(set, shadow->used_sets) {
            EpochPair& pair = shadow->sets[set][cell];
            if (set <= OVERWRITTEN)  // See `Shadow::last_writes`.
                last_write.marked |= max<u32>(pair.epochs[0].time, pair.epochs[1].time) >= oldest_relevant;
            if (pair.overflows()) {
                overflow.remove_all(overflow_key(set));
                pair.epochs[1].marked = false;
            }
            if (set == SAME_VALUE_WRITES && pair.epochs[0]) pair = {};
        }
    }

    // Return whether the current write stores the value that the cell already has.
    bool writes_same_value() const {
        u64 offset = access->offset[lane];
        const u8* old_value = access->bytes + offset;
        // If a lower lane of this same instruction wrote the cell, its value is not in memory yet.
        Epoch last_write = shadow->last_writes[cell];
        if (last_write.site == current.site && last_write.thread != current.thread) {
            FOR_LANES(lower, access->lanes & ((1u << lane) - 1))
                if (access->offset[lower] == offset) old_value = access->values + lower * access->size;
        }
        const u8* new_value = access->values + lane * access->size;
        u64 cell_start = (cell << shadow->cell_bits) - offset;
        return equal_bytes(old_value + cell_start, new_value + cell_start, 1 << shadow->cell_bits);
    }

    // Report that the current write is not ordered after another. If it stores the same value, add it to the cell's
    // SAME_VALUE_WRITES and return true. `had_other_value` says that an earlier value may have been read or written.
    __attribute__((noinline)) bool check_unordered_writes(Epoch other, bool had_other_value) {
        bool is_same_value = writes_same_value();
        if (is_same_value && other.in_flight == current.in_flight)
            report("same_value_writes", other);
        else
            report_race(other);
        if (!is_same_value || !start_using(SAME_VALUE_WRITES)) return false;
        if (had_other_value) {
            check_against(READS);
            check_against(STRONG_READS);
            check_against(OVERWRITTEN);
        }
        check_against_spins_and_atomics();
        record(SAME_VALUE_WRITES);
        return true;
    }

    // Check a write against the cell's spinning reads and atomics. A volatile store does not race with a thread that
    // spins on it, but their order decides what that thread reads.
    __attribute__((noinline)) void check_against_spins_and_atomics() {
        auto races = [&](Epoch other) {
            return !is_ordered(other) && !(site_has(current, VOLATILE) && site_has(other, SPINS));
        };
        for (u32 set = SPIN_READS; set <= ATOMICS; set++) {
            if (Epoch other = find(set, races))
                report_race(other);
            else if (Epoch spinner = find_unordered(set))
                report("order_changes_result", spinner);
        }
    }

    // A thread has waited for its asynchronous copy, which from now on counts as a plain write at this time.
    void complete_copy() {
        Epoch& last_write = shadow->last_writes[cell];
        if (last_write.in_flight && last_write.thread == current.thread) {
            last_write = current;
            if (shadow->uses(SAME_VALUE_WRITES)) shadow->sets[SAME_VALUE_WRITES][cell] = {};
        } else if (start_using(SAME_VALUE_WRITES)) {
            record(SAME_VALUE_WRITES);
        }
    }

    // ---- `wgmma` ----

    // Check an operand's chunks against their last writes, as if each lane read one, and record the reads.
    void check_wgmma_operand(Warp& warp, const Op& op, const SharedMatrix& matrix) {
        Access read = {.op = &op, .warp = &warp, .kind = READ, .size = CHUNK_BYTES, .space = SHARED};
        read.slot = SHARED_SLOT;
        for (u32 first = 0; first < matrix.chunk_count; first += 32) {
            read.lanes = ALL_LANES >> (32 - min(matrix.chunk_count - first, 32u));
            FOR_LANES(each, read.lanes) read.offset[each] = matrix.offsets[first + each];
            if (!begin_access(read)) return;
            for_each_cell(read.lanes, [&] {
                check_against_last_write();
                check_against(ATOMICS);
                Epoch write = shadow->last_writes[cell];
                if (write.time >= shadow->start_time && !wgmma_reads.is_fenced(write, warp, lane) && is_ordered(write))
                    report("wgmma_without_proxy_fence", write);
            });
        }
        wgmma_reads.record_reads(warp, op, matrix);
    }

    // Report a write to shared memory that a `wgmma` may still be reading.
    __attribute__((noinline)) void check_against_wgmma() {
        if (access->kind == COPY_COMPLETE) return;
        for_each_cell(access->lanes, [&] {
            if (Epoch read = wgmma_reads.find_unfinished_read(*access->warp, lane, cell << shadow->cell_bits))
                report("race_with_wgmma", read);
        });
    }

    // ---- Atomics, and strong loads and stores ----

    void check_strong_access() {
        bool spins = site_has(current, SPINS);
        u32 own_set = ATOMICS;
        if (access->kind == STRONG_READ) own_set = spins ? SPIN_READS : STRONG_READS;
        if (!shadow->start_using(own_set)) return give_up_on_region();
        if (own_set == ATOMICS && access->op->returns) spin_locks.tickets.at_or_grow(access->warp->id)++;
        last_compared_site = ~0u;

        for (u32 next_lane : OrderedLanes(*launch, access->lanes)) {
            u32 only_lane = 1u << next_lane;
            if (spins)
                for_each_cell(only_lane, [&] { record_spin_read(); });
            else if (own_set == ATOMICS && !spin_locks.spinners.is_empty())
                for_each_cell(only_lane, [&] { check_claim(); });
            if (launch->sync_level == SYNC_ARBITRARY) order.acquire_and_release(*access, next_lane);
            for_each_cell(only_lane, [&] { check_strong_cell(own_set, spins); });
        }
    }

    // Check one cell of a strong access against its earlier accesses, and record the access in `own_set`.
    __attribute__((always_inline)) void check_strong_cell(u32 own_set, bool spins) {
        Epoch last_write = shadow->last_writes[cell];
        bool waits_for_flag = spins && site_has(last_write, VOLATILE);
        if (!waits_for_flag)
            check_against_last_write();
        else if (!is_ordered(last_write))
            report("order_changes_result", last_write);
        check_atomic_order(ATOMICS);
        if (own_set == ATOMICS) {
            check_against(READS);
            check_atomic_order(STRONG_READS);
            check_atomic_order(SPIN_READS);
            if (access->op->returns) forget_earlier_atomics();
        }
        record(own_set);
    }

    // An atomic whose result is used has seen all earlier atomics, so whatever follows it follows them too.
    void forget_earlier_atomics() {
        EpochPair& pair = shadow->sets[ATOMICS][cell];
        if (pair.overflows()) overflow.remove_all(overflow_key(ATOMICS));
        pair = {};
    }

    // Compare a strong access with the earlier ones in a set, and report if their order can change anything.
    // Fences do not settle that order, since the two could have run the other way round. Only barriers do.
    // The two race only if they are in different blocks, and one of them is atomic only within its block.
    void check_atomic_order(u32 set) {
        if (!shadow->uses(set)) return;
        u32 own_flags = launch->site_flags[current.site];
        for (Epoch other : shadow->sets[set][cell].epochs) {
            if (other.time < shadow->start_time) continue;
            if (other.time >= times.resume_time && other.thread == current.thread) continue;
            if (order.is_behind_barrier(other, *access->warp)) continue;
            u32 other_flags = launch->site_flags[other.site];
            u32 flags = own_flags | other_flags;
            if (other.site == last_compared_site && !(flags & BLOCK_SCOPE)) continue;
            last_compared_site = other.site;
            if (flags & BLOCK_SCOPE && !order.was_running(*access->warp->block, other.time) && !is_ordered(other))
                report_race(other);
            else if (flags & RETURNS_VALUE)
                report("order_changes_result", other);
            else if (own_flags != other_flags || own_flags & NON_COMMUTING)
                report("order_changes_memory", other);
        }
    }

    // ---- Flags and spin locks. See spin_locks.h. ----

    u64 flag_key() const { return key_at(SPIN_READS, access->offset[lane]); }
    u64 spinner_key(u32 thread) const { return SpinLocks::spinner_key(flag_key(), *access->warp->block, thread); }

    // A flag may span several cells. It is handled once, at the first.
    bool is_first_cell() const { return cell == access->offset[lane] >> shadow->cell_bits; }

    // Return the flag's present value, folded into 64 bits.
    u64 flag_value() const {
        const u8* bytes = access->bytes + access->offset[lane];
        u64 value = 0;
        for (u32 n = 0; n < access->size; n++) value = (value << 8 | value >> 56) ^ bytes[n];
        return value;
    }

    // Return whether the current write and another are volatile stores to a flag, with a spin on that flag between
    // them. The two threads are then taking turns, and do not race.
    bool has_waited_for(Epoch other_write) {
        if (!site_has(current, VOLATILE) || !site_has(other_write, VOLATILE)) return false;
        auto is_between = [&](Epoch read) { return read.time >= other_write.time && is_ordered(read); };
        return find(SPIN_READS, is_between) || follows_spin_that_saw(other_write, current.thread) ||
               follows_spin_that_saw(other_write, SpinLocks::ANY_THREAD);
    }

    // Return whether a thread's latest spinning read saw `write`, and happens before the current access.
    bool follows_spin_that_saw(Epoch write, u32 thread) {
        Spinner spinner = spin_locks.spinners.get(spinner_key(thread));
        return spinner.read && equal_bytes(&spinner.seen_write, &write, sizeof write) && is_ordered(spinner.read);
    }

    // Record a read in a spin loop, and any unordered claim of the value that it sees.
    // Call this before the read acquires anything, because what it acquires depends on when it happened to run.
    void record_spin_read() {
        if (!is_first_cell()) return;
        Spinner& own = spin_locks.spinners[spinner_key(current.thread)];
        u64 value = flag_value();
        Epoch claim = spin_locks.latest_claims.get(SpinLocks::claim_key(flag_key(), value));
        if (value != own.value) own.competing_claim = {};
        if (claim.time > own.last_write_time && !is_ordered(claim)) own.competing_claim = claim;
        own.read = current;
        own.seen_write = shadow->last_writes[cell];
        own.value = value;
        own.may_claim = true;
        own.tickets_at_read = spin_locks.tickets.at_or_grow(access->warp->id);
        if (access->kind == ATOMIC) {
            Spinner saved = own;  // The insertion on the next line may move `own`.
            spin_locks.spinners[spinner_key(SpinLocks::ANY_THREAD)] = saved;
        }
    }

    // If the current write claims a value of a flag, record that. Two threads that claim the same value race, unless
    // something other than the flag keeps the second from seeing that value as early as the first did.
    __attribute__((noinline)) void check_claim() {
        if (!is_first_cell() || !spin_locks.spinners.contains(spinner_key(current.thread))) return;
        Spinner& own = spin_locks.spinners[spinner_key(current.thread)];
        bool ignores_old_value = site_has(current, VOLATILE) || (access->kind == STRONG_WRITE && !writes_same_value());
        bool took_ticket = own.tickets_at_read != spin_locks.tickets.at_or_grow(access->warp->id);
        if (ignores_old_value && own.may_claim && !took_ticket && own.value == flag_value()) {
            if (own.competing_claim) report_race(own.competing_claim);
            spin_locks.latest_claims[SpinLocks::claim_key(flag_key(), own.value)] = current;
        }
        own.may_claim = false;
        own.competing_claim = {};
        own.last_write_time = current.time;
    }

    // ---- Recording an access in the shadow ----

    // Add the current access to one of the cell's sets. It replaces an earlier access that happens before it.
    //
    // If it is concurrent with both accesses in the pair, it can often be dropped. Suppose that only whole warps and
    // whole blocks synchronise, and that the pair is from two warps. A later write then either races with one of the
    // pair, or comes after a __syncthreads of their block. So the pair only has to span two warps whenever the set
    // does.
    __attribute__((always_inline)) void record(u32 set) {
        Epoch* pair = shadow->sets[set][cell].epochs;
        if (is_ordered(pair[0]))
            pair[0] = current;
        else if (is_ordered(pair[1]))
            replace_second(pair);
        else if (launch->sync_level != SYNC_WHOLE_GROUPS || set == SAME_VALUE_WRITES)
            record_in_overflow(set, pair);
        else if (times.is_from_one_warp(pair) && pair[0].warp() != current.warp())
            replace_second(pair);
    }

    // Replace a pair's second access by the current one, and keep the mark that says whether the pair overflows.
    void replace_second(Epoch* pair) const {
        bool overflows = pair[1].marked;
        pair[1] = current;
        pair[1].marked = overflows;
    }

    // Record an access that is concurrent with both in the pair, where two accesses may not be enough.
    __attribute__((noinline)) void record_in_overflow(u32 set, Epoch* pair) {
        // If only parts of warps synchronise, two accesses are still enough once they span two warps.
        if (launch->sync_level == SYNC_PARTIAL_WARPS && set != SAME_VALUE_WRITES) {
            if (!times.is_from_one_warp(pair)) return;
            if (pair[0].warp() != current.warp()) return replace_second(pair);
        }
        u32 oldest_relevant = launch->sync_level == SYNC_ARBITRARY ? shadow->start_time : times.resume_time;
        overflow.remove_while(overflow_key(set), [&](Epoch epoch) {
            return epoch.time < oldest_relevant || order.is_behind_barrier(epoch, *access->warp);
        });
        pair[1].marked = true;
        if (!overflow.add(overflow_key(set), current)) log->add(access->finding("incomplete_check", lane));
    }
};
