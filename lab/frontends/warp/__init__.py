"""Warp kernels."""
