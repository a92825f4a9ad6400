"""A value for each event loop, such as its connections, that is closed on that loop."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from typing import Generic, TypeVar

from tickwheel._fork import keep_inherited
from tickwheel.durable._errors import CLIENT_CLOSED_MESSAGE

T = TypeVar("T")


class LoopLocal(Generic[T]):
    """Each value is closed by `close`, or when its loop shuts down, as at the end of `asyncio.run`."""

    def __init__(self, create_value: Callable[[], T], close_value: Callable[[T], Awaitable[object]]) -> None:
        self._create_value = create_value
        self._close_value = close_value
        self._entries: dict[asyncio.AbstractEventLoop, tuple[T, AsyncGenerator[None, None]]] = {}
        self._closing_tasks: dict[asyncio.AbstractEventLoop, asyncio.Future[None]] = {}
        self._is_closed = False

    def get_value(self) -> T:
        """Return the running loop's value, which is created on first use."""
        if self._is_closed:
            raise RuntimeError(CLIENT_CLOSED_MESSAGE)
        loop = asyncio.get_running_loop()
        if entry := self._entries.get(loop):
            return entry[0]
        for other_loop in list(self._entries):
            if other_loop.is_closed():  # without `shutdown_asyncgens`, so only the garbage collector can clean up
                self._entries.pop(other_loop, None)
        value = self._create_value()
        finalizer = self._finalize_on_close(loop, value)
        with suppress(StopIteration):
            finalizer.asend(None).send(None)  # the first step registers the generator with the loop
        self._entries[loop] = value, finalizer
        return value

    async def close_current(self) -> None:
        """Refuse further use, and wait until the running loop's value is closed."""
        self._is_closed = True
        loop = asyncio.get_running_loop()
        if entry := self._entries.pop(loop, None):
            self._closing_tasks[loop] = asyncio.ensure_future(entry[1].aclose())
        if loop in self._closing_tasks:
            await asyncio.shield(self._closing_tasks[loop])  # if the caller is cancelled, the closing continues
            self._closing_tasks.pop(loop, None)

    def close(self) -> None:
        """Refuse further use, and make each loop close its value. Thread-safe, and does not wait."""
        self._is_closed = True
        self._entries.clear()  # a loop closes an asynchronous generator that becomes unreferenced

    def reset_after_fork(self) -> None:
        keep_inherited(self._entries)
        self._entries = {}

    async def _finalize_on_close(self, loop: asyncio.AbstractEventLoop, value: T) -> AsyncGenerator[None, None]:
        """An asynchronous generator is the only shutdown hook that an event loop offers."""
        try:
            yield
        finally:
            self._entries.pop(loop, None)
            if not loop.is_closed():
                await self._close_value(value)
