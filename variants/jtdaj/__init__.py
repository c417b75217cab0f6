"""The Newton Hessian of the constraint solver. Importing a variant's file registers it."""

from variants.jtdaj import by_row, grouped, library, mjwarp, owner, patches, staged  # noqa: F401
from variants.jtdaj.problem import family

__all__ = ["family"]
