"""Wakeups of every scheduler type on the system clock."""

import random
import sys
import time
from datetime import UTC, datetime, timedelta

import pytest

import tickwheel


@pytest.fixture
def scheduler(real_clock_scheduler):
    """Overrides the manual-clock fixture for this module."""
    return real_clock_scheduler


def test_no_timer_fires_early(scheduler):
    rng = random.Random(1)
    lateness_seconds = []

    def record_lateness(deadline_seconds):
        lateness_seconds.append(time.monotonic() - deadline_seconds)

    def schedule_timers():
        for _ in range(100):
            delay_seconds = 0.005 + rng.random() / 1000
            scheduler.call_later(delay_seconds, record_lateness, time.monotonic() + delay_seconds)

    scheduler.call_on_owner_thread(schedule_timers)
    scheduler.run_until(lambda: len(lateness_seconds) == 100)
    assert min(lateness_seconds) >= 0


def test_delay_is_measured_from_the_call_inside_a_slow_callback(scheduler):
    timestamps_seconds = []

    def schedule_after_blocking():
        time.sleep(0.2)
        timestamps_seconds.append(time.monotonic())
        scheduler.call_later(0.1, lambda: timestamps_seconds.append(time.monotonic()))

    scheduler.call_on_owner_thread(lambda: scheduler.call_later(0, schedule_after_blocking))
    scheduler.run_until(lambda: len(timestamps_seconds) == 2)
    assert timestamps_seconds[1] - timestamps_seconds[0] >= 0.1


def test_consecutive_submillisecond_timers_do_not_busy_wait(scheduler):
    wakeup_counts = []

    def record_and_reschedule():
        wakeup_counts.append(scheduler.stats().wakeups)
        if len(wakeup_counts) <= 10:
            scheduler.call_later(0.0009, record_and_reschedule)

    scheduler.call_on_owner_thread(record_and_reschedule)
    scheduler.run_until(lambda: len(wakeup_counts) == 11)
    assert wakeup_counts[-1] - wakeup_counts[0] <= 22


def test_earlier_deadline_wakes_sleeping_scheduler(scheduler):
    fired = []
    distant_timer = scheduler.call_on_owner_thread(lambda: scheduler.call_later("1h", fired.append, "reset"))
    time.sleep(0.02)  # let the scheduler go to sleep
    scheduler.call_on_owner_thread(lambda: scheduler.call_later(0.02, fired.append, "added"))
    scheduler.run_until(lambda: fired == ["added"])
    assert scheduler.call_on_owner_thread(lambda: distant_timer.reset(0.02))
    scheduler.run_until(lambda: fired == ["added", "reset"])


def test_scheduler_keeps_running_after_callback_raises_system_exit(scheduler):
    fired = []

    def schedule_timers():
        scheduler.call_later(0, sys.exit, 3)
        scheduler.call_later(0.01, fired.append, 1)

    scheduler.call_on_owner_thread(schedule_timers)
    scheduler.run_until(lambda: fired and scheduler.reported_errors)
    assert [type(error) for error in scheduler.reported_errors] == [SystemExit]


def test_wall_clock_timers_repeats_and_retries_fire(scheduler):
    deadline = datetime.now(UTC) + timedelta(seconds=0.03)
    wall_clock_fire_times, repeat_runs, successful_retries = [], [], []

    def fail_first_attempt():
        if not scheduler.reported_errors:
            raise OSError("first attempt")
        successful_retries.append(1)

    def schedule_timers():
        scheduler.call_at(deadline, lambda: wall_clock_fire_times.append(datetime.now(UTC)))
        scheduler.call_later(0, fail_first_attempt, retry=tickwheel.Retry(delay=0.01))
        return scheduler.call_every(0.01, repeat_runs.append, 1, align=True)

    repeat = scheduler.call_on_owner_thread(schedule_timers)
    scheduler.run_until(lambda: wall_clock_fire_times and successful_retries and len(repeat_runs) > 2)
    assert scheduler.call_on_owner_thread(repeat.cancel)
    assert wall_clock_fire_times[0] >= deadline
