"""The interface of a substitute clock, and the offset between the wall clock and the monotonic clock."""

import time
from typing import Protocol

from tickwheel._time.units import NS_PER_MICROSECOND

# offset_ns is kept while it is at most this much too low, so that equal instants convert to equal deadlines.
_TOLERANCE_NS = 100 * NS_PER_MICROSECOND
_MAX_MEASUREMENTS = 5


class Clock(Protocol):
    def now_ns(self) -> int: ...

    def wall_ns(self) -> int: ...


class WallClockOffset:
    """`offset_ns` is wall time minus monotonic time. It is a lower bound, so a derived deadline is never early."""

    def __init__(self, clock: Clock | None) -> None:
        self._clock = clock
        self.offset_ns = 0

    def refresh_offset(self) -> bool:
        """Measure `offset_ns` again. True if it changed, which means that the wall clock stepped."""
        clock = self._clock
        read_monotonic_ns = time.monotonic_ns if clock is None else clock.now_ns
        read_wall_ns = time.time_ns if clock is None else clock.wall_ns
        for _ in range(_MAX_MEASUREMENTS):
            before_ns = read_monotonic_ns()
            wall_ns = read_wall_ns()
            after_ns = read_monotonic_ns()
            if wall_ns - after_ns - _TOLERANCE_NS <= self.offset_ns <= wall_ns - before_ns:
                return False
            if after_ns - before_ns < _TOLERANCE_NS // 2:  # otherwise the thread was preempted between the reads
                break
        self.offset_ns = wall_ns - after_ns
        return True
