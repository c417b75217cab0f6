// The threads of a launch while they run, and the events that others can watch.
#pragma once
#include "shapes.h"

struct Warp;
struct Block;

// One instruction's access to one region. `values` are what each lane stores, `size` bytes apart.
struct Access {
    const Op* op;
    Warp* warp;
    u32 kind, size, lanes, space, slot;
    u8* bytes;
    const u8* values;
    u64 offset[32];

    bool reads() const { return kind == READ || kind == POLL || kind == UPDATE; }
    bool writes() const { return kind != READ && kind != POLL; }
};

// Events come before their effects. `computing` comes only from warps that are `traced`, to observers that `trace`.
struct Observer {
    bool traces = false;

    virtual void block_started(Block&) {}
    virtual void block_resumed(Block&) {}
    virtual void block_ended(Block&) {}
    virtual void warp_started(Warp&) {}
    virtual void issued(Warp&, u32 code, u64 lanes) {}
    virtual void computing(Warp&, const Op&) {}
    virtual void accessed(const Access&) {}
    virtual void shuffled(Warp&, const Op&, const u32* source, u32 absent) {}
    virtual void fenced(Warp&, bool block_scope) {}
    virtual void warp_met(Warp&, u32 members) {}
    virtual void block_met(Block&) {}
    virtual void arrived(Warp&, u32 barrier) {}
    virtual void passed(Warp&, u32 barrier) {}
    virtual void barrier_reset(Block&, u32 barrier) {}
};

// What a launch has to tell.
struct Log {
    static constexpr u32 MOST_FINDINGS = 4096;
    List<Finding> findings;
    List<Printed> printed;
    Table known;
    bool stopped = false;

    // Keeps the first of its kind, and returns that one's position.
    __attribute__((noinline)) u32 add(Finding found) {
        u32& at = known[u64(found.what + 1) << 48 | u64(found.site) << 24 | found.other_site];
        if (!at && findings.size >= MOST_FINDINGS && found.what > ENDLESS) found = {.what = UNTRACKED};
        if (!at) {
            findings.push(found);
            at = findings.size;
        }
        findings[at - 1].times++;
        return at - 1;
    }

    void stop(Finding fault) {
        if (!stopped) add(fault);
        stopped = true;
    }
};

// Lanes of a wave that stand at the same basic block.
struct Path {
    u32 at;
    u64 lanes;
};

// Paths, with the lowest block last.
struct Paths {
    u32 size;
    Path paths[64];

    Path* begin() { return paths; }
    Path* end() { return paths + size; }
    Path pop() { return paths[--size]; }
    bool all_after(u32 at) const { return !size || at < paths[size - 1].at; }

    void put(u32 at, u64 lanes) {
        if (!lanes) return;
        u32 n = size;
        while (n && paths[n - 1].at < at) n--;
        if (n && paths[n - 1].at == at) {
            paths[n - 1].lanes |= lanes;
            return;
        }
        for (u32 later = size++; later > n; later--) paths[later] = paths[later - 1];
        paths[n] = {at, lanes};
    }

    u64 take(u32 at) {
        for (u32 n = 0; n < size; n++) {
            if (paths[n].at != at) continue;
            u64 lanes = paths[n].lanes;
            for (size--; n < size; n++) paths[n] = paths[n + 1];
            return lanes;
        }
        return 0;
    }
};

// One warp, or two that are counted as one and so move together. `cleared` lanes may pass what they wait at.
struct Wave {
    Warp* warps[2];
    u64 alive, cleared, issued;
    Paths ready, waiting, polling;
    List<u32> trips;
};

// A copy to shared memory that has not been waited for. It read `wanted` bytes at the address `source`.
struct Flight {
    const Op* op;
    u64 source;
    u32 lane, offset, size, wanted, group;
};

// `id` numbers the blocks that are resident together, and `serial` all in the order in which they started.
// `issue` numbers the instructions that it issues, of which two warps in a wave share one.
struct Block {
    Launch* launch;
    Log* log;
    u64 number, issue, trips, changes;
    u32 id, serial, run, threads, alive, wave_count, index[3], arrivals[16];
    u8* shared;
    List<Observer*> observers, tracers;
    Wave waves[32];
};

// `lanes` are those that execute the current op, and `on` the same as words. `id` numbers the warps that are resident.
struct Warp {
    u32 on[32], thread[3][32], choice[32], groups[32];
    u8 *registers, *local, *allocation;
    Block* block;
    const Code* code;
    u32 lanes, taken, id, first, launched, agreed, voters;
    bool traced;
    List<Flight> flights;

    template <class T = u32> T* at(u32 offset) const { return (T*)(registers + offset); }
    Launch& launch() const { return *block->launch; }
    const u32* listed(const Op& op) const { return launch().lists + op.list; }

    void activate(u32 chosen) {
        if (chosen == lanes) return;
        lanes = chosen;
        for (u32 lane = 0; lane < 32; lane++) on[lane] = -(chosen >> lane & 1);
    }

    // Set a register in the lanes that are on.
    template <class T> void put(u32 offset, const T* values) {
        T* __restrict to = at<T>(offset);
        for (u32 lane = 0; lane < 32; lane++) {
            T keep = ~T(s32(on[lane]));
            to[lane] = to[lane] & keep | values[lane] & ~keep;
        }
    }

    Finding finding(u32 what, u32 site, u32 lane) const {
        return {.block = block->number, .what = what, .site = site, .thread = first + lane};
    }
};

// Some lanes, in the order in which this launch lets their atomics act.
struct InOrder {
    u8 lanes[33];
    u32 size = 0;

    InOrder(const Launch& launch, u32 chosen) {
        u32 count = 0;
        for (u8 lane : launch.lane_order) lanes[count] = lane, count += chosen >> lane & 1;
        size = count;
    }

    const u8* begin() const { return lanes; }
    const u8* end() const { return lanes + size; }
};

inline Finding finding_at(u32 what, const Access& access, u32 lane) {
    Finding found = access.warp->finding(what, access.op->site, lane);
    found.slot = access.slot;
    found.offset = access.offset[lane];
    found.size = access.size;
    return found;
}

#define TELL(block, event) \
    for (Observer* observer : (block).observers) observer->event
