"""Which timers a claim takes, from one topic or from several."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from tests.durable.conformance.helpers import PAST, assert_counts, claim_all, get_sorted_keys


def test_concurrent_claims_take_oldest_timers_first_and_each_only_once(timers, open_client):
    keys = [f"{index:04}" for index in range(2400)]
    items = ({"key": key, "at": PAST + timedelta(seconds=index)} for index, key in enumerate(keys))
    assert timers.schedule_many("t", items) == 2400
    assert [record.key for record in timers.upcoming("t", 3)] == ["0000", "0001", "0002"]
    deliveries = timers.claim("t", 48)
    assert len(deliveries) == 48
    assert max(get_sorted_keys(deliveries)) < "0400"  # a cluster orders timers only within each shard

    def claim_with_new_client():
        with open_client() as client:
            return claim_all(client, limit=70)

    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(claim_with_new_client) for _ in range(4)]
    for future in futures:
        deliveries += future.result()
    assert get_sorted_keys(deliveries) == keys
    assert len({delivery.id for delivery in deliveries}) == 2400
    assert timers.ack(deliveries) == []
    assert_counts(timers)


def schedule_due_timers(timers, counts_by_topic):
    for topic, count in counts_by_topic.items():
        timers.schedule_many(topic, [{"key": str(index), "payload": topic, "delay": 0} for index in range(count)])


@pytest.mark.parametrize(
    ("due_counts", "limit", "expected_counts"),
    [
        pytest.param({"a": 50, "b": 50, "c": 50}, 30, {"a": 10, "b": 10, "c": 10}, id="equal"),
        pytest.param({"a": 50, "b": 0, "c": 50}, 30, {"a": 15, "c": 15}, id="empty topic"),
        pytest.param({"a": 50, "b": 2, "c": 50}, 30, {"a": 14, "b": 2, "c": 14}, id="small topic"),
        pytest.param({"a": 40, "b": 1000}, 80, {"a": 40, "b": 40}, id="topic with exactly its share"),
        pytest.param({"a": 3, "b": 2, "c": 1}, 30, {"a": 3, "b": 2, "c": 1}, id="fewer than the limit"),
    ],
)
def test_limit_is_divided_evenly_among_the_due_topics(timers, due_counts, limit, expected_counts):
    schedule_due_timers(timers, due_counts)
    deliveries = timers.claim(list(due_counts), limit=limit)
    assert Counter(delivery.topic for delivery in deliveries) == expected_counts
    assert all(delivery.payload == delivery.topic for delivery in deliveries)
    assert {topic: stats.claims for topic, stats in timers.stats().items() if stats.claims} == expected_counts


def test_limit_below_the_topic_count_goes_to_the_most_overdue_topics(timers):
    for index, topic in enumerate("bcabca"):
        timers.schedule(topic, at=PAST + timedelta(hours=index))
    assert [delivery.topic for _ in range(6) for delivery in timers.claim(["a", "b", "c"], limit=1)] == list("bcabca")


def test_claim_skips_paused_and_unlisted_topics(timers):
    schedule_due_timers(timers, {"listed": 5, "paused": 5, "unlisted": 5})
    timers.pause("paused")
    deliveries = timers.claim(["paused", "listed", "missing", "listed"], limit=8)
    assert [delivery.topic for delivery in deliveries] == ["listed"] * 5


def test_one_call_ends_leases_on_several_topics_with_the_same_keys(timers):
    schedule_due_timers(timers, {"a": 3, "b": 3})
    deliveries = timers.claim(["a", "b"])
    assert len({delivery.receipt for delivery in deliveries}) == 6
    released = next(delivery for delivery in deliveries if delivery.topic == "b")
    assert timers.release(released) == []
    assert timers.renew(deliveries) == [released.receipt]
    assert timers.ack(deliveries) == [released.receipt]
    assert list(timers.list("a")) == []
    assert [record.key for record in timers.list("b")] == [released.key]
