// Support for kernels in which a thread block works on a few consecutive worlds.
//
// A world's array of vectors is a row in global memory. If each thread stored its own vector, every instruction would
// write parts of many sectors. So results are staged in shared memory, and the block stores whole rows together.
//
// world_blocks.py defines these macros:
//   THREADS, WORLDS  threads and worlds per block
//   BATCHED          whether any `Parameter` differs between worlds
#pragma once

// A field of the model, which may be randomised. A world uses row `world % rows`.
template <class T> struct Parameter {
    const char* values;
    unsigned rows, row_bytes;

    __device__ T operator()(unsigned world, unsigned index = 0) const {
        const size_t row = BATCHED ? world % rows : 0;
        return reinterpret_cast<const T*>(values + row * row_bytes)[index];
    }
};

// One body, dof or the like, in one world.
struct Item {
    unsigned world;  // Among all worlds.
    unsigned slot;   // The same world, among those of the block.
    unsigned index;
};

// An array in shared memory, with a row of COUNT elements for each world of the block.
template <class T, int COUNT> struct alignas(16) Staged {
    T rows[WORLDS][COUNT ? COUNT : 1];

    __device__ T& operator[](Item item) { return rows[item.slot][item.index]; }
};

struct Block {
    unsigned first_world, world_count;

    __device__ explicit Block(unsigned worlds)
        : first_world(blockIdx.x * WORLDS), world_count(min(worlds - first_world, WORLDS)) {}

    // Calls `function` for each of COUNT items in each world. Neighbouring threads take neighbouring items.
    template <int COUNT, class Function> __device__ void for_each(Function function) const {
        if constexpr (COUNT > 0) {
#pragma unroll
            for (unsigned start = 0; start < WORLDS * COUNT; start += THREADS) {
                const unsigned n = start + threadIdx.x;
                if (n < world_count * COUNT) function(Item{first_world + n / COUNT, n / COUNT, n % COUNT});
            }
        }
    }

    // Copies staged rows to their worlds' rows of an array that is aligned to 16 bytes.
    template <class T, int COUNT> __device__ void store(T (*array)[COUNT], const Staged<T, COUNT>& staged) const {
        constexpr unsigned ROW_BYTES = COUNT * sizeof(T);
        if (WORLDS * ROW_BYTES % sizeof(float4) == 0 && world_count == WORLDS) {
            copy<float4>(array + first_world, &staged, WORLDS * ROW_BYTES);
        } else {
            copy<float>(array + first_world, &staged, world_count * ROW_BYTES);
        }
    }

  private:
    template <class Word> static __device__ void copy(void* destination, const void* source, unsigned bytes) {
#pragma unroll 1
        for (unsigned n = threadIdx.x; n < bytes / sizeof(Word); n += THREADS)
            static_cast<Word*>(destination)[n] = static_cast<const Word*>(source)[n];
    }
};
