"""Schedules a million timers, resets them all, cancels 90%, and shows how late the others fire.

Usage: python million.py [TIMER_COUNT]
"""

import random
import sys
import threading
import time
from contextlib import contextmanager

import tickwheel

HISTOGRAM_WIDTH = 50


@contextmanager
def print_cost_per_timer(operation, timer_count):
    start_ns = time.perf_counter_ns()
    yield
    elapsed_ns = time.perf_counter_ns() - start_ns
    print(f"{operation:<10}{timer_count:>10,} timers, {elapsed_ns / timer_count:5.0f} ns each")


def print_histogram(lateness):
    print("\nlateness")
    previous_count = 0
    for upper_bound_seconds, cumulative_count in lateness.buckets:
        if cumulative_count > previous_count:
            fraction = (cumulative_count - previous_count) / lateness.count
            bar = "#" * round(HISTOGRAM_WIDTH * fraction)
            print(f"  under {upper_bound_seconds * 1e3:7.3f} ms {bar:<{HISTOGRAM_WIDTH}} {fraction:6.1%}")
        previous_count = cumulative_count
    print(f"  median {lateness.p50 * 1e3:.3f} ms, p99 {lateness.p99 * 1e3:.3f} ms")


def main(timer_count):
    remaining_count = timer_count // 10
    delays = [random.uniform(60, 600) for _ in range(timer_count)]
    early_indexes = []

    def on_timer(index):
        if tickwheel.now() < timers[index].deadline:
            early_indexes.append(index)

    with print_cost_per_timer("schedule", timer_count):
        timers = [tickwheel.call_later(delay, on_timer, index) for index, delay in enumerate(delays)]
    with print_cost_per_timer("reset", timer_count):
        for timer, delay in zip(timers, reversed(delays), strict=True):
            timer.reset(delay)
    with print_cost_per_timer("cancel", timer_count - remaining_count):
        for timer in timers[remaining_count:]:
            timer.cancel()

    # Make the remaining timers fire soon, at up to 25,000 per second. Callbacks run on the scheduler's thread.
    min_delay_seconds = 0.2
    max_delay_seconds = min_delay_seconds + max(remaining_count / 25_000, 0.2)
    for timer in timers[:remaining_count]:
        timer.reset(random.uniform(min_delay_seconds, max_delay_seconds))
    finished = threading.Event()
    tickwheel.call_later(max_delay_seconds, finished.set)
    while not finished.wait(0.25):
        print(f"fire      {tickwheel.stats().fired:>10,}", end="\r" if sys.stdout.isatty() else "\n", flush=True)

    stats = tickwheel.stats()
    fired_count = stats.fired - 1  # excludes the timer that set `finished`
    print(f"fired     {fired_count:>10,} timers, {len(early_indexes)} early")
    print_histogram(stats.lateness)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
