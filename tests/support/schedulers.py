"""Adapters that give every scheduler type the same interface, so that one test suite covers them all."""

import asyncio
import select
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial

import uvloop

import tickwheel
from tests.support.waiting import wait_until
from tickwheel import aio
from tickwheel._drivers.default import shared_scheduler
from tickwheel._drivers.manual_clock import register_driver
from tickwheel.aio._driver import LoopClock
from tickwheel.aio._running_loop import get_running_driver
from tickwheel.testing import ManualClock

START_WALL_TIME = "2024-01-01T00:00:00Z"

# Tests wait only for timers that are due much sooner. Exceeding this is a failure: calling `run_due()` anyway would
# run the timer and hide the missed wakeup.
MAX_WAKEUP_DELAY_SECONDS = 10

LOOP_FACTORIES = {
    "asyncio": asyncio.new_event_loop,
    "uvloop": uvloop.new_event_loop,
    "tickwheel-asyncio": aio.new_event_loop,
    "tickwheel-uvloop": aio.new_uvloop,
}


class SchedulerAdapter:
    """Forwards attribute access to `target`, a scheduler or a module, and records callback errors."""

    def __init__(self, target=None):
        self.target = target
        self.reported_errors = []

    def __getattr__(self, name):
        return getattr(self.target, name)

    def get_driver(self):
        """Must be called on a thread that may use the scheduler."""
        if self.target is aio:
            return get_running_driver()
        return (shared_scheduler if self.target is tickwheel else self.target)._driver

    def record_error(self, timer, error):
        self.reported_errors.append(error)


class ManualClockAdapter(SchedulerAdapter):
    """Also exposes `advance`, `stall` and `step_wall` of the scheduler's manual clock."""

    def __init__(self, target=None):
        super().__init__(target)
        self.clock = ManualClock(START_WALL_TIME)
        self.advance = self.clock.advance
        self.stall = self.clock.stall
        self.step_wall = self.clock.step_wall

    def set_max_pending(self, max_pending):
        if self.target is aio:
            aio.configure(max_pending=max_pending)
        else:
            self.get_driver().shard.max_pending = max_pending


class RealClockAdapter(SchedulerAdapter):
    """For a thread-safe scheduler that runs timers on its own threads."""

    def call_on_owner_thread(self, function):
        """Call `function` on a thread that may use the scheduler, and return its result."""
        return function()

    def run_until(self, condition):
        """Let timers run until `condition()` is true."""
        wait_until(condition)


class WheelAdapter(RealClockAdapter):
    """Runs a `Wheel` on the test's thread, calling `wait_for_wakeup(wheel)` before each `run_due()`."""

    def __init__(self, wait_for_wakeup):
        super().__init__()
        self._wait_for_wakeup = wait_for_wakeup

    def run_until(self, condition):
        wait_until(condition, self._run_once)

    def _run_once(self):
        self._wait_for_wakeup(self.target)
        self.target.run_due()


class EventLoopAdapter(RealClockAdapter):
    """For `tickwheel.aio` on a loop that runs in another thread."""

    def __init__(self, loop):
        super().__init__(aio)
        self._loop = loop
        loop.set_exception_handler(lambda _, context: self.reported_errors.append(context["exception"]))

    def call_on_owner_thread(self, function):
        future = Future()
        self._loop.call_soon_threadsafe(lambda: future.set_result(function()))
        return future.result(timeout=20)


@contextmanager
def run_loop_in_thread(loop):
    """Run `loop` in a background thread, and close it on exit."""
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def _open_with_manual_clock(scheduler_type):
    adapter = ManualClockAdapter()
    with scheduler_type(clock=adapter.clock, on_error=adapter.record_error) as adapter.target:
        yield adapter


@contextmanager
def _open_aio_with_manual_clock():
    """The loop never runs. It reads the manual clock, and is registered as the running loop until exit."""
    adapter = ManualClockAdapter(aio)
    loop = asyncio.new_event_loop()
    loop.time = adapter.clock.now
    original_methods = LoopClock.now_ns, LoopClock.wall_ns
    LoopClock.now_ns, LoopClock.wall_ns = adapter.clock.now_ns, adapter.clock.wall_ns
    asyncio._set_running_loop(loop)
    try:
        register_driver(adapter.clock, get_running_driver())
        aio.configure(on_error=adapter.record_error)
        yield adapter
    finally:
        asyncio._set_running_loop(None)
        LoopClock.now_ns, LoopClock.wall_ns = original_methods
        loop.close()


def _wait_until_readable(wheel):
    readable, _, _ = select.select([wheel], [], [], MAX_WAKEUP_DELAY_SECONDS)
    assert readable, f"wheel.fileno() was not readable within {MAX_WAKEUP_DELAY_SECONDS} s"


def _sleep_for_timeout(wheel):
    timeout_seconds = wheel.timeout()
    assert timeout_seconds is not None, "wheel.timeout() is None, but the test is waiting for a timer"
    assert timeout_seconds <= MAX_WAKEUP_DELAY_SECONDS, f"wheel.timeout()={timeout_seconds} is too long"
    time.sleep(timeout_seconds)


@contextmanager
def _open_wheel(wait_for_wakeup):
    adapter = WheelAdapter(wait_for_wakeup)
    with tickwheel.Wheel(on_error=adapter.record_error) as adapter.target:
        yield adapter


@contextmanager
def _open_scheduler():
    adapter = RealClockAdapter()
    with tickwheel.Scheduler(on_error=adapter.record_error) as adapter.target:
        yield adapter


@contextmanager
def _open_default_scheduler():
    adapter = RealClockAdapter(tickwheel)
    adapter.get_driver().on_error = adapter.record_error
    try:
        yield adapter
    finally:
        adapter.get_driver().on_error = None


@contextmanager
def _open_aio(loop_factory):
    with run_loop_in_thread(loop_factory()) as loop:
        yield EventLoopAdapter(loop)


MANUAL_CLOCK_SCHEDULERS = {
    "Wheel": partial(_open_with_manual_clock, tickwheel.Wheel),
    "Scheduler": partial(_open_with_manual_clock, tickwheel.Scheduler),
    "aio": _open_aio_with_manual_clock,
}

# The `real_clock_scheduler` fixture disables timerfd for the names that contain "portable".
REAL_CLOCK_SCHEDULERS = {
    "Wheel-fileno": partial(_open_wheel, _wait_until_readable),
    "Wheel-timeout": partial(_open_wheel, _sleep_for_timeout),
    "Scheduler": _open_scheduler,
    "Scheduler-portable": _open_scheduler,
    "default-scheduler": _open_default_scheduler,
    **{f"aio-{name}": partial(_open_aio, loop_factory) for name, loop_factory in LOOP_FACTORIES.items()},
    "aio-asyncio-portable": partial(_open_aio, asyncio.new_event_loop),
    "aio-uvloop-portable": partial(_open_aio, uvloop.new_event_loop),
}
