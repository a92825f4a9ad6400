"""Starts a worker's background tasks and threads, and reports the first error that escapes from any of them."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeVarTuple

from tickwheel._logging import logger

Args = TypeVarTuple("Args")


class Supervisor:
    """Create it on the runtime's event loop. `on_failure` is called once, on any thread, and must stop the worker."""

    def __init__(self, on_failure: Callable[[], None]) -> None:
        self.error: BaseException | None = None
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._context = Context()  # so that no callback inherits the context variables of a handler
        self._tasks: set[asyncio.Task[None]] = set()
        self._lock = threading.Lock()

    def report_error(self, error: BaseException) -> None:
        """Thread-safe."""
        with self._lock:
            if self.error is not None:
                return
            self.error = error
        logger.error("the worker is stopping because of an unexpected error", exc_info=error)
        self._on_failure()

    def call(self, function: Callable[[*Args], object], *args: *Args) -> None:
        try:
            function(*args)
        except BaseException as error:
            self.report_error(error)

    def call_soon_threadsafe(self, function: Callable[[*Args], object], *args: *Args) -> None:
        """Call `function` on the runtime's event loop, unless the runtime has stopped."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self.call, function, *args, context=self._context)

    def call_later(
        self, delay_seconds: float, function: Callable[[*Args], object], *args: *Args
    ) -> asyncio.TimerHandle:
        return self._loop.call_later(delay_seconds, self.call, function, *args)

    def start_thread(self, name: str, function: Callable[[], object]) -> None:
        threading.Thread(target=self.call, args=(function,), name=name, daemon=True).start()

    def start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._check_task)
        return task

    async def cancel_tasks(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def _check_task(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled():
            if (error := task.exception()) is not None:
                self.report_error(error)
        elif not task.cancelling():
            self.report_error(RuntimeError(f"a future that {task!r} awaited was cancelled"))
