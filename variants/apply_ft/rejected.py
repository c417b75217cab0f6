"""Three ideas that the pull request behind `mask_gather` tried and gave up. Each has fewer threads, and longer ones."""

import warp as wp

from lab import Arguments, Fill, Launch, Step
from variants.apply_ft.mask import PER_WORD, gathering, marked_sum, marking, mask_of
from variants.apply_ft.problem import family
from variants.apply_ft.wrench import Bodies, bodies_of, deliver, ends_of, is_loaded


@wp.func
def word_of(ft: wp.array2d[wp.spatial_vector], world: int, word: int) -> int:
    bits, first = int(0), word * PER_WORD
    for body in range(first, wp.min(first + PER_WORD, ft.shape[1])):
        if is_loaded(ft[world, body]):
            bits = bits | (1 << (body - first))
    return bits


@wp.kernel
def mark_by_world(ft: wp.array2d[wp.spatial_vector], mask: wp.array2d[int]) -> None:
    world = wp.tid()
    seen = int(0)
    for word in range(mask.shape[1] - 1):
        bits = word_of(ft, world, word)
        mask[world, 1 + word] = bits
        seen = seen | bits
    mask[world, 0] = seen


@wp.kernel
def mark_by_word(ft: wp.array2d[wp.spatial_vector], mask: wp.array2d[int]) -> None:
    world, word = wp.tid()
    bits = word_of(ft, world, word)
    mask[world, 1 + word] = bits
    if bits != 0:
        wp.atomic_or(mask, world, 0, 1)


@wp.kernel
def gather_four(
    dof_bodyid: wp.array[int],
    subtree_end: wp.array[int],
    bodies: Bodies,
    mask: wp.array2d[int],
    add: bool,
    qfrc: wp.array2d[float],
) -> None:
    world, quad = wp.tid()
    has_wrench = mask[world, 0] != 0
    for dof in range(4 * quad, wp.min(4 * quad + 4, qfrc.shape[1])):
        if has_wrench:
            deliver(qfrc, world, dof, marked_sum(dof_bodyid, subtree_end, bodies, mask, world, dof), add)
        elif not add:
            qfrc[world, dof] = 0.0


@family.variant(deterministic=True)
def mask_per_world(a: Arguments) -> list[Step]:
    mask = mask_of(a)
    return [Launch(mark_by_world, len(mask), [a.ft, mask]), gathering(a, mask)]


@family.variant(deterministic=True)
def mask_per_word(a: Arguments) -> list[Step]:
    mask = mask_of(a)
    return [Fill(mask, 0), Launch(mark_by_word, (len(mask), mask.shape[1] - 1), [a.ft, mask]), gathering(a, mask)]


@family.variant(deterministic=True)
def mask_four_dofs(a: Arguments) -> list[Step]:
    mask, (worlds, nv) = mask_of(a), a.qfrc.shape
    args = [a.dof_bodyid, ends_of(a), bodies_of(a), mask, a.add, a.qfrc]
    return [*marking(a, mask), Launch(gather_four, (worlds, -(-nv // 4)), args)]
