"""Replaces MuJoCo Warp's Newton solver for worlds of up to 48 dofs."""

from variants.mjwarp.solver.newton import family as family
