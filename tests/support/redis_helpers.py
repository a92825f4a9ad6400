"""Helpers shared by the Redis tests and the Redis fault tests."""

import threading
from queue import SimpleQueue

import pytest

from tests.support.store_fixtures import FALLBACK_POLL_CONSTANT
from tickwheel.durable import StoreRefused, Timers
from tickwheel.durable._stores.redis import notifications

TIMEOUT_SECONDS = 20


def get_schedule_error(url, error_type=StoreRefused):
    """Assert that scheduling a timer at `url` raises `error_type`, and return the message."""
    with Timers(url) as timers, pytest.raises(error_type) as raised:
        timers.schedule("t", delay=1)
    return str(raised.value)


class ListenerSpy:
    """Disables the fallback poll and records the notifications that Redis listeners receive.

    A delivery alone does not show that pub/sub works: a claim is also tried when its wait times out, and a listener
    that fails triggers a poll.
    """

    def __init__(self, monkeypatch):
        self._subscribed = threading.Event()
        self._notified_topics = SimpleQueue()
        receive_notifications = notifications._receive_notifications

        async def receive_and_record(transport, on_due):
            def record_notification(topic, shard, next_due_ns):
                on_due(topic, shard, next_due_ns)
                self._notified_topics.put(topic)

            self._subscribed.set()
            await receive_notifications(transport, record_notification)

        monkeypatch.setattr(notifications, "_receive_notifications", receive_and_record)
        monkeypatch.setattr(FALLBACK_POLL_CONSTANT, 999)

    def wait_until_subscribed(self):
        assert self._subscribed.wait(TIMEOUT_SECONDS), "no listener subscribed"

    def wait_for_notification(self):
        """Return the topic of the next notification."""
        return self._notified_topics.get(timeout=TIMEOUT_SECONDS)
