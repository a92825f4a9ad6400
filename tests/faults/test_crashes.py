"""Delivery guarantees when producer and worker processes are killed or suspended."""

import os
import random
import signal
import time
from collections import Counter
from itertools import pairwise

import pytest

from tests.faults.process_group import ProcessGroup
from tests.support.waiting import wait_until
from tickwheel import Retry

pytestmark = pytest.mark.stress
all_stores = pytest.mark.parametrize("store", ["sqlite", "redis", "cluster"], indirect=True)


@pytest.fixture
def group(store, tmp_path):
    with ProcessGroup(store, tmp_path) as group:
        yield group


@all_stores
def test_no_timer_is_lost_when_producers_and_workers_are_killed_at_random_times(group):
    group.lease_seconds = 0.5
    rng = random.Random(1)
    workers, producer = group.start_load()
    live_processes = [*workers, producer]
    for _ in range(4):  # each original process, and then a replacement worker
        group.wait_for_progress(rng.randrange(20, 50))
        time.sleep(rng.random() / 100)
        process = live_processes.pop(0)
        group.kill(process)
        live_processes.append(group.start(process.role))
    redelivery_count = group.drain_and_verify()
    runs_per_attempt = Counter((key, attempt) for key, attempt, *_ in group.read_events("ran"))
    assert max(runs_per_attempt.values()) == 1, "a redelivery must follow a lease expiry, which increments attempt"
    assert redelivery_count < 3 * 100  # three workers were killed


@all_stores
def test_each_timer_runs_once_or_is_cancelled_when_a_worker_stops_gracefully(group):
    group.lease_seconds = 60
    workers, _ = group.start_load()
    workers[0].terminate()
    group.wait_for_progress(50)
    assert workers[0].wait(20) == 0
    wait_until(lambda: group.read_events("too_late"), timeout_seconds=60)
    assert group.drain_and_verify(had_failures=False) == 0


@all_stores
def test_no_timer_is_lost_when_a_worker_is_killed_during_a_backlog(group, timers):
    group.lease_seconds = 0.5
    timer_count = 5000
    timers.schedule_many("t", [{"key": str(index), "payload": 0.0001, "delay": 0} for index in range(timer_count)])
    first_worker = group.start("worker")
    wait_until(lambda: group.read_events("ran"))
    group.kill(first_worker)
    group.start("worker")
    group.drain_and_verify()
    assert len({key for key, *_ in group.read_events("ran")}) == timer_count


@all_stores
@pytest.mark.usefixtures("no_fallback_poll")
def test_worker_suspended_past_its_lease_cannot_complete_the_next_attempt(group, timers):
    timers.schedule("t", "suspend", key="slow", delay=0)
    suspended_worker = group.start("worker")
    os.waitid(os.P_PID, suspended_worker.pid, os.WSTOPPED)
    # claim() also queries the store when `wait` ends, so check that the lease expiry woke it before then.
    wait_seconds = 20
    wait_deadline_seconds = time.monotonic() + wait_seconds
    (redelivery,) = timers.claim("t", wait=wait_seconds, lease=60)
    assert time.monotonic() < wait_deadline_seconds
    suspended_worker.send_signal(signal.SIGCONT)
    timers.schedule("t", key="next", delay=0)
    wait_until(lambda: timers.get("t", "next") is None)  # the worker survives the loss of its lease
    suspended_worker.terminate()
    assert suspended_worker.wait(20) == 0  # so its stale acknowledgement has reached the store
    assert redelivery.attempt == 2
    assert timers.get("t", "slow").state == "running"
    assert timers.ack(redelivery) == []
    assert group.drain_and_verify() == 0


@all_stores
@pytest.mark.parametrize("max_attempts", [2, 4])
def test_timer_that_crashes_its_worker_is_dead_lettered_and_the_others_complete(group, timers, max_attempts):
    # The first crash costs the other timers an attempt. If they have only one more, no stall may expire its lease.
    group.lease_seconds = 1.5 if max_attempts == 2 else 0.3
    items = [{"key": str(index), "payload": 0.05, "delay": 0, "retry": Retry(max_attempts)} for index in range(8)]
    items[3]["payload"] = "poison"
    timers.schedule_many("t", items)

    def restart_worker_if_dead():
        if not group.processes or group.processes[-1].poll() is not None:
            group.start("worker")
        time.sleep(0.02)

    wait_until(
        lambda: {record.state for record in timers.list("t")} == {"dead"}, restart_worker_if_dead, timeout_seconds=60
    )
    (dead_letter,) = timers.list("t")
    assert dead_letter.key == "3"
    assert dead_letter.attempt == max_attempts


@all_stores
def test_repeat_declared_by_four_processes_runs_each_occurrence_once(group):
    group.lease_seconds = 60
    for _ in range(2):
        group.start("declarer")  # each forks once
    wait_until(lambda: len(group.read_events("ready")) == 4 and len(group.read_events("ran")) > 5)
    # The logs are read one after another, so only a second read is sure to have every run before the latest one.
    latest_id = max(delivery_id for *_, delivery_id in group.read_events("ran"))
    # A repeat's delivery id is its generation_id and its occurrence time, as 16 hexadecimal digits each.
    delivery_ids = sorted(delivery_id for *_, delivery_id in group.read_events("ran"))
    assert len({delivery_id[:16] for delivery_id in delivery_ids}) == 1
    occurrences_us = [int(delivery_id[16:], 16) for delivery_id in delivery_ids if delivery_id <= latest_id]
    assert {later_us - earlier_us for earlier_us, later_us in pairwise(occurrences_us)} == {100_000}


@all_stores
def test_sigterm_lets_the_running_handler_finish(group, timers):
    timers.schedule("t", 0.3, key="k", delay=0)
    worker = group.start("worker")
    wait_until(lambda: group.read_events("ran"))
    worker.terminate()
    assert worker.wait(20) == 0
    assert timers.get("t", "k") is None
