"""`Wheel`: a scheduler that a program polls from its own loop."""

from collections.abc import Sequence

from tickwheel._core.driver import OnError, TimerDriver
from tickwheel._core.geometry import DEFAULT_SLOTS, DEFAULT_TICK_SECONDS, parse_geometry
from tickwheel._drivers import alarm
from tickwheel._drivers.closable import ClosableScheduler
from tickwheel._drivers.manual_clock import ManualClock, check_clock, register_driver
from tickwheel._time.durations import Duration
from tickwheel._time.units import NEVER, NS_PER_SECOND


class _PolledDriver(TimerDriver):
    timerfd: alarm.TimerFd | None = None  # created by the first Wheel.fileno()

    def set_alarm(self, deadline_ns: int) -> None:
        if self.timerfd is not None:
            self.timerfd.set(deadline_ns)


class Wheel(ClosableScheduler):
    """A scheduler whose callbacks run inside `run_due()`. Use it from one thread.

    `tick` and `slots` set the geometry of the timing wheel, which affects performance but never results.
    """

    _driver: _PolledDriver

    def __init__(
        self,
        tick: Duration = DEFAULT_TICK_SECONDS,
        slots: Sequence[int] = DEFAULT_SLOTS,
        clock: ManualClock | None = None,
        max_pending: int | None = None,
        on_error: OnError | None = None,
    ) -> None:
        check_clock(clock)
        self._driver = _PolledDriver(parse_geometry(tick, slots), clock, max_pending, on_error)
        if clock is not None:
            register_driver(clock, self._driver)

    def run_due(self) -> int:
        """Run the timers that are due, and return the count."""
        return self._driver.run_due()

    def timeout(self) -> float | None:
        """Return a lower bound on the seconds until the next timer is due, or None if none will become due."""
        wakeup_ns = self._driver.get_next_wakeup_ns()
        return None if wakeup_ns == NEVER else max(wakeup_ns - self._driver.shard.now_ns(), 0) / NS_PER_SECOND

    def fileno(self) -> int:
        """Return a timerfd that is readable when `run_due()` should be called. The caller need not read from it."""
        driver = self._driver
        if driver.shard.closed:
            raise RuntimeError("the scheduler is closed")
        if driver.timerfd is None:
            if not alarm.HAS_TIMERFD or driver.shard.clock is not None:
                raise RuntimeError("fileno() requires Linux and the system clock; wait for timeout() seconds instead")
            driver.timerfd = alarm.TimerFd(fire_on_clock_change=True)
            driver.polls_wall_clock = False
            driver.rearm()
        return driver.timerfd.fileno()

    def close(self) -> int:
        timerfd, self._driver.timerfd = self._driver.timerfd, None
        if timerfd is not None:
            timerfd.close()
        return super().close()
