"""Transports track covariances between detector surfaces, as detray does. Importing a variant's file registers it."""

from variants.transport import binned, per_track, tiles  # noqa: F401
from variants.transport.problem import family as family
