"""For each track, the Jacobian from one surface's parameters to the next one's, and the covariance there."""

from typing import Any

import numpy as np
from hypothesis import strategies as st

from lab import Batch, Family, UsageError, unknown
from variants.admission import require, within
from variants.transport import geometry
from variants.transport.geometry import CONCENTRIC, CYLINDRICAL, FRAME_OF_SHAPE, Array
from variants.transport.tracks import generate

# The share of each shape. A detector has mostly flat modules, and the cylinders and discs between its volumes.
MIXES: dict[str, list[float]] = {
    "one": [1, 0, 0, 0, 0, 0, 0, 0],
    "detector": [0.35, 0.15, 0.1, 0.05, 0.02, 0.23, 0.06, 0.04],
    "uniform": [1 / 8] * 8,
}
_SURFACE = {"shape": "?", "frame": "", "rotation": "3 3", "translation": "3", "radius": ""}
_TRACK = {"bound_in": "6", "cov_in": "6 6", "transport_jacobian": "8 8", "free_dst": "8", "dtds": "3", "dqopds": ""}
INPUTS = _TRACK | {f"{end}_{part}": shape for end in ("dep", "dst") for part, shape in _SURFACE.items()}
_STATES = 1024
_SIGMAS = 1e-4
_SINGULAR = 1e-3


def as_inputs(tracks: dict[str, Array]) -> dict[str, Array]:
    return {name: tracks[name].astype(np.float32 if tracks[name].dtype.kind == "f" else np.int32) for name in INPUTS}


def make(rng: np.random.Generator, tracks: int = 100_000, mix: str = "uniform", order: str = "shuffled") -> Batch:
    for axis, value, known in (("mix", mix, MIXES), ("order", order, ("shuffled", "sorted"))):
        if value not in known:
            raise UsageError(unknown(axis, value, known))
    dep, dst = rng.choice(len(FRAME_OF_SHAPE), (2, _STATES), p=MIXES[mix])
    by_shape = np.lexsort((dep, dst))
    return Batch(as_inputs(generate(rng, dep[by_shape], dst[by_shape])), tracks, sort=order == "sorted")


def reference(**arrays: Array) -> dict[str, Array]:
    J = geometry.jacobian(arrays)[0]
    with np.errstate(all="ignore"):
        return {"full_jacobian": J, "cov_out": J @ arrays["cov_in"] @ J.mT}


def allowance(cov_out: Array, **arrays: Array) -> dict[str, Array]:
    """In units of the parameters' sigmas. It widens as a track nears a singularity, and there nothing is promised."""
    regularity = geometry.jacobian(arrays)[1][:, None, None]
    with np.errstate(all="ignore"):
        before, after = (np.sqrt(np.diagonal(C, axis1=1, axis2=2).astype(float)) for C in (arrays["cov_in"], cov_out))
        share = _SIGMAS * np.maximum(0.1 / regularity, 1) ** 2 * after[:, :, None]
        # The column of a parameter that is known exactly has no sigma to be judged in.
        columns = np.where(before[:, None] > 0, share / before[:, None], np.inf)
        found = {"full_jacobian": columns, "cov_out": share * after[:, None]}
    return {name: np.where(regularity < _SINGULAR, np.inf, values) for name, values in found.items()}


def floor(dqopds: Array) -> Array:
    """Words: 4 parameters, 21 of the covariance, 43 of T, 10 at the destination, 24 of surfaces, and 72 written."""
    return np.full(len(dqopds), 4 * (4 + 21 + 43 + 10 + 24 + 72))


def admit(**given: Any) -> dict[str, Array]:
    """A file without shapes gets the first shape of each frame."""
    shapes = {}
    for name in (name for name in INPUTS if name in given):
        require(np.isfinite(given[name]), name, given[name], "must be finite")
    variances = np.diagonal(given["cov_in"], axis1=1, axis2=2)
    require(variances >= 0, "the diagonal of cov_in", variances, "a variance cannot be negative")
    for end in ("dep", "dst"):
        frame, radius = given[f"{end}_frame"], given[f"{end}_radius"]
        within(f"{end}_frame", frame, 0, FRAME_OF_SHAPE.max())
        shape = shapes[f"{end}_shape"] = given.get(
            f"{end}_shape", np.searchsorted(FRAME_OF_SHAPE, frame).astype(np.int32)
        )
        within(f"{end}_shape", shape, 0, len(FRAME_OF_SHAPE) - 1)
        require(
            FRAME_OF_SHAPE[shape] == frame, f"{end}_shape", shape, f"that shape does not have the frame in {end}_frame"
        )
        require(
            (radius > 0) | ~np.isin(frame, (CYLINDRICAL, CONCENTRIC)),
            f"{end}_radius",
            radius,
            "a cylinder's must be positive",
        )
    return shapes


@st.composite
def examples(draw: st.DrawFn) -> Batch:
    """Pairs of shapes, or all 64 of them, with perhaps a singular track among the rest."""
    shapes = range(len(FRAME_OF_SHAPE))
    every = [(dep, dst) for dep in shapes for dst in shapes]
    pairs = draw(st.one_of(st.lists(st.sampled_from(every), min_size=1, max_size=5), st.just(every)))
    tracks = generate(np.random.default_rng(draw(st.integers(0, 2**16))), *np.array(pairs).T)
    u, _, w = tracks["dst_rotation"][0].T
    directions = tracks["free_dst"][0, 4:7].copy(), [0, 0, 1], u, w  # As it was, along the axis, grazing, along a wire.
    tracks["free_dst"][0, 4:7] = directions[draw(st.integers(0, 3))]
    return Batch(as_inputs(tracks), np.arange(len(pairs)))


family = Family(
    "transport",
    make=make,
    reference=reference,
    allowance=allowance,
    strategy=examples,
    floor=floor,
    admit=admit,
    shapes={name: f"tracks {shape}" for name, shape in INPUTS.items()},
)
