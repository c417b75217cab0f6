"""A replacement for the start of the island solver, which MuJoCo Warp uses for scenes with several trees."""

from variants.mjwarp.islands.start import family as family
