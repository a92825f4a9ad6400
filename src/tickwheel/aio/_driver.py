"""The driver that runs timers on an asyncio event loop."""

from __future__ import annotations

import asyncio
import math
import threading
import time
from contextvars import Context
from typing import TYPE_CHECKING, Any

from tickwheel._core.constants import HANDLE
from tickwheel._core.driver import TimerDriver
from tickwheel._core.geometry import DEFAULT_SLOTS, DEFAULT_TICK_SECONDS, parse_geometry
from tickwheel._drivers import alarm
from tickwheel._drivers.threaded import DEFAULT_SLACK_SECONDS
from tickwheel._time.durations import parse_duration_ns
from tickwheel._time.units import NEVER, NS_PER_SECOND
from tickwheel.aio._task_attempt import TaskAttempt

if TYPE_CHECKING:
    from collections.abc import Callable, Coroutine

    from tickwheel._core.timer import Timer


def uses_system_clock(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether `loop.time()` is known to read the system's monotonic clock."""
    defining_class = next(cls for cls in type(loop).__mro__ if "time" in vars(cls))
    # Detect an override on the instance without vars(loop), which would slow every later access to its attributes.
    if loop.time != vars(defining_class)["time"].__get__(loop):
        return False
    package = defining_class.__module__.partition(".")[0]
    return defining_class is asyncio.BaseEventLoop or package in ("uvloop", "tickwheel")


class LoopClock:
    """The clock of a loop that overrides `time()`."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop

    def now_ns(self) -> int:
        return round(self._loop.time() * NS_PER_SECOND)

    def wall_ns(self) -> int:
        return time.time_ns()


class _TimerFdReader:
    """The reader callback of the timerfd. A loop has no close hook, but it drops its readers when it closes."""

    def __init__(self, driver: LoopDriver) -> None:
        self._driver = driver

    def __call__(self) -> None:
        self._driver.on_timerfd_readable()

    def __del__(self) -> None:
        self._driver.close()


class LoopDriver(TimerDriver):
    """`native_timers` has the loop's original `call_at` and `call_later`. At most one such timer is pending."""

    def __init__(self, loop: asyncio.AbstractEventLoop, native_timers: Any) -> None:
        has_system_clock = uses_system_clock(loop)
        super().__init__(
            parse_geometry(DEFAULT_TICK_SECONDS, DEFAULT_SLOTS),
            clock=None if has_system_clock else LoopClock(loop),
            max_pending=None,
            on_error=None,
            slack_ns=parse_duration_ns(DEFAULT_SLACK_SECONDS) if has_system_clock else 0,
        )
        self.loop: asyncio.AbstractEventLoop = loop
        self.run_token: object = False  # see get_running_driver(); False matches no thread's token
        self.tasks: set[asyncio.Task[None]] = set()  # a loop holds only weak references to its tasks
        self.shard.has_event_loop = True
        self.shard.owner_thread_id = threading.get_ident()
        self.shard.check_thread_affinity = self._check_thread_affinity
        self._native_timers = native_timers
        self._is_asyncio_loop = isinstance(loop, asyncio.BaseEventLoop)
        self._uses_timerfd = has_system_clock and alarm.HAS_TIMERFD
        self._wakeup_context = Context()  # empty, so that a pending wakeup retains no caller's context variables
        self._wakeup_handle: asyncio.Handle | None = None
        self._timerfd: alarm.TimerFd | None = None
        self._clock_change_timerfd: alarm.TimerFd | None = None

    def _check_thread_affinity(self) -> None:
        if asyncio._get_running_loop() is self.loop:
            self.shard.owner_thread_id = threading.get_ident()  # the loop has moved to this thread
        elif self.loop.is_running():
            raise RuntimeError("this timer belongs to a loop on another thread; use loop.call_soon_threadsafe()")

    # Wakeups

    def set_alarm(self, deadline_ns: int) -> None:
        if self.shard.closed or self.loop.is_closed():
            return
        if self._wakeup_handle is not None:
            self._wakeup_handle.cancel()
            self._wakeup_handle = None
        if self._uses_timerfd:
            if self._timerfd is None:
                self._timerfd = self._add_reader(alarm.TimerFd(), _TimerFdReader(self))
            self._timerfd.set(deadline_ns)
        if deadline_ns == NEVER:
            return
        # On asyncio's loop, the timerfd only interrupts the selector, and a native timer calls run_due(). Timers
        # therefore keep their usual position in a loop iteration, after its I/O callbacks.
        if self._is_asyncio_loop or self.shard.clock is not None:
            deadline_seconds = deadline_ns / NS_PER_SECOND
            if round(deadline_seconds * NS_PER_SECOND) < deadline_ns:  # the division rounded down
                deadline_seconds = math.nextafter(deadline_seconds, math.inf)
            self._wakeup_handle = self._native_timers.call_at(
                deadline_seconds, self.run_due, context=self._wakeup_context
            )
        elif (delay_ns := deadline_ns - self.shard.now_ns()) <= 0 or not self._uses_timerfd:
            # Round up: uvloop rounds to the nearest millisecond, and would busy-loop for the last half of one.
            delay_seconds = math.ceil(delay_ns / 1e6) / 1e3
            self._wakeup_handle = self._native_timers.call_later(
                delay_seconds, self.run_due, context=self._wakeup_context
            )

    def _add_reader(self, timerfd: alarm.TimerFd, callback: Callable[[], None]) -> alarm.TimerFd:
        Context().run(self.loop.add_reader, timerfd.fileno(), callback)  # add_reader() captures the current context
        return timerfd

    def on_timerfd_readable(self) -> None:
        if self._wakeup_handle is None:
            self._wakeup_handle = self.loop.call_soon(self.run_due, context=self._wakeup_context)

    def watch_clock_changes(self) -> None:
        if self._uses_timerfd:
            timerfd = alarm.TimerFd(fire_on_clock_change=True)
            self._clock_change_timerfd = self._add_reader(timerfd, self._on_clock_change)
            self.polls_wall_clock = False

    def _on_clock_change(self) -> None:
        assert self._clock_change_timerfd is not None
        self._clock_change_timerfd.set(NEVER)
        self.run_due()

    def close(self) -> int:
        for timerfd in (self._timerfd, self._clock_change_timerfd):
            if timerfd is not None:
                timerfd.close()
        self._wakeup_handle = None
        self.run_token = False
        return super().close()

    # Callbacks

    def should_propagate(self, timer: Timer, error: BaseException) -> bool:
        return isinstance(error, KeyboardInterrupt) or (timer.callback_kind == HANDLE and isinstance(error, SystemExit))

    def report_error(self, timer: Timer, callback_name: str, error: BaseException) -> None:
        details = {"message": f"Exception in callback {callback_name}()", "exception": error, "handle": timer}
        self.loop.call_exception_handler(details)

    def start_task(self, timer: Timer, sequence: int) -> None:
        TaskAttempt(self, timer, sequence, None).start(timer.context)

    def run_coroutine(self, timer: Timer, coroutine: Coroutine[Any, Any, object], context: Context | None) -> None:
        if timer.callback_kind != HANDLE:  # an asyncio handle ignores the result of its callback
            TaskAttempt(self, timer, timer.sequence, coroutine).start(context)
