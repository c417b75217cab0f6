"""Surfaces and the float64 Jacobian, in NumPy. Arrays have the track as their first axis.

Bound parameters are (l0, l1, phi, theta, q/p, t), and free ones (x, y, z, t, dx, dy, dz, q/p).
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

Array = np.ndarray
CARTESIAN, POLAR, CYLINDRICAL, CONCENTRIC, LINE = range(5)
SHAPES = ("rectangle", "trapezoid", "ring", "annulus", "cylinder", "concentric cylinder", "straw", "drift cell")
FRAME_OF_SHAPE = np.array([CARTESIAN, CARTESIAN, POLAR, POLAR, CYLINDRICAL, CONCENTRIC, LINE, LINE], np.int32)


def dot(a: Array, b: Array) -> Array:
    return np.sum(a * b, axis=1, keepdims=True)


def norm(a: Array) -> Array:
    return np.sqrt(dot(a, a))


@dataclass
class Surface:
    """Axes u, v and w, origin and radius. A concentric cylinder ignores its transform."""

    frame: Array
    u: Array
    v: Array
    w: Array
    origin: Array
    radius: Array

    @classmethod
    def of(cls, arrays: Mapping[str, Array], prefix: str) -> "Surface":
        frame, rotation, origin, radius = (
            arrays[f"{prefix}_{part}"] for part in ("frame", "rotation", "translation", "radius")
        )
        placed = (frame != CONCENTRIC)[:, None]
        u, v, w = np.where(placed[:, None], rotation.astype(float), np.eye(3)).transpose(2, 0, 1)
        return cls(frame, u, v, w, np.where(placed, origin.astype(float), 0), radius[:, None].astype(float))

    def pick(self, *by_frame: Array) -> Array:
        return np.stack(by_frame)[self.frame, np.arange(len(self.frame))]

    def around(self, angle: Array) -> tuple[Array, Array]:
        """The radial and the tangential unit vector."""
        return self.u * np.cos(angle) + self.v * np.sin(angle), self.v * np.cos(angle) - self.u * np.sin(angle)

    def across(self, direction: Array) -> Array:
        """Perpendicular to a wire and to the track."""
        return (product := np.cross(self.w, direction)) / norm(product)


def direction_of(bound: Array) -> tuple[Array, Array, Array]:
    """The direction, and its derivatives by phi and theta."""
    (cos_phi, cos_theta), (sin_phi, sin_theta) = np.cos(bound[:, 2:4]).T, np.sin(bound[:, 2:4]).T
    return (
        np.stack([sin_theta * cos_phi, sin_theta * sin_phi, cos_theta], axis=1),
        np.stack([-sin_theta * sin_phi, sin_theta * cos_phi, 0 * cos_phi], axis=1),
        np.stack([cos_theta * cos_phi, cos_theta * sin_phi, -sin_theta], axis=1),
    )


def _angle(s: Surface, l0: Array, l1: Array) -> Array:
    return s.pick(l0, l1, l0 / np.where(s.radius == 0, 1, s.radius), l0, l0)


def offset_of(s: Surface, local: Array, direction: Array) -> Array:
    """From the origin to the point with local coordinates (l0, l1)."""
    l0, l1 = local[:, :1], local[:, 1:2]
    radial = s.around(_angle(s, l0, l1))[0]
    cylinder = s.radius * radial + l1 * s.w
    return s.pick(l0 * s.u + l1 * s.v, l0 * radial, cylinder, cylinder, l0 * s.across(direction) + l1 * s.w)


def to_free(s: Surface, bound: Array) -> Array:
    direction = direction_of(bound)[0]
    return np.hstack([s.origin + offset_of(s, bound, direction), bound[:, 5:], direction, bound[:, 4:5]])


def bound_to_free(s: Surface, bound: Array) -> Array:
    (d, *turns), l0 = direction_of(bound), bound[:, :1]
    (radial, tangent), m = s.around(_angle(s, l0, bound[:, 1:2])), s.across(d)
    G = np.zeros((len(bound), 8, 6))
    G[:, :3, 0], G[:, :3, 1] = (
        s.pick(s.u, radial, tangent, s.radius * tangent, m),
        s.pick(s.v, l0 * tangent, s.w, s.w, s.w),
    )
    for column, turn in enumerate(turns, 2):
        swing = np.cross(s.w, turn)
        G[:, :3, column] = np.where(
            s.frame[:, None] == LINE, l0 * (swing - m * dot(m, swing)) / norm(np.cross(s.w, d)), 0
        )
        G[:, 4:7, column] = turn
    G[:, 3, 5] = G[:, 7, 4] = 1
    return G


def arrival(s: Surface, free: Array, bending: Array) -> tuple[Array, Array, Array]:
    """The free-to-bound Jacobian, the path derivative, and how far the track is from a singular arrival (0 to 1)."""
    q, d = free[:, :3] - s.origin, free[:, 4:7]
    rho, m = np.hypot(dot(q, s.u), dot(q, s.v)), s.across(d)
    radial, tangent = s.around(np.arctan2(dot(q, s.v), dot(q, s.u)))
    sin_theta = np.hypot(d[:, 0], d[:, 1])
    phi, theta = np.arctan2(d[:, 1], d[:, 0]), np.arctan2(sin_theta, d[:, 2])
    _, by_phi, by_theta = direction_of(np.stack([phi, phi, phi, theta], axis=1))
    F = np.zeros((len(free), 6, 8))
    F[:, 0, :3], F[:, 1, :3] = s.pick(s.u, radial, tangent, tangent / rho, m), s.pick(s.v, tangent / rho, s.w, s.w, s.w)
    F[:, 2, 4:7], F[:, 3, 4:7] = by_phi / sin_theta[:, None] ** 2, by_theta
    F[:, 4, 7] = F[:, 5, 3] = 1

    apart, is_line = q - dot(q, s.w) * s.w, s.frame[:, None] == LINE
    normal = s.pick(s.w, s.w, radial, radial, d - dot(s.w, d) * s.w)
    rate = dot(normal, d) + is_line * dot(apart, bending)
    path = np.zeros((len(free), 8))
    path[:, :3], path[:, 4:7] = -normal / rate, np.where(is_line, -apart / rate, 0)
    incidence = np.where(is_line, np.sqrt(np.minimum(np.abs(rate), dot(normal, d).clip(0))), np.abs(rate))
    off_axis = np.where(np.isin(s.frame, (CARTESIAN, LINE))[:, None], 1, rho / (1 + 0.1 * norm(free[:, :3])))
    return F, path, np.minimum(np.minimum(incidence, off_axis)[:, 0], sin_theta)


def jacobian(arrays: Mapping[str, Array]) -> tuple[Array, Array]:
    """J = F (I + a p) T G, and how far each track is from a singular one."""
    bound, free, bending, loss = (arrays[name].astype(float) for name in ("bound_in", "free_dst", "dtds", "dqopds"))
    departure = Surface.of(arrays, "dep")
    with np.errstate(all="ignore"):
        F, path, regularity = arrival(Surface.of(arrays, "dst"), free, bending)
        along = np.hstack([free[:, 4:7], 0 * loss[:, None], bending, loss[:, None]])
        J = (
            F
            @ (np.eye(8) + along[:, :, None] * path[:, None])
            @ arrays["transport_jacobian"]
            @ bound_to_free(departure, bound)
        )
    leaving = np.where(departure.frame == LINE, norm(np.cross(departure.w, direction_of(bound)[0]))[:, 0], 1)
    return J, np.nan_to_num(np.minimum(regularity, leaving))
