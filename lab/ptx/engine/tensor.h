// Tensor cores. Which lane holds which element is in tables that `tensor.py` makes, at the op's `value` in the lists.
#pragma once
#include "floats.h"

// D = A B + C. Its four matrices are in the order D, A, B, C, here and among the registers that the op lists.
struct Product {
    u32 m, n, k, kinds[4], registers[4], positions[];

    static constexpr u32 MOST_ELEMENTS = 512;
    static const Product& of(const Warp& warp, const Op& op) {
        return *(const Product*)(warp.launch().lists + op.value);
    }
    u32 elements_per_lane(u32 matrix) const { return kinds[matrix] <= BFLOATS ? 2 : 1; }

    // Call `visit` with each register of a matrix, as its offset, and the positions of its elements, lane by lane.
    template <class Visit> void each_register(const u32* listed, u32 matrix, Visit visit) const {
        const u32* at = positions;
        for (u32 before = 0; before < matrix; before++)
            listed += registers[before], at += 32 * registers[before] * elements_per_lane(before);
        for (u32 n = 0; n < registers[matrix]; n++) visit(listed[n], at + 32 * n * elements_per_lane(matrix));
    }
};

inline void unpack(const Warp& warp, const Op& op, u32 matrix, f32* to) {
    const Product& product = Product::of(warp, op);
    u32 kind = product.kinds[matrix];
    product.each_register(warp.listed(op), matrix, [&](u32 offset, const u32* positions) {
        if (kind == HALVES)
            for (u32 n = 0; n < 64; n++) to[positions[n]] = from_half(warp.at<u16>(offset)[n]);
        else if (kind == BFLOATS)
            for (u32 n = 0; n < 64; n++) to[positions[n]] = from_bfloat(warp.at<u16>(offset)[n]);
        else  // The lowest 13 bits of a tf32 are ignored.
            for (u32 n = 0; n < 32; n++)
                to[positions[n]] = as<f32>(warp.at(offset)[n] & (kind == FLOATS ? ~0u : ~0u << 13));
    });
}

// The ISA leaves the order and the rounding of the sum open. Here it is rounded once.
inline void multiply(Warp& warp, const Op& op) {
    using Floats = f32 __attribute__((ext_vector_type(8)));
    using Doubles = f64 __attribute__((ext_vector_type(8)));
    const Product& product = Product::of(warp, op);
    alignas(Floats) f32 a[Product::MOST_ELEMENTS], b[Product::MOST_ELEMENTS], c[Product::MOST_ELEMENTS];
    unpack(warp, op, 1, a), unpack(warp, op, 2, b), unpack(warp, op, 3, c);
    u32 m = product.m, n = product.n, k = product.k;
    for (u32 row = 0; row < m; row++)
        for (u32 column = 0; column < n; column += 8) {
            Floats& sums = *(Floats*)(c + row * n + column);
            Doubles total = __builtin_convertvector(sums, Doubles);
            for (u32 along = 0; along < k; along++)
                total += f64(a[row * k + along]) * __builtin_convertvector(*(Floats*)(b + along * n + column), Doubles);
            sums = __builtin_convertvector(total, Floats);
        }
    product.each_register(warp.listed(op), 0, [&](u32 offset, const u32* positions) {
        if (product.kinds[0] == HALVES)
            for (u32 half = 0; half < 64; half++) warp.at<u16>(offset)[half] = to_half(c[positions[half]]);
        else
            for (u32 lane = 0; lane < 32; lane++) warp.at<f32>(offset)[lane] = c[positions[lane]];
    });
}

// Each half of the `items` results is a half of one of the inputs, which the table numbers by register, lane and half.
inline void rearrange(Warp& warp, const Op& op) {
    const u32 *listed = warp.listed(op), *table = warp.launch().lists + op.value;
    for (u32 item = 0; item < op.items; item++, table += 64) {
        u16* __restrict to = warp.at<u16>(listed[item]);
        for (u32 half = 0; half < 64; half++)
            to[half] = warp.at<u16>(listed[op.items + table[half] / 64])[table[half] % 64];
    }
}

inline void define_tensor_ops(Handlers& ops) {
    ops.add("mma", "", multiply);
    ops.add("rearrange", "", rearrange);
    ops.add("by_lane", "", [](Warp& warp, const Op& op) { warp.put(op.to, warp.launch().lists + op.value); });
    ops.add("whole_warp", "", [](Warp& warp, const Op& op) {
        if (warp.lanes != ALL_LANES) warp.block->log->stop(warp.finding(PART_OF_A_WARP, op.site, first_of(warp.lanes)));
    });
}
