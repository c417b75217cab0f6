"""Replacements for the kernels of MuJoCo Warp that fill the rows of the constraints."""
