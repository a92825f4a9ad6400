"""Helpers that take samples and summarize them."""

import asyncio
import resource
import time
from pathlib import Path

LATENESS_US_METRICS = ["p50 µs", "p99 µs", "% early"]
LATENESS_MS_METRICS = ["p50 ms", "p99 ms", "% early"]

_UNITS_PER_SECOND = {"µs": 1e6, "ms": 1e3}


def get_percentile(values, fraction):
    return sorted(values)[min(int(fraction * len(values)), len(values) - 1)]


def summarize_lateness(lateness_seconds, unit="µs"):
    return {
        f"p50 {unit}": get_percentile(lateness_seconds, 0.5) * _UNITS_PER_SECOND[unit],
        f"p99 {unit}": get_percentile(lateness_seconds, 0.99) * _UNITS_PER_SECOND[unit],
        "% early": 100 * sum(sample < 0 for sample in lateness_seconds) / len(lateness_seconds),
    }


def get_resident_bytes(pid="self"):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()


async def measure_rate(get_count, duration_seconds):
    """Return the increase of `get_count()` per second over the next `duration_seconds`."""
    initial_count = get_count()
    start_seconds = time.perf_counter()
    await asyncio.sleep(duration_seconds)
    return (get_count() - initial_count) / (time.perf_counter() - start_seconds)


async def wait_for_count(get_count, min_count, poll_interval_seconds):
    while get_count() < min_count:
        await asyncio.sleep(poll_interval_seconds)


def create_countdown(remaining_count, done):
    """Return a callback that sets the event `done` once it has run `remaining_count` times."""

    def count_down():
        nonlocal remaining_count
        remaining_count -= 1
        if not remaining_count:
            done.set()

    return count_down
