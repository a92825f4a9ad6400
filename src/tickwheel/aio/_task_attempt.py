"""Runs a timer's coroutine in an asyncio task."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from tickwheel._core.timer import Timer, clear_callback, invoke_callback

if TYPE_CHECKING:
    from collections.abc import Coroutine
    from contextvars import Context

    from tickwheel.aio._driver import LoopDriver


class TaskAttempt:
    """One attempt of `timer`.

    If `coroutine` is None, the run is committed when the task starts, so the timer can be cancelled until then.
    Otherwise the run is already committed, and its callback returned `coroutine`.
    """

    def __init__(
        self, driver: LoopDriver, timer: Timer, sequence: int, coroutine: Coroutine[Any, Any, object] | None
    ) -> None:
        self._driver = driver
        self._timer = timer
        self._sequence = sequence
        self._coroutine = coroutine
        self._has_started = False

    def start(self, context: Context | None) -> None:
        task = self._driver.loop.create_task(self._run(), context=None if context is None else context.copy())
        self._driver.tasks.add(task)
        task.add_done_callback(self._on_task_done)

    async def _run(self) -> None:
        self._has_started = True
        driver = self._driver
        timer = self._timer
        callback: object = self._coroutine  # named in error reports
        try:
            if self._coroutine is None:
                call = driver.commit_parked(timer, self._sequence)
                if call is None:
                    return
                callback = call.callback
                try:
                    self._coroutine = invoke_callback(call)
                finally:
                    clear_callback(call)
            await self._coroutine
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) is not None and task.cancelling():
                driver.complete_attempt(timer, driver.shard, None)
                raise
            driver.fail_attempt(timer, driver.shard, callback, error)  # an awaited future was cancelled, not this task
        except GeneratorExit:
            raise
        except BaseException as error:
            driver.fail_attempt(timer, driver.shard, callback, error)
        else:
            driver.complete_attempt(timer, driver.shard, None)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        driver = self._driver
        driver.tasks.discard(task)
        if self._has_started:
            return
        # The task was cancelled before its first step. That consumes the run, as a later cancellation would.
        if self._coroutine is not None:
            self._coroutine.close()
        elif (call := driver.commit_parked(self._timer, self._sequence)) is not None:
            clear_callback(call)
        else:
            return
        driver.complete_attempt(self._timer, driver.shard, None)
