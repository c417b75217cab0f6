"""Tests the timing itself."""

from variants.calibration.problem import family

__all__ = ["family"]
