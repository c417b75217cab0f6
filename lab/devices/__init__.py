"""Devices run programs: `cuda` on a GPU, `cpu` on the host, and `ptx` in lockstep on the host."""
