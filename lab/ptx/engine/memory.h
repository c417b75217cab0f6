// Finding the memory that an access means, and loads and stores.
#pragma once
#include "handlers.h"

constexpr u64 slot_address(u64 slot) { return (slot << SLOT_BITS) + (1ull << (SLOT_BITS - 1)); }
inline u64 local_stride(const Launch& launch) { return (launch.local_bytes + 31) & ~31u; }

// The slot of one lane's address, or for shared memory its array's: what lies within `reach` of `origin`.
struct Place {
    u64 origin, reach, size;
    Span array;
};

__attribute__((always_inline)) inline bool find_place(Access& access, u64 address, Place& place) {
    const Launch& launch = access.warp->launch();
    access.slot = address >> SLOT_BITS;
    if (access.slot >= launch.region_count || launch.regions[access.slot].space == NOWHERE) return false;
    const Region& region = launch.regions[access.slot];
    access.space = region.space;
    access.bytes = region.space == SHARED  ? access.warp->block->shared
                   : region.space == LOCAL ? access.warp->local
                                           : region.bytes;
    place = {slot_address(access.slot), 1ull << (SLOT_BITS - 1), region.size};
    if (region.space == SHARED) {
        u64 array = (address - place.origin + (1 << (ARRAY_BITS - 1))) >> ARRAY_BITS;
        if (array >= launch.array_count)
            array = 0;
        else
            place.reach = 1 << (ARRAY_BITS - 1);
        place.origin += array << ARRAY_BITS;
        place.array = launch.arrays[array];
    }
    return true;
}

// Some lane may be out of place. Leave out those that are in other regions, and report the rest. False on a fault.
__attribute__((noinline)) inline bool sort_out(Access& access, Place place) {
    Log& log = *access.warp->block->log;
    FOR_LANES(lane, access.lanes) {
        s64 offset = access.offset[lane];
        if (offset + place.reach >= 2 * place.reach) {
            access.lanes &= ~(1u << lane);
            access.offset[lane] = 0;
        } else if (offset < 0 || offset + access.size > place.size) {
            log.stop(finding_at(OUT_OF_BOUNDS, access, lane));
        } else if (offset & (access.size - 1)) {
            log.stop(finding_at(MISALIGNED, access, lane));
        } else if (access.space == SHARED && (offset < place.array.begin || offset + access.size > place.array.end)) {
            Finding found = finding_at(STRAYED, access, lane);
            found.other_site = (place.origin - slot_address(SHARED_SLOT)) >> ARRAY_BITS;
            log.add(found);
        }
    }
    return !log.stopped;
}

// Set the offsets to each lane's register plus `shift`, or zero if it is off. True if all are aligned and in bounds.
template <class T> bool fill_offsets(Access& access, const T* base, T shift, T low, T high) {
    T signs = 0, bits = 0, misaligned = access.size - 1;
    const u32* on = access.warp->on;
#pragma clang loop vectorize(assume_safety) interleave_count(4)
    for (u32 lane = 0; lane < 32; lane++) {
        T mask = s32(on[lane]), offset = base[lane] + shift & mask;
        signs |= (sizeof(T) == 4 ? offset - low & mask : 0) | high - offset;
        bits |= offset;
        access.offset[lane] = sizeof(T) == 4 ? s32(offset) : offset;
    }
    return !((signs | bits) >> (8 * sizeof(T) - 1) | bits & misaligned);
}

// Take the lanes that are in the same region as the first, check them, and tell the observers. False on a fault.
// An address is a register plus `shift`. It is generic, or if `Short`, has the 32 bits of shared memory.
template <bool Short> __attribute__((noinline)) bool locate(Access& access, const u8* base, s64 shift) {
    Warp& warp = *access.warp;
    u32 first = first_of(access.lanes = warp.lanes);
    u64 address =
        Short ? slot_address(SHARED_SLOT) + s32(((const u32*)base)[first] + shift) : ((const u64*)base)[first] + shift;
    Place place;
    if (!find_place(access, address, place)) {
        access.offset[first] = address;
        warp.block->log->stop(finding_at(NO_BUFFER, access, first));
        return false;
    }
    bool fits = Short
                    ? fill_offsets<u32>(access, (const u32*)base, shift - place.origin, place.array.begin,
                                        place.array.end - access.size)
                    : fill_offsets<u64>(access, (const u64*)base, shift - place.origin, 0, place.size - access.size) &&
                          access.space != SHARED;
    if (!fits && !sort_out(access, place)) return false;
    if (access.space == LOCAL)
        for (u32 lane = 0, stride = local_stride(warp.launch()); lane < 32; lane++)
            access.offset[lane] += lane * stride;
    if (access.writes()) {
        if (access.space == CONSTANT) {
            warp.block->log->stop(finding_at(READ_ONLY, access, first));
            return false;
        }
        warp.launch().regions[access.slot].written = true;
        warp.launch().regions[access.slot].updated |= access.kind == UPDATE;
        warp.block->changes += access.kind != UPDATE;
    }
    TELL(*warp.block, accessed(access));
    return true;
}

// Call `perform` for each region that the addresses of some lanes are in.
template <class Perform> void visit(Access& access, u32 lanes, u32 base, s64 shift, bool is_short, Perform perform) {
    Warp& warp = *access.warp;
    u32 all = warp.lanes;
    for (; lanes; lanes &= ~access.lanes) {
        warp.activate(lanes);
        if (!(is_short ? locate<true> : locate<false>)(access, warp.registers + base, shift)) break;
        perform();
    }
    warp.activate(all);
}

template <class Perform>
void visit(Warp& warp, const Op& op, u32 lanes, u32 size, const void* values, Perform perform) {
    Access access;
    access.op = &op, access.warp = &warp, access.kind = op.kind, access.size = size, access.values = (const u8*)values;
    visit(access, lanes, op.from[0], op.value, op.space == SHARED, [&] { perform(access); });
}

// The commonest access, of one value in a buffer while nobody watches, in a single pass. Returns the lanes that are
// left for `visit`: all from the first that is elsewhere, or at fault.
template <class T, class Perform> u32 visit_quickly(Warp& warp, const Op& op, Perform perform) {
    const Launch& launch = warp.launch();
    if (warp.block->observers.size || op.items != 1 || op.space == SHARED) return warp.lanes;
    const u64* base = warp.at<u64>(op.from[0]);
    u64 slot = (base[first_of(warp.lanes)] + op.value) >> SLOT_BITS;
    if (slot >= launch.region_count || launch.regions[slot].space != GLOBAL) return warp.lanes;
    Region& region = launch.regions[slot];
    if (op.kind != READ && op.kind != POLL) region.written = true, warp.block->changes++;
    T* items = (T*)region.bytes;
    u64 shift = op.value - slot_address(slot), count = region.size / sizeof(T);
    FOR_LANES(lane, warp.lanes) {
        u64 index = __builtin_rotateright64(base[lane] + shift, __builtin_ctz(sizeof(T)));  // Huge if misaligned.
        if (index >= count) return rest;
        perform(lane, items[index]);
    }
    return 0;
}

// The op lists its `items` registers.
template <class T> __attribute__((noinline)) void load_watched(Warp& warp, const Op& op, u32 lanes) {
    visit(warp, op, lanes, op.items * sizeof(T), nullptr, [&](const Access& access) {
        for (u32 item = 0; item < op.items; item++) {
            Bits<T>* __restrict to = warp.at<Bits<T>>(warp.listed(op)[item]);
            const u8* from = access.bytes + item * sizeof(T);
            FOR_LANES(lane, access.lanes) to[lane] = *(const T*)(from + access.offset[lane]);
        }
    });
}

template <class T> void load(Warp& warp, const Op& op) {
    Bits<T>* to = warp.at<Bits<T>>(warp.listed(op)[0]);
    if (u32 left = visit_quickly<T>(warp, op, [=](u32 lane, T value) { to[lane] = value; }))
        load_watched<T>(warp, op, left);
}

template <class T> __attribute__((noinline)) void store_watched(Warp& warp, const Op& op, u32 lanes) {
    T staged[32 * 32 / sizeof(T)];
    const T* values = warp.at<T>(warp.listed(op)[0]);
    u32 items = op.items;
    if (items > 1 || sizeof(T) < 4) {
        for (u32 item = 0; item < items; item++)
            FOR_LANES(lane, lanes) staged[lane * items + item] = warp.at<Bits<T>>(warp.listed(op)[item])[lane];
        values = staged;
    }
    visit(warp, op, lanes, items * sizeof(T), values, [&](const Access& access) {
        u8* __restrict to = access.bytes;
        for (u32 item = 0; item < items; item++)
            FOR_LANES(lane, access.lanes) ((T*)(to + access.offset[lane]))[item] = values[lane * items + item];
    });
}

template <class T> void store(Warp& warp, const Op& op) {
    const Bits<T>* from = warp.at<Bits<T>>(warp.listed(op)[0]);
    if (u32 left = visit_quickly<T>(warp, op, [=](u32 lane, T& cell) { cell = from[lane]; }))
        store_watched<T>(warp, op, left);
}

// A kernel's parameter at a known offset.
template <class T> void load_parameter(Warp& warp, const Op& op) {
    Bits<T> values[32], value = *(const T*)(warp.launch().regions[PARAMETER_SLOT].bytes + op.value);
    for (u32 lane = 0; lane < 32; lane++) values[lane] = value;
    warp.put(op.to, values);
}

template <class T> void define_transfers(Handlers& ops, const char* type) {
    ops.add("ld", type, load<T>);
    ops.add("st", type, store<T>);
    ops.add("parameter", type, load_parameter<T>, sizeof(T) == 8);
}

// Keeps the format's address and the arguments that follow it, for Python to format.
inline void print(Warp& warp, const Op& op) {
    constexpr u32 MOST_LINES = 1000;
    Log& log = *warp.block->log;
    const Launch& launch = warp.launch();
    FOR_LANES(lane, warp.lanes) {
        log.add(warp.finding(PRINTED, op.site, lane));
        if (log.printed.size == MOST_LINES) continue;
        Printed& line = log.printed.grown_to(log.printed.size);
        line.format = warp.at<u64>(op.from[0])[lane];
        u64 offset = warp.at<u64>(op.from[1])[lane] - slot_address(LOCAL_SLOT);
        if (offset < launch.local_bytes)
            copy(line.arguments, warp.local + lane * local_stride(launch) + offset,
                 min<u64>(sizeof line.arguments, launch.local_bytes - offset));
    }
}

inline void define_memory(Handlers& ops) {
    define_transfers<u8>(ops, "b8");
    define_transfers<u16>(ops, "b16");
    define_transfers<u32>(ops, "b32");
    define_transfers<u64>(ops, "b64");
    ops.add("print", "", print);
}
