// Compresses the parts of a large buffer's shadow that a launch has left behind. Nothing is lost.
//
// A shadow takes several times the size of its buffer, and most launches move through a buffer once.
// So the buffer is divided into chunks, and all but the chunks that were reached last are packed.
// An access to a packed chunk unpacks it for good. So a launch that jumps about packs each chunk at most once.
#pragma once
#include "shadow_memory.h"

extern "C" int getpagesize();
extern "C" int madvise(void* start, size_t bytes, int advice);

class ShadowPacker {
    static constexpr u64 MIN_BUFFER_BYTES = 32 << 20;  // The shadow of a smaller buffer is never packed.
    static constexpr u32 CHUNK_BITS = 18;              // A chunk has 2^CHUNK_BITS bytes of its buffer.
    static constexpr u32 RECENT_CHUNKS = 64;
    static constexpr u32 COLUMN_COUNT = 1 + 2 * SET_COUNT;
    static constexpr u32 MAX_RUN_LENGTH = 1023;
    static constexpr int MADV_DONTNEED = 4;

    // One epoch for each cell of a chunk, as a word: its last write, or one of the two in a set's pair.
    struct Column {
        u64* words;
        u32 stride;
        u32 length;  // It is 0 if the shadow has no such array.

        u64& operator[](u64 cell) const { return words[cell * stride]; }
    };

    // Consecutive cells of a column whose words differ by a constant, as those of neighbouring threads do.
    struct EpochRun {
        u64 first;
        s32 step;
        u32 cell : CHUNK_BITS;
        u32 column : 4;
        u32 length : 10;
    };

    struct Chunk {
        u32 slot;
        u32 number;      // Within its buffer.
        EpochRun* runs;  // Null unless it is packed. Cells that no run covers are empty.
        u64 run_count;
    };

    List<Shadow>& shadows;  // By slot.
    List<Chunk> chunks;     // In the order in which the launch reached them.
    HashTable positions;    // For a slot and a chunk's number, 1 plus its index in `chunks`.
    u64 next_to_pack = 0;
    List<EpochRun> found_runs;  // Scratch space for `pack`.

  public:
    explicit ShadowPacker(List<Shadow>& buffer_shadows) : shadows(buffer_shadows) {}
    ~ShadowPacker() { forget_chunks(); }

    static bool handles(const Shadow& shadow) { return shadow.size >= MIN_BUFFER_BYTES; }

    // Free the shadows of the large buffers. Accesses of earlier launches do not matter, and need not be packed.
    void on_launch_start() {
        forget_chunks();
        for (Shadow& shadow : shadows)
            if (handles(shadow)) shadow.release();
    }

    // Make the cells of an access ready for use.
    __attribute__((noinline)) void prepare_for(const Access& access) {
        while (chunks.size - next_to_pack > RECENT_CHUNKS) pack(chunks[next_to_pack++]);
        if (lowest_bit(access.size) < shadows[access.slot].cell_bits) {  // All of its cells are about to be split.
            for (Chunk& chunk : chunks)
                if (chunk.slot == access.slot) unpack(chunk);
        }
        u32 previous = ~0u;
        FOR_LANES(lane, access.lanes) {
            u32 first = access.offset[lane] >> CHUNK_BITS;
            u32 last = (access.offset[lane] + access.size - 1) >> CHUNK_BITS;
            if (first != previous) reach(access.slot, first);
            if (last != first) reach(access.slot, last);
            previous = last;
        }
    }

  private:
    void reach(u32 slot, u32 number) {
        u32& position = positions[u64(slot) << 32 | number];
        if (!position) {
            chunks.push({slot, number});
            position = chunks.size;
        }
        unpack(chunks[position - 1]);
    }

    void forget_chunks() {
        for (Chunk& chunk : chunks) free(chunk.runs);
        chunks.clear();
        positions.clear();
        next_to_pack = 0;
    }

    // Column 0 has the last writes. Each set has two more.
    Column column_of(const Chunk& chunk, u32 number) const {
        const Shadow& shadow = shadows[chunk.slot];
        u64* words = number ? (u64*)shadow.sets[(number - 1) / 2] : (u64*)shadow.last_writes;
        if (!words) return {};
        u32 stride = number ? 2 : 1;
        u32 cells = 1 << (CHUNK_BITS - shadow.cell_bits);
        u64 first = u64(chunk.number) * cells;
        u32 length = min<u64>(cells, (shadow.size >> shadow.cell_bits) - first);
        return {words + first * stride + (number ? (number - 1) % 2 : 0), stride, length};
    }

    // Replace a chunk's cells by runs, unless that would save less than half of their memory.
    void pack(Chunk& chunk) {
        found_runs.clear();
        u64 unpacked_bytes = 0;
        for (u32 number = 0; number < COLUMN_COUNT; number++) {
            Column column = column_of(chunk, number);
            find_runs(column, number);
            unpacked_bytes += column.length * sizeof(u64);
        }
        u64 packed_bytes = found_runs.size * sizeof(EpochRun);
        if (2 * packed_bytes >= unpacked_bytes) return;
        chunk.runs = zeros<EpochRun>(found_runs.size);
        if (!chunk.runs) return;
        chunk.run_count = found_runs.size;
        copy(chunk.runs, found_runs.items, packed_bytes);
        release_pages(column_of(chunk, 0));
        for (u32 set = 0; set < SET_COUNT; set++) release_pages(column_of(chunk, 1 + 2 * set));
    }

    void find_runs(Column column, u32 column_number) {
        for (u32 cell = 0; cell < column.length; cell++) {
            if (!column[cell]) continue;
            EpochRun run = {.first = column[cell], .cell = cell, .column = column_number, .length = 1};
            if (cell + 1 < column.length) run.step = column[cell + 1] - column[cell];
            // If the step has lost bits, the next cell differs from what the run gives, and so ends it.
            while (run.length < MAX_RUN_LENGTH && cell + 1 < column.length && column[cell + 1] &&
                   column[cell + 1] == column[cell] + s64(run.step)) {
                run.length++;
                cell++;
            }
            found_runs.push(run);
        }
    }

    // Give the whole pages under a column back to the system. Each then holds zeros, or else what it held before.
    static void release_pages(Column column) {
        u64 page_bytes = getpagesize();
        u64 start = (u64(column.words) + page_bytes - 1) & -page_bytes;
        u64 end = u64(column.words + column.length * column.stride) & -page_bytes;
        if (start < end) madvise((void*)start, end - start, MADV_DONTNEED);
    }

    void unpack(Chunk& chunk) {
        if (!chunk.runs) return;
        for (u64 index = 0; index < chunk.run_count; index++) {
            EpochRun run = chunk.runs[index];
            Column column = column_of(chunk, run.column);
            for (u32 n = 0; n < run.length; n++) column[run.cell + n] = run.first + s64(run.step) * n;
        }
        free(chunk.runs);
        chunk.runs = nullptr;
    }
};
