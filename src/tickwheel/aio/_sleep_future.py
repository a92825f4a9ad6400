"""A timer that a task can await directly, through asyncio's protocol for future-like objects.

With many sleeping tasks, garbage collection dominates the cost. This one object replaces a timer, a future, its
iterator and a handle.
"""

from __future__ import annotations

from asyncio import AbstractEventLoop, CancelledError
from typing import TYPE_CHECKING, Any

from tickwheel._core.constants import CANCELLED, HANDLE, PENDING

if TYPE_CHECKING:
    from collections.abc import Callable
    from contextvars import Context

    import cython
else:
    from tickwheel._core import cython_shim as cython

if not cython.compiled:
    from tickwheel._core.timer import Timer, add_saturating, parse_delay_ns, set_callback
    from tickwheel.aio._running_loop import get_running_driver

_noop = bool  # a cheap placeholder callback, until add_done_callback() replaces it


@cython.cclass
class SleepFuture(Timer):
    """Only the awaiting task has a reference to it, so it needs one done callback, stored as `Timer.callback`."""

    loop: AbstractEventLoop
    cancel_message: object
    was_awaited: bool
    _asyncio_future_blocking: bool

    def __await__(self) -> Any:
        return self

    def __iter__(self) -> SleepFuture:
        return self

    def __next__(self) -> SleepFuture:
        if self.was_awaited:
            raise StopIteration
        self.was_awaited = True
        self._asyncio_future_blocking = True
        return self

    def get_loop(self) -> AbstractEventLoop:
        return self.loop

    def add_done_callback(self, callback: Callable[[SleepFuture], object], context: Context | None = None) -> None:
        if self.state != PENDING:
            self.loop.call_soon(callback, self, context=context)
            return
        self.callback = callback
        self.args = self
        self.has_single_arg = True
        self.context = context

    def cancel(self, msg: object = None) -> bool:
        shard = self.shard
        callback, context = self.callback, self.context  # read first, because shard.cancel() clears them
        if shard is None or not shard.cancel(self):
            return False
        self.cancel_message = msg
        self.loop.call_soon(callback, self, context=context)
        return True

    def done(self) -> bool:
        return self.state != PENDING

    def result(self) -> None:
        if self.state == CANCELLED:
            raise CancelledError() if self.cancel_message is None else CancelledError(self.cancel_message)


def create_sleep_future(delay: Any) -> SleepFuture | None:
    """Schedule a future that completes after `delay`. Returns None if `delay` is not positive."""
    if type(delay) is float and delay != delay:
        raise ValueError("Invalid delay: NaN (not a number)")
    delay_ns = parse_delay_ns(delay)
    if not delay_ns:
        return None
    driver = get_running_driver()
    sleep_future = SleepFuture.__new__(SleepFuture)
    sleep_future.callback_kind = HANDLE
    sleep_future.loop = driver.loop
    set_callback(sleep_future, _noop, ())
    now_ns = driver.shard.now_ns()
    driver.shard.add(sleep_future, add_saturating(now_ns, delay_ns), now_ns)
    return sleep_future
