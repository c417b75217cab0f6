"""MuJoCo Warp's own kernel for the mass matrix."""

from lab import Arguments, Launch, Step
from variants.inertia.problem import family, require_supported_launch
from variants.rigid.mjwarp_setup import mjwarp_module


@family.variant(deterministic=True)
def mjwarp_rows(a: Arguments) -> list[Step]:
    """Launch one thread per (world, dof), which fills the dof's row."""
    require_supported_launch(a)
    kernel = mjwarp_module("smooth")._M(False)
    # The family's inputs have the names of the kernel's arguments. Those for sleeping trees stay empty.
    args = [None if "tree" in arg.label else getattr(a, arg.label) for arg in kernel.adj.args]
    return [Launch(kernel, a.cdof_in.shape[:2], args)]
