// The list of the pairs of geoms that may touch, with one warp per world.
//
// Most pairs are far apart. So the warp first rejects those with a cheap test in shared memory, and packs the others
// into a queue. The full test then runs with all lanes busy. A block appends its pairs to the list with one atomic,
// ordered by world and then by pair.
//
// broadphase.py defines these macros:
//   WARPS           warps, and so worlds, per block
//   GEOMS, PAIRS    the number of geoms, and of the pairs that may collide
//   PAIRS_PER_WARP  the pairs that one warp takes; blockIdx.y selects them
//   MESH            MuJoCo's type of a mesh geom
#include "../model_field.h"
#include "filters.h"

constexpr unsigned ALL_LANES = 0xffffffff;
// The cheap test enlarges each sphere by far more than rounding, so that it rejects no pair that the full test takes.
constexpr float ENLARGEMENT = 1.0001f;

// The ids of a pair.
struct __align__(8) PairId {
    int explicit_pair;  // Its <pair> element, or -1 if it has none, or -2 if only a sensor wants it.
    int sensor;         // Its collision sensor, or -1.
};

// Appends the `value` of each lane that `has_value` to a queue of `length` items, and returns the new length.
__device__ int push(unsigned short* queue, int length, bool has_value, int value) {
    const unsigned lanes = __ballot_sync(ALL_LANES, has_value);
    if (has_value) queue[length + __popc(lanes & ((1u << threadIdx.x % 32) - 1))] = value;
    return length + __popc(lanes);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    broadphase(unsigned worlds, int capacity, const int2* __restrict__ pairs, const PairId* __restrict__ pair_ids,
               const int* __restrict__ geom_type, MODEL_FIELD(int, geom_dataid), MODEL_FIELD(Box, geom_aabb),
               MODEL_FIELD(float, geom_rbound), MODEL_FIELD(float, geom_margin), MODEL_FIELD(float, geom_gap),
               MODEL_FIELD(float, pair_margin), MODEL_FIELD(float, pair_gap),
               // Per world. Without `are_sensors_due`, they always are.
               const float3* __restrict__ geom_xpos, const float4* __restrict__ geom_xquat,
               const bool* __restrict__ are_sensors_due,
               // Outputs:
               int* ncollision, int2* __restrict__ listed_pairs, PairId* __restrict__ listed_ids,
               int* __restrict__ listed_worlds) {
    __shared__ float4 block_spheres[WARPS][GEOMS];
    __shared__ float2 block_bounds[WARPS][GEOMS];
    __shared__ unsigned short queues[WARPS][PAIRS_PER_WARP];
    __shared__ int lengths[WARPS], block_start;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const unsigned world = blockIdx.x * WARPS + warp;
    const int first_pair = PAIRS > PAIRS_PER_WARP ? blockIdx.y * PAIRS_PER_WARP : 0;
    pairs += first_pair;
    pair_ids += first_pair;
    unsigned short* queue = queues[warp];
    int length = 0;
    bool has_sensors = true;

    if (world < worlds) {
        has_sensors = !are_sensors_due || are_sensors_due[world];
        float4* spheres = block_spheres[warp];  // A geom's position, and its radius for the cheap test.
        float2* bounds = block_bounds[warp];    // Its bounding radius, which is 0 for a plane, and its margin.
        for (int geom = lane; geom < GEOMS; geom += 32) {
            const float3 position = geom_xpos[size_t(world) * GEOMS + geom];
            const float radius = geom_rbound.of(world)[geom];
            const float margin = geom_margin.of(world)[geom] + geom_gap.of(world)[geom];
            const float reach = radius ? ENLARGEMENT * (fabsf(radius) + fabsf(margin)) : __int_as_float(0x7f800000);
            spheres[geom] = {position.x, position.y, position.z, reach};
            bounds[geom] = {radius, margin};
        }
        __syncwarp();

        // The cheap test passes every pair that has a plane, a margin of its own or a sensor.
        const int pair_count = min(PAIRS - first_pair, PAIRS_PER_WARP);
        int candidates = 0;
#pragma unroll 4
        for (int first = 0; first < pair_count; first += 32) {
            const int index = min(first + lane, pair_count - 1);
            const int2 pair = pairs[index];
            const PairId id = pair_ids[index];
            const float4 a = spheres[pair.x], b = spheres[pair.y];
            const float3 offset = {b.x - a.x, b.y - a.y, b.z - a.z};
            const bool is_far = dot(offset, offset) > (a.w + b.w) * (a.w + b.w);
            const bool is_special = (id.explicit_pair & id.sensor) >= 0;
            candidates = push(queue, candidates, first + lane < pair_count & (is_special | !is_far), index);
        }
        __syncwarp();

        const auto may_touch = [&](int index) {
            const int2 pair = pairs[index];
            const PairId id = pair_ids[index];
            if (geom_dataid_COPIES > 1) {  // A mesh may be absent from a world.
                const int* meshes = geom_dataid.of(world);
                if (geom_type[pair.x] == MESH && meshes[pair.x] < 0) return false;
                if (geom_type[pair.y] == MESH && meshes[pair.y] < 0) return false;
            }
            if (id.sensor >= 0 && (has_sensors || id.explicit_pair < -1)) return has_sensors;

            const float4 rotation1 = geom_xquat[size_t(world) * GEOMS + pair.x];
            const float4 rotation2 = geom_xquat[size_t(world) * GEOMS + pair.y];
            const float4 a = spheres[pair.x], b = spheres[pair.y];
            const float3 position1 = {a.x, a.y, a.z}, position2 = {b.x, b.y, b.z};
            auto [radius1, margin1] = bounds[pair.x];
            auto [radius2, margin2] = bounds[pair.y];
            if (id.explicit_pair >= 0) {
                margin1 = pair_margin.of(world)[id.explicit_pair] + pair_gap.of(world)[id.explicit_pair];
                margin2 = 0;
            }
            const float reach = radius1 + radius2 + margin1 + margin2;
            if (radius1 == 0) return is_near_plane(position2, reach, position1, rotation1);
            if (radius2 == 0) return is_near_plane(position1, reach, position2, rotation2);
            if (!are_within(position1, position2, reach)) return false;
            const Box* boxes = geom_aabb.of(world);
            return boxes_overlap(boxes[pair.x], position1, rotation1, boxes[pair.y], position2, rotation2,
                                 margin1 + margin2);
        };
        for (int first = 0; first < candidates; first += 32) {
            const int index = first + lane < candidates ? queue[first + lane] : -1;
            const bool is_listed = index >= 0 && may_touch(index);
            __syncwarp();
            length = push(queue, length, is_listed, index);
        }
    }

    if (lane == 0) lengths[warp] = length;
    __syncthreads();
    int before = 0, total = 0;
    for (int other = 0; other < WARPS; other++) {
        before += other < warp ? lengths[other] : 0;
        total += lengths[other];
    }
    if (!total) return;
    if (threadIdx.x == 0) block_start = atomicAdd(ncollision, total);
    __syncthreads();

    // The count includes the pairs that do not fit, which is how MuJoCo Warp detects an overflow.
    const int start = block_start + before;
    for (int n = lane; n < min(length, capacity - start); n += 32) {
        const int2 pair = pairs[queue[n]];
        const PairId id = pair_ids[queue[n]];
        listed_pairs[start + n] = geom_type[pair.x] > geom_type[pair.y] ? int2{pair.y, pair.x} : pair;
        listed_ids[start + n] = {id.explicit_pair, has_sensors ? id.sensor : -1};
        listed_worlds[start + n] = world;
    }
}
