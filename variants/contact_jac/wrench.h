// Turns one edge of a contact's friction pyramid into a wrench, which is a force with a torque.
// An entry of J is the dot product of that wrench with a dof's motion.
#pragma once

struct Wrench {
    float3 force;
    float3 torque1, torque2;  // About the centres of mass of the trees of geom 1 and geom 2.
};

// Returns `sum` plus the dot product of `a` and (x, y, z).
__device__ inline float add_dot(float sum, float3 a, float x, float y, float z) {
    return sum + a.x * x + a.y * y + a.z * z;
}

// Returns the total torque about `centre` of a torque and a force that act at `point`.
__device__ inline float3 torque_about(float3 centre, float3 point, float3 torque, float3 force) {
    const float x = point.x - centre.x, y = point.y - centre.y, z = point.z - centre.z;
    return {torque.x + y * force.z - z * force.y, torque.y + z * force.x - x * force.z,
            torque.z + x * force.y - y * force.x};
}

// Returns the wrench along an edge: the normal, plus or minus a friction coefficient times a sliding or turning axis.
// `frame` and `friction` point at the contact's own values. A contact without friction has only the edge 0.
__device__ inline Wrench edge_wrench(int edge, int condim, float3 point, const float3* frame, const float* friction,
                                     float3 centre1, float3 centre2) {
    const int axis = 1 + edge / 2;  // Axes 1 and 2 slide, and axes 3 to 5 turn.
    const float coefficient = friction[axis - 1];
    const float signed_friction = condim == 1 ? 0 : edge % 2 ? -coefficient : coefficient;
    const float3 normal = frame[0], direction = frame[axis % 3];
    const float slide = axis < 3 ? signed_friction : 0;
    const float turn = signed_friction - slide;
    const float3 torque = {turn * direction.x, turn * direction.y, turn * direction.z};
    const float3 force = {normal.x + slide * direction.x, normal.y + slide * direction.y,
                          normal.z + slide * direction.z};
    return {force, torque_about(centre1, point, torque, force), torque_about(centre2, point, torque, force)};
}
