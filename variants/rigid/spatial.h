// Vectors, quaternions and spatial algebra, with the memory layouts of MuJoCo's arrays.
#pragma once

struct Vec3 {
    float x, y, z;
};

inline __device__ Vec3 operator+(Vec3 a, Vec3 b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
inline __device__ Vec3 operator-(Vec3 a, Vec3 b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }
inline __device__ Vec3 operator*(float scale, Vec3 a) { return {scale * a.x, scale * a.y, scale * a.z}; }
inline __device__ float dot(Vec3 a, Vec3 b) { return a.x * b.x + a.y * b.y + a.z * b.z; }

inline __device__ Vec3 cross(Vec3 a, Vec3 b) {
    return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}

struct alignas(16) Quat {
    float w;
    Vec3 v;
};

inline __device__ Quat operator*(Quat a, Quat b) {
    return {a.w * b.w - dot(a.v, b.v), a.w * b.v + b.w * a.v + cross(a.v, b.v)};
}

// Returns q a q*. As in MuJoCo, a quaternion that is not of unit length also scales the vector.
inline __device__ Vec3 rotate(Quat q, Vec3 a) {
    return (q.w * q.w - dot(q.v, q.v)) * a + 2 * dot(q.v, a) * q.v + 2 * q.w * cross(q.v, a);
}

// Returns the quaternion with unit length. For zero and NaN, the result is what Warp's `normalize` gives.
inline __device__ Quat normalized(Quat q) {
    const float squared_length = q.w * q.w + dot(q.v, q.v);
    const float scale = rsqrtf(squared_length);
    return squared_length > 0 ? Quat{scale * q.w, scale * q.v} : Quat{0, {0, 0, 1}};
}

// The columns of a quaternion's rotation matrix.
struct Axes {
    Vec3 x, y, z;

    __device__ explicit Axes(Quat q) {
        const float diagonal = q.w * q.w - dot(q.v, q.v);
        const Vec3 twice = 2 * q.v;
        const Vec3 skew = q.w * twice;
        x = {twice.x * q.v.x + diagonal, twice.x * q.v.y + skew.z, twice.x * q.v.z - skew.y};
        y = {twice.y * q.v.x - skew.z, twice.y * q.v.y + diagonal, twice.y * q.v.z + skew.x};
        z = {twice.z * q.v.x + skew.y, twice.z * q.v.y - skew.x, twice.z * q.v.z + diagonal};
    }
};

// A motion or a force.
struct alignas(8) Spatial {
    Vec3 angular, linear;
};

inline __device__ Spatial operator+(Spatial a, Spatial b) { return {a.angular + b.angular, a.linear + b.linear}; }
inline __device__ Spatial operator-(Spatial a, Spatial b) { return {a.angular - b.angular, a.linear - b.linear}; }
inline __device__ Spatial operator*(float scale, Spatial a) { return {scale * a.angular, scale * a.linear}; }
inline __device__ float dot(Spatial a, Spatial b) { return dot(a.angular, b.angular) + dot(a.linear, b.linear); }

// Returns the rate of change of a motion that is fixed in a frame with this velocity.
inline __device__ Spatial cross_motion(Spatial velocity, Spatial motion) {
    return {cross(velocity.angular, motion.angular),
            cross(velocity.angular, motion.linear) + cross(velocity.linear, motion.angular)};
}

// Returns the rate of change of a force or a momentum that is fixed in a frame with this velocity.
inline __device__ Spatial cross_force(Spatial velocity, Spatial force) {
    return {cross(velocity.angular, force.angular) + cross(velocity.linear, force.linear),
            cross(velocity.angular, force.linear)};
}

struct alignas(8) Inertia {
    float xx, yy, zz, xy, xz, yz;  // The rotational tensor.
    Vec3 moment;                   // The centre of mass, times the mass.
    float mass;
};

// Returns the momentum of an inertia that has this motion.
inline __device__ Spatial operator*(Inertia inertia, Spatial motion) {
    const Vec3 about_origin = {dot({inertia.xx, inertia.xy, inertia.xz}, motion.angular),
                               dot({inertia.xy, inertia.yy, inertia.yz}, motion.angular),
                               dot({inertia.xz, inertia.yz, inertia.zz}, motion.angular)};
    return {about_origin + cross(inertia.moment, motion.linear),
            inertia.mass * motion.linear + cross(motion.angular, inertia.moment)};
}
