"""A fake clock that advances only when a test tells it to."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from tickwheel._errors import ArgumentTypeError, ArgumentValueError
from tickwheel._time.durations import Duration, parse_duration_ns, parse_non_negative_ns
from tickwheel._time.instants import Instant, parse_instant_ns, to_datetime
from tickwheel._time.units import NEVER, NS_PER_MICROSECOND, NS_PER_SECOND

if TYPE_CHECKING:
    from datetime import datetime

    from tickwheel._core.driver import TimerDriver


class ManualClock:
    """Starts at 0. It runs the timers of each `Wheel` and `Scheduler` created with it, on the thread that advances it.

    wall: the initial wall-clock time; by default, the system's.
    """

    def __init__(self, wall: Instant | None = None) -> None:
        self._now_ns = 0
        if wall is None:
            # Truncated to the resolution of datetime, so that wall() is exact.
            self._wall_offset_ns = time.time_ns() // NS_PER_MICROSECOND * NS_PER_MICROSECOND
        else:
            self._wall_offset_ns = parse_instant_ns(wall, name="wall")
        self._drivers: list[TimerDriver] = []

    def now(self) -> float:
        return self._now_ns / NS_PER_SECOND

    def wall(self) -> datetime:
        return to_datetime(self.wall_ns())

    def now_ns(self) -> int:
        return self._now_ns

    def wall_ns(self) -> int:
        return self._now_ns + self._wall_offset_ns

    def advance(self, duration: Duration) -> None:
        """Advance by `duration`, running each timer due up to and including the end at its own deadline."""
        end_ns = self._compute_end_ns(duration)
        while drivers := self._get_idle_drivers():
            wakeup_ns, index = min((driver.get_next_wakeup_ns(), index) for index, driver in enumerate(drivers))
            if wakeup_ns > end_ns:
                break
            self._now_ns = max(self._now_ns, wakeup_ns)
            drivers[index].run_due()
        self._now_ns = max(self._now_ns, end_ns)

    def stall(self, duration: Duration) -> None:
        """Jump forward by `duration`, then run due timers once. Called from a callback, it simulates a slow one."""
        self._now_ns = self._compute_end_ns(duration)
        for driver in self._get_idle_drivers():
            driver.run_due()

    def step_wall(self, duration: Duration) -> None:
        """Step only the wall clock by `duration`, which may be negative, then run due timers."""
        self._wall_offset_ns += parse_duration_ns(duration, "duration")
        self.stall(0)

    def _compute_end_ns(self, duration: Duration) -> int:
        end_ns = self._now_ns + parse_non_negative_ns(duration, "duration")
        if end_ns >= NEVER:
            raise ArgumentValueError(
                "duration", f"duration={duration!r} would overflow the clock, which ends about 292 years from 0"
            )
        return end_ns

    def _get_idle_drivers(self) -> list[TimerDriver]:
        """Drop the closed drivers, and return those that are not inside a dispatch pass."""
        self._drivers = [driver for driver in self._drivers if not driver.shard.closed]
        return [driver for driver in self._drivers if not driver.is_running]


def register_driver(clock: ManualClock, driver: TimerDriver) -> None:
    driver.polls_wall_clock = False  # step_wall() runs the driver
    clock._drivers.append(driver)


def check_clock(clock: object) -> None:
    if clock is not None and not isinstance(clock, ManualClock):
        raise ArgumentTypeError("clock", f"clock must be a tickwheel.testing.ManualClock or None, not {clock!r}")
