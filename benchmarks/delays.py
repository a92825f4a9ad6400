"""Generators of delays, in seconds. The delays are random and differ between runs."""

import random

MIXED_DELAY_MEAN_SECONDS = 0.7 * 0.0505 + 0.25 * 0.55 + 0.05 * 3


def generate_long_delays(count):
    """1 to 10 minutes, so that no timer fires during a measurement."""
    return [random.uniform(60, 600) for _ in range(int(count) or 1)]


def generate_mixed_delays(count):
    """70% in 1–100 ms, 25% in 0.1–1 s and 5% in 1–5 s."""
    ranges = random.choices([(0.001, 0.1), (0.1, 1), (1, 5)], [70, 25, 5], k=int(count) or 1)
    return [random.uniform(*bounds) for bounds in ranges]
