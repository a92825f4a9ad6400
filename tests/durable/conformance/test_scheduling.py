"""Scheduling, changing and cancelling one-shots and repeats."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from tests.durable.conformance.helpers import PAST, assert_counts
from tickwheel import RetryAfter
from tickwheel.durable import Schedule

SECONDS_PER_YEAR = 365 * 86400


def test_timer_is_stored_claimed_and_acknowledged(timers):
    record = timers.schedule("t", {"order": 42}, key="k", at="2020-01-01T01:00:00.000001+01:00")
    assert timers.get("t", "k") == record
    assert record.topic == "t"
    assert record.key == "k"
    assert record.payload == {"order": 42}
    assert record.schedule is None
    assert record.state == "pending"
    assert record.attempt == 0
    assert record.error is None
    assert record.due == PAST + timedelta(microseconds=1)
    assert record.due.utcoffset() == timedelta(0)
    assert timers.stats()["t"].overdue > SECONDS_PER_YEAR

    (delivery,) = timers.claim("t")
    assert delivery.topic == "t"
    assert delivery.key == "k"
    assert delivery.payload == {"order": 42}
    assert delivery.due == record.due
    assert delivery.attempt == 1
    assert delivery.missed == 0
    assert timers.get("t", "k").state == "running"
    assert_counts(timers, running=1)
    assert timers.claim("t") == []

    assert timers.ack([delivery]) == []
    assert timers.get("t", "k") is None
    assert_counts(timers)
    assert timers.ack([delivery]) == [delivery.receipt]
    assert timers.stats()["t"].claims == 1
    assert timers.stats()["t"].lateness > SECONDS_PER_YEAR


def test_pending_timer_can_be_replaced_reset_and_cancelled(timers):
    original = timers.schedule("t", 1, key="k", delay="1h")
    assert timers.schedule("t", 2, key="k", delay=0, replace=False) == original
    assert timers.schedule("t", 3, key="k", delay="2h").payload == 3

    assert timers.reset("t", "k", at=datetime(2020, 1, 1, 1), tz=ZoneInfo("Europe/Paris"))
    record = timers.get("t", "k")
    assert record.due == PAST
    assert record.payload == 3

    assert timers.cancel("t", "k") is True
    assert timers.cancel("t", "k") is False
    assert timers.reset("t", "k", delay=0) is False
    assert timers.claim("t") == []
    assert timers.get("t", "k") is None

    timers.schedule("t", 4, key="k", delay=timedelta(0))
    assert [delivery.payload for delivery in timers.claim("t")] == [4]


def test_redeclaring_a_repeat_keeps_its_due_time_unless_the_schedule_changes(timers):
    original = timers.schedule("t", 1, key="k", every="1h", jitter="1m")
    assert original.schedule == Schedule(every=3600, jitter=60)
    assert timers.schedule("t", 1, key="k", every=timedelta(minutes=60), jitter=60) == original

    redeclared = timers.schedule("t", 2, key="k", every=3600, jitter=60, first=0)
    assert redeclared.due == original.due
    assert redeclared.payload == 2
    assert timers.get("t", "k") == redeclared

    assert timers.schedule("t", key="k", every="3h").due > original.due + timedelta(hours=1)


def test_equivalent_cron_declarations_are_the_same_schedule(timers):
    record = timers.schedule("t", key="k", cron="30 9 * * MON-fri", tz="asia/kolkata")
    assert f"{record.due:%H:%M}" == "04:00"
    assert record.schedule.tz == "Asia/Kolkata"
    assert timers.schedule("t", key="k", cron=" 30 9  * * mon-fri", tz=ZoneInfo("Asia/Kolkata")) == record


def test_repeat_keeps_its_fixed_rate_after_a_new_payload_and_a_dead_letter(timers):
    timers.schedule("t", 1, key="k", every="1h", first=0)
    (first,) = timers.claim("t")
    assert timers.schedule("t", 2, key="k", every="1h").state == "running"

    timers.fail(first, RetryAfter("2h"))  # later than the next occurrence, so this one becomes a dead letter
    record = timers.get("t", "k")
    assert record.due == first.due + timedelta(hours=1)
    assert record.payload == 2
    assert record.attempt == 0
    assert record.error is None
    assert_counts(timers, pending=1, dead=1)

    assert timers.reset("t", "k", at=datetime.now(UTC) - timedelta(minutes=330))
    (second,) = timers.claim("t")
    assert second.missed == 5
    assert second.id != first.id
    timers.ack(second)
    assert timers.get("t", "k").due == second.due + timedelta(hours=1) > datetime.now(UTC)

    assert timers.cancel("t", "k") is True
    assert timers.replay("t") == 1
    assert timers.get("t", "k").schedule is None  # a repeat's dead letter is replayed as a one-shot
    assert timers.ack(timers.claim("t")) == []
    assert_counts(timers)


def test_schedule_many_validates_every_item_first_and_applies_them_in_order(timers):
    with pytest.raises(ValueError, match=r"delay.*'soon'.*item 12000"):
        timers.schedule_many("t", [{"delay": 1}] * 12_000 + [{"delay": "soon"}])
    assert_counts(timers)

    same_key_items = [{"key": "k", "payload": index, "delay": 0, "replace": index != 2} for index in range(3)]
    assert timers.schedule_many("t", [{"delay": 60}] * 12_000 + same_key_items + [{"cron": "@daily"}]) == 12_004
    assert_counts(timers, pending=12_002)
    assert timers.get("t", "k").payload == 1
    assert timers.schedule_many("t", []) == 0
