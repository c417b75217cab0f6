"""`subtree` in CUDA C++, with a vote in place of the mask and shuffles in place of shared memory."""

import numpy as np

from lab import Arguments, CudaKernel, Launch, Step, Unsupported
from variants.apply_ft.problem import family
from variants.apply_ft.subtree import moved_bodies, subtree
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


@family.variant(deterministic=True)
def warp_vote(a: Arguments) -> list[Step]:
    if a.target.kind == "cpu":
        raise Unsupported("CUDA C++ does not run on the host. Use --device ptx, or a GPU.")
    ends, dof_body = subtree_ends(a.body_parentid.host), a.dof_bodyid.host
    parts = _parts(ends, moved_bodies(a))
    sources = [_sources(ends[part] - np.array(part, int)) for part in parts]
    rounds, (worlds, nv) = max(map(len, sources)), a.qfrc.shape
    if max(map(len, parts)) > _ZEROS or rounds > _MOST_ROUNDS or nv >= 1 << 16:
        a.note("a tree is too large or too bushy for one warp, so the plan is that of `subtree`")
        return subtree(a)
    seats, dof_lane, passes = np.full((len(parts), 32, 4), -1, np.int32), np.zeros(nv + 6 * 32, np.uint8), 0
    for seat, part, schedule in zip(seats, parts, sources, strict=True):
        dofs = np.flatnonzero(np.isin(dof_body, part))
        dof_lane[dofs], passes = np.searchsorted(part, dof_body[dofs]), max(passes, -(-len(dofs) // 32))
        seat[: len(part), 0], seat[: len(part), 1] = part, a.body_rootid.host[part]
        for n, lanes in enumerate(schedule):
            seat[: len(part), 2] ^= (lanes ^ _ZEROS) << 5 * n
        seat[:, 3:].view(np.uint16)[:] = (dofs[0], dofs[-1] + 1) if len(dofs) else 0
    warps = max((a.block_dim or 128) // 32, 1)
    constants = {"WARPS": warps, "ROUNDS": rounds, "PASSES": passes, "ADD": int(a.add)}
    kernel = CudaKernel(
        "warp_vote.cu", "vote_and_shuffle", options=[f"-D{name}={value}" for name, value in constants.items()]
    )
    tables = [a.table("seats", seats), a.table("dof_lane", dof_lane)]
    args = [*tables, worlds, len(ends), nv, a.ft, a.xipos, a.subtree_com, a.cdof, a.qfrc]
    return [Launch(kernel, (-(-worlds // warps), len(parts)), args, tiled=True, block_dim=32 * warps)]
