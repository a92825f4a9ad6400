"""Runs long polls, and cancels each one when its client disconnects or the service shuts down."""

import asyncio
import reprlib
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from starlette.requests import Request

from tickwheel._errors import ArgumentValueError
from tickwheel.durable import StoreUnavailable
from tickwheel.durable._internal import MAX_LONG_POLL_SECONDS, parse_wait_seconds

T = TypeVar("T")


class LongPollRunner:
    def __init__(self) -> None:
        self._poll_tasks: set[asyncio.Task[Any]] = set()
        self._is_shutting_down = False

    def shut_down(self) -> None:
        """Cancel the long polls in flight, and reject new ones."""
        self._is_shutting_down = True
        for poll_task in self._poll_tasks:
            poll_task.cancel()

    async def run_poll(
        self, request: Request, wait: float | str, poll: Callable[[], Coroutine[Any, Any, T]]
    ) -> T | None:
        """Return the result of `poll()`, which may take up to `wait`, or None if it was cancelled.

        A cancelled claim leaves no timer leased.
        """
        wait_seconds = parse_wait_seconds(wait)
        if not wait_seconds:
            return await poll()
        if wait_seconds > MAX_LONG_POLL_SECONDS:
            raise ArgumentValueError(
                "wait", f"wait must be at most {MAX_LONG_POLL_SECONDS} s, not {reprlib.repr(wait)}"
            )
        if self._is_shutting_down:
            raise StoreUnavailable("the service is shutting down")
        poll_task = asyncio.create_task(poll())
        # The body has been read, so the only ASGI message that can follow is http.disconnect.
        disconnect_task = asyncio.ensure_future(request.receive())
        self._poll_tasks.add(poll_task)
        try:
            await asyncio.wait([poll_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
            return poll_task.result() if poll_task.done() and not poll_task.cancelled() else None
        finally:
            self._poll_tasks.discard(poll_task)
            poll_task.cancel()
            disconnect_task.cancel()
