"""Nsight Compute and Nsight Systems: running the lab under them, and reading what they export."""
