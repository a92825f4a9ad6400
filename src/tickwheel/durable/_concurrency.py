"""Passing results between threads and event loops.

Each operation is written once, as a coroutine. In blocking mode, awaiting a `CrossThreadFuture` blocks the thread and
never suspends the coroutine, so `run_sync` can run it to completion without an event loop.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterable
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from tickwheel import aio

T = TypeVar("T")


class CrossThreadFuture(Generic[T]):
    """A producer thread sets `value` or `error`, and then calls `resolve_futures`. One consumer awaits `wait`."""

    __slots__ = ("_asyncio_future", "_loop", "_resolved_queue", "error", "on_abandoned_result", "value")

    value: T

    def __init__(self, blocking: bool) -> None:
        self.error: BaseException | None = None
        self.on_abandoned_result: Callable[[T], object] | None = None  # receives `value` if `wait` was cancelled
        self._loop = None if blocking else asyncio.get_running_loop()
        if self._loop is None:
            self._resolved_queue: SimpleQueue[None] = SimpleQueue()
        else:
            self._asyncio_future: asyncio.Future[bool] = self._loop.create_future()

    async def wait(self) -> T:
        if self._loop is None:
            self._resolved_queue.get()
        else:
            try:
                await self._asyncio_future
            except asyncio.CancelledError:
                if not self._asyncio_future.cancelled():  # the task was cancelled after the result arrived
                    self._abandon_result()
                raise
        return self.get_result()

    async def wait_until_resolved(self, timeout_seconds: float) -> bool:
        """An alternative to `wait`, with sub-millisecond precision. False on timeout; otherwise call `get_result`."""
        if self._loop is None:
            try:
                self._resolved_queue.get(timeout=min(max(timeout_seconds, 0), threading.TIMEOUT_MAX))
            except Empty:
                return False
            return True
        timer = aio.call_later(timeout_seconds, _set_result_unless_done, self._asyncio_future, False)
        try:
            return await self._asyncio_future
        finally:
            timer.cancel()

    def get_result(self) -> T:
        if self.error is not None:
            raise self.error
        return self.value

    def _abandon_result(self) -> None:
        if self.on_abandoned_result is not None and self.error is None:
            self.on_abandoned_result(self.value)


def resolve_futures(futures: Iterable[CrossThreadFuture[Any]]) -> None:
    """Wake the consumers, with one wakeup for each event loop. An interrupted call is safe to repeat."""
    futures_by_loop: dict[asyncio.AbstractEventLoop, list[CrossThreadFuture[Any]]] = {}
    for future in futures:
        if future._loop is None:
            future._resolved_queue.put(None)
        elif future._asyncio_future.cancelled():
            future._abandon_result()
        else:
            futures_by_loop.setdefault(future._loop, []).append(future)
    for loop, loop_futures in futures_by_loop.items():
        try:
            loop.call_soon_threadsafe(resolve_on_loop, loop_futures)
        except RuntimeError:  # the loop is closed
            for future in loop_futures:
                future._abandon_result()


def resolve_on_loop(futures: Iterable[CrossThreadFuture[Any]]) -> None:
    """Like `resolve_futures`, for a caller that runs on their event loop."""
    for future in futures:
        if future._loop is None:
            future._resolved_queue.put(None)
        elif future._asyncio_future.cancelled():
            future._abandon_result()
        else:
            _set_result_unless_done(future._asyncio_future, True)


def _set_result_unless_done(future: asyncio.Future[bool], is_resolved: bool) -> None:
    if not future.done():
        future.set_result(is_resolved)


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends, because it awaits only blocking futures."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("a coroutine suspended in blocking mode")
