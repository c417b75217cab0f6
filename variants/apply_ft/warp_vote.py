"""`subtree` in CUDA C++, with a vote in place of the mask and shuffles in place of shared memory."""

from pathlib import Path

import numpy as np

from lab import Arguments, Launch, Step, Unsupported
from variants.apply_ft.problem import family
from variants.apply_ft.subtree import moved_bodies, subtree
from variants.rigid.blocks import MOST_SHARED_WORDS, sized_kernel
from variants.rigid.forests import subtree_ends

_ZEROS = 31
_MOST_ROUNDS = 6


def _parts(ends: np.ndarray, moved: np.ndarray) -> list[list[int]]:
    """Moving trees, packed in order into lists of bodies that fit a warp if they can."""
    parts: list[list[int]] = [[]]
    body = 0
    while body < len(ends):
        tree = list(range(body, ends[body])) if moved[body] else []
        parts += [[]] if parts[-1] and len(parts[-1]) + len(tree) > _ZEROS else []
        parts[-1] += tree
        body += len(tree) or 1
    return parts


def _sources(sizes: np.ndarray) -> list[np.ndarray]:
    """Pointer jumping. A lane holds the sum of a run of bodies, and each round adds the run that follows it."""
    lanes, rounds = np.arange(len(sizes)), []
    reach = lanes + 1
    while (short := reach < lanes + sizes).any():
        rounds.append(np.where(short, reach, _ZEROS))
        reach = np.where(short, reach[np.minimum(reach, len(sizes) - 1)], reach)
    return rounds


def _seating(
    part: list[int], schedule: list[np.ndarray], roots: np.ndarray, dof_body: np.ndarray
) -> tuple[np.ndarray, list[int]]:
    """One part's rows of the kernel's `seats`, and its entries of `unseated`."""
    seats, unseated, spare = np.full((32, 4), -1, np.int32), [], len(part)
    seats[:spare, 0], seats[:spare, 1] = part, roots[part]
    for n, lanes in enumerate(schedule):
        seats[:spare, 2] ^= (lanes ^ _ZEROS) << 5 * n
    for dof in np.flatnonzero(np.isin(dof_body, part)):
        lane = part.index(dof_body[dof])
        if seats[lane, 3] < 0:
            seats[lane, 3] = dof
        elif spare < _ZEROS:
            seats[spare] = *seats[lane, :3], dof
            spare += 1
        else:
            unseated.append(32 * int(dof) + lane)
    return seats, unseated


@family.variant(deterministic=True)
def warp_vote(a: Arguments) -> list[Step]:
    if a.target.on_host:
        raise Unsupported("CUDA C++ does not run on the host. Use --device ptx, or a GPU.")
    ends, dof_body = subtree_ends(a.body_parentid.host), a.dof_bodyid.host
    parts = _parts(ends, moved_bodies(a))
    sources = [_sources(ends[part] - np.array(part, int)) for part in parts]
    rounds, (worlds, nv) = max(map(len, sources)), a.qfrc.shape
    warps = min(max((a.block_dim or 256) // 32, 1), MOST_SHARED_WORDS // max(nv, 1))
    if max(map(len, parts)) > _ZEROS or rounds > _MOST_ROUNDS or not warps:
        a.note("the model is too large or too bushy for one warp, so the plan is that of `subtree`")
        return subtree(a)
    seating = [_seating(*each, a.body_rootid.host, dof_body) for each in zip(parts, sources, strict=True)]
    passes = max(-(-len(left) // 32) for _, left in seating)
    unseated = [left + [-1] * (32 * passes - len(left)) for _, left in seating]
    constants = {"WARPS": warps, "PARTS": len(parts), "ROUNDS": rounds, "PASSES": passes, "ADD": int(a.add)}
    kernel = sized_kernel(Path(__file__).with_suffix(".cu"), "vote_and_shuffle", constants)
    tables = [a.table("seats", [seats for seats, _ in seating]), a.table("unseated", unseated, np.int32)]
    args = [*tables, worlds, len(ends), nv, a.ft, a.xipos, a.subtree_com, a.cdof, a.qfrc]
    return [Launch(kernel, -(-worlds // warps), args, tiled=True, block_dim=32 * warps, shared_bytes=4 * warps * nv)]
