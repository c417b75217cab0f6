"""Replaces MuJoCo Warp's all-pairs broadphase, whose warps run the box test for the few lanes that reach it.

Here a warp first packs the pairs whose spheres overlap, and then tests only those. broadphase.cu has the kernel.
"""

import mujoco
import numpy as np

from lab import Arguments, Family, Launch, Step, Unsupported
from variants.launches import ceil_div, require_cuda, round_up, specialized_kernel
from variants.mjwarp.model_field import field_macros
from variants.mjwarp.small_batches import parts_per_world
from variants.rigid.replacing import decline_if_set, require_known_launch

_KERNEL = "nxn_broadphase"
_LIST = ("collision_worldid_out", "collision_pair_out", "collision_pairid_out")
_MODEL_FIELDS = ("geom_dataid", "geom_aabb", "geom_rbound", "geom_margin", "geom_gap", "pair_margin", "pair_gap")
_PLANE_SPHERE_AND_BOX = 11  # MuJoCo Warp's default `broadphase_filter`.
_MAX_GEOMS = 1500  # One warp's geoms and queue must fit in a block's shared memory.
_MIN_PAIRS = 64  # With fewer, there is little to pack.
_MAX_PAIRS_PER_WARP = 2048
_SHARED_BYTES_PER_BLOCK = 47 * 1024
_MAX_WARPS_PER_BLOCK = 4


def allowance(naconmax_in: int, original_outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Require exactly the original's pairs, unless the list overflows.

    The order of the original's atomics then decides which pairs are kept, so only their count can be compared.
    """
    overflows = original_outputs["ncollision_out"][0] > naconmax_in
    return {name: np.full(original_outputs[name].shape, np.inf if overflows else 0) for name in _LIST}


family = Family("broadphase", replaces=f"{_KERNEL}.*", allowance=allowance, unordered={_LIST: 0})


def _require_supported(a: Arguments) -> None:
    """Decline the settings that the kernel lacks, and the models that are too large or too small for it."""
    require_known_launch(a, {_KERNEL: "bd3a72b1"})
    for flag in ("enable_sleep", "incremental", "check_woke"):
        decline_if_set(a, _KERNEL, flag, "sleeping")
    decline_if_set(a, _KERNEL, "enable_speculative", "speculative contacts")
    if a.replaced_launches[_KERNEL].constants["opt_broadphase_filter"] != _PLANE_SPHERE_AND_BOX:
        raise Unsupported("It supports only the default `broadphase_filter`.")
    if len(a.geom_type) > _MAX_GEOMS:
        raise Unsupported(f"The model has {len(a.geom_type):,} geoms, and the limit is {_MAX_GEOMS:,}.")
    if len(a.nxn_geom_pair) < max(_MIN_PAIRS, len(a.geom_type)):
        raise Unsupported(f"The model has only {len(a.nxn_geom_pair):,} pairs of geoms, so the original is as fast.")
    require_cuda(a)


@family.variant
def packed_pairs(a: Arguments) -> list[Step]:
    """Launch one warp per world, or several if there are few worlds or a world has very many pairs."""
    _require_supported(a)
    worlds, pairs = a.replaced_launches[_KERNEL].dim
    geoms = len(a.geom_type)
    pairs_per_warp = min(pairs, round_up(ceil_div(pairs, parts_per_world(worlds)), 32), _MAX_PAIRS_PER_WARP)
    warps = min(_SHARED_BYTES_PER_BLOCK // (24 * geoms + 2 * pairs_per_warp), _MAX_WARPS_PER_BLOCK)
    fields = {name: getattr(a, name) for name in _MODEL_FIELDS}
    kernel = specialized_kernel(
        __file__,
        "broadphase",
        WARPS=warps,
        GEOMS=geoms,
        PAIRS=pairs,
        PAIRS_PER_WARP=pairs_per_warp,
        MESH=int(mujoco.mjtGeom.mjGEOM_MESH),
        **field_macros(fields),
    )
    checks_sensors = a.replaced_launches[_KERNEL].constants["check_sensor_collision"]
    args = [worlds, a.naconmax_in, a.nxn_geom_pair, a.nxn_pairid, a.geom_type, *fields.values()]
    args += [a.geom_xpos_in, a.geom_xquat_in, a.sensor_collision_due_in if checks_sensors else None]
    args += [a.ncollision_out, a.collision_pair_out, a.collision_pairid_out, a.collision_worldid_out]
    blocks = (ceil_div(worlds, warps), ceil_div(pairs, pairs_per_warp))
    return [Launch(kernel, blocks, args, tiled=True, block_dim=32 * warps)]
