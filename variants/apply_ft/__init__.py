"""Body wrenches to joint forces. Importing a variant's file registers it."""

from variants.apply_ft import gather, mask, mjwarp, rejected, scatter, subtree, warp_vote  # noqa: F401
from variants.apply_ft.problem import family

__all__ = ["family"]
