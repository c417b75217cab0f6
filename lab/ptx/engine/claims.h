// What threads saw when they spun on a flag, and which of them then claimed that value by storing over it.
#pragma once
#include "order.h"

// A thread's dealings with one flag. Its latest `wait` saw `value`, which `source` had stored. `rival` is another
// thread's claim to that value, which the wait could have come before. `draws` is its warp's count at the wait.
struct Waiter {
    Stamp wait, source, rival;
    u64 value;
    u32 draws, last_wrote;
    bool may_claim;
};

class Claims {
    template <class T> struct Map {
        Table places;
        List<T> items;

        void clear() { places.clear(), items.size = 0; }
        T get(u64 key) const {
            u32 place = places.get(key);
            return place ? items[place - 1] : T{};
        }
        T& operator[](u64 key) {
            if (!places.get(key)) items.push({}), places[key] = items.size;
            return items[places.get(key) - 1];
        }
    };

    static u64 mixed(u64 a, u64 b) {
        for (u32 round = 0; round < 2; round++) a = (a ^ a >> 32) * 0xD6E8FEB86659FD93;
        return (a + b) | 1ull << 63;
    }

  public:
    static constexpr u32 ANY_THREAD = 1024;
    Map<Waiter> waiters;  // By `of_thread`.
    Map<Stamp> latest;    // By `of_value`.
    List<u32> draws;      // For each warp, how many atomics have returned a value, which may single a thread out.

    static u64 of_thread(u64 flag, const Block& block, u32 thread) {
        return mixed(flag, u64(block.serial) << 11 | thread);
    }
    static u64 of_value(u64 flag, u64 value) { return mixed(mixed(flag, value >> 32), u32(value)); }

    void clear() { waiters.clear(), latest.clear(); }
};
