// Finding the memory that an access means, and loads and stores.
#pragma once
#include "handlers.h"

constexpr u64 slot_address(u64 slot) { return (slot << SLOT_BITS) + (1ull << (SLOT_BITS - 1)); }
inline u64 local_stride(const Launch& launch) { return (launch.local_bytes + 31) & ~31u; }

// Each lane's generic address: a register plus the op's value. Shared addresses have 32 bits, and wrap.
inline void addresses_of(const Warp& warp, u32 base, s64 shift, bool shared, u64* __restrict address) {
    if (shared)
        for (u32 lane = 0; lane < 32; lane++) address[lane] = slot_address(SHARED_SLOT) + s32(warp.at(base)[lane] + shift);
    else
        for (u32 lane = 0; lane < 32; lane++) address[lane] = warp.at<u64>(base)[lane] + shift;
}

// The slot of one lane's address, or for shared memory its array's: what lies within `reach` of `origin`.
struct Place {
    u64 origin, reach, size;
    Span array;
};

inline bool find_place(Access& access, u64 address, Place& place) {
    const Launch& launch = access.warp->launch();
    access.slot = address >> SLOT_BITS;
    if (access.slot >= launch.region_count || launch.regions[access.slot].space == NOWHERE) return false;
    const Region& region = launch.regions[access.slot];
    access.space = region.space;
    access.bytes = region.space == SHARED ? access.warp->block->shared : region.space == LOCAL ? access.warp->local : region.bytes;
    place = {slot_address(access.slot), 1ull << (SLOT_BITS - 1), region.size};
    if (region.space == SHARED) {
        u64 array = (address - place.origin + (1 << (ARRAY_BITS - 1))) >> ARRAY_BITS;
        if (array >= launch.array_count) array = 0;
        else place.reach = 1 << (ARRAY_BITS - 1);
        place.origin += array << ARRAY_BITS;
        place.array = launch.arrays[array];
    }
    return true;
}

// Some lane is out of place. Leave out those that are in other regions, and report the rest. False on a fault.
__attribute__((noinline)) inline bool sort_out(Access& access, const Place& place) {
    Log& log = *access.warp->block->log;
    FOR_LANES(lane, access.lanes) {
        s64 offset = access.offset[lane];
        if (offset + place.reach >= 2 * place.reach) {
            access.lanes &= ~(1u << lane);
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

// Narrow `access.lanes` to those in the same region as the first, check them, and tell the observers.
// Lanes that are left out get offset zero. False on a fault.
inline bool locate(Access& access, const u64* address) {
    Warp& warp = *access.warp;
    u32 first = first_of(access.lanes);
    Place place;
    if (!find_place(access, address[first], place)) {
        access.offset[first] = address[first];
        warp.block->log->stop(finding_at(NO_BUFFER, access, first));
        return false;
    }
    s64 low = access.space == SHARED ? place.array.begin : 0;
    s64 high = (access.space == SHARED ? place.array.end : place.size) - access.size;
    u64 signs = 0, bits = 0, lanes = access.lanes;
    for (u64 lane = 0; lane < 32; lane++) {
        u64 on = -(lanes >> lane & 1), offset = address[lane] - place.origin;
        signs |= (offset - low | high - offset) & on;
        bits |= access.offset[lane] = offset & on;
    }
    if ((s64(signs) < 0 || bits & (access.size - 1)) && !sort_out(access, place)) return false;
    if (access.space == LOCAL)
        for (u64 lane = 0, stride = local_stride(warp.launch()); lane < 32; lane++) access.offset[lane] += lane * stride;
    if (access.writes()) {
        if (access.space == CONSTANT) {
            warp.block->log->stop(finding_at(READ_ONLY, access, first));
            return false;
        }
        warp.launch().regions[access.slot].written = true;
        warp.block->changes += access.kind != UPDATE;
    }
    TELL(*warp.block, accessed(access));
    return true;
}

// Call `perform` for each region that the lanes' addresses are in.
template <class Perform> void visit(Access& access, u32 lanes, const u64* address, Perform perform) {
    for (; lanes; lanes &= ~access.lanes) {
        access.lanes = lanes;
        if (!locate(access, address)) return;
        perform();
    }
}

template <class Perform> void visit(Warp& warp, const Op& op, u32 size, const void* values, Perform perform) {
    u64 address[32];
    addresses_of(warp, op.from[0], op.value, op.space == SHARED, address);
    Access access;
    access.op = &op, access.warp = &warp, access.kind = op.kind, access.size = size, access.values = (const u8*)values;
    visit(access, warp.lanes, address, [&] { perform(access); });
}

// The op lists its `items` registers.
template <class T> void load(Warp& warp, const Op& op) {
    visit(warp, op, op.items * sizeof(T), nullptr, [&](const Access& access) {
        for (u32 item = 0; item < op.items; item++) {
            Bits<T>* __restrict to = warp.at<Bits<T>>(warp.listed(op)[item]);
            const u8* from = access.bytes + item * sizeof(T);
            if (access.lanes == ALL_LANES)
                for (u32 lane = 0; lane < 32; lane++) to[lane] = *(const T*)(from + access.offset[lane]);
            else
                FOR_LANES(lane, access.lanes) to[lane] = *(const T*)(from + access.offset[lane]);
        }
    });
}

template <class T> void store(Warp& warp, const Op& op) {
    T staged[32 * 32 / sizeof(T)];
    const T* values = warp.at<T>(warp.listed(op)[0]);
    u32 items = op.items;
    if (items > 1 || sizeof(T) < 4) {
        for (u32 item = 0; item < items; item++)
            FOR_LANES(lane, warp.lanes) staged[lane * items + item] = warp.at<Bits<T>>(warp.listed(op)[item])[lane];
        values = staged;
    }
    visit(warp, op, items * sizeof(T), values, [&](const Access& access) {
        u8* __restrict to = access.bytes;
        for (u32 item = 0; item < items; item++)
            FOR_LANES(lane, access.lanes) ((T*)(to + access.offset[lane]))[item] = values[lane * items + item];
    });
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
            copy(line.arguments, warp.local + lane * local_stride(launch) + offset, min<u64>(sizeof line.arguments, launch.local_bytes - offset));
    }
}

inline void define_memory(Handlers& ops) {
    define_transfers<u8>(ops, "b8");
    define_transfers<u16>(ops, "b16");
    define_transfers<u32>(ops, "b32");
    define_transfers<u64>(ops, "b64");
    ops.add("print", "", print);
}
