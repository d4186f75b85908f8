"""Keeping a pass's freed memory for the next one. Only the command owns its process.

glibc hands that memory back to the system, which then zeroes it again page by page, block after
block.
"""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 1 << 28
_LARGEST_ON_HEAP = 1 << 25  # glibc's ceiling, to which it would drift by itself


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGEST_ON_HEAP)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
