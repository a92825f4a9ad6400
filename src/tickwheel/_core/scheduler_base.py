"""The public methods that every scheduler shares. They validate arguments and create timers."""

from __future__ import annotations

import reprlib
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVarTuple, Unpack

from tickwheel._core.constants import COROUTINE
from tickwheel._core.schedule_state import ScheduleState
from tickwheel._core.stats import Stats, collect_stats
from tickwheel._core.timer import get_callback_name
from tickwheel._errors import ArgumentTypeError, ArgumentValueError
from tickwheel._time.durations import Duration, parse_duration_ns
from tickwheel._time.instants import Instant, parse_instant_ns
from tickwheel._time.recurrence import OnMissed, Recurrence, create_cron_recurrence, create_interval_recurrence
from tickwheel._time.retry import Retry, check_retry

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable

    import cython

    from tickwheel._core.driver import TimerDriver
    from tickwheel._core.shard import TimerShard
    from tickwheel._time.timezones import Zone
else:
    from tickwheel._core import cython_shim as cython

if not cython.compiled:
    from contextvars import copy_context

    from tickwheel._core.callables import is_coroutine_function
    from tickwheel._core.timer import (
        ExtendedTimer,
        Timer,
        add_saturating,
        capture_context,
        parse_delay_ns,
        set_callback,
        to_seconds,
    )

Args = TypeVarTuple("Args")


class SchedulerBase:
    """Every `call_*` method takes these options:

    key: any hashable value. Scheduling an active key again replaces its timer.
    priority: among due timers, those with a higher priority start first.
    retry: a `Retry` policy, to run the callback again when it raises.
    """

    _driver: TimerDriver

    def _get_driver(self) -> TimerDriver:
        if self._driver is None:
            raise RuntimeError("the scheduler is not initialized: its __init__ has not run")
        return self._driver

    def _get_thread_shard(self) -> TimerShard:
        # Calls _get_driver() only for its error: without a GIL, threads would contend for the driver's reference count.
        return self._get_driver().shard if self._driver is None else self._driver.get_thread_shard()

    def _bind_current_driver(self) -> SchedulerBase:
        """Return a scheduler that always uses the driver that this one would use now."""
        scheduler = SchedulerBase()
        scheduler._driver = self._get_driver()
        return scheduler

    def call_later(
        self,
        delay: Duration,
        fn: Callable[[Unpack[Args]], object],
        *args: Unpack[Args],
        key: Hashable | None = None,
        priority: int = 0,
        retry: Retry | None = None,
    ) -> Timer:
        """Call `fn(*args)` once, no sooner than `delay` from now."""
        is_basic_timer = key is None and retry is None
        shard = self._get_thread_shard() if is_basic_timer else self._get_driver().shard
        now_ns = shard.now_ns()
        deadline_ns = add_saturating(now_ns, parse_delay_ns(delay))
        schedule = None if retry is None else ScheduleState(deadline_ns, None, retry, None)
        timer = create_timer(shard, fn, args, key, priority, schedule)
        if cython.compiled and is_basic_timer and shard.disable_gc_tracking:
            gc_untrack(timer)  # type: ignore[name-defined]  # noqa: F821
        shard.add(timer, deadline_ns, now_ns)
        return timer

    def call_at(
        self,
        when: float | Instant,
        fn: Callable[[Unpack[Args]], object],
        *args: Unpack[Args],
        key: Hashable | None = None,
        priority: int = 0,
        retry: Retry | None = None,
        tz: Zone | None = None,
    ) -> Timer:
        """Call `fn(*args)` once at `when`: seconds on the clock of `now()`, or an instant on the wall clock."""
        driver = self._get_driver()
        schedule: ScheduleState | None
        if isinstance(when, (datetime, str)):
            schedule = ScheduleState(parse_instant_ns(when, tz), None, retry, driver.track_wall_clock())
            timer = create_timer(driver.shard, fn, args, key, priority, schedule)
            return add_timer(driver, timer, schedule.get_deadline_ns())
        if tz is not None:
            raise ArgumentValueError(
                "tz", f"tz applies only to a datetime or ISO 8601 string, but when={reprlib.repr(when)}; omit tz"
            )
        deadline_ns = parse_monotonic_time_ns(when, to_seconds(driver.shard.now_ns()))
        schedule = None if retry is None else ScheduleState(deadline_ns, None, retry, None)
        timer = create_timer(driver.shard, fn, args, key, priority, schedule)
        return add_timer(driver, timer, deadline_ns)

    def call_every(
        self,
        interval: Duration,
        fn: Callable[[Unpack[Args]], object],
        *args: Unpack[Args],
        key: Hashable | None = None,
        priority: int = 0,
        retry: Retry | None = None,
        first: Duration | None = None,
        align: bool = False,
        fixed_delay: bool = False,
        jitter: Duration = 0,
        on_missed: OnMissed = "once",
    ) -> Timer:
        """Call `fn(*args)` every `interval`, without drift or overlap, until cancelled."""
        driver = self._get_driver()
        recurrence = create_interval_recurrence(interval, first, align, fixed_delay, jitter, on_missed)
        schedule = create_recurring_schedule(driver, recurrence, retry)
        timer = create_timer(driver.shard, fn, args, key, priority, schedule)
        return add_timer(driver, timer, schedule.get_deadline_ns())

    def call_cron(
        self,
        expression: str,
        fn: Callable[[Unpack[Args]], object],
        *args: Unpack[Args],
        key: Hashable | None = None,
        priority: int = 0,
        retry: Retry | None = None,
        tz: Zone = "UTC",
        jitter: Duration = 0,
        on_missed: OnMissed = "once",
    ) -> Timer:
        """Call `fn(*args)` whenever the local time in `tz` matches the cron `expression`, until cancelled."""
        driver = self._get_driver()
        recurrence = create_cron_recurrence(expression, tz, jitter, on_missed)
        schedule = create_recurring_schedule(driver, recurrence, retry)
        timer = create_timer(driver.shard, fn, args, key, priority, schedule)
        return add_timer(driver, timer, schedule.get_deadline_ns())

    def get(self, key: Hashable) -> Timer | None:
        """Return the active timer with this key, or None."""
        return self._get_driver().shard.find(key)

    def cancel(self, key: Hashable) -> bool:
        """Cancel the active timer with this key. True if there was one."""
        if isinstance(key, Timer):
            raise ArgumentTypeError("key", "cancel() takes a key, not a Timer; call timer.cancel() instead")
        shard = self._get_driver().shard
        while True:
            timer = shard.find(key)
            if timer is None:
                return False
            if shard.cancel(timer):  # fails if another thread replaced or ran the timer after find()
                return True

    def now(self) -> float:
        """Return the time in seconds on the scheduler's monotonic clock."""
        return to_seconds(self._get_driver().shard.now_ns())

    def stats(self) -> Stats:
        """Return a snapshot of the scheduler's counters."""
        driver = self._get_driver()
        return collect_stats(driver.shards, driver.wakeup_count)


def create_timer(
    shard: TimerShard, fn: object, args: Any, key: Hashable | None, priority: int, schedule: ScheduleState | None
) -> Timer:
    """Validate the arguments and build a timer, without adding it to `shard`."""
    if key is None and schedule is None:
        timer = Timer.__new__(Timer)
    else:
        extended = ExtendedTimer.__new__(ExtendedTimer)
        if key is not None:
            extended.user_key = key
            extended.key_hash = hash(key)
        if schedule is not None:
            check_retry(schedule.retry)
            extended.schedule = schedule
        timer = extended
    if is_coroutine_function(fn):
        if not shard.has_event_loop:
            raise ArgumentTypeError(
                "fn",
                f"fn={get_callback_name(fn)} is a coroutine function, but this scheduler has no event loop; "
                "use tickwheel.aio",
            )
        timer.callback_kind = COROUTINE
    if priority != 0:
        if not isinstance(priority, int) or not -2147483647 <= priority <= 2147483647:
            raise ArgumentValueError(
                "priority", f"priority must be an integer from -(2**31 - 1) to 2**31 - 1, not {reprlib.repr(priority)}"
            )
        timer.priority = priority
    if shard.has_event_loop:
        timer.context = capture_context() if schedule is None else copy_context()
    set_callback(timer, fn, args)
    return timer


def add_timer(driver: TimerDriver, timer: Timer, deadline_ns: int) -> Timer:
    """Add `timer` with an absolute deadline, which may be in the past."""
    now_ns = driver.shard.now_ns()
    timer.scheduled_in_past = deadline_ns < now_ns
    driver.shard.add(timer, deadline_ns, now_ns)
    return timer


def create_recurring_schedule(driver: TimerDriver, recurrence: Recurrence, retry: Retry | None) -> ScheduleState:
    wall_clock = driver.track_wall_clock() if recurrence.follows_wall_clock else None
    now_ns: Any = driver.shard.now_ns()
    occurrence_ns = recurrence.get_first_occurrence_ns(now_ns if wall_clock is None else now_ns + wall_clock.offset_ns)
    return ScheduleState(occurrence_ns, recurrence, retry, wall_clock)


def parse_monotonic_time_ns(when: Any, now_seconds: float) -> int:
    if type(when) is float and 0 <= when < 9e8:
        return parse_delay_ns(when)
    if not hasattr(when, "__float__"):
        raise ArgumentTypeError(
            "when",
            f"when must be seconds on the clock of now(), a datetime or an ISO 8601 string, not {reprlib.repr(when)}",
        )
    deadline_ns = parse_duration_ns(when, "when")
    # Reject Unix times of the years 1998 to 2128, in seconds or milliseconds, unless now_seconds is within a decade.
    if (9e8 < when < 5e9 or 9e11 < when < 5e12) and when > now_seconds + 3e8:
        raise ArgumentValueError(
            "when", f"when={when!r} looks like a Unix timestamp; pass a datetime, or seconds on the clock of now()"
        )
    return deadline_ns
