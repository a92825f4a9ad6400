"""The keys, payloads and arguments that are accepted, and those that are rejected."""

import enum
from collections import OrderedDict

import pytest

from tests.durable.conformance.helpers import PAST, claim_all
from tickwheel import GiveUp


def test_batch_operations_accept_payloads_of_the_maximum_size(timers):
    payload = "x" * (256 * 1024 - 2)  # JSON adds two quotes
    assert timers.schedule_many("t", [{"payload": payload, "delay": 0}] * 70) == 70
    deliveries = claim_all(timers)
    assert [delivery.payload for delivery in deliveries] == [payload] * 70
    assert timers.fail(deliveries, GiveUp()) == []
    assert len(list(timers.list("t", "dead"))) == 70


class Color(enum.StrEnum):
    RED = "red"


def build_nested_list(depth):
    return [] if depth == 1 else [build_nested_list(depth - 1)]


def test_unusual_keys_and_payloads_round_trip(timers):
    payloads_by_key = {
        "a/b": None,
        "a/../b": False,
        "%2F": 0,
        "a b?c#d": -(2**80),
        "é" * 256: 2**53 + 1,
        "k\n": 0.1,
        "k": 1e300,
        "{x}": "",
        "'; --": "\0é\U0001f600\u2028",
        "...": [],
        " ": {"": {"a": [1.0]}},
        "1": build_nested_list(64),
        "01": OrderedDict(a=Color.RED),
        Color.RED: {Color.RED: 1},
    }
    for key, payload in payloads_by_key.items():
        assert timers.schedule("t", payload, key=key, delay=0).payload == payload
    assert {key: timers.get("t", key).payload for key in payloads_by_key} == payloads_by_key
    deliveries = timers.claim("t")
    assert {delivery.key: delivery.payload for delivery in deliveries} == payloads_by_key
    assert timers.release(deliveries) == []
    for key in payloads_by_key:
        assert timers.reset("t", key, delay=9) is True, key


def build_invalid_schedule_arguments():
    """For each parameter that an error must name, overrides of a valid `schedule` call that cause the error."""
    circular_list = []
    circular_list.append(circular_list)
    exponential_list = ["x"]
    for _ in range(50):
        exponential_list = [exponential_list, exponential_list]
    non_json_payloads = [float("nan"), [float("inf")], {1: 2}, (1,), {1}, b"x", PAST, "\ud800", 10**5000]
    oversized_payloads = ["x" * 262_143, "é" * 140_000, build_nested_list(65), circular_list, exponential_list]
    return {
        "topic": [{"topic": topic} for topic in ("", "-a", "a b", "a/b", "é", "a" * 129, "a\n", 7)],
        "key": [{"key": key} for key in ("", ".", "..", "a\0", "é" * 257, "\ud800", 42)],
        "payload": [{"payload": payload} for payload in non_json_payloads + oversized_payloads],
        "delay": [
            *({"delay": delay} for delay in (None, "1:30", float("nan"), float("inf"), "80000d", [1])),
            {"at": PAST},
        ],
        "at": [{"delay": None, "at": at} for at in ("2030-01-01T00:00", "9999-01-01T00:00Z", "soon", 17e8)],
        "every": [{"delay": None, "every": every} for every in (0, "-1s", "1e18", [])],
        "cron": [{"delay": None, "cron": cron} for cron in ("* *", "0 0 30 2 *")],
        "tz": [
            {"tz": "UTC"},
            {"delay": None, "cron": "@daily", "tz": "Mars"},
            {"delay": None, "every": 1, "tz": "UTC"},
        ],
        "jitter": [{"jitter": 1}, {"delay": None, "every": 1, "jitter": "1e18"}],
        "align": [{"delay": None, "cron": "@daily", "align": True}],
        "retry": [{"retry": 3}],
    }


def test_invalid_argument_is_named_in_the_error_and_nothing_is_stored(timers):
    for parameter, cases in build_invalid_schedule_arguments().items():
        for overrides in cases:
            with pytest.raises((ValueError, TypeError), match=f"^{parameter}"):
                timers.schedule(**{"topic": "t", "delay": 1, **overrides})
    invalid_calls = {
        "limit": lambda: timers.claim("t", limit=0),
        "lease": lambda: timers.claim("t", lease=0),
        "state": lambda: timers.purge("t", "everything"),
        "cursor": lambda: timers.page("t", cursor="x"),
        "keys": lambda: timers.cancel_many("t", "abc"),
        "'dealy'": lambda: timers.schedule_many("t", [{"dealy": 1}]),
    }
    for parameter, invalid_call in invalid_calls.items():
        with pytest.raises((ValueError, TypeError), match=f"^{parameter}"):
            invalid_call()
    assert timers.stats() == {}


def test_unusual_payloads_round_trip_in_a_batch(timers):
    payloads = ["\0", "\\u0000", '"\\', "\r\n\t\x7f", "é\u2028😀", {"\0": [1e308, -0.0, 2**80]}]
    timers.schedule_many(
        "t", [{"key": str(index), "payload": payload, "delay": 9} for index, payload in enumerate(payloads)]
    )
    assert [timers.get("t", str(index)).payload for index in range(len(payloads))] == payloads


def test_each_delivery_has_its_own_payload_when_sizes_and_topics_are_mixed(timers):
    payloads = {
        (topic, str(index)): f"{topic}é{index}" * repeat_count
        for topic, repeat_counts in (("large", [5000, 1, 900]), ("small", [3, 0, 1]), ("other", [2000]))
        for index, repeat_count in enumerate(repeat_counts)
    }
    for topic in ("large", "small", "other"):
        items = [
            {"key": key[1], "payload": payload, "delay": 0} for key, payload in payloads.items() if key[0] == topic
        ]
        timers.schedule_many(topic, items)
    deliveries = timers.claim(["large", "empty", "small", "other"])
    assert {(delivery.topic, delivery.key): delivery.payload for delivery in deliveries} == payloads
