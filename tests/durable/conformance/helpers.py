"""Steps and assertions on the topic "t"."""

from datetime import UTC, datetime

from tickwheel import GiveUp, Retry

PAST = datetime(2020, 1, 1, tzinfo=UTC)
IMMEDIATE_RETRY = Retry(delay=0, jitter=0)


def assert_counts(timers, *, pending=0, running=0, dead=0):
    stats = timers.stats()["t"]
    assert stats.pending == pending
    assert stats.running == running
    assert stats.dead == dead


def get_sorted_keys(records):
    return sorted(record.key for record in records)


def expire_leases(timers, deliveries):
    assert timers.renew(deliveries, "1us") == []


def create_dead_letter(timers, key, payload=None):
    timers.schedule("t", payload, key=key, delay=0)
    assert timers.fail(timers.claim("t"), GiveUp("why")) == []


def claim_all(timers, **options):
    deliveries = []
    while batch := timers.claim("t", **options):
        deliveries += batch
    return deliveries
