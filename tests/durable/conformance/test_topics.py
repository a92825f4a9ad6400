"""Pausing, listing and purging a topic, and its counters."""

import random

import pytest

from tests.durable.conformance.helpers import PAST, assert_counts, claim_all, create_dead_letter, get_sorted_keys
from tickwheel import GiveUp


def test_pause_affects_only_its_own_topic(timers):
    timers.pause("t")
    for topic in ("t", "t:due"):
        timers.schedule(topic, key="k", every="1h", first=0)
    assert timers.claim("t") == []
    assert timers.stats()["t"].paused is True
    assert len(timers.claim("t:due")) == 1

    timers.resume("t")
    assert len(timers.claim("t")) == 1
    assert timers.stats()["t"].paused is False


def test_list_and_purge_filter_by_state_and_prefix(timers):
    create_dead_letter(timers, "a-dead")
    timers.schedule("t", key="a-running", delay=0)
    timers.claim("t")
    pending_keys = [f"a{index}" for index in range(2500)] + ["b*[", "b?\\", "b\U0010ffff"]
    timers.schedule_many("t", [{"key": key, "delay": 60} for key in pending_keys])

    assert get_sorted_keys(timers.list("t")) == sorted([*pending_keys, "a-dead", "a-running"])
    assert get_sorted_keys(timers.list("t", " Pending ")) == sorted(pending_keys)
    assert get_sorted_keys(timers.list("t", "running")) == ["a-running"]
    assert get_sorted_keys(timers.list("t", "dead")) == ["a-dead"]
    for prefix, expected_count in {"a-": 2, "a24": 111, "b": 3, "b*": 1, "b?\\": 1, "c": 0}.items():
        assert len(list(timers.list("t", prefix=prefix))) == expected_count, prefix

    assert timers.cancel_many("t", ["a1", "a1", "a2", "missing", "a-dead"]) == 2
    assert timers.purge("t", "pending") == 2501
    assert_counts(timers, running=1)
    create_dead_letter(timers, "dead")
    assert timers.purge("t", state="all") == 2
    assert_counts(timers)


def test_purged_topic_is_removed_from_stats(timers):
    create_dead_letter(timers, "k")
    assert list(timers.stats()) == ["t"]
    assert timers.purge("t", "all") == 1
    assert timers.stats() == {}


@pytest.mark.parametrize("pause_first", [False, True], ids=["unpaused", "paused"])
def test_resuming_an_empty_topic_keeps_its_counters(timers, pause_first):
    timers.schedule("t", at=PAST)
    timers.ack(timers.claim("t"))
    expected_stats = timers.stats()
    assert expected_stats["t"].claims == 1
    if pause_first:
        timers.pause("t")
    timers.resume("t")
    assert timers.stats() == expected_stats


@pytest.mark.parametrize("state", [None, "dead"])
def test_scan_returns_each_dead_letter_that_is_not_replayed_meanwhile(timers, state):
    """Without a state, it also returns those that are replayed, because their keys exist throughout."""
    keys = {f"{index:03}" for index in range(300)}
    timers.schedule_many("t", [{"key": key, "delay": 0} for key in keys])
    timers.fail(claim_all(timers), GiveUp())
    timers.schedule_many("t", [{"key": f"live-{index}", "delay": 60} for index in range(300)])
    replay_order = random.Random(0).sample(sorted(keys), len(keys))
    scanned_keys = set()
    cursor = ""
    while cursor is not None:
        page = timers.page("t", state, cursor=cursor, limit=40)
        scanned_keys.update(record.key for record in page.timers)
        cursor = page.cursor
        for key in replay_order[:4]:
            assert timers.replay("t", key) == 1
        del replay_order[:4]
    assert scanned_keys >= (set(replay_order) if state else keys)
