import threading

import pytest

from tests.support.schedulers import MANUAL_CLOCK_SCHEDULERS, REAL_CLOCK_SCHEDULERS
from tickwheel._drivers import alarm


@pytest.fixture(params=MANUAL_CLOCK_SCHEDULERS)
def scheduler(request):
    """An adapter for each scheduler type, on a manual clock."""
    with MANUAL_CLOCK_SCHEDULERS[request.param]() as adapter:
        yield adapter


@pytest.fixture(params=REAL_CLOCK_SCHEDULERS)
def real_clock_scheduler(request, monkeypatch):
    """An adapter for each combination of scheduler type and wakeup mechanism, on the system clock."""
    monkeypatch.setattr(alarm, "HAS_TIMERFD", "portable" not in request.param)
    with REAL_CLOCK_SCHEDULERS[request.param]() as adapter:
        yield adapter


@pytest.fixture(params=["timerfd", "portable"])
def alarm_backend(request, monkeypatch):
    """Run the test with each alarm implementation."""
    monkeypatch.setattr(alarm, "HAS_TIMERFD", request.param == "timerfd")


@pytest.fixture
def unblock_event():
    """An event for callbacks to block on. Teardown sets it, so that a failed test leaves no thread blocked."""
    event = threading.Event()
    yield event
    event.set()
