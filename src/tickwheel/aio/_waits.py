"""`asyncio.sleep` and `asyncio.wait_for` on the timing wheel. Uncompiled, so that they are native coroutines."""

import asyncio
import sys
from collections.abc import Awaitable
from typing import TypeVar

from tickwheel._core.timer import Timer
from tickwheel._time.durations import Duration, parse_duration_ns
from tickwheel.aio._sleep_future import create_sleep_future
from tickwheel.aio._timeout import timeout as create_timeout

T = TypeVar("T")


async def sleep(delay: Duration, result: T = None) -> T:  # type: ignore[assignment]
    """Return `result` no sooner than `delay` from now."""
    await (create_sleep_future(delay) or asyncio.sleep(0))
    return result


async def wait_for(fut: Awaitable[T], timeout: Duration | None) -> T:
    """Await `fut`. If `timeout` passes first, cancel it, wait for it to end, and raise `TimeoutError`."""
    if timeout is None:
        return await fut
    # Only the sign is needed here, so a number is not parsed.
    if (timeout if type(timeout) in (int, float) else parse_duration_ns(timeout, "timeout")) <= 0:  # type: ignore[operator]
        return await asyncio.wait_for(fut, 0)
    if sys.version_info < (3, 12):
        return await _wait_for_task(fut, timeout)
    async with create_timeout(timeout):
        return await fut


async def _wait_for_task(awaitable: Awaitable[T], timeout: Duration) -> T:
    """As in Python 3.11: run `awaitable` as a separate task, whose result takes precedence over a cancellation."""
    task = asyncio.ensure_future(awaitable)
    sleep_future = create_sleep_future(timeout)
    assert sleep_future is not None
    waiter = sleep_future.get_loop().create_future()

    def wake_waiter(_source: object) -> None:
        if not waiter.done():
            waiter.set_result(None)

    sleep_future.add_done_callback(wake_waiter)
    task.add_done_callback(wake_waiter)
    try:
        await waiter
    except asyncio.CancelledError:
        if not task.done():
            task.cancel()
            await asyncio.wait([task])
            raise
    finally:
        Timer.cancel(sleep_future)  # SleepFuture.cancel() would also schedule the done callback
        task.remove_done_callback(wake_waiter)
    return task.result() if task.done() else await asyncio.wait_for(task, 0)
