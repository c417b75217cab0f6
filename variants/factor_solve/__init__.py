"""Accelerations from forces, by the mass matrix. Importing a variant's file registers it."""

from variants.factor_solve import front, mjwarp, serial  # noqa: F401
from variants.factor_solve.problem import family

__all__ = ["family"]
