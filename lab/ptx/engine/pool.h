// Sets up blocks and warps as they start, in the memory of those that have ended.
#pragma once
#include "memory.h"

class Pool {
    Launch& launch;
    Log& log;
    const List<Observer*>& observers;  // In the order of the bits of `Watch`.
    List<Block*> blocks, spare_blocks;
    List<Warp*> warps, spare_warps;
    u32 started = 0;

  public:
    Pool(Launch& launch, Log& log, const List<Observer*>& observers) : launch(launch), log(log), observers(observers) {}

    ~Pool() {
        for (Block* block : blocks) free(block->shared), block->~Block(), free(block);
        for (Warp* warp : warps) free(warp->allocation), free(warp->local), warp->~Warp(), free(warp);
    }

    Block* start_block(Assignment assignment) {
        Block& block = spare_blocks.size ? *spare_blocks[--spare_blocks.size] : new_block();
        block.number = assignment.block;
        block.run = assignment.run;
        block.serial = started++;
        block.index[0] = block.number % launch.grid[0];
        block.index[1] = block.number / launch.grid[0] % launch.grid[1];
        block.index[2] = block.number / launch.grid[0] / launch.grid[1];
        block.alive = block.threads;
        block.trips = 0;
        fill(block.arrivals, 0, sizeof block.arrivals);
        poison(block.shared, launch.shared_bytes);
        fill(block.shared + launch.reserved_begin, 0, launch.reserved_end - launch.reserved_begin);
        for (u32 n = 0, width = 32 * launch.warps_per_wave; n < block.wave_count; n++) {
            Wave& wave = block.waves[n];
            wave.alive = ~0ull >> (64 - min(width, block.threads - n * width));
            wave.issued = 0;
            wave.ready.put(0, wave.alive);
            for (u32& trips : wave.trips) trips = 0;
        }
        block.observers.size = block.tracers.size = 0;
        FOR_LANES(n, assignment.watch) {
            block.observers.push(observers[n]);
            if (observers[n]->traces) block.tracers.push(observers[n]);
        }
        TELL(block, block_started(block));
        return &block;
    }

    void end_block(Block& block) {
        TELL(block, block_ended(block));
        for (u32 n = 0; launch.model && n < block.wave_count; n++) {
            BlockCost& cost = launch.model->costs[block.number];
            cost = {cost.instructions + block.waves[n].issued, max<f32>(cost.longest, block.waves[n].issued)};
        }
        spare_blocks.push(&block);
    }

    void start_warps(Block& block, Wave& wave) {
        for (u32 half = 0; half < 2 && wave.alive >> 32 * half; half++) {
            Warp& warp = spare_warps.size ? *spare_warps[--spare_warps.size] : new_warp(block);
            wave.warps[half] = &warp;
            warp.block = &block;
            warp.first = 32 * ((&wave - block.waves) * launch.warps_per_wave + half);
            warp.launched = wave.alive >> 32 * half;
            warp.traced = false;
            warp.flights.size = 0;
            number_threads(warp);
            poison(warp.registers + launch.undefined_begin, launch.undefined_end - launch.undefined_begin);
            poison(warp.local, 32 * local_stride(launch));
            TELL(block, warp_started(warp));
        }
    }

    void end_warps(Wave& wave) {
        for (Warp*& warp : wave.warps) {
            if (warp) spare_warps.push(warp);
            warp = nullptr;
        }
    }

  private:
    void poison(u8* bytes, u64 size) const {
        u32 word = launch.poison;
        for (u64 at = 0; at < (size + 3) / 4; at++) ((u32*)bytes)[at] = word;
    }

    void number_threads(Warp& warp) const {
        u32 width = launch.block[0], height = launch.block[1], first = warp.first;
        if (height * launch.block[2] == 1) {
            for (u32 lane = 0; lane < 32; lane++) warp.thread[0][lane] = first + lane;
            return;
        }
        u32 x = first % width, y = first / width % height, z = first / width / height;
        for (u32 lane = 0; lane < 32; lane++) {
            warp.thread[0][lane] = x, warp.thread[1][lane] = y, warp.thread[2][lane] = z;
            if (++x == width) x = 0, y++;
            if (y == height) y = 0, z++;
        }
    }

    Block& new_block() {
        Block& block = *zeros<Block>(1);
        block.launch = &launch;
        block.log = &log;
        block.id = blocks.size;
        block.threads = launch.block[0] * launch.block[1] * launch.block[2];
        block.wave_count = (block.threads - 1) / (32 * launch.warps_per_wave) + 1;
        block.shared = zeros<u8>(launch.shared_bytes + 4);
        for (u32 n = 0; n < block.wave_count; n++) block.waves[n].trips.grown_to(launch.polling_loops);
        blocks.push(&block);
        return block;
    }

    Warp& new_warp(Block& block) {
        constexpr u64 CACHE_LINE = 64;
        Warp& warp = *zeros<Warp>(1);
        warp.id = warps.size;
        warp.allocation = zeros<u8>(launch.register_bytes + CACHE_LINE);
        warp.registers = (u8*)((u64(warp.allocation) + CACHE_LINE - 1) & -CACHE_LINE);
        warp.local = zeros<u8>(32 * local_stride(launch));
        for (u32 n = 0; n < launch.constant_count; n++) {
            Constant constant = launch.constants[n];
            for (u32 lane = 0; lane < 32; lane++)
                if (constant.wide)
                    warp.at<u64>(constant.at)[lane] = constant.bits;
                else
                    warp.at<u32>(constant.at)[lane] = constant.bits;
        }
        warp.block = &block;
        warp.activate(ALL_LANES);
        for (u32 n = launch.setup_begin; n < launch.setup_end; n++) Handler(launch.ops[n].run)(warp, launch.ops[n]);
        warps.push(&warp);
        return warp;
    }
};
