"""`timeout=` for `def` handlers."""

import contextlib
import queue
import random
import sys
import time

import pytest

from tests.durable.worker_helpers import schedule_due_timers, sqlite_only
from tests.support.waiting import wait_until
from tickwheel import Retry
from tickwheel.durable import Worker

pytestmark = sqlite_only


def loop_forever(delivery):
    while True:
        time.sleep(0.001)


@pytest.mark.parametrize("uses_run_due", [False, True])
def test_timeout_interrupts_a_def_handler_inside_around(timers, uses_run_due):
    errors_in_around = []

    @contextlib.contextmanager
    def around(delivery):
        try:
            yield
        except TimeoutError as error:
            errors_in_around.append(str(error))
            raise

    worker = Worker(timers, around=around)
    worker.handler("t", timeout="20ms")(loop_forever)
    timers.schedule("t", key="k", delay=0, retry=Retry(1))
    if uses_run_due:
        worker.run_due()
    else:
        with worker:
            wait_until(lambda: timers.get("t", "k").state == "dead")
    assert timers.get("t", "k").error == "TimeoutError: handler exceeded timeout=0.02 s"
    assert errors_in_around == ["handler exceeded timeout=0.02 s"]


def test_timeout_error_raised_by_the_handler_itself_is_unchanged(timers):
    worker = Worker(timers)

    @worker.handler("t", timeout="1h")
    def raise_timeout_error(delivery):
        raise TimeoutError

    timers.schedule("t", key="k", delay=0)
    worker.run_due()
    assert timers.get("t", "k").error == "TimeoutError"


def test_handler_blocked_past_its_timeout_keeps_its_lease_and_gives_its_slot_to_a_bounded_number_of_threads(timers):
    permits = queue.SimpleQueue()
    started_keys = []
    worker = Worker(timers, concurrency=1, on_error=lambda delivery, error: None)

    @worker.handler("t", timeout=1)
    def block_in_c(delivery):
        started_keys.append(delivery.key)
        permits.get(timeout=30)

    schedule_due_timers(timers, 3, retry=Retry(1))
    with worker:
        wait_until(lambda: worker._runtime._pool._slots._blocked_count == 2)
        time.sleep(0.05)
        assert [timers.get("t", key).state for key in started_keys] == ["running"] * 2
        for _ in range(3):
            permits.put(None)
        wait_until(lambda: [timers.get("t", key).state for key in started_keys[:2]] == ["dead"] * 2)
        wait_until(lambda: len(started_keys) == 3)
        wait_until(lambda: worker._runtime._pool._slots.slot_count == 1)


def test_timeout_that_races_with_the_handlers_return_reaches_no_other_code(timers, warning_log):
    """The threads alternate between handlers that end at about their timeout and handlers that have none."""
    errors = []
    worker = Worker(timers, concurrency=2, on_error=lambda delivery, error: errors.append((delivery.topic, str(error))))

    def spin(delivery):
        deadline_seconds = time.monotonic() + random.uniform(0, 0.003)
        while time.monotonic() < deadline_seconds:
            pass

    worker.handler("timed", timeout="1ms")(spin)
    worker.handler("untimed")(spin)
    for topic in worker.topics:
        schedule_due_timers(timers, 300, topic, retry=Retry(1))
    switch_interval_seconds = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with worker:
            wait_until(
                lambda: not any(stats.pending + stats.running for stats in timers.stats().values()),
                lambda: time.sleep(0.05),
                timeout_seconds=90,  # under load, each forced switch waits for the other thread to be scheduled
            )
    finally:
        sys.setswitchinterval(switch_interval_seconds)
    assert set(errors) == {("timed", "handler exceeded timeout=0.001 s")}
    assert timers.stats()["timed"].dead == len(errors)
    assert "unexpected error" not in warning_log.text
