"""The cache, worker processes and NVTX. Nothing here knows of kernels."""
