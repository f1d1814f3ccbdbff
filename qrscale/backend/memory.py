"""Refusing at once what could never fit in memory, and reusing what is freed."""

from functools import cache

import numpy as np

ALWAYS_AVAILABLE = 2**28  # bytes for which the system is not even asked
LARGEST_REUSED = 2**25 - 2**16  # bytes, just under the most that glibc will learn


@cache
def memory_limit() -> int:
    """The machine's memory, or this process's limit on its address space if that is lower."""
    import psutil

    limits = [psutil.virtual_memory().total]
    if hasattr(psutil, "RLIMIT_AS"):
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def require_memory(size: float, purpose: str) -> None:
    if size > ALWAYS_AVAILABLE and size > memory_limit():
        raise MemoryError(
            f"{purpose} needs about {size / 1e9:,.1f} GB of memory, "
            f"and there are {memory_limit() / 1e9:,.1f} GB"
        )


@cache
def reuse_freed_memory() -> None:
    """Free one large block that was never touched.

    Until it has seen one, glibc hands each kernel's temporaries back to the system, and faulting
    them in again takes a fifth of the time. See M_MMAP_THRESHOLD in mallopt(3).
    """
    np.empty(LARGEST_REUSED, np.uint8)
