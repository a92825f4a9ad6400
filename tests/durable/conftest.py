import threading

import pytest


@pytest.fixture
def unblock_event():
    """An event for handlers to wait on, which is set at the end of the test."""
    event = threading.Event()
    yield event
    event.set()
