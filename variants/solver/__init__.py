"""A whole Newton solve. Importing a variant's file registers it."""

from variants.solver import decomposed, monolith  # noqa: F401
from variants.solver.problem import family

__all__ = ["family"]
