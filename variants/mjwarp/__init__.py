"""Faster replacements for the kernels of a MuJoCo Warp step, which `capture --swap mjwarp` swaps in."""

from variants.mjwarp.swaps import swaps as swaps
