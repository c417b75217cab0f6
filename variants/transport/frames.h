// All that depends on a surface's frame, and the angle terms that do not. Each formula is here once.
#pragma once
#include "track.h"

namespace transport {

// Where a track leaves: its local coordinates, its direction, and that direction's derivatives by phi and theta.
struct Start {
    float l0, l1;
    Vec direction, turn[2];

    template <class Track> TRANSPORT_FN explicit Start(const Track& track) : l0(track.bound[0]), l1(track.bound[1])
    {
        const Angle phi = angle_of(track.bound[2]), theta = angle_of(track.bound[3]);
        direction = {theta.sin * phi.cos, theta.sin * phi.sin, theta.cos};
        turn[0] = {-direction[1], direction[0], 0};
        turn[1] = {theta.cos * phi.cos, theta.cos * phi.sin, -theta.sin};
    }
};

// Where it arrives, and how its direction and q/p change along the path there.
struct Stop {
    Vec position, direction, bending;
    float loss;

    template <class Track> TRANSPORT_FN explicit Stop(const Track& track)
        : position(track.free.vec(0)), direction(track.free.vec(4)), bending(track.bending.vec(0)), loss(track.loss[0]) {}

    // The derivatives of phi and theta by the direction.
    TRANSPORT_FN void angles(Vec& phi, Vec& theta) const
    {
        const float x = direction[0], y = direction[1], sine = sqrtf(x * x + y * y), inverse = 1 / sine;
        phi = (inverse * inverse) * Vec{-y, x, 0};
        theta = {direction[2] * inverse * x, direction[2] * inverse * y, -sine};
    }
};

// The position's derivatives by l0 and l1, and by phi and theta.
struct Leaving {
    Vec by_local[2], by_angle[2];
};

// The derivatives of l0 and l1 by the position.
struct Local {
    Vec by_position[2];
};

// How much further a track must go to meet the surface, if its position or direction is moved.
struct Path {
    Vec by_position, by_direction;
};

struct Ring {
    Vec radial, tangent;
    float inverse_radius;

    TRANSPORT_FN Ring(const Surface& s, Angle a, float inverse = 0)
        : radial(a.cos * s.u + a.sin * s.v), tangent(a.cos * s.v - a.sin * s.u), inverse_radius(inverse) {}
    TRANSPORT_FN static Ring through(const Surface& s, Vec position)
    {
        const float x = dot(position - s.origin, s.u), y = dot(position - s.origin, s.v);
        const float inverse = 1 / sqrtf(x * x + y * y);
        return Ring(s, {x * inverse, y * inverse}, inverse);
    }
};

TRANSPORT_FN Path path_along(Vec normal, const Stop& stop) { return {(-1 / dot(normal, stop.direction)) * normal, {}}; }

struct Cartesian {
    TRANSPORT_FN static Leaving leaving(const Surface& s, const Start&) { return {{s.u, s.v}, {}}; }
    TRANSPORT_FN static Local local(const Surface& s, const Stop&) { return {s.u, s.v}; }
    TRANSPORT_FN static Path path(const Surface& s, const Stop& stop) { return path_along(s.w, stop); }
};

struct Polar : Cartesian {
    TRANSPORT_FN static Leaving leaving(const Surface& s, const Start& start)
    {
        const Ring ring(s, angle_of(start.l1));
        return {{ring.radial, start.l0 * ring.tangent}, {}};
    }
    TRANSPORT_FN static Local local(const Surface& s, const Stop& stop)
    {
        const Ring ring = Ring::through(s, stop.position);
        return {ring.radial, ring.inverse_radius * ring.tangent};
    }
};

// A concentric cylinder ignores its transform, and its l0 is an angle where a placed one's is an arc length.
template <bool Concentric> struct Cylinder {
    TRANSPORT_FN static Surface placed(const Surface& s)
    {
        return Concentric ? Surface{{1, 0, 0}, {0, 1, 0}, {0, 0, 1}, {}, s.radius} : s;
    }
    TRANSPORT_FN static Leaving leaving(const Surface& s, const Start& start)
    {
        const Ring ring(placed(s), angle_of(Concentric ? start.l0 : start.l0 / s.radius));
        return {{(Concentric ? s.radius : 1) * ring.tangent, placed(s).w}, {}};
    }
    TRANSPORT_FN static Local local(const Surface& s, const Stop& stop)
    {
        const Ring ring = Ring::through(placed(s), stop.position);
        return {(Concentric ? ring.inverse_radius : 1) * ring.tangent, placed(s).w};
    }
    TRANSPORT_FN static Path path(const Surface& s, const Stop& stop)
    {
        return path_along(Ring::through(placed(s), stop.position).radial, stop);
    }
};

// A wire along w. A track is on it at its closest approach.
struct Line {
    TRANSPORT_FN static Vec across(const Surface& s, Vec direction, float& inverse_sine)
    {
        const Vec product = cross(s.w, direction);
        inverse_sine = 1 / sqrtf(dot(product, product));
        return inverse_sine * product;
    }
    TRANSPORT_FN static Leaving leaving(const Surface& s, const Start& start)
    {
        float inverse_sine;
        const Vec m = across(s, start.direction, inverse_sine);
        Leaving result = {{m, s.w}, {}};
        UNROLLED(k, 2) {
            const Vec swing = cross(s.w, start.turn[k]);
            result.by_angle[k] = (start.l0 * inverse_sine) * (swing - dot(m, swing) * m);
        }
        return result;
    }
    TRANSPORT_FN static Local local(const Surface& s, const Stop& stop)
    {
        float inverse_sine;
        return {across(s, stop.direction, inverse_sine), s.w};
    }
    TRANSPORT_FN static Path path(const Surface& s, const Stop& stop)
    {
        const Vec q = stop.position - s.origin, apart = q - dot(q, s.w) * s.w;
        const Vec sideways = stop.direction - dot(s.w, stop.direction) * s.w;
        const float scale = -1 / (dot(sideways, stop.direction) + dot(apart, stop.bending));
        return {scale * sideways, scale * apart};
    }
};

// Calls `visit` with the frame of one of eight shapes. As in detray, every shape has a branch of its own.
template <class Visit> TRANSPORT_FN void by_shape(int shape, Visit visit)
{
    switch (shape) {
    case 0: return visit(Cartesian{});
    case 1: return visit(Cartesian{});
    case 2: return visit(Polar{});
    case 3: return visit(Polar{});
    case 4: return visit(Cylinder<false>{});
    case 5: return visit(Cylinder<true>{});
    case 6: return visit(Line{});
    default: return visit(Line{});
    }
}

template <class Visit> TRANSPORT_FN void by_frame(int frame, Visit visit)
{
    switch (frame) {
    case 0: return visit(Cartesian{});
    case 1: return visit(Polar{});
    case 2: return visit(Cylinder<false>{});
    case 3: return visit(Cylinder<true>{});
    default: return visit(Line{});
    }
}

}  // namespace transport
