"""MuJoCo Warp's own kernel, which also has a thread for each row."""

from lab import Arguments, Launch, Step
from variants.inertia.problem import family
from variants.rigid import peer


@family.variant(deterministic=True)
def mjwarp_rows(a: Arguments) -> list[Step]:
    kernel = peer.module("smooth")._M(False)
    args = [None if "tree" in arg.label else getattr(a, arg.label) for arg in kernel.adj.args]
    return [Launch(kernel, a.cdof_in.shape[:2], args)]
