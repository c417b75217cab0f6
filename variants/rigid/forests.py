"""Kinematic trees as MuJoCo numbers them, and a Hypothesis strategy that draws them."""

import numpy as np
from hypothesis import strategies as st

Tables = dict[str, np.ndarray]
# How far up from the last body the next one hangs: in a mixed forest, a chain, and a bush.
_CLIMBS = ([0, 0, 0, 1, 2, 99], [0], [0, 1, 1, 1])


def tree_tables(parents: list[int], dofs: list[int]) -> Tables:
    """The model's tables, from each body's parent and number of dofs. Body 0 is the world."""
    root, last_dof, dof_parent = [0], [-1], []
    dof_body: list[int] = []
    for body, (parent, count) in enumerate(zip(parents[1:], dofs[1:], strict=True), 1):
        root.append(root[parent] or body)
        last_dof.append(last_dof[parent])
        for _ in range(count):
            dof_parent.append(last_dof[body])
            last_dof[body] = len(dof_body)
            dof_body.append(body)
    tables = {"body_parentid": parents, "body_rootid": root, "dof_bodyid": dof_body, "dof_parentid": dof_parent}
    return {name: np.array(values, np.int32) for name, values in tables.items()}


def subtree_ends(parents: np.ndarray) -> np.ndarray:
    """Bodies are numbered depth first, so the subtree of b is the bodies from b up to, and without, its end."""
    ends = np.arange(1, len(parents) + 1, dtype=np.int32)
    for body in range(len(parents) - 1, 0, -1):
        ends[parents[body]] = max(ends[parents[body]], ends[body])
    return ends


@st.composite
def forests(draw: st.DrawFn, sizes: st.SearchStrategy[int], dofs: st.SearchStrategy[list[int]]) -> Tables:
    """Each body hangs from the one before it or from an ancestor of that, and has one of the numbers in `dofs`.

    Bodies without dofs are welded or static. The details come from a seed, or Hypothesis would avoid large forests.
    """
    count, choices, rng = draw(sizes), draw(dofs), np.random.default_rng(draw(st.integers(0, 255)))
    parents = [0]
    for parent, climb in enumerate(rng.choice(draw(st.sampled_from(_CLIMBS)), count - 1)):
        for _ in range(climb):
            parent = parents[parent]
        parents.append(parent)
    return tree_tables(parents, [0, *rng.choice(choices, count - 1)])
