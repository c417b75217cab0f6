"""`apply_ft` in CUDA C++, with one lane per body. This file builds the tables for warp_vote.cu.

The idea is that of `subtree`, but the sums travel by warp shuffles and not through shared memory. A warp vote takes the
place of the mask of `mask_gather`.
"""

import numpy as np

from lab import Arguments, Launch, Step
from variants.apply_ft.problem import family
from variants.apply_ft.subtree import subtree
from variants.apply_ft.wrench import last_dofs
from variants.launches import ceil_div, require_cuda, specialized_kernel
from variants.rigid.blocks import MAX_SHARED_WORDS
from variants.rigid.trees import subtree_ends

# A world's last lane holds zeros, so only those below it can hold a body. Shuffles take 31 to mean that lane.
_ZERO_LANE = 31
_MAX_ROUNDS = 6  # `LaneTask.sources` has 32 bits, and a round takes five.
_BODY, _ROOT, _SOURCES, _DOF = range(4)  # The fields of `LaneTask`.


def _pack_trees(a: Arguments, subtree_end: np.ndarray) -> list[list[int]]:
    """Pack the moving trees, in order, into parts of at most 31 bodies. A larger tree is a part of its own."""
    is_moving = last_dofs(a) >= 0
    parts: list[list[int]] = [[]]
    for root in np.flatnonzero(is_moving & ~is_moving[a.body_parentid.host]):
        if parts[-1] and len(parts[-1]) + subtree_end[root] - root > _ZERO_LANE:
            parts.append([])
        parts[-1] += range(root, subtree_end[root])
    return parts


def _shuffle_rounds(subtree_sizes: np.ndarray) -> list[np.ndarray]:
    """Return, for each round, the lane from which each lane adds. This is pointer jumping.

    Lane i always holds the sum of the bodies in `range(i, end[i])`. In a round it adds the sum of lane `end[i]`, whose
    range follows its own, until its range is its whole subtree.
    """
    lanes = np.arange(len(subtree_sizes))
    end = lanes + 1
    rounds = []
    while (is_incomplete := end < lanes + subtree_sizes).any():
        rounds.append(np.where(is_incomplete, end, _ZERO_LANE))
        end = np.where(is_incomplete, end.take(end, mode="clip"), end)
    return rounds


def _assign_lanes(a: Arguments, lanes: int, part: list[int], rounds: list[np.ndarray]) -> tuple[np.ndarray, list[int]]:
    """Return one part's `LaneTask` for each of a world's `lanes`, and its entries of `extra_dofs`."""
    tasks = np.full((lanes, 4), -1, np.int32)  # In `sources`, -1 names the zero lane for every round.
    used_lanes = len(part)
    tasks[:used_lanes, _BODY] = part
    tasks[:used_lanes, _ROOT] = a.body_rootid.host[part]
    for n, source_lanes in enumerate(rounds):
        tasks[:used_lanes, _SOURCES] ^= (source_lanes ^ _ZERO_LANE) << 5 * n  # Replace round n's five bits.
    extra_dofs = []
    for dof in np.flatnonzero(np.isin(a.dof_bodyid.host, part)):
        lane = part.index(a.dof_bodyid.host[dof])
        if tasks[lane, _DOF] < 0:
            tasks[lane, _DOF] = dof
        elif used_lanes < lanes - 1:  # A spare lane repeats the body's sum, and takes this dof.
            tasks[used_lanes] = *tasks[lane, :_DOF], dof
            used_lanes += 1
        else:
            extra_dofs.append(32 * int(dof) + lane)
    return tasks, extra_dofs


@family.variant(deterministic=True)
def warp_vote(a: Arguments) -> list[Step]:
    """Give each world the least part of a warp that holds it, or fall back on `subtree` if a tree does not fit."""
    require_cuda(a)
    worlds, nv = a.qfrc.shape
    subtree_end = subtree_ends(a.body_parentid.host)
    parts = _pack_trees(a, subtree_end)
    part_rounds = [_shuffle_rounds(subtree_end[part] - np.array(part, int)) for part in parts]
    rounds = max(map(len, part_rounds))
    largest_part = max(map(len, parts))
    lanes = next((lanes for lanes in (8, 16) if len(parts) == 1 and largest_part < lanes), 32)
    warps = min(max((a.block_dim or 256) // 32, 1), MAX_SHARED_WORDS // max(32 // lanes * nv, 1))
    if largest_part > _ZERO_LANE or rounds > _MAX_ROUNDS or warps == 0:
        a.note("the model is too large or too bushy for one warp, so the plan is that of `subtree`")
        return subtree(a)

    assigned = [_assign_lanes(a, lanes, *pair) for pair in zip(parts, part_rounds, strict=True)]
    tasks, extra_dofs = zip(*assigned, strict=True)
    passes = ceil_div(max(map(len, extra_dofs)), lanes)
    tables = [
        a.table("tasks", tasks),
        a.table("extra_dofs", [dofs + [-1] * (lanes * passes - len(dofs)) for dofs in extra_dofs], np.int32),
    ]
    block_worlds = 32 * warps // lanes
    macros = {"LANES": lanes, "WORLDS": block_worlds, "PARTS": len(parts), "ROUNDS": rounds, "PASSES": passes}
    kernel = specialized_kernel(__file__, "vote_and_shuffle", **macros, ADD=int(a.add))
    args = [*tables, worlds, len(subtree_end), nv, a.ft, a.xipos, a.subtree_com, a.cdof, a.qfrc]
    blocks = ceil_div(worlds, block_worlds)
    return [Launch(kernel, blocks, args, tiled=True, block_dim=32 * warps, shared_bytes=4 * block_worlds * nv)]
