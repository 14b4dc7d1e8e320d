"""Tunes a process of the gateway's own. An application that embeds the gateway is left as it is."""

import ctypes
import platform
import sys

# While a thread computes, the event loop waits this long for Python's lock, at every callback.
_SWITCH_SECONDS = 0.0002

# glibc's defaults give each thread a heap, and in time keep blocks of up to 32 MiB on it. What one
# request has freed would then stay resident, and be of no use to the next.
_MALLOC_OPTIONS = {
    -8: 1,  # M_ARENA_MAX
    -3: 2 * 1024 * 1024,  # M_MMAP_THRESHOLD
    -1: 8 * 1024 * 1024,  # M_TRIM_THRESHOLD
}


def tune_process() -> None:
    """Before it starts any thread."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
