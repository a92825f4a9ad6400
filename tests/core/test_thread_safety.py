"""Concurrent calls to one `Scheduler` from several threads. See also test_free_threading.py."""

import time

import pytest

import tickwheel
from tests.core import race_scenarios


@pytest.mark.parametrize("dispatch_mode", race_scenarios.DISPATCH_MODES)
@pytest.mark.parametrize("timers_per_thread", [300, pytest.param(4000, marks=pytest.mark.stress)])
def test_each_timer_fires_or_is_cancelled_exactly_once(dispatch_mode, timers_per_thread):
    with race_scenarios.shorten_switch_interval():
        race_scenarios.check_each_timer_fires_or_is_cancelled_once(dispatch_mode, timers_per_thread)


def test_executor_runs_every_concurrently_scheduled_timer():
    race_scenarios.check_executor_runs_every_timer(round_count=2, timers_per_thread=200)


def test_cancel_and_repr_are_safe_while_a_repeat_is_running():
    with race_scenarios.shorten_switch_interval(), tickwheel.Scheduler() as scheduler:
        for _ in range(3000):
            timer = scheduler.call_every(1e-9, lambda: None, first=0)
            assert "Timer" in repr(timer)
            time.sleep(0)
            assert timer.cancel()
        assert len(scheduler) == 0
        assert scheduler.stats().failed == 0
