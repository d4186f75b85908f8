"""Keeping a pass's freed memory for the next one.

glibc hands it back to the system, which then zeroes it again page by page, block after block.
On a CPU that can take a quarter of a job's time.
"""

import ctypes
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 1 << 29
_LARGEST_ON_HEAP = 1 << 25  # glibc's ceiling, to which it would drift by itself
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@cache
def keep_freed_memory() -> None:
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _LARGEST_ON_HEAP)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def return_freed_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
