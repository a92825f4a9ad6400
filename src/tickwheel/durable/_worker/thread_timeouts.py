"""`timeout=` for `def` handlers: raises `TimeoutError` asynchronously in the handler's thread.

The interpreter delivers such an exception when the thread next runs Python code. This module must not be compiled,
because it relies on its own frames being interpreted.
"""

import ctypes
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tickwheel._drivers.threaded import Scheduler
from tickwheel.durable._interruptions import HandlerTimeoutError
from tickwheel.durable._models import Delivery

BLOCKED_AFTER_SECONDS = 0.25  # a handler that is still running this long after its timeout is considered blocked


class ThreadTimeouts:
    """Calls `on_blocked(1)` when a handler is considered blocked, and `on_blocked(-1)` when that handler returns."""

    def __init__(
        self,
        on_blocked: Callable[[int], object] = lambda change: None,
        on_error: Callable[[BaseException], object] | None = None,
    ) -> None:
        self._on_blocked = on_blocked
        self._scheduler = Scheduler(on_error=None if on_error is None else lambda timer, error: on_error(error))

    def call(self, function: Callable[[Delivery], Any], delivery: Delivery, timeout_seconds: float) -> Any:
        """The exception is sent at most once, and only while `call.is_running`. It cannot outlive the inner `try`."""
        call = _Call()
        timer = None
        try:
            try:
                with call.interrupt_lock:  # so that the exception cannot interrupt the scheduler
                    timer = self._scheduler.call_later(timeout_seconds, self._interrupt, call)
                return function(delivery)
            finally:
                with call.interrupt_lock:
                    call.is_running = False
                _receive_pending_exception()
        except HandlerTimeoutError as error:
            raise TimeoutError(format_timeout_message(timeout_seconds)).with_traceback(error.__traceback__) from None
        finally:
            with call.blocked_lock:
                call.is_running = False  # again, because the exception may have interrupted the inner `finally`
            if timer is not None:
                timer.cancel()
            if call.is_blocked:
                self._on_blocked(-1)

    def close(self) -> None:
        self._scheduler.close()

    def _interrupt(self, call: "_Call") -> None:
        with call.interrupt_lock:
            if not call.is_running:
                return
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(call.thread_id), ctypes.py_object(HandlerTimeoutError)
            )
        with suppress(RuntimeError):  # the scheduler is closed
            self._scheduler.call_later(BLOCKED_AFTER_SECONDS, self._report_if_blocked, call)

    def _report_if_blocked(self, call: "_Call") -> None:
        with call.blocked_lock:
            if call.is_running:
                call.is_blocked = True
                self._on_blocked(1)


class _Call:
    def __init__(self) -> None:
        self.thread_id = threading.get_ident()
        # Never acquired again once the exception is raised, because on Python 3.14 that can leave it held.
        self.interrupt_lock = threading.Lock()
        self.blocked_lock = threading.Lock()  # orders the two calls of `on_blocked`
        self.is_running = True
        self.is_blocked = False


def format_timeout_message(timeout_seconds: float) -> str:
    return f"handler exceeded timeout={timeout_seconds:g} s"


def _receive_pending_exception() -> None:
    """The interpreter raises a pending asynchronous exception on entry to any Python function."""
