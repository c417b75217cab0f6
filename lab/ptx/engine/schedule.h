// Runs a launch. Blocks go one after another, and so do the warps of a block, each until it must wait.
// A warp always runs the lowest basic block at which lanes stand, which brings them together as early as can be.
#pragma once
#include "handlers.h"
#include "pool.h"
#include "waiting.h"

constexpr s32 EXIT = -1;

class Scheduler {
    // In all the loops of one block. A loop that does nothing reaches it in about a second.
    static constexpr u64 MOST_TRIPS = 1 << 26;
    // After these trips, a loop that may be waiting for another thread lets others run.
    static constexpr u32 FRUITLESS_POLLS = 512;
    // Rounds in which only such loops run before another block does: if they change no memory, and if they do.
    static constexpr u32 IDLE_ROUNDS = 4, BUSY_ROUNDS = 1 << 14;
    // As many as a large GPU holds at once.
    static constexpr u64 MOST_RESIDENT_THREADS = 1 << 18;

    Launch& launch;
    Log& log;
    Pool pool;
    List<Block*> parked;
    u64 next_parked = 0;
    Block* current = nullptr;
    s64 fuel = 0;

  public:
    const Assignment *pending = nullptr, *pending_end = nullptr;
    bool more_to_come = true;

    Scheduler(Launch& launch, Log& log, const List<Observer*>& observers)
        : launch(launch), log(log), pool(launch, log, observers) {}

    // Go on for about so many instructions.
    Progress proceed(s64 instructions) {
        for (fuel = instructions; fuel > 0;) {
            if (!current) {
                bool has_room =
                    (parked.size + 1) * launch.block[0] * launch.block[1] * launch.block[2] <= MOST_RESIDENT_THREADS;
                if (has_room && pending != pending_end)
                    current = pool.start_block(*pending++);
                else if (has_room && more_to_come)
                    return WANTS_BLOCKS;
                else if (parked.size)
                    current = unpark();
                else
                    return FINISHED;
            }
            run(*current);
            if (log.stopped) return STOPPED;
        }
        return PAUSED;
    }

  private:
    Block* unpark() {
        u64 at = next_parked++ % parked.size;
        Block* block = parked[at];
        parked[at] = parked.last();
        parked.size--;
        block->trips += parked.size;  // So that many blocks that wait for ever are given up as soon as one.
        TELL(*block, block_resumed(*block));
        return block;
    }

    // Until the block ends, is parked, or the fuel runs out.
    void run(Block& block) {
        for (u32 rounds = 0, idle = 0;;) {
            u64 changes = block.changes;
            for (u32 turn = 0; turn < block.wave_count; turn++) {
                run(block, block.waves[launch.wave_order[turn]]);
                if (log.stopped || fuel <= 0) return;
            }
            if (!block.alive) {
                pool.end_block(block);
                break;
            }
            bool opened = open_barriers(block), polling = resume_polling(block);
            if (!opened && !polling) return report_deadlock(block);
            if (!polling) continue;
            idle = block.changes == changes ? idle + 1 : 0;
            if (idle >= IDLE_ROUNDS || ++rounds >= BUSY_ROUNDS) {
                parked.push(&block);
                break;
            }
        }
        current = nullptr;
    }

    static bool resume_polling(Block& block) {
        bool any = false;
        for (u32 n = 0; n < block.wave_count; n++)
            for (Wave& wave = block.waves[n]; wave.polling.size; any = true) {
                Path path = wave.polling.pop();
                wave.ready.put(path.at, path.lanes);
            }
        return any;
    }

    void run(Block& block, Wave& wave) {
        if (!wave.alive) return;
        if (!wave.warps[0]) pool.start_warps(block, wave);
        while (fuel > 0 && !log.stopped && (wave.ready.size || (wave.waiting.size && regroup(block, wave))))
            advance(block, wave, wave.ready.pop());
        if (!wave.alive) pool.end_warps(wave);
    }

    // Run lanes for as long as they stay together and nobody is behind them.
    void advance(Block& block, Wave& wave, Path path) {
        while (true) {
            const Code& code = launch.codes[path.at];
            if (code.wait && !(path.lanes = admit(block, wave, path))) return;
            s32 next = code.next[0];
            if (code.is_latch) {
                if (++block.trips > MOST_TRIPS)
                    return log.stop(finding_on(ENDLESS, block, wave, {u32(next), path.lanes}));
                if (code.polls && ++wave.trips[code.polls] > FRUITLESS_POLLS) return wave.polling.put(next, path.lanes);
            } else {
                wave.warps[0]->code = &code;
                TELL(block, issued(*wave.warps[0], path.at, path.lanes));
                execute(block, wave, code, path.lanes);
                wave.issued += code.length;
                fuel -= code.length;
                if (code.enters) wave.trips[code.enters] = 0;
                if (code.ending == SWITCHES) return follow_switch(block, wave, code, path.lanes);
                if (code.ending == BRANCHES) {
                    u64 taken =
                        (wave.warps[0]->taken | (wave.warps[1] ? u64(wave.warps[1]->taken) << 32 : 0)) & path.lanes;
                    if (taken && taken != path.lanes) {
                        send(block, wave, code.next[0], taken);
                        return send(block, wave, code.next[1], path.lanes & ~taken);
                    }
                    next = code.next[!taken];
                }
            }
            if (next == EXIT || fuel <= 0 || log.stopped || !wave.ready.all_after(next))
                return send(block, wave, next, path.lanes);
            path.at = next;
        }
    }

    static void send(Block& block, Wave& wave, s32 to, u64 lanes) {
        if (to != EXIT) return wave.ready.put(to, lanes);
        wave.alive &= ~lanes;
        block.alive -= count_of(lanes);
    }

    // The block's `next` are where its targets are listed, and how many.
    void follow_switch(Block& block, Wave& wave, const Code& code, u64 lanes) {
        for (u32 half = 0; half < 2; half++)
            FOR_LANES(lane, half_of(lanes, half)) {
                u32 choice = min<u32>(wave.warps[half]->choice[lane], code.next[1] - 1);
                send(block, wave, launch.lists[code.next[0] + choice], 1ull << (32 * half + lane));
            }
    }

    void execute(Block& block, Wave& wave, const Code& code, u64 lanes) {
        const Op *op = launch.ops + code.first, *end = launch.ops + code.last;
        if (!wave.warps[1]) {
            Warp& warp = *wave.warps[0];
            warp.activate(lanes);
            for (block.issue++; op != end; op++) step(warp, *op);
            return;
        }
        for (u32 half = 0; half < 2; half++) wave.warps[half]->activate(half_of(lanes, half));
        for (block.issue++; op != end; op++)
            for (Warp* warp : wave.warps)
                if (warp->lanes) step(*warp, *op);
    }

    static void step(Warp& warp, const Op& op) {
        if (op.guard || warp.traced) return step_with_care(warp, op);
        Handler(op.run)(warp, op);
    }

    __attribute__((noinline)) static void step_with_care(Warp& warp, const Op& op) {
        u32 lanes = warp.lanes;
        if (warp.traced)
            for (Observer* tracer : warp.block->tracers) tracer->computing(warp, op);
        if (op.guard) warp.activate(lanes & packed(warp.at(op.guard)));
        if (warp.lanes) Handler(op.run)(warp, op);
        warp.activate(lanes);
    }
};
