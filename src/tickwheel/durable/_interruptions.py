"""The exception that interrupts a `def` handler at its timeout, and a record of it for each thread.

`TimeoutError` is an `OSError`, so code that handles the errors of a socket or a file can swallow it. A blocking call
therefore checks afterwards whether one was raised in the meantime.
"""

import threading


class _ThreadState(threading.local):
    interruption_count = 0


thread_state = _ThreadState()


class HandlerTimeoutError(TimeoutError):
    def __init__(self) -> None:
        """The interpreter creates the instance in the thread that it interrupts."""
        thread_state.interruption_count += 1
