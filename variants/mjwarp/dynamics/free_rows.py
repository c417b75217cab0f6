"""Resets the free bodies' rows of the implicit integrator's matrix to those of M. free_rows.cu has the kernel.

MuJoCo Warp has one thread per body, which copies up to 21 entries one after the other.
"""

import numpy as np

from lab import Arguments, Family, Step, Unsupported
from variants.rigid.replacing import decline_if_set, require_known_launch
from variants.rigid.world_blocks import launch_world_blocks, require_rows

_KERNEL = "implicit_free_body_reset_m"
_MAX_BODIES = 1024  # The kernel's loop over the entries is unrolled.

family = Family("free_rows", replaces=f"{_KERNEL}.*", allowance=lambda: {"qH_out": np.zeros(())})


@family.variant(deterministic=True)
def reset_free_rows(a: Arguments) -> list[Step]:
    """Launch one thread per (world, entry), with a table of the entries."""
    require_known_launch(a, {_KERNEL: "14b6f89f"})
    decline_if_set(a, _KERNEL, "enable_sleep", "sleeping trees")
    worlds, bodies = a.replaced_launches[_KERNEL].dim
    if bodies > _MAX_BODIES:
        raise Unsupported(f"It takes at most {_MAX_BODIES} free bodies, and this model has {bodies}.")
    require_rows((worlds, a.M_in.shape[1]), a.M_in, a.qH_out)
    dofs = np.ravel(a.body_dofadr.host[a.body_freeadr.host, None] + np.arange(6))
    starts = a.M_rowadr.host[dofs]
    copied = np.concatenate([*map(np.arange, starts, starts + a.M_rownnz.host[dofs])])
    launch = launch_world_blocks(
        a,
        __file__,
        "copy_entries",
        [a.table("copied", copied, np.int32), a.M_in, a.qH_out],
        worlds=worlds,
        threads_per_world=len(copied),
        ENTRIES=a.M_in.shape[1],
        COPIED=len(copied),
    )
    return [launch]
