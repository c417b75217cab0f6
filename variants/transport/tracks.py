"""Helix tracks between rotated and shifted surfaces. Units are mm, GeV and the electron's charge."""

import numpy as np

from variants.transport import geometry
from variants.transport.geometry import CONCENTRIC, CYLINDRICAL, FRAME_OF_SHAPE, POLAR, Array, Surface

TESLA = 2.99792458e-4
_STEPS = 24
_LEAST_REGULARITY = 0.2


def generate(rng: np.random.Generator, dep_shape: Array, dst_shape: Array) -> dict[str, Array]:
    """In float64, with the `field`, `loss_rate` and `path_length` of each track. None is near a singularity."""
    tracks = _attempt(rng, dep_shape, dst_shape)
    while (again := geometry.jacobian(tracks)[1] < _LEAST_REGULARITY).any():
        for name, values in _attempt(rng, dep_shape[again], dst_shape[again]).items():
            tracks[name][again] = values
    return tracks


def _attempt(rng: np.random.Generator, dep_shape: Array, dst_shape: Array) -> dict[str, Array]:
    count = len(dep_shape)
    dep, dep_local = _surfaces(rng, dep_shape, "dep")
    charge_over_p = rng.choice([-1, 1], count) / 10 ** rng.uniform(-0.5, 1.5, count)
    angles = rng.uniform(-np.pi, np.pi, count), np.arccos(rng.uniform(-0.98, 0.98, count))
    bound = np.column_stack([dep_local, *angles, charge_over_p, rng.uniform(0, 100, count)])
    field = rng.standard_normal((count, 3)) * 0.2 + [0, 0, 1]
    field *= rng.uniform(0.5, 4, (count, 1)) * TESLA / geometry.norm(field)
    loss_rate, length = (rng.random(count) < 0.25) * rng.uniform(2e-5, 1e-4, count), rng.uniform(20, 500, count)
    free, T = _propagate(geometry.to_free(Surface.of(dep, "dep"), bound), field, loss_rate, length)
    rates = _rates(free, field, loss_rate)[0]

    # The destination is placed where the track has got to.
    dst, dst_local = _surfaces(rng, dst_shape, "dst")
    concentric = dst["dst_frame"] == CONCENTRIC
    moved = free[:, :3] - geometry.offset_of(Surface.of(dst, "dst"), dst_local, free[:, 4:7])
    dst["dst_translation"] = np.where(concentric[:, None], 0, moved)
    dst["dst_radius"] = np.where(concentric, np.hypot(free[:, 0], free[:, 1]), dst["dst_radius"])
    flight = {
        "bound_in": bound,
        "transport_jacobian": T,
        "free_dst": free,
        "dtds": rates[:, 4:7],
        "dqopds": rates[:, 7],
    }
    oracle = {"field": field, "loss_rate": loss_rate, "path_length": length}
    return {**flight, "cov_in": _covariances(rng, bound, Surface.of(dep, "dep")), **dep, **dst, **oracle}


def _surfaces(rng: np.random.Generator, shape: Array, prefix: str) -> tuple[dict[str, Array], Array]:
    """Surfaces, and a point on each in its local coordinates."""
    count, frame = len(shape), FRAME_OF_SHAPE[shape]
    rotation = np.linalg.qr(rng.standard_normal((count, 3, 3)))[0]
    rotation *= np.linalg.det(rotation)[:, None, None]
    radius = rng.uniform(30, 600, count) * np.isin(frame, (CYLINDRICAL, CONCENTRIC))
    (x, y), angle = rng.uniform(-50, 50, (2, count)), rng.uniform(-3, 3, count)
    l0 = np.choose(frame, [x, rng.uniform(20, 200, count), angle * radius, angle, x / 10])
    concentric = frame == CONCENTRIC
    rotation[concentric], translation = np.eye(3), rng.uniform(-300, 300, (count, 3)) * ~concentric[:, None]
    parts = {"shape": shape.copy(), "frame": frame, "rotation": rotation, "translation": translation, "radius": radius}
    return {f"{prefix}_{name}": part for name, part in parts.items()}, np.column_stack(
        [l0, np.where(frame == POLAR, angle, y)]
    )


def _covariances(rng: np.random.Generator, bound: Array, surface: Surface) -> Array:
    sigma = np.array([0.05, 0.05, 1e-3, 1e-3, 0.01, 1]) * 10 ** rng.uniform(-0.5, 0.5, bound.shape)
    sigma[:, 4] *= np.abs(bound[:, 4])
    sigma[:, 0] /= np.where(surface.frame == CONCENTRIC, surface.radius[:, 0], 1)  # These coordinates are angles.
    sigma[:, 1] /= np.where(surface.frame == POLAR, bound[:, 0], 1)
    factor = rng.standard_normal((len(bound), 6, 12))
    factor *= (sigma / np.linalg.norm(factor, axis=2))[..., None]
    return factor @ factor.mT


def _rates(free: Array, field: Array, loss_rate: Array) -> tuple[Array, Array]:
    """The free vector's derivative along the path, and the Jacobian of that. Time is carried, not advanced."""
    d, charge_over_p = free[:, 4:7], free[:, 7:]
    rates, M = np.zeros_like(free), np.zeros((len(free), 8, 8))
    M[:, :3, 4:7], M[:, 4:7, 7] = np.eye(3), np.cross(d, field)
    M[:, 4:7, 4:7] = np.cross(np.eye(3), (charge_over_p * field)[:, None]).mT
    M[:, 7, 7] = 2 * loss_rate * np.abs(free[:, 7])
    rates[:, :3], rates[:, 4:7], rates[:, 7] = d, charge_over_p * M[:, 4:7, 7], M[:, 7, 7] * free[:, 7] / 2
    return rates, M


def _propagate(free: Array, field: Array, loss_rate: Array, length: Array) -> tuple[Array, Array]:
    """Runge-Kutta steps of the track, as the first column, and of its transport Jacobian."""

    def slope(state: Array) -> Array:
        rates, M = _rates(state[..., 0], field, loss_rate)
        return np.concatenate([rates[..., None], M @ state[..., 1:]], axis=2) * (length / _STEPS)[:, None, None]

    state = np.concatenate([free[..., None], np.broadcast_to(np.eye(8), (len(free), 8, 8))], axis=2)
    for _ in range(_STEPS):
        k1 = slope(state)
        k2 = slope(state + k1 / 2)
        k3 = slope(state + k2 / 2)
        state = state + (k1 + 2 * k2 + 2 * k3 + slope(state + k3)) / 6
    return state[..., 0].copy(), state[..., 1:].copy()
