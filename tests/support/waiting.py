"""Polling for a condition, with a timeout."""

import time


def wait_until(condition, step=lambda: time.sleep(0.002), timeout_seconds=20):
    """Call `step` until `condition()` is true."""
    deadline_seconds = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline_seconds, (
            f"the condition was still false after timeout_seconds={timeout_seconds}"
        )
        step()
