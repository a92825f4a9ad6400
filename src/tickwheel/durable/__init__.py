"""Durable timers: stored in SQLite or Redis, directly or through the HTTP service, so that they survive a restart."""

from tickwheel._extras import needs_extra

with needs_extra("durable"):
    from tickwheel.durable._client import AsyncTimers, Timers
    from tickwheel.durable._errors import StoreError, StoreRefused, StoreUnavailable
    from tickwheel.durable._models import Delivery, Page, Record, Schedule, TopicStats
    from tickwheel.durable._worker.worker import Worker

__all__ = [
    "AsyncTimers",
    "Delivery",
    "Page",
    "Record",
    "Schedule",
    "StoreError",
    "StoreRefused",
    "StoreUnavailable",
    "Timers",
    "TopicStats",
    "Worker",
]
