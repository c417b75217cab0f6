"""Covariance transport between surfaces. Importing a variant's file registers it."""

from variants.transport import binned, engines  # noqa: F401
from variants.transport.problem import family

__all__ = ["family"]
