"""Replacements for the kernels of MuJoCo Warp that find colliding geoms."""
