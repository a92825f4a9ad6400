"""Leases, attempts and dead letters."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.durable.conformance.helpers import IMMEDIATE_RETRY, PAST, assert_counts, create_dead_letter, expire_leases
from tickwheel import GiveUp, Retry, RetryAfter


@pytest.mark.parametrize("cancel_first", [False, True], ids=["replaced", "cancelled then scheduled"])
@pytest.mark.parametrize(
    "end_lease",
    [
        pytest.param(lambda timers, delivery: timers.ack(delivery), id="ack"),
        pytest.param(lambda timers, delivery: timers.fail(delivery, GiveUp()), id="fail"),
        pytest.param(lambda timers, delivery: timers.release(delivery), id="release"),
        pytest.param(lambda timers, delivery: timers.renew(delivery, "1us"), id="expire"),
    ],
)
def test_replacement_is_claimable_only_after_previous_lease_ends(timers, end_lease, cancel_first):
    timers.schedule("t", "old", key="k", delay=0)
    (old_delivery,) = timers.claim("t")
    assert not timers.reset("t", "k", delay=5)
    if cancel_first:
        assert timers.cancel("t", "k") is False
        assert timers.get("t", "k") is None
        assert_counts(timers)

    timers.schedule("t", "new", key="k", delay=0)
    assert timers.claim("t") == []
    assert_counts(timers, pending=1)
    assert timers.renew([old_delivery]) == []

    assert end_lease(timers, old_delivery) == []
    (new_delivery,) = timers.claim("t")
    assert new_delivery.payload == "new"
    assert new_delivery.attempt == 1
    assert new_delivery.id != old_delivery.id

    assert timers.ack(old_delivery) == [old_delivery.receipt]
    assert timers.renew(old_delivery) == [old_delivery.receipt]
    assert timers.fail(old_delivery, "late") == [old_delivery.receipt]
    assert_counts(timers, running=1)


def test_cancelling_a_running_timer_prevents_retries_and_later_occurrences(timers):
    timers.schedule("t", key="once", delay=0, retry=IMMEDIATE_RETRY)
    timers.schedule("t", key="repeat", every="1ms", first=0, on_missed="all")
    deliveries = timers.claim("t")
    assert timers.cancel("t", "once") is False
    assert timers.cancel("t", "repeat") is True
    assert timers.fail(deliveries, "no") == []
    assert timers.claim("t", wait=0.01) == []
    assert_counts(timers)


def test_failures_and_expired_leases_consume_attempts_but_releases_do_not(timers):
    timers.schedule("t", "p", key="k", at=PAST, retry=Retry(3, delay=0))
    (released,) = timers.claim("t")
    timers.release(released)

    (first,) = timers.claim("t")
    timers.fail(first, KeyError("boom"))
    record = timers.get("t", "k")
    assert record.error == "KeyError: 'boom'"
    assert record.attempt == 1

    (second,) = timers.claim("t", wait=5)
    expire_leases(timers, second)
    (third,) = timers.claim("t")
    assert [first.attempt, second.attempt, third.attempt] == [1, 2, 3]
    assert first.id == second.id == third.id
    assert first.due == second.due == third.due == PAST

    expire_leases(timers, third)
    assert timers.claim("t") == []
    dead_letter = timers.get("t", "k")
    assert dead_letter.state == "dead"
    assert dead_letter.attempt == 3
    assert dead_letter.payload == "p"
    assert "lease expired" in dead_letter.error

    assert timers.replay("t") == 1
    (replayed,) = timers.claim("t")
    assert replayed.id == first.id
    assert replayed.attempt == 1


@pytest.mark.parametrize(
    ("error", "retry"),
    [
        pytest.param("no", Retry(delay=60, jitter=0), id="backoff"),
        pytest.param(RetryAfter("1m"), IMMEDIATE_RETRY, id="RetryAfter"),
    ],
)
def test_retry_is_not_claimable_before_its_delay(timers, error, retry):
    timers.schedule("t", key="k", delay=0, retry=retry)
    failed_at = datetime.now(UTC)
    timers.fail(timers.claim("t"), error)
    assert timers.claim("t", wait=0.05) == []
    assert timedelta(seconds=60) <= timers.get("t", "k").due - failed_at < timedelta(seconds=70)
    assert timers.cancel("t", "k")


def test_dead_letter_does_not_block_its_key(timers):
    create_dead_letter(timers, "k", "dead")
    timers.schedule("t", "live", key="k", delay=60, replace=False)
    assert timers.get("t", "k").payload == "live"
    assert_counts(timers, pending=1, dead=1)
    assert timers.replay("t", "k") == 0
    (dead_letter,) = timers.list("t", "dead")
    assert dead_letter.payload == "dead"
    assert dead_letter.error == "GiveUp: why"

    assert timers.cancel("t", "k") is True
    assert timers.get("t", "k").state == "dead"
    assert timers.cancel("t", "k") is False
    assert timers.get("t", "k") is None
