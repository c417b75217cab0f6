"""`capture --swap`: runs replacements in place of a program's kernels, and verifies them at every launch."""
