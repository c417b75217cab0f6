"""The mass matrix, from composite inertias. Importing a variant's file registers it."""

from variants.inertia import by_entry, by_row, mjwarp  # noqa: F401
from variants.inertia.problem import family

__all__ = ["family"]
