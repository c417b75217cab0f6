"""Sets how often one of the lab's own processes collects garbage, and gives its free memory back to the system."""

import ctypes
import gc

# Warp keeps the syntax tree of every kernel, which comes to millions of objects. With Python's default of 700,
# searching them for cycles takes as long as the rest of importing MuJoCo Warp.
_ALLOCATIONS_PER_COLLECTION = 50_000


def collect_rarely() -> None:
    """Make the cycle collector run less often."""
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)


def release_memory() -> None:
    """Collect the recent cycles, which may hold large arrays, and return the heap's free pages to the system."""
    gc.collect(generation=1)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        trim(0)
