"""How a worker divides its slots among topics, and how much it claims."""

import asyncio
import random
import threading
import time
from collections import Counter

import pytest

from tests.durable.worker_helpers import (
    create_worker,
    intercept_backend,
    record_claim_sizes,
    schedule_due_timers,
    sqlite_only,
)
from tests.support.waiting import wait_until
from tickwheel.durable import Worker
from tickwheel.durable._worker.claim_planner import ClaimPlanner
from tickwheel.durable._worker.handler import Handler
from tickwheel.durable._worker.jobs import Job, Topic
from tickwheel.durable._worker.slots import SlotAllocator


def create_topic(name, concurrency=10_000):
    return Topic(name, Handler(print, None, concurrency, None, None))


def create_jobs(topic, count, queued_at_seconds=0):
    return [Job(None, topic, queued_at_seconds, 0) for _ in range(count)]


@pytest.mark.parametrize("seed", range(5))
def test_each_slot_goes_to_an_eligible_topic_with_the_fewest_running_jobs(seed):
    generator = random.Random(seed)
    topics = [create_topic(str(index), generator.choice([1, 2, 100])) for index in range(5)]
    allocator = SlotAllocator(8)
    used_slots = []
    queued_counts = Counter()

    def get_eligible_counts():
        running_counts = Counter(slot.job.topic for slot in used_slots)
        return {
            topic: running_counts[topic]
            for topic in topics
            if queued_counts[topic] and running_counts[topic] < topic.handler.concurrency
        }

    for step in range(3000):
        now_seconds = step / 10_000
        if not used_slots or generator.random() < 0.2:
            topic = generator.choice(topics)
            jobs = create_jobs(topic, generator.randint(1, 6))
            queued_counts[topic] += len(jobs)
            new_slots = allocator.enqueue({topic: jobs}, now_seconds)
        else:
            slot = used_slots.pop(generator.randrange(len(used_slots)))
            new_slots = [slot] if allocator.take_next_job(slot, now_seconds) else allocator.release(slot, now_seconds)
        for slot in new_slots:
            eligible_counts = get_eligible_counts()
            assert eligible_counts[slot.job.topic] == min(eligible_counts.values())
            queued_counts[slot.job.topic] -= 1
            used_slots.append(slot)
        assert len(used_slots) == 8 or (len(used_slots) < 8 and not get_eligible_counts())


def test_topics_with_equally_few_running_jobs_alternate():
    allocator = SlotAllocator(1)
    (slot,) = allocator.enqueue({topic: create_jobs(topic, 5) for topic in map(create_topic, "abc")}, 0)
    topic_names = []
    for now_seconds in range(1, 7):
        topic_names.append(slot.job.topic.name)
        assert not allocator.take_next_job(slot, now_seconds)
        (slot,) = allocator.release(slot, now_seconds)
    assert "".join(topic_names) == "abcabc"


@pytest.fixture
def planner(monkeypatch):
    """A planner for 16 slots, whose clock is stopped at 100 s."""
    monkeypatch.setattr("tickwheel.durable._worker.claim_planner.monotonic", lambda: 100)
    return ClaimPlanner(SlotAllocator(16))


def complete_jobs(planner, topic, count, round_trip_seconds, latency_seconds):
    jobs = create_jobs(topic, count, 100 - latency_seconds)
    planner.record_claim({topic: jobs}, round_trip_seconds)
    planner.record_results(topic, jobs, has_run=True)


def test_prefetch_for_fast_handlers_reaches_its_maximum_in_three_round_trips(planner):
    topic = create_topic("t")
    for _ in range(3):
        _, limit = planner.plan_claim([topic], 0)
        complete_jobs(planner, topic, limit, round_trip_seconds=0.02, latency_seconds=limit / 100_000)
    assert planner.plan_claim([topic], 0)[1] >= 6000  # 100,000 a second, for three round trips


def test_prefetch_follows_each_topics_own_completions(planner):
    fast_topic, slow_topic = create_topic("fast"), create_topic("slow")
    complete_jobs(planner, fast_topic, 100, round_trip_seconds=0.001, latency_seconds=0.001)
    complete_jobs(planner, slow_topic, 16, round_trip_seconds=0.001, latency_seconds=1)
    limits, _ = planner.plan_claim([fast_topic, slow_topic], 0)
    assert limits[fast_topic] > 1000
    assert limits[slow_topic] == 8


def test_idle_topic_among_many_prefetches_unless_its_handler_is_known_to_be_slow(planner):
    topics = [create_topic(str(index)) for index in range(20)]
    complete_jobs(planner, topics[0], 1, round_trip_seconds=0.001, latency_seconds=1)
    limits, _ = planner.plan_claim(topics, 0)
    assert limits[topics[0]] == 1
    assert limits[topics[1]] == 16


def test_prefetch_grows_with_the_round_trip_time(planner):
    topic = create_topic("t")
    complete_jobs(planner, topic, 100, round_trip_seconds=0.1, latency_seconds=0.04)
    assert planner.plan_claim([topic], 0)[1] == pytest.approx(16 + 750, abs=1)


@pytest.mark.parametrize(("mean_count", "expected_topic_count"), [(None, 101), (10, 108), (0.5, 1000)])
def test_claim_has_only_as_many_topics_as_are_expected_to_fill_it(planner, mean_count, expected_topic_count):
    topics = [create_topic(str(index)) for index in range(1000)]
    complete_jobs(planner, create_topic("other"), 100, round_trip_seconds=0.001, latency_seconds=0.001)
    planner.record_topic_size(mean_count)
    limits, _ = planner.plan_claim(topics, 0)
    assert list(limits) == topics[:expected_topic_count]


def test_slots_that_a_capped_topic_cannot_use_are_claimed_for_the_others(planner):
    limits, _ = planner.plan_claim([create_topic("capped", concurrency=2), create_topic("a"), create_topic("b")], 0)
    assert {topic.name: limit for topic, limit in limits.items()} == {"capped": 2, "a": 7, "b": 7}


def test_one_free_slot_drains_a_fast_topic_beside_a_blocked_backlog(timers, monkeypatch, unblock_event):
    monkeypatch.setattr(
        "tickwheel.durable._worker.prefetch.MAX_ROUND_TRIP_SECONDS", 0
    )  # load must not widen the window
    permits = threading.Semaphore(0)
    slow_deliveries = []
    fast_deliveries = []

    def wait_for_permit(delivery):
        slow_deliveries.append(delivery)
        if not unblock_event.is_set():
            permits.acquire(timeout=30)

    worker = create_worker(timers, wait_for_permit, concurrency=4)
    worker.handler("fast")(fast_deliveries.append)
    schedule_due_timers(timers, 100)
    with worker:
        wait_until(lambda: len(slow_deliveries) == 4)
        schedule_due_timers(timers, 2000, "fast")
        wait_until(lambda: worker._runtime._fetcher._topics["fast"] in worker._runtime._fetcher._due_topics.due)
        time.sleep(0.1)  # longer than the prefetch window, so that the blocked topic counts as slow
        permits.release()
        wait_until(lambda: len(fast_deliveries) == 2000)
        unblock_event.set()
        permits.release(10)


@pytest.mark.usefixtures("no_fallback_poll")
def test_topic_at_its_concurrency_limit_delays_no_other_topic(timers, unblock_event):
    capped_deliveries = []
    other_deliveries = []
    worker = create_worker(timers, other_deliveries.append)

    @worker.handler("capped", concurrency=2)
    def block(delivery):
        capped_deliveries.append(delivery)
        unblock_event.wait()

    schedule_due_timers(timers, 20, "capped")
    with worker:
        wait_until(lambda: len(capped_deliveries) == 2)
        for expected_count in range(1, 11):
            timers.schedule("t", delay=0)
            wait_until(lambda: len(other_deliveries) == expected_count)  # noqa: B023
        assert timers.stats()["capped"].running == 2
        unblock_event.set()
        wait_until(lambda: len(capped_deliveries) == 20)


@sqlite_only
def test_topic_concurrency_also_limits_prefetched_deliveries(timers):
    worker = Worker(timers)
    running_ids = set()
    running_counts = []

    @worker.handler("t", concurrency=3)
    async def handle(delivery):
        running_ids.add(delivery.id)
        running_counts.append(len(running_ids))
        await asyncio.sleep(0)
        running_ids.remove(delivery.id)

    schedule_due_timers(timers, 2000)
    with worker:
        wait_until(lambda: len(running_counts) == 2000)
    assert max(running_counts) == 3


@sqlite_only
def test_one_claim_covers_many_topics(timers, monkeypatch):
    deliveries = []
    worker = Worker(timers, concurrency=100)
    for index in range(50):
        worker.handler(f"t{index}")(deliveries.append)
        schedule_due_timers(timers, 1, f"t{index}")
    claim_sizes = record_claim_sizes(monkeypatch)
    with worker:
        wait_until(lambda: len(deliveries) == 50)
    assert claim_sizes == [50]


@sqlite_only
@pytest.mark.usefixtures("no_fallback_poll")
def test_topics_that_become_idle_one_after_another_are_all_watched_again(timers):
    topics = [f"t{index}" for index in range(10)]
    permits = {topic: threading.Semaphore(0) for topic in topics}
    worker = Worker(timers)
    for topic in topics:
        worker.handler(topic, concurrency=1)(lambda delivery: permits[delivery.topic].acquire(timeout=30))
    with worker:
        for _ in range(2):
            for topic in topics:
                timers.schedule(topic, key="k", delay=0)
            wait_until(lambda: all(timers.get(topic, "k").state == "running" for topic in topics))
            for topic in topics:
                permits[topic].release()
                wait_until(lambda: timers.get(topic, "k") is None)  # noqa: B023


@sqlite_only
def test_saturated_worker_neither_claims_nor_waits_in_a_loop(timers, monkeypatch, unblock_event):
    waits = []

    async def record_wait(call, topics, wait):
        waits.append(topics)
        return await call()

    intercept_backend(monkeypatch, "wait", record_wait)
    claim_sizes = record_claim_sizes(monkeypatch)
    worker = Worker(timers)
    worker.handler("t", concurrency=1)(lambda delivery: unblock_event.wait())
    schedule_due_timers(timers, 10)
    with worker:
        wait_until(lambda: claim_sizes)
        time.sleep(0.2)
        assert claim_sizes == [1]
        assert len(waits) == 1
        unblock_event.set()
