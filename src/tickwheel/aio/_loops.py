"""Event loops whose `call_later` and `call_at` use the timing wheel."""

from __future__ import annotations

import asyncio
import sys
import threading
import time
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from tickwheel._extras import needs_extra
from tickwheel.aio._handles import LoopTimers
from tickwheel.aio._running_loop import attach_driver

if TYPE_CHECKING:
    from collections.abc import Coroutine

T = TypeVar("T")


def _create_loop_class(base_class: Any) -> Any:
    class Loop(base_class):  # type: ignore[misc]
        def __init__(self, *args: Any) -> None:
            self._timers = timers = LoopTimers(attach_driver(self, super()))
            # Bound on the instance, so that calls reach the compiled methods with no Python frame in between.
            self.call_later = timers.call_later
            self.call_at = timers.call_at
            super().__init__(*args)
            timers.debug = self.get_debug()

        # uvloop's time() has millisecond resolution, so a deadline computed from it could be early.
        time = staticmethod(time.monotonic)

        def set_debug(self, enabled: bool) -> None:
            self._timers.debug = bool(enabled)
            super().set_debug(enabled)

        def run_forever(self) -> None:
            if not self.is_running():
                self._tickwheel.shard.owner_thread_id = threading.get_ident()
            super().run_forever()

        def close(self) -> None:
            super().close()
            self._tickwheel.close()

    return Loop


if sys.platform == "win32":
    EventLoop = _create_loop_class(asyncio.ProactorEventLoop)
else:
    EventLoop = _create_loop_class(asyncio.SelectorEventLoop)


@cache
def _get_uvloop_class() -> Any:
    with needs_extra("uvloop"):
        import uvloop

    return _create_loop_class(uvloop.Loop)


def new_event_loop() -> asyncio.AbstractEventLoop:
    """Return an asyncio event loop whose timers use the timing wheel."""
    loop: asyncio.AbstractEventLoop = EventLoop()
    return loop


def new_uvloop() -> asyncio.AbstractEventLoop:
    """Return a uvloop event loop whose timers use the timing wheel."""
    loop: asyncio.AbstractEventLoop = _get_uvloop_class()()
    return loop


def run(main: Coroutine[Any, Any, T], *, uvloop: bool = False, debug: bool | None = None) -> T:
    """Like `asyncio.run`, on a loop from `new_event_loop` or, with `uvloop=True`, from `new_uvloop`."""
    if asyncio._get_running_loop() is not None:
        raise RuntimeError("aio.run() cannot be called from a running event loop")
    with asyncio.Runner(debug=debug, loop_factory=new_uvloop if uvloop else new_event_loop) as runner:
        asyncio.set_event_loop(runner.get_loop())  # Runner does not do this when given a loop_factory
        try:
            return runner.run(main)
        finally:
            asyncio.set_event_loop(None)
