// The broadphase's tests of one pair of geoms: against a plane, between spheres, and between oriented boxes.
//
// Every sum and product has the order that it has in MuJoCo Warp, so that a pair on the boundary of a test is rounded
// to the same side. Do not simplify them.
#pragma once

// A geom's bounding box in its own frame.
struct Box {
    float3 centre;
    float half_size[3];
};

// The columns of a rotation matrix.
struct Frame {
    float3 axes[3];
};

__device__ inline float dot(float3 a, float3 b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
__device__ inline float3 operator-(float3 a, float3 b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }

// Returns the frame of a quaternion whose scalar part comes first.
__device__ inline Frame frame_of(float4 q) {
    const float w = q.x, x = q.y, y = q.z, z = q.w;
    return {{{w * w + x * x - y * y - z * z, 2 * (x * y + w * z), 2 * (x * z - w * y)},
             {2 * (x * y - w * z), w * w - x * x + y * y - z * z, 2 * (y * z + w * x)},
             {2 * (x * z + w * y), 2 * (y * z - w * x), w * w - x * x - y * y + z * z}}};
}

__device__ inline float3 to_world(float3 point, const Frame& frame, float3 origin) {
    const auto& [x, y, z] = frame.axes;
    return {dot({x.x, y.x, z.x}, point) + origin.x, dot({x.y, y.y, z.y}, point) + origin.y,
            dot({x.z, y.z, z.z}, point) + origin.z};
}

// Returns whether a geom's centre is at most `reach` above a plane.
__device__ inline bool is_near_plane(float3 centre, float reach, float3 plane_position, float4 plane_rotation) {
    return dot(centre - plane_position, frame_of(plane_rotation).axes[2]) <= reach;
}

__device__ inline bool are_within(float3 position1, float3 position2, float reach) {
    const float3 offset = position2 - position1;
    return dot(offset, offset) <= reach * reach;
}

// Returns half the length of a box's projection on an axis.
__device__ inline float projected_radius(const Box& box, const Frame& frame, float3 axis) {
    return fabsf(box.half_size[0] * dot(frame.axes[0], axis)) + fabsf(box.half_size[1] * dot(frame.axes[1], axis)) +
           fabsf(box.half_size[2] * dot(frame.axes[2], axis));
}

// Returns whether none of the six face normals of two boxes separates them by more than `margin`.
__device__ inline bool boxes_overlap(Box box1, float3 position1, float4 rotation1, Box box2, float3 position2,
                                     float4 rotation2, float margin) {
    const Frame frame1 = frame_of(rotation1), frame2 = frame_of(rotation2);
    const float3 centre1 = to_world(box1.centre, frame1, position1);
    const float3 centre2 = to_world(box2.centre, frame2, position2);
    bool are_apart = false;
#pragma unroll
    for (int i = 0; i < 6; i++) {
        const float3 axis = i < 3 ? frame1.axes[i] : frame2.axes[i - 3];
        const float reach = projected_radius(box1, frame1, axis) + projected_radius(box2, frame2, axis) + margin;
        are_apart |= reach < fabsf(dot(centre2, axis) - dot(centre1, axis));
    }
    return !are_apart;
}
