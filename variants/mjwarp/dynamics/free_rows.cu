// Copies the listed entries of each world's M into another matrix, with one thread per entry.
//
// free_rows.py defines the macros ENTRIES, which is the length of M, and COPIED, which is that of the list.
#include "../../rigid/world_blocks.h"

extern "C" __global__ void copy_entries(unsigned worlds, const int* __restrict__ copied, const float (*M)[ENTRIES],
                                        float (*destination)[ENTRIES]) {
    Block(worlds).for_each<COPIED>([&](Item item) {
        const int entry = copied[item.index];
        destination[item.world][entry] = M[item.world][entry];
    });
}
