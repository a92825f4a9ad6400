"""Repeats, retries and lateness, on the manual clock."""

from datetime import timedelta

import pytest

from tickwheel import Retry
from tickwheel.durable import Worker
from tickwheel.testing import ManualClock

START = ManualClock("2024-01-01T00:00:00Z").wall()


@pytest.fixture
def timers(manual_clock_timers):
    return manual_clock_timers


@pytest.fixture
def worker(recording_worker):
    return recording_worker


def get_due_seconds(worker):
    """The due time of each delivery that `worker` ran, in seconds after START."""
    return [(delivery.due - START).total_seconds() for delivery in worker.runs]


def advance_and_run(clock, worker, step, step_count=1):
    for _ in range(step_count):
        clock.advance(step)
        worker.run_due()


def test_timer_runs_once_at_its_due_microsecond(clock, timers, worker):
    timers.schedule("t", delay="30m")
    clock.advance("29m 59.999999s")
    assert worker.run_due() == 0
    clock.advance("1us")
    assert worker.run_due() == 1
    assert worker.run_due() == 0
    assert get_due_seconds(worker) == [1800]


def test_late_timer_runs_with_its_original_due_time(clock, timers, worker):
    timers.schedule("t", delay=5)
    clock.advance("10m")
    assert timers.stats()["t"].overdue == 595
    assert worker.run_due() == 1
    assert get_due_seconds(worker) == [5]


def test_redeclaring_an_interval_preserves_its_phase_and_the_topic_pause(clock, timers, worker):
    for _ in range(6):
        timers.schedule("t", key="k", every="1h")
        advance_and_run(clock, worker, "10m", step_count=4)
    assert get_due_seconds(worker) == [3600, 7200, 10800, 14400]
    assert len({delivery.id for delivery in worker.runs}) == 4

    timers.pause("t")
    timers.schedule("t", key="k", every="1h")
    advance_and_run(clock, worker, "1h", step_count=2)
    assert len(worker.runs) == 4


def test_redeclaring_a_cron_timer_does_not_rerun_an_occurrence(clock, timers, worker):
    for step in ("12h", "20s", "1m"):
        timers.schedule("t", key="k", cron="0 12 * * *")
        advance_and_run(clock, worker, step)
    assert get_due_seconds(worker) == [12 * 3600]


@pytest.mark.parametrize(
    ("options", "expected_due_seconds", "expected_missed_counts"),
    [
        pytest.param({}, [10, 11], [9, 0], id="default"),
        pytest.param({"on_missed": "skip"}, [11], [0], id="skip"),
        pytest.param({"on_missed": "all"}, list(range(1, 12)), [0] * 11, id="all"),
        pytest.param({"fixed_delay": True}, [1], [0], id="fixed_delay"),
        pytest.param({"every": None, "cron": "* * * * * *"}, [10, 11], [9, 0], id="cron"),
    ],
)
def test_options_select_which_missed_occurrences_run(
    clock, timers, worker, options, expected_due_seconds, expected_missed_counts
):
    timers.schedule("t", **{"every": 1, **options})
    advance_and_run(clock, worker, 10.5)
    advance_and_run(clock, worker, 0.5)
    assert get_due_seconds(worker) == expected_due_seconds
    assert [delivery.missed for delivery in worker.runs] == expected_missed_counts


@pytest.mark.parametrize("recurrence", [{"every": 1}, {"cron": "* * * * * *"}], ids=["every", "cron"])
def test_fifty_years_of_missed_occurrences_coalesce_into_one_run(clock, timers, worker, recurrence):
    timers.schedule("t", **recurrence)
    clock.advance("18250d")
    assert worker.run_due() == 1
    assert get_due_seconds(worker) == [18250 * 86400]


def test_jitter_does_not_move_aligned_occurrences(clock, timers, worker):
    clock.advance(7)
    jitter_offsets = set()
    for minute in range(1, 20):
        record = timers.schedule("t", key="k", every="1m", align=True, jitter=10)
        jitter_offsets.add(record.due - (START + timedelta(minutes=minute)))
        advance_and_run(clock, worker, 63 if minute == 1 else 60)  # to the end of this minute's jitter window
    assert get_due_seconds(worker) == list(range(60, 1200, 60))
    assert len(jitter_offsets) > 10
    assert min(jitter_offsets) >= timedelta(0)
    assert max(jitter_offsets) < timedelta(seconds=10)


def test_default_retry_makes_twenty_attempts_with_backoff(clock, timers, worker):
    timers.schedule("t", "fail", key="k", delay=0)
    worker.run_due()
    assert timedelta(seconds=1) <= timers.get("t", "k").due - START <= timedelta(seconds=1.1)
    advance_and_run(clock, worker, "4h", step_count=25)
    assert [delivery.attempt for delivery in worker.runs] == list(range(1, 21))
    record = timers.get("t", "k")
    assert record.state == "dead"
    assert record.error == "KeyError: 'no'"


def test_failing_repeat_continues_and_keeps_only_its_latest_dead_letter(clock, timers, worker):
    timers.schedule("t", "fail", key="k", every=10, retry=Retry(delay=4, factor=1, jitter=0))
    advance_and_run(clock, worker, 1, step_count=30)
    assert [delivery.attempt for delivery in worker.runs] == [1, 2, 3, 1, 2, 3, 1]
    (dead_letter,) = timers.list("t", "dead")
    assert dead_letter.due == START + timedelta(seconds=20)
    assert dead_letter.attempt == 3


def test_occurrence_with_an_expired_lease_is_retried_or_dead_lettered(clock, timers):
    timers.schedule("t", key="all", every=1, on_missed="all")
    timers.schedule("t", key="once", every=1)
    clock.advance(1)
    first_claim = {delivery.key: delivery for delivery in timers.claim("t", lease=5)}
    clock.advance(5)
    second_claim = {delivery.key: delivery for delivery in timers.claim("t")}

    assert second_claim["all"].id == first_claim["all"].id
    assert second_claim["all"].attempt == 2

    assert second_claim["once"].attempt == 1
    assert second_claim["once"].missed == 4
    (dead_letter,) = timers.list("t", "dead")
    assert dead_letter.key == "once"
    assert dead_letter.due == first_claim["once"].due


def test_run_due_returns_when_a_handler_reschedules_its_own_key(timers):
    worker = Worker(timers)
    runs = []

    @worker.handler("t")
    async def reschedule_own_key(delivery):
        runs.append((delivery.key, delivery.payload, delivery.attempt))
        timers.schedule("t", delivery.payload + 1, key=delivery.key, delay=0)

    timers.schedule_many("t", [{"key": key, "payload": 0, "delay": 0} for key in "ab"])
    assert worker.run_due() == 2
    assert worker.run_due() == 2
    assert sorted(runs) == [("a", 0, 1), ("a", 1, 1), ("b", 0, 1), ("b", 1, 1)]
