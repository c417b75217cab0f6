"""Tests the `transport` family against detray's own results, and against finite differences of a propagation."""

import numpy as np
import pytest

from lab.checking.verify import verify
from lab.errors import UsageError
from lab.formats.saved_inputs import problem_from_file
from lab.model.counts import Counts
from lab.model.family import Batch, axes_of, variants_of
from lab.model.problem import problem_from
from tests.support import checked, load, outputs, shared
from variants.transport import family, geometry, problem
from variants.transport.geometry import Surface, dot
from variants.transport.helices import generate

ALL_SHAPE_PAIRS = np.divmod(np.arange(64), 8)  # The departure shapes, and the destination shapes.


def sigmas(covariance):
    return np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))


def error_in_sigmas(J, expected, tracks):
    """Return the largest error of a Jacobian, in units of the parameters' standard deviations."""
    sigma_out = sigmas(expected @ tracks["cov_in"] @ expected.mT)
    return np.max(np.abs(J - expected) * sigmas(tracks["cov_in"])[:, None] / sigma_out[:, :, None])


@pytest.fixture
def golden():
    return shared("golden", "detray_transport.npz")


def test_the_reference_agrees_with_detray(golden):
    tracks = dict(np.load(golden))
    ours = problem.reference(**tracks)
    assert error_in_sigmas(ours["full_jacobian"], tracks["full_jacobian"], tracks) < 1e-12
    np.testing.assert_allclose(ours["cov_out"], tracks["cov_out"], rtol=1e-8)


def runge_kutta(tracks, free, length, steps):
    """Return the free parameters after a path of this length. This shares no code with the family's propagation."""

    def increment(state):
        direction, q_over_p = state[:, 4:7], state[:, 7:]
        dtds = q_over_p * np.cross(direction, tracks["field"])
        dqopds = tracks["loss_rate"][:, None] * q_over_p * np.abs(q_over_p)
        return np.hstack([direction, np.zeros_like(q_over_p), dtds, dqopds]) * length / steps

    for _ in range(steps):
        k1 = increment(free)
        k2 = increment(free + k1 / 2)
        k3 = increment(free + k2 / 2)
        free = free + (k1 + 2 * k2 + 2 * k3 + increment(free + k3)) / 6
    return free


def offset_and_local_xyz(surface, free):
    offset = free[:, :3] - surface.origin
    return offset, *(dot(offset, axis) for axis in (surface.u, surface.v, surface.w))


def signed_distance(surface, free):
    """Return a measure of each track's distance from its surface, which is zero where it meets the surface."""
    offset, x, y, z = offset_and_local_xyz(surface, free)
    off_cylinder = np.hypot(x, y) - surface.radius
    return surface.by_frame(z, z, off_cylinder, off_cylinder, dot(offset - z * surface.w, free[:, 4:7]))


def propagate(tracks, bound):
    """Return the bound parameters at the destination, without using any Jacobian."""
    surface = Surface.from_inputs(tracks, "dst")
    start = geometry.to_free(Surface.from_inputs(tracks, "dep"), bound)
    free = runge_kutta(tracks, start, tracks["path_length"][:, None], 60)
    for _ in range(6):  # Each track finds its own path length, by Newton's method.
        distance = signed_distance(surface, free)
        slope = (signed_distance(surface, runge_kutta(tracks, free, 1e-3, 1)) - distance) / 1e-3
        free = runge_kutta(tracks, free, -distance / slope, 1)
    offset, x, y, z = offset_and_local_xyz(surface, free)
    rho, alpha = np.hypot(x, y), np.arctan2(y, x)
    dx, dy, dz = free[:, 4:7].T
    return np.column_stack(
        [
            surface.by_frame(x, rho, rho * alpha, alpha, dot(surface.drift_axis(free[:, 4:7]), offset)),  # l0
            surface.by_frame(y, alpha, z, z, z),  # l1
            np.arctan2(dy, dx),  # phi
            np.arctan2(np.hypot(dx, dy), dz),  # theta
            free[:, 7],  # q/p
            free[:, 3],  # t
        ]
    )


def test_the_reference_agrees_with_finite_differences_of_a_propagation():
    tracks = generate(np.random.default_rng(0), *ALL_SHAPE_PAIRS)
    assert len(set(zip(tracks["dep_frame"], tracks["dst_frame"], strict=True))) == 25 and tracks["dqopds"].any()
    steps = 0.01 * sigmas(tracks["cov_in"])
    columns = [
        (propagate(tracks, tracks["bound_in"] + steps * axis) - propagate(tracks, tracks["bound_in"] - steps * axis))
        / (2 * steps @ axis)[:, None]
        for axis in np.eye(6)
    ]
    assert error_in_sigmas(np.stack(columns, axis=2), geometry.jacobian(tracks)[0], tracks) < 1e-5


@pytest.mark.parametrize(
    ("variant", "device"),
    [
        (name, device)
        for name in variants_of(family)
        for device in ("cpu", "ptx")
        if (name, device) != ("packed", "cpu")
    ],
)
def test_the_golden_file_replays_as_it_is(golden, variant, device):
    replayed = problem_from_file(family, axes_of(family), golden)
    assert "full_jacobian, cov_out" in replayed.notes[-1]
    assert checked(family, variant, device, problem=replayed).mismatch == ""


def test_the_check_catches_a_covariance_that_ignores_energy_loss(golden, tmp_path):
    """detray's generated code takes row 4 of J to be that of the identity. `cov_out_generated` is its result."""
    tracks = dict(np.load(golden))
    np.savez(tmp_path / "generated.npz", **tracks | {"cov_out": tracks["cov_out_generated"]})
    replayed = problem_from_file(family, axes_of(family), tmp_path / "generated.npz")
    assert checked(family, "structured", problem=replayed).mismatch.startswith("cov_out[")


@pytest.mark.parametrize("variant", variants_of(family))
def test_singular_tracks_leave_their_neighbours_bits_alone(variant):
    tracks = problem.as_inputs(generate(np.random.default_rng(1), *ALL_SHAPE_PAIRS))
    changed = {name: values.copy() for name, values in tracks.items()}
    axes = tracks["dst_rotation"]
    # One track runs along the z axis, one grazes its plane, and one runs along its wire.
    changed["free_dst"][[1, 8, 14], 4:7] = [0, 0, 1], axes[8, :, 0], axes[14, :, 2]
    clean, singular = (problem_from(family, Batch(arrays, np.arange(64))) for arrays in (tracks, changed))
    assert np.flatnonzero(np.isinf(singular.outputs["cov_out"].allowance).all(axis=(1, 2))).tolist() == [1, 8, 14]
    before, after = (
        np.delete(outputs(family, variant, "ptx", problem=p)["cov_out"], [1, 8, 14], axis=0) for p in (clean, singular)
    )
    assert before.tobytes() == after.tobytes()


@pytest.mark.parametrize("tracks", [1, 31, 64, 141])
@pytest.mark.parametrize("variant", ["whole_sectors", "packed"])
def test_the_last_tile_may_be_short(variant, tracks):
    assert checked(family, variant, "ptx", tracks=tracks).mismatch == ""


@pytest.mark.parametrize(("variant", "changes"), [("whole_sectors", False), ("packed", True)])
def test_only_packed_declares_a_layout(variant, changes):
    loaded, _ = load(family, variant, "ptx", tracks=1)
    assert any("layout" in note for note in loaded.program.notes) == changes


def test_the_duplication_survives_compilation_and_costs_only_on_mixed_shapes():
    def sass_and_active_threads(variant, mix):
        loaded, case = load(family, variant, "ptx", tracks=256, mix=mix)
        assert not verify(loaded, case).mismatch
        (binary,) = loaded.program.binaries.values()
        return binary.stats.sass_instructions, sum(loaded.report.counts.values(), Counts()).threads_per_warp

    templated_sass, templated_threads = sass_and_active_threads("templated", "uniform")
    split_sass, split_threads = sass_and_active_threads("split", "uniform")
    assert templated_sass > 2 * split_sass and split_threads > 2 * templated_threads
    assert sass_and_active_threads("templated", "one")[1] == sass_and_active_threads("split", "one")[1] == 32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtds": None}, "lacks dtds"),
        ({"cov_in": np.zeros((64, 5, 6))}, r"'cov_in' has shape \(64, 5, 6\), but axis 1 must have length 6"),
        ({"dqopds": np.zeros(63)}, "must have length 64, as in 'bound_in'"),
        ({"dst_frame": np.full(64, 5)}, r"dst_frame\[0\] is 5, but must be from 0 to 4"),
        ({"dep_frame": np.full(64, 0.5)}, "int32 cannot hold"),
        ({"dep_shape": np.full(64, 7)}, "does not have the frame"),
        ({"dtds": np.full((64, 3), np.nan)}, "must be finite"),
        ({"cov_out": np.zeros((64, 6))}, "'cov_out' has shape"),
    ],
)
def test_bad_captured_arrays_are_named(change, message, tmp_path):
    tracks = generate(np.random.default_rng(0), *ALL_SHAPE_PAIRS) | change
    np.savez(tmp_path / "bad.npz", **{name: values for name, values in tracks.items() if values is not None})
    with pytest.raises(UsageError, match=message):
        problem_from_file(family, axes_of(family), tmp_path / "bad.npz")
