"""The polling interface of `Wheel`, and the behaviour that it shares with `Scheduler` but not with `aio`."""

import functools
import os
import select

import pytest

from tickwheel import Scheduler, Wheel
from tickwheel.testing import ManualClock

parametrize_scheduler_type = pytest.mark.parametrize("scheduler_type", [Wheel, Scheduler])


def test_timeout_is_the_time_to_the_next_deadline_and_empty_slots_cause_no_wakeup():
    clock = ManualClock()
    wheel = Wheel(clock=clock)
    assert wheel.timeout() is None
    wheel.call_later(5, print).cancel()
    wheel.call_later("30d", int)
    assert wheel.timeout() == 30 * 86400
    clock.advance("60d")
    assert wheel.stats().wakeups == 1
    assert wheel.stats().fired == 1
    assert wheel.timeout() is None


def test_run_due_returns_the_run_count_and_a_nested_call_runs_nothing():
    wheel = Wheel()
    nested_results = []
    wheel.call_later(0, lambda: nested_results.append(wheel.run_due()))
    wheel.call_later(0, int)
    wheel.call_later(60, int)
    assert wheel.run_due() == 2
    assert nested_results == [0]
    assert len(wheel) == 1


def test_fileno_is_readable_only_when_a_timer_is_due_and_closes_with_the_wheel():
    with Wheel() as wheel, select.epoll() as epoll:
        wheel.call_later(0, int)
        epoll.register(wheel, select.EPOLLIN)
        assert epoll.poll(5)
        assert wheel.run_due() == 1
        wheel.call_later(60, int)
        assert not epoll.poll(0.02)
        fd = wheel.fileno()
    with pytest.raises(OSError, match="Bad file"):
        os.fstat(fd)


def test_keyboard_interrupt_propagates_from_run_due_and_loses_no_timer():
    def raise_keyboard_interrupt():
        raise KeyboardInterrupt

    wheel = Wheel()
    repeat = wheel.call_every(60, raise_keyboard_interrupt, first=0)
    wheel.call_later(0, int)
    with pytest.raises(KeyboardInterrupt):
        wheel.run_due()
    assert wheel.run_due() == 1
    assert repeat.remaining > 30


@parametrize_scheduler_type
def test_close_from_a_callback_cancels_all_pending_timers(scheduler_type):
    clock = ManualClock()
    scheduler = scheduler_type(clock=clock)
    cancelled_counts, fired = [], []
    repeat = scheduler.call_every(1, lambda: cancelled_counts.append(scheduler.close()))
    other_timers = [scheduler.call_later(delay, fired.append, delay, key=delay) for delay in (1, 60, "inf")]
    clock.advance(100)
    assert cancelled_counts == [4]
    assert fired == []
    assert scheduler.close() == 0
    assert len(scheduler) == 0
    assert scheduler.get(60) is None
    assert all(timer.cancelled() for timer in [repeat, *other_timers])
    with pytest.raises(RuntimeError, match="closed"):
        scheduler.call_later(1, print)


async def coroutine_function(*args):
    pass


class AsyncCallable:
    async def __call__(self):
        pass


@parametrize_scheduler_type
@pytest.mark.parametrize(
    "callback",
    [coroutine_function, functools.partial(coroutine_function), AsyncCallable(), AsyncCallable().__call__],
    ids=["function", "partial", "instance", "bound-method"],
)
def test_coroutine_function_is_rejected(scheduler_type, callback):
    with pytest.raises(TypeError, match=r"use tickwheel\.aio"):
        scheduler_type().call_later(1, callback)


@parametrize_scheduler_type
@pytest.mark.parametrize(
    ("option", "value"),
    [("tick", 0), ("slots", ()), ("slots", (0,)), ("slots", 512), ("slots", (2**40,)), ("max_pending", -1)],
    ids=str,
)
def test_invalid_option_is_named_in_the_error(scheduler_type, option, value):
    with pytest.raises(ValueError, match=option):
        scheduler_type(**{option: value})


def test_manual_clock_runs_several_schedulers_in_deadline_order():
    clock = ManualClock()
    schedulers = [Wheel(clock=clock), Scheduler(clock=clock, max_pending=2)]
    fire_times = []
    for delay_seconds in (4, 3, 2, 1):
        schedulers[delay_seconds % 2].call_later(delay_seconds, lambda: fire_times.append(clock.now()))
    clock.advance(4)
    assert fire_times == [1, 2, 3, 4]
