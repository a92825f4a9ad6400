"""The event loop that runs `async def` handlers when the application does not provide one."""

import asyncio
from typing import Any

from tickwheel._logging import logger
from tickwheel.durable._worker.supervisor import Supervisor


class HandlerLoop:
    """Runs on its own thread until `close`, and resumes if a handler's task or callback stops it."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_exception_handler(_handle_loop_exception)
        self._is_closing = False
        try:
            supervisor.start_thread("tickwheel-handler-loop", self._run_loop)
        except BaseException:
            self.loop.close()
            raise

    def close(self) -> None:
        """Cancel the remaining tasks and close the loop, without waiting."""
        if not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self._stop_loop)

    def _stop_loop(self) -> None:
        self._is_closing = True
        self.loop.stop()

    def _run_loop(self) -> None:
        asyncio.set_event_loop(self.loop)
        with asyncio.Runner(loop_factory=lambda: self.loop):
            while not self._is_closing:
                try:
                    self.loop.run_forever()
                except (SystemExit, KeyboardInterrupt) as error:
                    logger.exception("a task or callback started by a handler raised %r; the worker continues", error)


def _handle_loop_exception(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """asyncio also stores SystemExit and KeyboardInterrupt in their task, and would log them a second time."""
    if not isinstance(context.get("exception"), SystemExit | KeyboardInterrupt):
        loop.default_exception_handler(context)
