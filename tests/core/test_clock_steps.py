"""Steps of the system's wall clock, simulated by patching `time.time_ns` and `timerfd_settime`."""

import errno
import select
import time
from datetime import UTC, datetime, timedelta

import pytest

import tickwheel
from tests.support.waiting import wait_until
from tickwheel._drivers import alarm

TFD_TIMER_ABSTIME = 1
TFD_TIMER_CANCEL_ON_SET = 2


@pytest.fixture
def shift_wall_clock(monkeypatch):
    """A function that offsets `time.time_ns` without notifying any scheduler."""
    real_time_ns = time.time_ns

    def shift_wall_clock(offset_seconds):
        monkeypatch.setattr(time, "time_ns", lambda: real_time_ns() + offset_seconds * 10**9)

    return shift_wall_clock


def notify_clock_change():
    """Make every CLOCK_REALTIME timerfd readable, as the kernel does when the wall clock is set."""
    for timerfd in list(alarm._open_timerfds):
        if timerfd._clock_id == time.CLOCK_REALTIME and timerfd.fileno() >= 0:
            timerfd.set(0)


def test_forward_step_wakes_sleeping_scheduler(real_clock_scheduler, shift_wall_clock):
    scheduler = real_clock_scheduler
    fired = []

    def schedule_timers():
        scheduler.call_at(datetime.now(UTC) + timedelta(hours=1), fired.append, "wall-clock")
        scheduler.call_later(0.02, fired.append, "warm-up")

    monotonic_timer = scheduler.call_on_owner_thread(lambda: scheduler.call_later("1h", fired.append, "monotonic"))
    scheduler.call_on_owner_thread(schedule_timers)
    scheduler.run_until(lambda: fired)
    time.sleep(0.02)  # let the scheduler go back to sleep
    shift_wall_clock(7200)
    notify_clock_change()
    scheduler.run_until(lambda: len(fired) == 2)
    assert fired == ["warm-up", "wall-clock"]
    assert scheduler.call_on_owner_thread(monotonic_timer.cancel)


def test_wall_clock_is_polled_only_without_a_timerfd(real_clock_scheduler, request):
    """Polling notices a step within a second, so it would hide a missing notification from the test above."""
    scheduler = real_clock_scheduler
    fired = []

    def schedule_timers():
        scheduler.call_later(0.02, fired.append, "warm-up")
        return scheduler.call_at(datetime.now(UTC) + timedelta(hours=1), print)

    wall_clock_timer = scheduler.call_on_owner_thread(schedule_timers)
    scheduler.run_until(lambda: fired)
    driver = scheduler.call_on_owner_thread(scheduler.get_driver)
    scheduler_name = request.node.callspec.params["real_clock_scheduler"]
    expects_polling = "portable" in scheduler_name or scheduler_name == "Wheel-timeout"
    wait_until(lambda: driver.polls_wall_clock == expects_polling)
    assert scheduler.call_on_owner_thread(wall_clock_timer.cancel)


def test_wall_clock_timer_is_not_early_after_unnotified_backward_step(shift_wall_clock):
    fired = []
    with tickwheel.Wheel() as wheel:
        timer = wheel.call_at(datetime.now(UTC) + timedelta(seconds=0.01), fired.append, 1)
        shift_wall_clock(-60)
        time.sleep(0.02)
        assert wheel.run_due() == 0
        assert fired == []
        assert 30 < timer.remaining < 60


def test_ecanceled_from_settime_makes_fileno_readable(monkeypatch):
    libc = alarm.get_libc()
    real_settime = libc.timerfd_settime
    pending_errors = [OSError(errno.ECANCELED, "the clock was set")]

    def settime_failing_once(*args):
        real_settime(*args)
        if pending_errors:
            raise pending_errors.pop()

    with tickwheel.Wheel() as wheel:
        assert select.select([wheel], [], [], 0)[0] == []
        monkeypatch.setattr(libc, "timerfd_settime", settime_failing_once)
        timer = wheel.call_later("1h", print)
        assert select.select([wheel], [], [], 5)[0] == [wheel]
        assert wheel.run_due() == 0
        assert timer.active
        assert select.select([wheel], [], [], 0)[0] == []


def test_timerfd_subscribes_to_clock_changes():
    with tickwheel.Wheel() as wheel, open(f"/proc/self/fdinfo/{wheel.fileno()}") as fdinfo:
        fields = dict(line.split(":", 1) for line in fdinfo)
    assert int(fields["clockid"]) == time.CLOCK_REALTIME
    assert int(fields["settime flags"]) == TFD_TIMER_ABSTIME | TFD_TIMER_CANCEL_ON_SET
