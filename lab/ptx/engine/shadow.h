// For each place in a region, the accesses that a later one could race with.
#pragma once
#include "order.h"

// REPEATS are stores of the value that the last write stored, by threads that were not ordered after it.
// FORMERS are the writes of other values that it replaced. WAITS are loads that spin, and POLLS other volatile ones.
enum Set { READS, POLLS, FORMERS, WAITS, UPDATES, REPEATS, SETS };

// Two accesses of a set. If the second is `marked`, more are listed in `Crowds`.
struct Pair {
    Stamp stamps[2];
};

// Cells are as large as the smallest access so far. Arrays are made on first use, and pages that stay zero are free.
// Nothing is ever cleared: a stamp from before `since` is as good as none.
struct Shadow {
    Stamp* writes;
    Pair* sets[SETS];
    u64 size;
    u32 shift, since, used;

    bool has(u32 set) const { return used >> set & 1; }

    void restart(u64 bytes, u32 time) {
        if (bytes != size) release();
        size = bytes, since = time, used = 0;
    }

    void release() {
        free(writes);
        for (Pair* set : sets) free(set);
        *this = {};
    }

    // False if there is no memory for it.
    bool prepare(u32 bytes) {
        u32 finer = first_of(bytes);
        if (!writes) {
            shift = finer;
            return (writes = zeros<Stamp>(size >> shift));
        }
        if (finer >= shift) return true;
        bool fits = split(writes, finer);
        for (Pair*& set : sets) fits &= !set || split(set, finer);
        shift = finer;
        return fits;
    }

    bool use(u32 set) {
        if (!sets[set]) sets[set] = zeros<Pair>(size >> shift);
        used |= u32(sets[set] != nullptr) << set;
        return sets[set];
    }

  private:
    template <class T> bool split(T*& cells, u32 finer) {
        T *old = cells, none = {};
        cells = zeros<T>(size >> finer);
        for (u64 cell = 0; cells && cell < size >> shift; cell++)
            if (!equal((u8*)&old[cell], (u8*)&none, sizeof(T)))
                for (u64 part = cell << (shift - finer); part < (cell + 1) << (shift - finer); part++)
                    cells[part] = old[cell];
        free(old);
        return cells;
    }
};

// The accesses for which a pair has no room. An entry stands for some lanes of one warp.
class Crowds {
    static constexpr u32 MOST_ENTRIES = 1 << 23;
    struct Entry {
        Stamp stamp;
        u32 lanes, next;
    };
    List<Entry> entries;
    Table heads;
    u32 spare = 0;

  public:
    void clear() {
        entries.size = spare = 0;
        entries.grown_to(0);
        heads.clear();
    }

    // The newest stamp for which `test` holds.
    template <class Test> Stamp find(u64 key, Test test) const {
        for (u32 at = heads.get(key); at; at = entries[at].next) {
            Stamp stamp = entries[at].stamp;
            FOR_LANES(lane, entries[at].lanes) {
                stamp.thread = stamp.thread & ~31 | lane;
                if (test(stamp)) return stamp;
            }
        }
        return {};
    }

    // Forget the newest entries, for as long as `test` holds.
    template <class Test> void drop(u64 key, Test test) {
        if (!heads.get(key)) return;
        u32& head = heads[key];
        while (head && test(entries[head].stamp)) {
            u32 at = head;
            head = entries[at].next;
            entries[at].next = spare;
            spare = at;
        }
    }

    // False if the limit is reached.
    bool add(u64 key, Stamp stamp) {
        if (!spare && entries.size >= MOST_ENTRIES) return false;
        u32& head = heads[key];
        Stamp newest = entries[head].stamp;
        if (newest.time != stamp.time || newest.site != stamp.site || newest.thread / 32 != stamp.thread / 32) {
            u32 at = spare ? spare : entries.size;
            spare = entries.grown_to(at).next;
            entries[at] = {stamp, 0, head};
            head = at;
        }
        entries[head].lanes |= 1u << stamp.thread % 32;
        return true;
    }
};
