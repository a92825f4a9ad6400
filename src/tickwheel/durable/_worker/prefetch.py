"""Estimates how many deliveries to claim ahead of free slots, so that handlers do not wait for the store.

The target is the number that can complete in one *window*, which is long enough to cover the round trip of a claim.
"""

import math
from collections import deque

from tickwheel.durable._validation import MAX_BATCH_SIZE

MIN_WINDOW_SECONDS = 0.04
ROUND_TRIPS_PER_WINDOW = 3
ROUND_TRIP_SAMPLE_COUNT = 8
MAX_ROUND_TRIP_SECONDS = 1.0  # a longer claim indicates an outage, not the distance to the store
# A claim is limited to this many deliveries for each second of round-trip time, within the range below. Small claims
# let the store and the handlers work in parallel, and large ones amortize a long round trip.
CLAIM_SIZE_PER_SECOND = 400_000
MIN_CLAIM_SIZE_LIMIT = 2000
MAX_COMPLETION_WEIGHT = 16  # the most by which prefetch grows in one round trip
PREFETCH_TIMEOUT_WINDOWS = 6.25  # a prefetched delivery that has not started after this many windows is released


class PrefetchWindow:
    def __init__(self) -> None:
        self.seconds = MIN_WINDOW_SECONDS
        self.max_claim_size = MIN_CLAIM_SIZE_LIMIT
        self._min_round_trip_seconds = math.inf
        self._samples: deque[float] = deque(maxlen=ROUND_TRIP_SAMPLE_COUNT)

    def record_round_trip(self, duration_seconds: float) -> None:
        """The minimum of the recent samples excludes pauses of this process or of the store."""
        if duration_seconds < MAX_ROUND_TRIP_SECONDS:
            self._samples.append(duration_seconds)
            self.seconds = max(MIN_WINDOW_SECONDS, ROUND_TRIPS_PER_WINDOW * min(self._samples))
            self._min_round_trip_seconds = min(self._min_round_trip_seconds, duration_seconds)
            claim_size = int(CLAIM_SIZE_PER_SECOND * self._min_round_trip_seconds)
            self.max_claim_size = min(max(claim_size, MIN_CLAIM_SIZE_LIMIT), MAX_BATCH_SIZE)

    def compute_weight(self, latency_seconds: float) -> float:
        """How many deliveries could complete in one window, for each that did so `latency_seconds` after its claim.

        A plain count would understate the capacity of handlers that are waiting for claims, and so grow slowly. It
        would overstate that of slow handlers that finish together.
        """
        return self.seconds / max(latency_seconds, self.seconds / MAX_COMPLETION_WEIGHT)


class PrefetchEstimate:
    """A sum of weighted completions that decays exponentially, with the window as its time constant."""

    def __init__(self) -> None:
        self._total = 0.0
        self._updated_at_seconds = 0.0

    def add(self, weight: float, now_seconds: float, window: PrefetchWindow) -> None:
        self._total = self._total * math.exp((self._updated_at_seconds - now_seconds) / window.seconds) + weight
        self._updated_at_seconds = now_seconds

    def get_limit(self, now_seconds: float, window: PrefetchWindow) -> int:
        if self._total < 1:
            return 0
        self.add(0, now_seconds, window)
        return min(int(self._total), 2 * window.max_claim_size)
