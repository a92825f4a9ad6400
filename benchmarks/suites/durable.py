"""Durable timers on SQLite and Redis, compared with their peers and baselines."""

import asyncio
import itertools
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.adapters import stores
from benchmarks.fixtures import (
    PAYLOAD,
    STORE_TYPES,
    create_temporary_store,
    generate_keys,
    get_store_bytes,
    start_producer,
)
from benchmarks.metrics import LATENESS_MS_METRICS, get_percentile, summarize_lateness
from benchmarks.programs import start_program
from benchmarks.table import Table, create_size_cases
from tickwheel.durable import Timers, Worker

DAY_SECONDS = 86_400
PEER_PENDING_COUNT = 10_000  # storing a million timers in a peer takes too long, so peers run only this easier case

SUBJECTS = ["Timers, def", "AsyncTimers, async def"]
SQLITE_PEERS = ["huey", "APScheduler"]
UNSYNCED_SQLITE_PEERS = ["huey, unsynced", "APScheduler, unsynced"]  # shown, but they give a weaker guarantee
REDIS_PEERS = ["huey", "pydocket", "arq", "Celery", "BullMQ, Python", "BullMQ, Node"]
ALL_PEERS = {*SQLITE_PEERS, *UNSYNCED_SQLITE_PEERS, *REDIS_PEERS}


async def measure_schedule_rate(adapter, keys, caller_count, duration_seconds):
    """Return the total rate of `caller_count` threads or tasks that each schedule one timer at a time."""
    # Generating keys is not timed, unless the callers use up these.
    keys = itertools.chain(list(itertools.islice(keys, int(300_000 * duration_seconds))), keys)

    def schedule_from_thread(_):
        scheduled_count = 0
        for key in keys:
            if time.perf_counter() >= deadline_seconds:
                break
            adapter.schedule(key, DAY_SECONDS)
            scheduled_count += 1
        return scheduled_count

    async def schedule_from_task():
        scheduled_count = 0
        for key in keys:
            if time.perf_counter() >= deadline_seconds:
                break
            await adapter.schedule(key, DAY_SECONDS)
            scheduled_count += 1
        return scheduled_count

    start_seconds = time.perf_counter()
    deadline_seconds = start_seconds + max(duration_seconds, 0.05)
    if adapter.is_blocking:
        with ThreadPoolExecutor(caller_count) as pool:
            total_count = sum(pool.map(schedule_from_thread, range(caller_count)))
    else:
        total_count = sum(await asyncio.gather(*[schedule_from_task() for _ in range(caller_count)]))
    return total_count / (time.perf_counter() - start_seconds)


async def measure_operation_rate(timer_count, coroutine):
    start_seconds = time.perf_counter()
    await coroutine
    return timer_count / (time.perf_counter() - start_seconds)


async def schedule_in_batches(adapter, keys, timer_count, delay_seconds):
    """Timers that will be drained use small batches, so that their due order is unrelated to their key order."""
    batch_size = 100_000 if delay_seconds else 5000
    for start in range(0, timer_count, batch_size):
        await adapter.schedule_many(list(itertools.islice(keys, min(timer_count - start, batch_size))), delay_seconds)


async def measure_adapter_throughput(subject, scale, location, redis_nodes, pending_count, key_order):
    adapter = stores.STORE_ADAPTERS[subject](location)
    keys = generate_keys(key_order)
    is_peer = subject in ALL_PEERS
    pending_count = int(pending_count * scale)
    timer_count = int((5000 if is_peer else 200_000) * scale)
    values = {}
    async with adapter:
        await adapter.open()
        if adapter.is_fifo:  # the timers to drain must be at the head of the queue
            await schedule_in_batches(adapter, keys, timer_count, delay_seconds=0)
        initial_bytes = get_store_bytes(location, redis_nodes) if redis_nodes or is_peer else 0
        await schedule_in_batches(adapter, keys, pending_count, DAY_SECONDS)
        values["bytes"] = (get_store_bytes(location, redis_nodes) - initial_bytes) / pending_count
        values["single/s"] = await measure_schedule_rate(adapter, keys, caller_count=1, duration_seconds=scale)
        values["64 callers/s"] = await measure_schedule_rate(adapter, keys, caller_count=64, duration_seconds=scale)
        values["bulk/s"] = await measure_operation_rate(
            timer_count,
            schedule_in_batches(adapter, iter(list(itertools.islice(keys, timer_count))), timer_count, DAY_SECONDS),
        )
        if not adapter.is_fifo:
            await schedule_in_batches(adapter, keys, timer_count, delay_seconds=0)
        values["drain/s"] = await measure_operation_rate(timer_count, adapter.drain(timer_count))
        assert len(stores.handled_timers) >= timer_count
    return values


def measure_node_throughput(redis_port, scale):
    script_path = Path(stores.__file__).with_name("bullmq.cjs")
    return json.loads(subprocess.check_output(["node", script_path, str(redis_port), str(scale)]))


def measure_throughput(subject, scale, store_type, pending_count, key_order):
    if subject in ALL_PEERS and (pending_count != PEER_PENDING_COUNT or key_order != "random"):
        return None
    with create_temporary_store(store_type) as (location, redis_nodes):
        if subject == "BullMQ, Node":
            return measure_node_throughput(redis_nodes[0].port, scale)
        # Not asyncio.run(), which would wait for the tasks that some peers leave running.
        return asyncio.new_event_loop().run_until_complete(
            measure_adapter_throughput(subject, scale, location, redis_nodes, pending_count, key_order)
        )


def measure_cluster(subject, scale):
    with create_temporary_store("Redis Cluster") as (location, nodes):
        for node in nodes:
            node.client.config_set("slowlog-log-slower-than", 100, "slowlog-max-len", 1_000_000)
        values = asyncio.run(measure_adapter_throughput(subject, scale, location, nodes, 1_000_000, "random"))
        row_counts = [sum(map(node.client.hlen, node.client.keys("*:rows"))) for node in nodes]
        durations_ms = [entry[2] / 1000 for node in nodes for entry in node.execute("SLOWLOG", "GET", -1)] or [0.1]
    return values | {
        "% on the fullest node": 100 * max(row_counts) / sum(row_counts),
        "script p99 ms": get_percentile(durations_ms, 0.99),
        "script max ms": max(durations_ms),
    }


def measure_worker_lateness(store_type, scale):
    timer_count = max(int(2000 * scale), 5)
    lateness_seconds = []
    with create_temporary_store(store_type) as (location, _), Timers(location) as timers:
        worker = Worker(timers)
        worker.handler("t")(lambda delivery: lateness_seconds.append(time.time() - delivery.due.timestamp()))
        with worker, start_producer(location, timer_count):
            while len(lateness_seconds) < timer_count:
                time.sleep(0.05)
    return summarize_lateness(lateness_seconds, "ms")


def measure_median_latency_us(call, keys):
    durations_seconds = []
    for key in keys:
        start_seconds = time.perf_counter()
        assert call(key)
        durations_seconds.append(time.perf_counter() - start_seconds)
    return get_percentile(durations_seconds, 0.5) * 1e6


def measure_methods(store_type, scale, pending_count):
    """All pending timers have the same due time."""
    if pending_count > 1_000_000 and store_type not in ("SQLite", "Redis"):
        return None
    timer_count = max(int(pending_count * scale), 300)
    with create_temporary_store(store_type) as (location, _), Timers(location) as timers:
        for _ in range(0, timer_count, 1_000_000):
            keys = list(itertools.islice(generate_keys(), min(timer_count, 1_000_000)))
            timers.schedule_many("t", ({"key": key, "payload": PAYLOAD, "at": "2100-01-01T00:00Z"} for key in keys))
        calls = {
            "get µs": lambda key: timers.get("t", key),
            "reset µs": lambda key: timers.reset("t", key, delay=DAY_SECONDS),
            "cancel µs": lambda key: timers.cancel("t", key),
            "stats µs": lambda key: timers.stats(),
            "page of 100 µs": lambda key: timers.page("t").timers,
        }
        values = {metric: measure_median_latency_us(call, keys[:200]) for metric, call in calls.items()}
        with start_program("idle_worker", location, stdout=subprocess.PIPE) as idle_worker:
            values["worker MB"] = float(idle_worker.stdout.read())
    return values


def create_throughput_cases(store_type, key_orders):
    return {
        f"{pending_count:,} {key_order}": {
            "store_type": store_type,
            "pending_count": pending_count,
            "key_order": key_order,
        }
        for key_order in key_orders
        for pending_count in (PEER_PENDING_COUNT, 1_000_000)
    }


RATE_METRICS = ["single/s", "64 callers/s", "bulk/s", "drain/s"]

TABLES = [
    Table(
        "durable.sqlite",
        "SQLite",
        measure_throughput,
        metrics=[*RATE_METRICS, "bytes"],
        subjects=SUBJECTS,
        peers=SQLITE_PEERS,
        baselines=[*UNSYNCED_SQLITE_PEERS, "SQLite baseline"],
        share_of="SQLite baseline",
        share_metrics=("bulk/s", "drain/s"),
        cases=create_throughput_cases("SQLite", ["random", "ascending"]),
        rounds=3,
    ),
    Table(
        "durable.redis",
        "Redis",
        measure_throughput,
        metrics=[*RATE_METRICS, "bytes"],
        subjects=SUBJECTS,
        peers=REDIS_PEERS,
        baselines=["Redis baseline"],
        share_of="Redis baseline",
        share_metrics=("bulk/s", "drain/s"),
        cases=create_throughput_cases("Redis", ["random"]),
        rounds=3,
    ),
    Table(
        "durable.cluster",
        "Three nodes, a million timers",
        measure_cluster,
        metrics=[*RATE_METRICS, "% on the fullest node", "script p99 ms", "script max ms"],
        subjects=["AsyncTimers, async def"],
        rounds=1,
    ),
    Table(
        "durable.lateness",
        "Lateness in a worker",
        measure_worker_lateness,
        metrics=LATENESS_MS_METRICS,
        subjects=STORE_TYPES,
        rounds=1,
    ),
    Table(
        "durable.methods",
        "Other methods",
        measure_methods,
        metrics=["get µs", "reset µs", "cancel µs", "stats µs", "page of 100 µs", "worker MB"],
        subjects=STORE_TYPES,
        cases=create_size_cases("pending_count", 10_000, 1_000_000, 10_000_000),
        rounds=1,
    ),
]
