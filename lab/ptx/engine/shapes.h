// What Python and the engine both see. `shapes.py` reads this file, so it holds only enums and plain structs.
#pragma once
#include "base.h"

// Every buffer sits in the middle of its own slot of addresses, so that a stray access can be traced to it.
// Shared arrays have slots too, within the 32 bits of a shared address.
enum Slots { SLOT_BITS = 40, ARRAY_BITS = 22, SHARED_SLOT = 1, LOCAL_SLOT = 2, PARAMETER_SLOT = 3, FIRST_BUFFER = 16 };

// A register is 32 lanes of 32 or 64 bits, named by its byte offset. A predicate is all zeros or all ones.
enum Registers { REGISTER_BYTES = 128, ZERO = 0, SINK = 256, FIRST_REGISTER = 512 };

enum Space { NOWHERE, GLOBAL, CONSTANT, SHARED, LOCAL };

// POLL and SIGNAL are loads and stores that may meet an atomic.
// An ASYNC store is in flight until it has LANDED.
enum Kind { READ, POLL, WRITE, VOLATILE_WRITE, SIGNAL, UPDATE, ASYNC, LANDED };

// How an undefined operand reaches an op's result. An op that USES its operands acts on them, as on an address.
enum Flow {
    COMPUTES,
    SELECTS,
    ZERO_DECIDES,
    ONES_DECIDE,
    USES,
    SHUFFLES,
    POOLS,
    MULTIPLIES,
    REARRANGES,
    MOVES,
    LOW_HALF,
    HIGH_HALF,
    JOINS
};

// What the registers of a tensor core's matrix hold.
enum Elements { HALVES, BFLOATS, TENSOR_FLOATS, FLOATS };

enum Wait { NOBODY, LANES, SYNCWARP, BARRIER, ALIGNED_BARRIER };
enum Ending { GOES_ON, BRANCHES, SWITCHES };

// How much of the ways in which a kernel orders its threads goes beyond whole warps and whole blocks.
enum Ordering { WHOLE, PARTS_OF_WARPS, ANY };

// What an atomic or volatile site does, in the low bits: two commute if those are equal and no flag is set. One that
// ROUNDS leaves other bits in another order, and one that STEERS returns other values. One that SPINS waits in a loop
// for another thread, and so may meet a VOLATILE store, which is then a flag.
enum Algebra { ROUNDS = 256, STEERS = 512, BLOCK_SCOPE = 1024, VOLATILE = 2048, SPINS = 4096 };

enum Watch { COUNTS = 1, RACES = 2, VALUES = 4, TIMES = 8, NEEDS = 16 };
enum Use { NEEDED = 1, WRITTEN = 2 };
enum Progress { FINISHED, WANTS_BLOCKS, PAUSED, STOPPED };

enum Finds {
    NO_BUFFER,
    OUT_OF_BOUNDS,
    MISALIGNED,
    MISALIGNED_ROWS,
    OTHER_MASK,
    READ_ONLY,
    TRAP,
    REFUSED,
    LEFT_OUT,
    PART_OF_A_WARP,
    DEADLOCK,
    SPLIT_MEETING,
    ENDLESS,
    RACE,
    IN_FLIGHT,
    SOURCE_CHANGED,
    SAME_VALUE,
    ORDER,
    STEERING_ORDER,
    UNTRACKED,
    STRAYED,
    UNWRITTEN,
    UNSET,
    ABSENT_LANE,
    STALE,
    PRINTED
};

// A PTX instruction is one or more of these. `site` is its number, and `list` where further registers are listed:
// `listed_count` of them, the results first. A `read_only` load is of memory that the kernel does not write.
struct Op {
    u64 run;
    s64 value;
    u32 to;
    u32 from[4];
    u32 guard;
    u32 site;
    u32 list;
    u8 flow;
    u8 kind;
    u8 items;
    u8 space;
    u8 block_scope;
    u8 returns;
    u8 read_only;
    u8 is_float;
    u8 result_count;
    u8 listed_count;
};

// A basic block. One that waits holds a single instruction, and `awaited` are its mask, or its barrier and count.
// `polls` numbers the latches of loops that may be waiting for another thread, and `enters` the one that follows.
struct Code {
    u32 first;
    u32 last;
    u32 length;
    u32 ending;
    s32 next[2];
    u32 wait;
    u32 awaited[3];
    u32 is_latch;
    u32 polls;
    u32 enters;
};

// `unwritten` has a byte for each of the region's, or is null if all are defined. So has `uses`, if it is wanted.
struct Region {
    u8* bytes;
    u8* unwritten;
    u8* uses;
    u64 size;
    u32 space;
    u32 may_race;
    u32 must_be_set;
    u32 written;
    u32 updated;
};

struct Span {
    u32 begin;
    u32 end;
};

struct Constant {
    u64 bits;
    u32 at;
    u32 wide;
};

// The first case of something seen at a pair of sites. `slot` and `offset` are where in memory.
struct Finding {
    u64 times;
    u64 block;
    u64 other_block;
    s64 offset;
    u32 what;
    u32 site;
    u32 other_site;
    u32 thread;
    u32 other_thread;
    u32 slot;
    u32 size;
    u32 used;
};

struct Printed {
    u64 format;
    u8 arguments[256];
};

struct CodeCounts {
    u64 warps;
    u64 threads;
};

struct SiteCounts {
    u64 requests;
    u64 sectors;
    u64 global_lanes;
    u64 shared_lanes;
    u64 passes;
    u64 conflicts;
};

// A block to run, who watches it, and the `run` of neighbouring blocks that it belongs to.
struct Assignment {
    u64 block;
    u32 watch;
    u32 run;
};

// Passes through L1 or shared memory, the cycles that warps `waited`, and sectors: `fetched` from L2, `written` whole,
// `patched` in part, `updated` by atomics, `evicted` from L2 before they were used again, and met for the `first` time.
// Python says where an atomic `merges` the lanes that go to one address.
struct SiteTraffic {
    u64 merges;
    f64 passes;
    f64 waited;
    u64 fetched;
    u64 written;
    u64 patched;
    u64 updated;
    u64 evicted;
    u64 first;
};

// Distinct sectors. Those that are `far` were touched by more than one run of blocks.
struct RegionTraffic {
    u64 read;
    u64 written;
    u64 far;
};

// The warp instructions of a block, watched or not, and of its longest warp.
struct BlockCost {
    f32 instructions;
    f32 longest;
};

// A GPU and a kernel as timing.h needs them. Python fills in all down to `regions`. A cache's sectors are one warp's
// share of it. `hottest` are the cycles of atomics on one sector, within a run of blocks and across runs.
struct Model {
    f32 l1_cycles;
    f32 l2_cycles;
    f32 dram_cycles;
    f32 shared_cycles;
    f32 barrier_cycles;
    f32 branch_cycles;
    f32 atomic_cycles;
    f32 same_word_cycles;
    f32 least_passes;
    u32 l1_sectors;
    u32 l2_sectors;
    u32 shares_l1;
    u32 runs;
    f32* code_cycles;
    f32* code_branches;
    f32* op_cycles;
    SiteTraffic* sites;
    BlockCost* costs;
    RegionTraffic* regions;
    f64 block_cycles[2];
    f32 longest_block[2];
    f32 hottest[2];
    u32 hottest_site;
};

// Python fills in all down to `site_counts`, and the engine the rest. Reserved shared memory starts as zeros.
struct Launch {
    Op* ops;
    Code* codes;
    u32* lists;
    u32* algebras;
    Constant* constants;
    Span* arrays;
    Region* regions;
    u32 constant_count;
    u32 array_count;
    u32 region_count;
    u32 setup_begin;
    u32 setup_end;
    u32 register_bytes;
    u32 undefined_begin;
    u32 undefined_end;
    u32 local_bytes;
    u32 shared_bytes;
    u32 reserved_begin;
    u32 reserved_end;
    u32 polling_loops;
    u32 ordering;
    u32 grid[3];
    u32 block[3];
    u32 warps_per_wave;
    u32 poison;
    u8 lane_order[32];
    u8 wave_order[32];
    Model* model;
    CodeCounts* code_counts;
    SiteCounts* site_counts;
    u64 waves;
    u64 longest_wave;
    u64 contention;
    Finding* findings;
    u64 finding_count;
    Printed* printed;
    u64 printed_count;
};
