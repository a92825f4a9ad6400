"""Repeats, retries and wall-clock timers of every scheduler type, on a manual clock."""

from datetime import UTC, datetime

import pytest

from tickwheel import GiveUp, Retry, RetryAfter

KEY = "recorded"


class RunRecorder:
    """A callback that records each run and then calls `side_effect`.

    `runs` holds (scheduler time in seconds, missed count). The count comes from the timer whose key is KEY, if any.
    """

    def __init__(self, scheduler, side_effect=lambda: None):
        self._scheduler = scheduler
        self._side_effect = side_effect
        self.runs = []

    def __call__(self):
        timer = self._scheduler.get(KEY)
        self.runs.append((self._scheduler.now(), timer.missed if timer else 0))
        self._side_effect()

    @property
    def run_times(self):
        return [time_seconds for time_seconds, _ in self.runs]


def create_failing_callback(error):
    def raise_error():
        raise error

    return raise_error


def schedule_every_second(scheduler, callback, **options):
    return scheduler.call_every(1, callback, key=KEY, **options)


def schedule_cron_every_second(scheduler, callback, **options):
    return scheduler.call_cron("* * * * * *", callback, key=KEY, **options)


@pytest.mark.parametrize(
    ("options", "expected_times"),
    [
        ({}, [2, 4, 6]),
        ({"first": 0}, [0, 2, 4, 6]),
        ({"first": "3s"}, [3, 5, 7]),
        ({"fixed_delay": True}, [2, 4.5, 7]),
    ],
)
def test_slow_callback_shifts_only_a_fixed_delay_schedule(scheduler, options, expected_times):
    recorder = RunRecorder(scheduler, lambda: scheduler.stall(0.5))
    scheduler.call_every(2, recorder, key=KEY, **options)
    scheduler.advance(7)
    assert recorder.run_times == expected_times


@pytest.mark.parametrize(
    ("policy", "expected_runs"),
    [("once", [(10.5, 9), (11, 0)]), (" ALL", [(10.5, 0)] * 10 + [(11, 0)]), ("skip", [(11, 0)])],
)
@pytest.mark.parametrize("schedule_repeat", [schedule_every_second, schedule_cron_every_second], ids=["every", "cron"])
def test_missed_occurrences_follow_the_on_missed_policy(scheduler, schedule_repeat, policy, expected_runs):
    recorder = RunRecorder(scheduler)
    schedule_repeat(scheduler, recorder, on_missed=policy)
    scheduler.stall(10.5)
    assert recorder.runs == expected_runs[:-1]
    scheduler.advance(0.5)
    assert recorder.runs == expected_runs


def test_occurrence_late_by_less_than_the_interval_is_not_skipped(scheduler):
    recorder = RunRecorder(scheduler)
    schedule_every_second(scheduler, recorder, on_missed="skip")
    scheduler.stall(1.9)
    assert recorder.runs == [(1.9, 0)]


@pytest.mark.parametrize("priority", [0, 1])
def test_dispatch_pass_ends_even_if_a_repeat_never_catches_up(scheduler, priority):
    recorder = RunRecorder(scheduler, lambda: scheduler.stall(2))
    schedule_every_second(scheduler, recorder, on_missed="all", priority=priority)
    scheduler.stall(3)
    assert recorder.run_times == [3, 5, 7]


@pytest.mark.parametrize(
    ("schedule_repeat", "expected_missed_count"),
    [(schedule_every_second, 1_576_799_999), (schedule_cron_every_second, 1000)],
    ids=["every", "cron"],
)
def test_fifty_years_of_missed_occurrences_coalesce_into_one_run(scheduler, schedule_repeat, expected_missed_count):
    recorder = RunRecorder(scheduler)
    schedule_repeat(scheduler, recorder)
    scheduler.stall("18250d")
    scheduler.advance(1)
    assert recorder.runs == [(1_576_800_000, expected_missed_count), (1_576_800_001, 0)]


def test_jitter_delays_each_run_without_accumulating(scheduler):
    recorder = RunRecorder(scheduler)
    scheduler.call_every(10, recorder, key=KEY, jitter=4)
    scheduler.advance(2005)
    jitter_seconds = [run_time - 10 * occurrence for occurrence, run_time in enumerate(recorder.run_times, 1)]
    assert len(jitter_seconds) == 200
    assert 0 <= min(jitter_seconds) < 1
    assert 3 < max(jitter_seconds) < 4


def test_repeat_is_active_in_its_callback_and_can_cancel_itself(scheduler):
    def cancel_twice():
        assert timer.active
        cancel_results.extend([timer.cancel(), timer.cancel()])

    cancel_results = []
    timer = scheduler.call_every(1, cancel_twice)
    scheduler.advance(10)
    assert scheduler.reported_errors == []
    assert cancel_results == [True, False]


@pytest.mark.parametrize("from_callback", [False, True], ids=["between-runs", "from-callback"])
def test_reset_shifts_a_fixed_rate_schedule(scheduler, from_callback):
    def reset_in_first_run():
        if from_callback and len(recorder.runs) == 1:
            timer.reset(0.5)

    recorder = RunRecorder(scheduler, reset_in_first_run)
    timer = scheduler.call_every(2, recorder, key=KEY)
    scheduler.advance(2)
    if not from_callback:
        assert timer.reset(0.5)
    scheduler.advance(5)
    assert recorder.run_times == [2, 2.5, 4.5, 6.5]


def test_cron_timer_returns_to_its_expression_after_a_reset(scheduler):
    recorder = RunRecorder(scheduler)
    scheduler.call_cron("* * * * *", recorder, key=KEY).reset(90)
    scheduler.advance(180)
    assert recorder.run_times == [90, 120, 180]


def test_repeat_continues_after_give_up(scheduler):
    scheduler.call_every(1, create_failing_callback(GiveUp()), retry=Retry(delay=0.1))
    scheduler.advance(3)
    assert len(scheduler.reported_errors) == 3


def test_retries_back_off_up_to_max_delay_and_stop_at_max_attempts(scheduler):
    recorder = RunRecorder(scheduler, create_failing_callback(OSError()))
    retry = Retry(max_attempts=5, delay=1, factor=3, max_delay=10, jitter=0)
    timer = scheduler.call_later(1, recorder, key=KEY, retry=retry)
    scheduler.advance(100)
    assert recorder.run_times == [1, 2, 5, 14, 24]
    assert len(scheduler.reported_errors) == 5
    assert not timer.active
    assert not timer.cancelled()


@pytest.mark.parametrize(("error", "expected_times"), [(GiveUp(), [1]), (RetryAfter("7s"), [1, 8, 15])])
def test_give_up_and_retry_after_override_the_retry_policy(scheduler, error, expected_times):
    recorder = RunRecorder(scheduler, create_failing_callback(error))
    scheduler.call_at(1, recorder, retry=Retry(max_attempts=3))
    scheduler.advance(100)
    assert recorder.run_times == expected_times
    assert scheduler.reported_errors == [error] * len(expected_times)


def test_success_or_cancel_ends_retries(scheduler):
    def fail_first_attempt():
        if len(recorder.runs) == 1:
            raise OSError("first attempt")

    recorder = RunRecorder(scheduler, fail_first_attempt)
    succeeding_timer = scheduler.call_later(1, recorder, retry=Retry(jitter=0))
    failing_timer = scheduler.call_later(1, create_failing_callback(KeyError()), retry=Retry())
    scheduler.advance(1.5)
    assert failing_timer.cancel()
    scheduler.advance(100)
    assert recorder.run_times == [1, 2]
    assert len(scheduler.reported_errors) == 2
    assert not succeeding_timer.active


def test_retries_of_a_repeat_end_when_its_next_occurrence_is_due(scheduler):
    recorder = RunRecorder(scheduler, create_failing_callback(OSError()))
    scheduler.call_every(10, recorder, key=KEY, retry=Retry(delay=2, jitter=0))
    scheduler.advance(22)
    assert recorder.run_times == [10, 12, 16, 20, 22]
    scheduler.stall(9)
    assert recorder.run_times[5:] == [31]


def test_successful_runs_do_not_count_toward_max_attempts(scheduler):
    def reset_three_times_then_fail():
        if len(recorder.runs) > 3:
            raise KeyError
        timer.reset(10)

    recorder = RunRecorder(scheduler, reset_three_times_then_fail)
    timer = scheduler.call_later(10, recorder, retry=Retry(3, delay=1, factor=1, jitter=0))
    scheduler.advance(100)
    assert recorder.run_times == [10, 20, 30, 40, 41, 42]


def test_aligned_repeat_runs_at_multiples_of_the_interval_since_the_epoch(scheduler):
    recorder = RunRecorder(scheduler)
    scheduler.advance(25)
    scheduler.call_every("1m", recorder, key=KEY, align=True)
    scheduler.advance(100)
    assert recorder.run_times == [60, 120]


@pytest.mark.parametrize(
    ("when", "tz"),
    [
        ("2024-01-01T01:00:00Z", None),
        (datetime(2024, 1, 1, 1, tzinfo=UTC), None),
        (datetime(2024, 1, 1, 2), "Europe/Paris"),
    ],
    ids=["string", "aware", "naive-with-tz"],
)
@pytest.mark.parametrize(("step", "expected_time"), [(0, 3600), (600, 3000), (-600, 4200), ("2h", 0), ("-5h", 21600)])
def test_clock_step_moves_wall_clock_timers_but_not_monotonic_timers(scheduler, when, tz, step, expected_time):
    wall_clock_recorder, monotonic_recorder = RunRecorder(scheduler), RunRecorder(scheduler)
    scheduler.call_at(when, wall_clock_recorder, tz=tz)
    scheduler.call_later("1h", monotonic_recorder)
    scheduler.step_wall(step)
    scheduler.advance("1d")
    assert wall_clock_recorder.run_times == [expected_time]
    assert monotonic_recorder.run_times == [3600]


def test_clock_step_preserves_the_order_of_equal_deadlines(scheduler):
    fired = []
    for index in range(50):
        scheduler.call_at("2024-01-01T01:00Z", fired.append, index)
    scheduler.step_wall("2h")
    assert fired == list(range(50))


def test_reset_detaches_a_timer_from_the_wall_clock(scheduler):
    recorder = RunRecorder(scheduler)
    scheduler.call_at("2024-01-01T01:00Z", recorder).reset(10)
    scheduler.step_wall("2h")
    scheduler.advance(20)
    assert recorder.run_times == [10]


@pytest.mark.parametrize(
    ("step", "expected_runs"),
    [
        ("-90m", [(3600, 0), (12600, 0)]),
        ("-270m", [(3600, 0), (5400, 0), (9000, 0), (12600, 0)]),
        ("150m", [(3600, 0), (3600, 1), (5400, 0), (9000, 0), (12600, 0)]),
    ],
    ids=["small-backward-step-reruns-nothing", "large-backward-step-restarts", "forward-step-counts-missed"],
)
@pytest.mark.parametrize("aligned", [False, True], ids=["cron", "aligned"])
def test_wall_clock_repeats_follow_a_clock_step(scheduler, step, expected_runs, aligned):
    recorder = RunRecorder(scheduler)
    if aligned:
        scheduler.call_every("1h", recorder, key=KEY, align=True)
    else:
        scheduler.call_cron("@hourly", recorder, key=KEY)
    scheduler.advance("1h")
    scheduler.step_wall(step)
    scheduler.advance("150m")
    assert recorder.runs == expected_runs


def test_large_backward_step_during_a_callback_restarts_the_schedule(scheduler):
    def step_clock_in_first_run():
        if len(recorder.runs) == 1:
            scheduler.step_wall("-270m")

    recorder = RunRecorder(scheduler, step_clock_in_first_run)
    scheduler.call_cron("@hourly", recorder, key=KEY)
    scheduler.advance("160m")
    assert recorder.run_times == [3600, 5400, 9000]
