// Counts what is issued, for each basic block and each site. docs/ptx.md defines the counts.
#pragma once
#include "state.h"

// How often the busiest of 32 banks is asked for another word, by some lanes that each ask for `size` bytes.
inline u32 passes_of(const Access& access, u32 lanes) {
    u32 shift = access.size <= 4 ? 2 : first_of(access.size), banks = 32 >> (shift - 2);
    u32 taken = 0, first[32], crowded = 0;
    FOR_LANES(lane, lanes) {
        u32 word = access.offset[lane] >> shift, bank = word & (banks - 1);
        if (!(taken >> bank & 1)) first[bank] = word;
        crowded |= u32(first[bank] != word) << lane;
        taken |= 1u << bank;
    }
    if (!crowded) return lanes != 0;
    u32 words[32], distinct = 0, most = 0;
    u8 extra[32] = {};
    FOR_LANES(lane, crowded) {
        u32 word = access.offset[lane] >> shift, at = 0;
        while (at < distinct && words[at] != word) at++;
        if (at < distinct) continue;
        words[distinct++] = word;
        most = max<u32>(most, ++extra[word & (banks - 1)]);
    }
    return 1 + most;
}

// Whether each lane reads the same place as the lane whose number differs in this bit, where both take part.
inline bool in_pairs(const Access& access, u32 bit) {
    FOR_LANES(lane, access.lanes)
        if (access.lanes >> (lane ^ bit) & 1 && access.offset[lane] != access.offset[lane ^ bit]) return false;
    return true;
}

// Accesses of 8 and 16 bytes are served by half and quarter warps, or twice as many lanes if they read in pairs.
inline void count_passes(const Access& access, SiteCounts& counts) {
    u32 together = 128 / max(access.size, 4u);
    if (together < 32 && !access.writes() && (in_pairs(access, 1) || in_pairs(access, 2))) together *= 2;
    for (u32 first = 0; first < 32; first += together) {
        u32 passes = passes_of(access, access.lanes & ALL_LANES >> (32 - together) << first);
        counts.passes += passes;
        counts.conflicts += max(passes, 1u) - 1;
    }
}

// The distinct 32-byte sectors of one instruction, as slot and number.
struct Sectors {
    u64 keys[65], highest;
    u32 size;

    void clear() { size = highest = 0; }

    bool has_slot(u64 slot) const {
        for (u32 n = 0; n < size; n++)
            if (keys[n] >> SLOT_BITS == slot) return true;
        return false;
    }

    void add(const Access& access, u32 shift = 5) {
        u64 previous = 0, slot = u64(access.slot) << SLOT_BITS, top = highest;
        u32 count = size;
        FOR_LANES(lane, access.lanes) {
            u64 key = slot | access.offset[lane] >> shift;
            bool is_new = key > top;
            if (key < top && key != previous) is_new = !contains(key, count);
            keys[count] = previous = key;
            count += is_new;
            top = max(top, key);
        }
        size = count, highest = top;
    }

    __attribute__((noinline)) bool contains(u64 key, u32 count) const {
        bool found = false;
        for (u32 n = 0; n < count; n++) found |= keys[n] == key;
        return found;
    }
};

class Counter : public Observer {
    Launch& launch;
    Sectors sectors;
    const Op* op = nullptr;
    const Block* block = nullptr;
    u64 issue = 0;
    List<u32*> hits;  // For each slot, the atomics that each word has received.

  public:
    explicit Counter(Launch& launch) : launch(launch) {}

    ~Counter() {
        for (u32* words : hits) free(words);
    }

    void issued(Warp&, u32 code, u64 lanes) override {
        launch.code_counts[code].warps++;
        launch.code_counts[code].threads += count_of(lanes);
    }

    void block_ended(Block& ended) override {
        launch.waves += ended.wave_count;
        for (u32 n = 0; n < ended.wave_count; n++)
            launch.longest_wave = max(launch.longest_wave, ended.waves[n].issued);
    }

    void accessed(const Access& access) override {
        SiteCounts& counts = launch.site_counts[access.op->site];
        if (access.space == GLOBAL) {
            count_sectors(access, counts);
            if (access.kind == UPDATE) count_hits(access);
        } else if (access.space == SHARED && access.kind != LANDED) {
            counts.shared_lanes += count_of(access.lanes);
            count_passes(access, counts);
        }
    }

  private:
    // The two warps of a wave come one after the other, and make one request.
    void count_sectors(const Access& access, SiteCounts& counts) {
        if (access.op != op || access.warp->block != block || block->issue != issue) {
            sectors.clear();
            op = access.op, block = access.warp->block, issue = block->issue;
        }
        u32 before = sectors.size;
        counts.requests += !sectors.has_slot(access.slot);
        sectors.add(access);
        counts.sectors += sectors.size - before;
        counts.global_lanes += count_of(access.lanes);
    }

    void count_hits(const Access& access) {
        u32*& words = hits.grown_to(access.slot);
        if (!words) words = zeros<u32>(launch.regions[access.slot].size / 4);
        FOR_LANES(lane, access.lanes) launch.contention = max<u64>(launch.contention, ++words[access.offset[lane] / 4]);
    }
};
