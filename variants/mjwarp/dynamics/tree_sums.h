// Sums over a kinematic tree, with one thread for each (world, component of the vectors).
//
// The template arguments are each node's parent, or -1 for a root, and a parent comes before its children.
// The loops are unrolled, so the partial sums are in registers, and no load waits for another.
// The pointers are to the rows of the block's worlds. `terms` may be `sums`.
#pragma once

#include "../../rigid/world_blocks.h"

template <class T> __device__ float& component_of(T& vector, Item component) {
    return ((float*)&vector)[component.index];
}

// Gives each node the sum of its own term and those of its descendants.
template <int... PARENTS, class T, int NODES>
__device__ void sum_subtrees(Block block, const T (*terms)[NODES], T (*sums)[NODES]) {
    block.for_each<sizeof(T) / sizeof(float)>([&](Item component) {
        constexpr int parents[NODES] = {PARENTS...};
        float children[NODES] = {};
#pragma unroll
        for (int node = NODES - 1; node >= 0; node--) {
            const float sum = component_of(terms[component.slot][node], component) + children[node];
            component_of(sums[component.slot][node], component) = sum;
            if (parents[node] >= 0) children[parents[node]] += sum;
        }
    });
}

// Gives each node the sum of its own term and those of its ancestors.
template <int... PARENTS, class T, int NODES>
__device__ void sum_ancestors(Block block, const T (*terms)[NODES], T (*sums)[NODES]) {
    block.for_each<sizeof(T) / sizeof(float)>([&](Item component) {
        constexpr int parents[NODES] = {PARENTS...};
        float path[NODES];
#pragma unroll
        for (int node = 0; node < NODES; node++) {
            path[node] = component_of(terms[component.slot][node], component);
            if (parents[node] >= 0) path[node] += path[parents[node]];
            component_of(sums[component.slot][node], component) = path[node];
        }
    });
}
