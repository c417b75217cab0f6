"""A two-dimensional convolution. Importing a variant's file registers it."""

from variants.convolution import tiles  # noqa: F401
from variants.convolution.problem import family

__all__ = ["family"]
