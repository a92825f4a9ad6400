"""How much of the drain rate remains with small claims, with many topics, and at a distance from the store."""

import asyncio
import itertools
import time
from contextlib import nullcontext

from benchmarks.adapters import stores
from benchmarks.fixtures import PAYLOAD, STORE_TYPES, create_temporary_store, generate_keys
from benchmarks.suites.durable import SUBJECTS, measure_schedule_rate
from benchmarks.table import Table, create_size_cases
from tests.support.proxy import start_proxy_process
from tickwheel.durable import Timers, Worker

BACKLOG_SIZE = 100_000
SCHEDULE_BATCH_SIZE = 5000  # small, so that the due order is unrelated to the key order
MAX_DRAIN_SECONDS = 10  # a slower drain is rated by the timers that it has handled by then


def schedule_backlog(location, topics, timers_per_topic):
    keys = generate_keys()
    with Timers(location) as timers:
        for topic, start in itertools.product(topics, range(0, timers_per_topic, SCHEDULE_BATCH_SIZE)):
            batch_keys = itertools.islice(keys, min(timers_per_topic - start, SCHEDULE_BATCH_SIZE))
            timers.schedule_many(topic, [{"key": key, "payload": PAYLOAD, "delay": 0} for key in batch_keys])


async def measure_drain_rate(adapter, topics, timer_count):
    """The time includes starting the worker, and stopping it, which waits for the last acknowledgement."""
    worker = Worker(adapter.timers)
    for topic in topics:
        worker.handler(topic)(adapter.handler)
    start_seconds = time.perf_counter()
    async with worker:
        await asyncio.wait([asyncio.create_task(stores.wait_until_handled(timer_count))], timeout=MAX_DRAIN_SECONDS)
    return len(stores.handled_timers) / (time.perf_counter() - start_seconds)


def measure_claim_size(store_type, scale, limit):
    timer_count = int(BACKLOG_SIZE * scale)
    with create_temporary_store(store_type) as (location, _), Timers(location) as timers:
        schedule_backlog(location, ["t"], timer_count)
        timers.ping()
        acknowledged_count = 0
        start_seconds = time.perf_counter()
        while deliveries := timers.claim("t", limit):
            acknowledged_count += len(deliveries) - len(timers.ack(deliveries))
        elapsed_seconds = time.perf_counter() - start_seconds
    assert acknowledged_count == timer_count
    return {"claim + ack/s": timer_count / elapsed_seconds}


def measure_topic_count(store_type, scale, topic_count):
    topics = [f"t{index}" for index in range(max(int(topic_count * scale), 1))]
    timers_per_topic = int(10_000 * scale) // len(topics)

    async def measure(location):
        async with stores.TickwheelAdapter(location) as adapter:
            await adapter.open()
            adapter.timers.ping()
            return {"drain/s": await measure_drain_rate(adapter, topics, timers_per_topic * len(topics))}

    with create_temporary_store(store_type) as (location, _):
        schedule_backlog(location, topics, timers_per_topic)
        return asyncio.run(measure(location))


def measure_round_trip_time(subject, scale, round_trip_seconds):
    store_type, _, adapter_name = subject.partition(": ")
    timer_count = int(BACKLOG_SIZE * scale)

    async def measure(location):
        keys = generate_keys()
        async with stores.STORE_ADAPTERS[adapter_name](location) as adapter:
            await adapter.open()
            await measure_schedule_rate(adapter, keys, caller_count=1, duration_seconds=0)  # connects
            return {
                "drain/s": await measure_drain_rate(adapter, ["t"], timer_count),
                "single/s": await measure_schedule_rate(adapter, keys, caller_count=1, duration_seconds=scale / 2),
                "64 callers/s": await measure_schedule_rate(adapter, keys, caller_count=64, duration_seconds=scale),
            }

    with create_temporary_store(store_type) as (location, _):
        schedule_backlog(location, ["t"], timer_count)
        with start_proxy_process(location, round_trip_seconds) if round_trip_seconds else nullcontext(location) as url:
            return asyncio.run(measure(url))


TABLES = [
    Table(
        "drain.claims",
        "Timers per claim",
        measure_claim_size,
        metrics=["claim + ack/s"],
        subjects=["SQLite", "Redis"],
        cases=create_size_cases("limit", 5000, 100),
        share_of="5,000",
        share_metrics=("claim + ack/s",),
        rounds=3,
    ),
    Table(
        "drain.topics",
        "10,000 timers",
        measure_topic_count,
        metrics=["drain/s"],
        subjects=STORE_TYPES,
        cases={"one topic": {"topic_count": 1}, "1,000 topics": {"topic_count": 1000}},
        share_of="one topic",
        rounds=3,
    ),
    Table(
        "drain.network",
        "Round-trip time",
        measure_round_trip_time,
        metrics=["single/s", "64 callers/s", "drain/s"],
        subjects=[f"{store_type}: {subject}" for store_type in ("Redis", "HTTP") for subject in SUBJECTS],
        cases={
            "loopback": {"round_trip_seconds": 0},
            "2 ms": {"round_trip_seconds": 0.002},
            "20 ms": {"round_trip_seconds": 0.02},
        },
        share_of="loopback",
        rounds=3,
    ),
]
