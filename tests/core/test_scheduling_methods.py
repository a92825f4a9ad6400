"""The scheduling methods of every scheduler type, on a manual clock."""

import math
from datetime import timedelta
from decimal import Decimal

import pytest

import tickwheel


@pytest.mark.parametrize("args", [(), (1,), ((1, 2),), (None,), (1, 2, 3)], ids=str)
def test_timer_fires_once_at_its_deadline_with_its_arguments(scheduler, args):
    calls = []
    timer = scheduler.call_later(0.0002, lambda *received_args: calls.append((scheduler.now(), received_args)), *args)
    assert timer.active
    assert timer.deadline == 0.0002
    assert timer.when() == 0.0002
    assert timer.remaining == 0.0002
    scheduler.advance(0.000199999)
    assert calls == []
    scheduler.advance(10)
    assert calls == [(0.0002, args)]
    assert timer.active is False
    assert timer.cancelled() is False
    assert timer.remaining == 0
    assert timer.cancel() is False
    assert timer.reset(1) is False


@pytest.mark.parametrize("delay", [90, 90.0, "90", "1m30s", timedelta(seconds=90), Decimal(90)], ids=repr)
def test_delay_accepts_every_duration_type(scheduler, delay):
    timer = scheduler.call_later(delay, print)
    assert timer.deadline == 90
    scheduler.advance(1)
    assert timer.reset(delay)
    assert timer.deadline == 91


def test_due_timers_fire_by_priority_then_deadline_then_scheduling_order(scheduler):
    fired = []
    reset_timer = scheduler.call_later(2, fired.append, "reset")
    for name, delay_seconds, priority in [("low", 1, -1), ("b", 2, 0), ("c", 2, 0), ("a", 1, 0), ("high", 3, 1)]:
        scheduler.call_later(delay_seconds, fired.append, name, priority=priority)
    reset_timer.reset(2)
    scheduler.stall(5)
    assert fired == ["high", "a", "b", "c", "reset", "low"]


def test_higher_priority_timer_fires_ahead_of_a_backlog(scheduler):
    def record_and_block(index):
        fired.append(index)
        scheduler.stall(1)

    fired = []
    for index in range(5):
        scheduler.call_later(1, record_and_block, index)
    scheduler.call_later(2.5, fired.append, "high", priority=1)
    scheduler.advance(1)
    assert fired == [0, 1, "high", 2, 3, 4]


def test_timers_fire_in_deadline_order_after_a_long_stall(scheduler):
    fired = []
    for delay in ["5h", "5ms", "5s"]:
        scheduler.call_later(delay, fired.append, delay)
    scheduler.stall("6h")
    assert fired == ["5ms", "5s", "5h"]


@pytest.mark.parametrize("delay", [1e18, 10**30, 10**400, math.inf, timedelta.max, "9999999999 weeks"], ids=type)
def test_overflowing_delay_saturates_to_infinity(scheduler, delay):
    fired = []
    timer = scheduler.call_later(delay, fired.append, "infinite")
    repeat = scheduler.call_every(delay, fired.append, "infinite")
    absolute_timer = scheduler.call_at(10**30, fired.append, "infinite")
    scheduler.call_later(1, fired.append, "finite")
    scheduler.advance("10000 weeks")
    assert fired == ["finite"]
    assert scheduler.stats().pending == 3
    assert timer.remaining == math.inf
    assert timer.reset(1)
    assert repeat.cancel()
    assert absolute_timer.cancel()
    scheduler.advance(1)
    assert fired == ["finite", "infinite"]


@pytest.mark.parametrize("delay", [0, -1, 1e-9, 1e-300, -math.inf, -(10**30), "-5s"])
def test_zero_negative_or_tiny_delay_never_fires_synchronously(scheduler, delay):
    fired = []
    scheduler.call_later(delay, fired.append, 1)
    assert fired == []
    scheduler.advance(1e-9)
    assert fired == [1]


def test_due_timer_can_be_cancelled_or_reset_by_an_earlier_callback(scheduler):
    def modify_other_timers():
        assert cancelled_timer.cancel()
        assert postponed_timer.reset(5)

    fired = []
    scheduler.call_later(1, modify_other_timers)
    cancelled_timer = scheduler.call_later(1, fired.append, "cancelled")
    postponed_timer = scheduler.call_later(1, lambda: fired.append(scheduler.now()))
    scheduler.advance(60)
    assert scheduler.reported_errors == []
    assert fired == [6]
    assert cancelled_timer.cancelled()


@pytest.mark.parametrize("priority", [0, 1])
def test_timer_scheduled_by_a_callback_waits_for_the_next_dispatch_pass(scheduler, priority):
    nested_timers = []

    def reschedule_in_the_past():
        nested_timers.append(scheduler.call_at(-1, reschedule_in_the_past, priority=priority))

    scheduler.call_later(0, reschedule_in_the_past)
    scheduler.call_every(1, lambda: scheduler.get("repeat").reset(0), key="repeat", first=0)
    scheduler.stall(0)
    scheduler.stall(0)
    assert len(nested_timers) == 2
    assert scheduler.stats().fired == 4


def test_scheduling_with_an_equal_key_replaces_the_timer(scheduler):
    fired = []
    old_timer = scheduler.call_later(1, fired.append, "old", key=("a", 1))
    new_timer = scheduler.call_every(2, fired.append, "new", key=("a", 1.0))
    assert old_timer.cancelled()
    assert scheduler.get(("a", 1)) is new_timer
    assert new_timer.key == ("a", 1)
    assert scheduler.get("b") is None
    scheduler.advance(2)
    assert fired == ["new"]
    assert scheduler.cancel(("a", 1)) is True
    assert scheduler.cancel(("a", 1)) is False
    assert scheduler.get(("a", 1)) is None


def test_callback_can_reuse_its_own_key(scheduler):
    def reuse_key():
        events.append(scheduler.get(0))
        scheduler.call_later(1, events.append, "second", key=0)

    events = []
    scheduler.call_later(1, reuse_key, key=0)
    scheduler.advance(5)
    assert events == [None, "second"]


def test_keys_with_colliding_hashes_are_distinct(scheduler):
    class CollidingKey(int):
        def __hash__(self):
            return 7

    timers = [scheduler.call_later(1, print, key=CollidingKey(index)) for index in range(5)]
    for index in (2, 4, 0):
        assert scheduler.cancel(CollidingKey(index))
    assert [scheduler.get(CollidingKey(index)) for index in range(5)] == [None, timers[1], None, timers[3], None]


def test_exception_from_key_comparison_leaves_the_scheduler_unchanged(scheduler):
    class IncomparableKey:
        def __hash__(self):
            return 1

        def __eq__(self, other):
            raise ArithmeticError

    fired = []
    scheduler.call_later(1, fired.append, 1, key=IncomparableKey())
    with pytest.raises(ArithmeticError):
        scheduler.call_later(1, fired.append, 2, key=IncomparableKey())
    scheduler.advance(1)
    assert fired == [1]
    assert scheduler.stats().pending == 0


@pytest.mark.parametrize("error", [ValueError(), SystemExit(), GeneratorExit()], ids=repr)
def test_callback_error_is_reported_once_and_other_timers_still_fire(scheduler, error):
    def raise_error():
        raise error

    fired = []
    scheduler.call_later(1, raise_error)
    scheduler.call_later(1, fired.append, 2)
    scheduler.call_later(1, fired.append, 3)
    scheduler.advance(1)
    assert scheduler.reported_errors == [error]
    assert fired == [2, 3]
    assert scheduler.stats().failed == 1


def test_finalizer_of_a_replaced_timers_argument_can_schedule(scheduler):
    fired = []

    class SchedulesOnFinalization:
        def __del__(self):
            scheduler.call_later(1, fired.append, "from finalizer", key="k")

    scheduler.call_later(1, print, SchedulesOnFinalization(), key="k")
    scheduler.call_later(1, fired.append, "replacement", key="k")
    scheduler.advance(1)
    assert fired == ["from finalizer"]


def test_max_pending_rejects_new_timers_but_allows_replacement(scheduler):
    scheduler.set_max_pending(2)
    first_timer = scheduler.call_later(1, int)
    scheduler.call_later(1, int, key="k")
    for key in (None, "other"):
        with pytest.raises(tickwheel.TooManyTimers, match="max_pending is 2"):
            scheduler.call_later(1, int, key=key)
    assert scheduler.stats().pending == 2
    assert scheduler.get("other") is None
    assert scheduler.call_later(2, int, key="k") is scheduler.get("k")
    first_timer.cancel()
    assert scheduler.call_every(1, int).active


@pytest.mark.parametrize(
    ("method_name", "args", "options", "error_type", "message_pattern"),
    [
        ("call_later", (math.nan, print), {}, ValueError, "NaN"),
        ("call_later", (None, print), {}, TypeError, "delay must be seconds"),
        ("call_later", (True, print), {}, TypeError, "delay must be seconds"),
        ("call_later", ("1:30", print), {}, ValueError, "'1:30'"),
        ("call_later", (1, None), {}, TypeError, "must be callable"),
        ("call_later", (1, print), {"priority": 2**40}, ValueError, "priority"),
        ("call_later", (1, print), {"priority": "high"}, ValueError, "priority"),
        ("call_later", (1, print), {"retry": 3}, TypeError, "tickwheel.Retry"),
        ("call_later", (1, print), {"key": []}, TypeError, "unhashable"),
        ("call_at", (1.8e9, print), {}, ValueError, "Unix timestamp"),
        ("call_at", (1_800_000_000_000, print), {}, ValueError, "Unix timestamp"),
        ("call_at", (math.nan, print), {}, ValueError, "NaN"),
        ("call_at", (timedelta(1), print), {}, TypeError, "on the clock of now"),
        ("call_at", (5, print), {"tz": "UTC"}, ValueError, "tz applies only to"),
        ("call_at", ("2030-01-01T00:00", print), {}, ValueError, "no UTC offset"),
        ("call_every", (0, print), {}, ValueError, "interval must be positive"),
        ("call_every", (1, print), {"jitter": -1}, ValueError, "jitter must be zero or positive"),
        ("call_every", (1, print), {"on_missed": "never"}, ValueError, "on_missed"),
        ("call_every", (1, print), {"align": True, "fixed_delay": True}, ValueError, "mutually exclusive"),
        ("call_cron", ("61 * * * *", print), {}, ValueError, "bad minute"),
        ("call_cron", ("@daily", print), {"tz": "Mars/Base"}, ValueError, "Mars/Base"),
    ],
)
def test_invalid_argument_raises_and_leaves_the_scheduler_unchanged(
    scheduler, method_name, args, options, error_type, message_pattern
):
    existing_timer = scheduler.call_later(1, print, key="k")
    with pytest.raises(error_type, match=message_pattern):
        getattr(scheduler, method_name)(*args, **{"key": "k", **options})
    assert existing_timer.active
    assert scheduler.stats().pending == 1


def test_cancel_rejects_a_timer_passed_as_the_key(scheduler):
    with pytest.raises(TypeError, match="takes a key"):
        scheduler.cancel(scheduler.call_later(1, print))
