"""An argument error carries its parameter and batch index as attributes, on every backend."""

import pickle

import pytest

from tickwheel import ArgumentError
from tickwheel.durable import Worker

pytestmark = pytest.mark.parametrize("store", ["sqlite", "http"], indirect=True)

INVALID_OPTIONS = [
    ("delay", {"delay": "soon"}),
    ("delay", {"delay": object()}),
    ("at", {"at": "2030-01-31 09:00"}),
    ("every", {"every": 0}),
    ("cron", {"cron": "61 * * * *"}),
    ("tz", {"cron": "@daily", "tz": "Mars/Olympus"}),
    ("first", {"delay": 1, "first": 1}),
    ("align", {"every": 1, "align": True, "fixed_delay": True}),
    ("jitter", {"every": 1, "jitter": -1}),
    ("on_missed", {"every": 1, "on_missed": "twice"}),
    ("retry", {"delay": 1, "retry": {"max_attempts": 0}}),
    ("replace", {"delay": 1, "replace": "no"}),
    ("key", {"delay": 1, "key": ".."}),
    ("payload", {"delay": 1, "payload": (1, 2)}),
    ("payload", {"delay": 1, "payload": "x" * 300_000}),
]


def test_schedule_sets_field_and_schedule_many_adds_item_index(timers):
    for field, options in INVALID_OPTIONS:
        with pytest.raises(ArgumentError) as single:
            timers.schedule("t", **options)
        assert isinstance(single.value, ValueError | TypeError)
        assert single.value.field == field
        assert single.value.item_index is None
        with pytest.raises(ArgumentError) as batch:
            timers.schedule_many("t", [{"delay": 1}, {"delay": 1}, options])
        assert batch.value.field == field
        assert batch.value.item_index == 2
    assert timers.stats() == {}


def test_error_detected_by_the_service_keeps_its_field(timers):
    with pytest.raises(ArgumentError) as raised:
        timers.page("t", cursor="9")
    assert raised.value.field == "cursor"


def test_cursor_of_the_wrong_type_sets_field(timers):
    with pytest.raises(ArgumentError) as raised:
        timers.page("t", cursor=9)
    assert raised.value.field == "cursor"


def test_error_survives_pickling(timers):
    with pytest.raises(ArgumentError) as raised:
        timers.schedule_many("t", [{"delay": 1}, {"delay": "soon"}])
    restored = pickle.loads(pickle.dumps(raised.value))
    assert type(restored) is type(raised.value)
    assert str(restored) == str(raised.value)
    assert vars(restored) == {"field": "delay", "item_index": 1}


def test_worker_and_lease_arguments_set_field(timers):
    def generate_values(delivery):
        yield

    calls = [
        ("deliveries", lambda: timers.ack(None)),
        ("topic", lambda: timers.claim([])),
        ("handler", lambda: Worker(timers).handler("t")(3)),
        ("around", lambda: Worker(timers, around=generate_values).handler("t")(print)),
    ]
    for field, call in calls:
        with pytest.raises(ArgumentError) as raised:
            call()
        assert raised.value.field == field
