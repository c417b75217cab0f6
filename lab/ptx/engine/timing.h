// What the model of a GPU needs from execution: the traffic that each cache sees, and how long a block takes alone.
//
// Warps run here one after another, and on a GPU side by side. So each keeps its own clock, and its own count of the
// sectors that it has fetched, and two accesses are taken to be as far apart as those say.
#pragma once
#include "counts.h"

// Two clocks at once: one for data that is first found in L2, and one for data that comes from DRAM.
using Time = f32 __attribute__((ext_vector_type(2)));

inline Time later(Time a, Time b) { return __builtin_elementwise_max(a, b); }

// The most lanes that update one word.
inline u32 most_on_a_word(const Access& access) {
    u32 most = 0;
    for (u32 left = access.lanes; count_of(left) > most;) {
        u32 same = 0;
        FOR_LANES(lane, left) same |= u32(access.offset[lane] == access.offset[first_of(left)]) << lane;
        most = max(most, count_of(same));
        left &= ~same;
    }
    return most;
}

class Timer : public Observer {
    // `block` fetched it last, as its warp's `fetched`-th sector, and had it at `filled`.
    struct Sector {
        Time filled;
        u32 block, fetched, run, blocks;
        f32 atomic_cycles;
        bool is_read, is_written, is_far;
    };
    // `begin` is its last branch or barrier, `issued` when the last instruction since could start, and `decided` when
    // the last condition was known.
    // A load cannot pass the last store to its space, unless it is known not to alias.
    struct OfWarp {
        Time *ready, begin, issued, decided, start, stored[2], copied;
        f32 busy, branches;
        u32 fetched;
    };
    // Since its last barrier: when that was, the latest of its warps, and what they asked of the multiprocessor.
    struct OfBlock {
        Time phase, latest;
        f32 issue_cycles, pass_cycles;
        u32 seen;
    };

    Launch& launch;
    Table numbers, locked;
    List<Sector> sectors;
    List<Time> free_at;
    List<OfWarp> warps;
    List<OfBlock> blocks;
    u32 seen = 0;

    Model& model() const { return *launch.model; }
    Time& ready(const Warp& warp, u32 offset) const { return warps[warp.id].ready[offset / REGISTER_BYTES]; }

  public:
    explicit Timer(Launch& launch) : launch(launch) { traces = true; }

    ~Timer() {
        for (OfWarp& warp : warps) free(warp.ready);
    }

    void block_started(Block& block) override {
        blocks.grown_to(block.id) = {.seen = ++seen};
        locked.clear();
        free_at.size = 0;
    }

    void warp_started(Warp& warp) override {
        Time* registers = warps.grown_to(warp.id).ready;
        u32 count = launch.register_bytes / REGISTER_BYTES;
        warps[warp.id] = {.ready = registers ? registers : zeros<Time>(count)};
        fill(warps[warp.id].ready, 0, count * sizeof(Time));
        warp.traced = true;
    }

    // Between two branches of the machine code, the compiler is free to order instructions, so each starts when its
    // operands are ready. It has removed some branches, and unrolling leaves a share of others.
    void issued(Warp& warp, u32 code, u64) override {
        OfWarp& own = warps[warp.id];
        if (own.branches > 0.99f) {
            own.begin = own.issued = later(now(own), own.decided) + model().branch_cycles;
            own.busy = own.branches = 0;
        }
        own.branches += model().code_branches[code];
        own.busy += model().code_cycles[code];
        OfBlock& block = blocks[warp.block->id];
        block.issue_cycles += model().code_cycles[code] / 4;
        block.latest = later(block.latest, now(own));
    }

    void computing(Warp& warp, const Op& op) override {
        OfWarp& own = warps[warp.id];
        Time start = later(later(own.begin, own.decided), ready(warp, op.guard));
        for (u32 offset : op.from) start = later(start, ready(warp, offset));
        const u32* listed = warp.listed(op);
        for (u32 n = op.result_count; n < op.listed_count; n++) start = later(start, ready(warp, listed[n]));
        if (op.kind == LANDED && op.value == 0) start = later(start, own.copied);
        Time done = start + model().op_cycles[&op - launch.ops];
        ready(warp, op.to) = done;
        for (u32 n = 0; n < op.result_count; n++) ready(warp, listed[n]) = done;
        own.start = start;
        own.issued = later(own.issued, start);
        if (&op + 1 == launch.ops + warp.code->last && warp.code->ending != GOES_ON) own.decided = done;
        blocks[warp.block->id].latest = later(blocks[warp.block->id].latest, own.issued);
    }

    void accessed(const Access& access) override {
        if (access.kind == LANDED) return;
        Warp& warp = *access.warp;
        OfWarp& own = warps[warp.id];
        SiteTraffic& traffic = model().sites[access.op->site];
        Time& stored = own.stored[access.space == SHARED];
        Time start = access.op->read_only ? own.start : later(own.start, stored), done = start + model().l1_cycles;
        f32 passes = 1;
        if (access.space == GLOBAL) {
            passes = passes_through_l1(access);
            done = later(done, in_global_memory(access, traffic, start));
        } else if (access.space == SHARED) {
            SiteCounts counted = {};
            count_passes(access, counted);
            passes = counted.passes * (access.kind == UPDATE && !traffic.merges ? most_on_a_word(access) : 1);
            done = access.kind == UPDATE && access.op->is_float ? take_turns(access, start)
                                                                : start + model().shared_cycles;
        } else if (access.space == CONSTANT) {  // Each address is served by itself.
            passes = count_of(access.lanes) / most_on_a_word(access) - 1;
            done = passes ? done : start;
        } else {
            passes = max(access.size / 4, 1u);
        }
        passes = access.space == CONSTANT ? passes : max(passes, model().least_passes);
        traffic.passes += passes;
        own.busy += max(passes - model().least_passes, 0.f);
        blocks[warp.block->id].pass_cycles += passes;
        done += passes;
        if (access.writes() && access.kind != ASYNC) stored = later(stored, start);
        if (access.op->kind == ASYNC) own.copied = later(own.copied, done);
        if (access.kind == UPDATE) ready(warp, access.op->to) = done;
        for (u32 n = 0; n < access.op->result_count; n++) ready(warp, warp.listed(*access.op)[n]) = done;
        own.issued =
            later(own.issued, access.kind == UPDATE && access.space == SHARED && access.op->is_float ? done : start);
        blocks[warp.block->id].latest = later(blocks[warp.block->id].latest, own.issued);
        traffic.waited += (done - start).y;
    }

    void block_met(Block& block) override {
        Time end = end_phase(block) + model().barrier_cycles + 2 * block.wave_count;
        blocks[block.id].phase = blocks[block.id].latest = end;
        for (u32 n = 0; n < block.wave_count; n++)
            if (Warp* warp = block.waves[n].warps[0]) {
                OfWarp& own = warps[warp->id];
                own.begin = own.issued = end, own.busy = 0;
            }
    }

    void block_ended(Block& block) override {
        Time end = end_phase(block);
        for (u32 n = 0; n < 2; n++) {
            model().block_cycles[n] += end[n];
            model().longest_block[n] = max(model().longest_block[n], end[n]);
        }
    }

  private:
    static Time now(const OfWarp& own) { return later(own.issued, own.begin + own.busy); }

    Time end_phase(const Block& block) {
        OfBlock& own = blocks[block.id];
        f32 shared_units = max(own.issue_cycles, own.pass_cycles);
        own.issue_cycles = own.pass_cycles = 0;
        return later(own.latest, own.phase + shared_units);
    }

    // L1 has the banks of shared memory, and looks up four lines at a time.
    static f32 passes_through_l1(const Access& access) {
        SiteCounts counted = {};
        count_passes(access, counted);
        Sectors lines;
        lines.clear();
        lines.add(access, 7);
        return max<f32>(counted.passes, (lines.size + 3) / 4);
    }

    // A float is added to shared memory by a loop of loads and swaps, which one lane wins at a time.
    Time take_turns(const Access& access, Time start) {
        Time done = start;
        FOR_LANES(lane, access.lanes) {
            u32& number = locked[access.offset[lane] + 1];
            if (!number) free_at.push(start), number = free_at.size;
            Time& free = free_at[number - 1];
            free = later(free, start) + 2 * model().shared_cycles + 2 * model().branch_cycles;
            done = later(done, free);
        }
        return done;
    }

    Sector& sector_at(u64 key, const Block& block) {
        u32& number = numbers[key];
        if (!number) sectors.push({.run = block.run}), number = sectors.size;
        return sectors[number - 1];
    }

    // Counts the traffic, and returns when the last sector is there.
    Time in_global_memory(const Access& access, SiteTraffic& site, Time start) {
        Sectors touched;
        touched.clear();
        touched.add(access, 5);
        Time done = start;
        u32 on_a_word = access.kind == UPDATE ? most_on_a_word(access) : 0;
        on_a_word = on_a_word && site.merges ? 1 : on_a_word;
        f32 turns = on_a_word < 2 ? model().atomic_cycles : on_a_word * model().same_word_cycles;
        if (access.kind == UPDATE)
            site.updated += touched.size * on_a_word;
        else if (access.writes() && count_of(access.lanes) * access.size < 32 * touched.size)
            site.patched += touched.size;
        else if (access.writes())
            site.written += touched.size;
        for (u32 n = 0; n < touched.size; n++) {
            Sector& sector = sector_at(touched.keys[n], *access.warp->block);
            done = later(done, visit(sector, access, site, start));
            if (access.kind != UPDATE) continue;
            sector.atomic_cycles += turns;
            f32& hottest = model().hottest[sector.is_far];
            if (sector.atomic_cycles > hottest) hottest = sector.atomic_cycles, model().hottest_site = access.op->site;
        }
        return done;
    }

    Time visit(Sector& sector, const Access& access, SiteTraffic& site, Time start) {
        const Block& block = *access.warp->block;
        RegionTraffic& region = model().regions[access.slot];
        u32 &fetched = warps[access.warp->id].fetched, own = blocks[block.id].seen;
        bool is_new = !sector.blocks, is_own = sector.block == own;
        u32 apart = is_own ? max(fetched, sector.fetched) - min(fetched, sector.fetched) : 0;
        if (sector.run != block.run && !sector.is_far) sector.is_far = true, region.far++;
        if (access.reads() && is_new) sector.is_read = true, region.read++, site.first++;
        if (access.writes() && !sector.is_written) sector.is_written = true, region.written++, site.first++;
        sector.blocks += !is_own;
        // What nearly every block reads is in L1 already, from the blocks that ran there before.
        bool is_popular =
            model().shares_l1 && sector.is_far && sector.blocks > model().runs && 4 * sector.blocks > 3 * seen;
        bool is_cached = access.kind == READ && (is_own ? apart <= model().l1_sectors : is_popular);
        bool is_evicted = apart > model().l2_sectors;
        sector.block = own;
        f32 l2 = model().l2_cycles, dram = model().dram_cycles;
        if (is_cached) {
            if (is_own) fetched = max(fetched, sector.fetched);  // Warps that share their data keep pace.
            // The warp that fetched it may have done so later by its own clock, and then this one would have.
            sector.filled = is_own ? __builtin_elementwise_min(sector.filled, start + Time{l2, dram}) : Time(0);
        } else {
            fetched++;
            if (is_evicted) site.evicted++;
            if (access.kind == READ || access.kind == POLL) site.fetched++;
            // Neighbouring blocks run at the same time, so they all wait for DRAM.
            sector.filled = start + Time{is_evicted ? dram : l2, is_evicted || !(is_own || sector.is_far) ? dram : l2};
        }
        sector.fetched = fetched;
        Time filled = sector.filled;
        if (access.writes()) sector.filled = start;
        return filled;
    }
};
