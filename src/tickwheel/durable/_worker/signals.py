"""Temporary handlers for SIGTERM and SIGINT."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tickwheel._fork import ForkStage, register_fork_handlers

# The longest that the main thread may block while it waits for a signal. Python runs signal handlers only on that
# thread, and a signal does not wake it if it is delivered to another thread, or just before the blocking call.
SIGNAL_POLL_INTERVAL_SECONDS = 0.25

_previous_handlers: dict[int, Any] = {}


@contextmanager
def handle_stop_signals(on_signal: Callable[[int], object]) -> Iterator[None]:
    """Call `on_signal(signal_number)` for each SIGTERM or SIGINT.

    Off the main thread this does nothing, and signal handling is left to the application.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            _previous_handlers[signal_number] = signal.signal(signal_number, lambda signum, _: on_signal(signum))
        yield
    finally:
        _restore_handlers()


def _restore_handlers() -> None:
    while _previous_handlers:
        signal.signal(*_previous_handlers.popitem())


# A process forked by a delivery's handler would otherwise inherit on_signal, and SIGTERM would not terminate it.
register_fork_handlers(ForkStage.SIGNALS, after_in_child=_restore_handlers)
