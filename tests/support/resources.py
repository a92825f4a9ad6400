"""Leak measurements that other threads cannot disturb.

A test shares its process with pytest-xdist's receiver thread, which allocates memory at any time, and with threads
of earlier tests, which may still be exiting and closing their descriptors.
"""

import gc
import os
import threading
import tracemalloc
from contextlib import suppress

import tickwheel

TRACEBACK_FRAME_COUNT = 4  # reaches the caller of an allocation inside asyncio; each frame slows every allocation


def list_resources():
    """The live threads and the open descriptors. After a leak, the result is not a subset of an earlier one."""
    resources = set(threading.enumerate())
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # closed since the listing, as the listing's own descriptor is
            resources.add((descriptor, os.readlink(f"/proc/self/fd/{descriptor}")))
    return resources


def measure_retained_bytes(function):
    """The size of the allocations made for tickwheel or for the module of `function` that outlive a call of it."""
    tracemalloc.start(TRACEBACK_FRAME_COUNT)
    try:
        function()
        gc.collect()
        snapshot = tracemalloc.take_snapshot()
    finally:
        tracemalloc.stop()
    filters = [
        tracemalloc.Filter(True, f"{tickwheel.__path__[0]}/*", all_frames=True),
        tracemalloc.Filter(True, function.__code__.co_filename, all_frames=True),  # compiled code has no frames
        tracemalloc.Filter(False, __file__),  # without a GIL, gc.collect() itself retains 8 KiB
    ]
    return sum(trace.size for trace in snapshot.filter_traces(filters).traces)
