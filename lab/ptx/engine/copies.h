// Asynchronous copies from global to shared memory. The bytes move at once, and observers learn when they may be read.
#pragma once
#include "memory.h"

// Sources: the shared address, the global address, and how many of the `items` bytes to read. The rest are zeros.
inline void copy_async(Warp& warp, const Op& op) {
    u8 staged[32 * 16] = {};
    const u32* wanted = warp.at(op.from[2]);
    Access source;
    source.op = &op, source.warp = &warp, source.kind = READ;
    u32 whole = 0;
    FOR_LANES(lane, warp.lanes) whole |= u32(wanted[lane] >= op.items) << lane;
    source.size = op.items;
    visit(source, whole, op.from[1], 0, false, [&] {
        FOR_LANES(lane, source.lanes) copy(staged + lane * op.items, source.bytes + source.offset[lane], op.items);
    });
    source.size = 1;
    FOR_LANES(lane, warp.lanes & ~whole) {
        for (u32 byte = 0; byte < wanted[lane]; byte++)
            visit(source, 1u << lane, op.from[1], byte, false,
                  [&] { staged[lane * op.items + byte] = source.bytes[source.offset[lane]]; });
    }
    visit(warp, op, warp.lanes, op.items, staged, [&](const Access& access) {
        FOR_LANES(lane, access.lanes) {
            copy(access.bytes + access.offset[lane], staged + lane * op.items, op.items);
            warp.flights.push({&op, warp.at<u64>(op.from[1])[lane], lane, u32(access.offset[lane]), op.items,
                               min<u32>(wanted[lane], op.items), warp.groups[lane]});
        }
    });
}

inline void commit_copies(Warp& warp, const Op&) {
    FOR_LANES(lane, warp.lanes) warp.groups[lane]++;
}

// A copy may read its source at any time until it is waited for.
inline void vet_source(Warp& warp, const Flight& flight) {
    u32 slot = flight.source >> SLOT_BITS;
    if (!flight.wanted || warp.block->log->stopped || !warp.launch().regions[slot].written) return;
    Finding found = warp.finding(SOURCE_CHANGED, flight.op->site, flight.lane);
    found.slot = slot, found.offset = flight.source - slot_address(slot);
    if (!equal(warp.launch().regions[slot].bytes + found.offset, warp.block->shared + flight.offset, flight.wanted))
        warp.block->log->add(found);
}

// All but the newest `value` committed groups land.
inline void await_copies(Warp& warp, const Op& op) {
    Access access = {.warp = &warp, .kind = LANDED, .space = SHARED, .slot = SHARED_SLOT, .bytes = warp.block->shared};
    u64 kept = 0;
    for (Flight flight : warp.flights) {
        if (!(warp.lanes >> flight.lane & 1) || flight.group + op.value >= warp.groups[flight.lane]) {
            warp.flights[kept++] = flight;
            continue;
        }
        vet_source(warp, flight);
        access.op = flight.op, access.size = flight.size, access.lanes = 1u << flight.lane;
        access.offset[flight.lane] = flight.offset;
        TELL(*warp.block, accessed(access));
    }
    warp.flights.size = kept;
}

inline void define_copies(Handlers& ops) {
    ops.add("copy_async", "", copy_async);
    ops.add("commit_copies", "", commit_copies);
    ops.add("await_copies", "", await_copies);
}
