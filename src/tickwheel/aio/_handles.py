"""Timers with the semantics of `asyncio.TimerHandle`, and the `call_later` and `call_at` that return them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tickwheel._core.constants import HANDLE
from tickwheel._time.durations import parse_duration_ns

if TYPE_CHECKING:
    from contextvars import Context

    import cython

    from tickwheel.aio._driver import LoopDriver
else:
    from tickwheel._core import cython_shim as cython

if not cython.compiled:
    from tickwheel._core.timer import Timer, add_saturating, capture_context, parse_delay_ns, set_callback


def add_handle(
    driver: LoopDriver,
    deadline_ns: int,
    now_ns: int,
    callback: object,
    args: tuple[object, ...],
    context: Context | None,
) -> Timer:
    timer = Timer.__new__(Timer)
    timer.callback_kind = HANDLE
    timer.context = context
    timer.scheduled_in_past = deadline_ns < now_ns
    set_callback(timer, callback, args)
    driver.shard.add(timer, deadline_ns, now_ns)
    return timer


class LoopTimers:
    """Replaces the timer methods of an event loop. The error messages are asyncio's."""

    def __init__(self, driver: LoopDriver) -> None:
        self.driver = driver
        self.debug = False

    def call_later(self, delay: Any, callback: object, *args: object, context: Context | None = None) -> Timer:
        self._check_call(delay, "delay must not be None", callback)
        now_ns = self.driver.shard.now_ns()
        # A negative delay is not clamped to 0, because asyncio runs the more negative of two delays first.
        if delay < 0:
            deadline_ns = now_ns + parse_duration_ns(max(delay, -1e9))
        else:
            deadline_ns = add_saturating(now_ns, parse_delay_ns(delay))
        context = capture_context() if context is None else context
        return add_handle(self.driver, deadline_ns, now_ns, callback, args, context)

    def call_at(self, when: Any, callback: object, *args: object, context: Context | None = None) -> Timer:
        self._check_call(when, "when cannot be None", callback)
        deadline_ns = parse_duration_ns(max(when, -1e9), "when") if when < 0 else parse_delay_ns(when)
        now_ns = self.driver.shard.now_ns()
        context = capture_context() if context is None else context
        return add_handle(self.driver, deadline_ns, now_ns, callback, args, context)

    def _check_call(self, delay_or_when: object, none_message: str, callback: Any) -> None:
        if delay_or_when is None:
            raise TypeError(none_message)
        if self.driver.shard.closed:
            raise RuntimeError("Event loop is closed")
        if self.debug:  # call_soon() makes the same debug checks of the thread and the callback
            self.driver.loop.call_soon(callback).cancel()
