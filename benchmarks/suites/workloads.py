"""Workloads that tickwheel was not tuned for, each at two sizes. The cost per timer should be about the same."""

import asyncio
import random
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

from benchmarks.adapters.loops import run_on_loop
from benchmarks.fixtures import PAYLOAD, STORE_TYPES, create_temporary_store
from benchmarks.metrics import create_countdown
from benchmarks.table import Table, create_size_cases
from tickwheel import Retry, aio
from tickwheel.durable import Timers, Worker

# Each function returns a deadline's offset from a common start, in seconds.
DEADLINE_DISTRIBUTIONS = {
    "identical": lambda: 0,
    "clustered": lambda: random.randrange(5) / 50 + random.random() / 10_000,
    "uniform": lambda: random.random() / 10,
}


async def measure_cpu_ns_per_timer(call_at, timer_count, generate_offset):
    offsets_seconds = [generate_offset() for _ in range(timer_count)]
    done = asyncio.Event()
    count_down = create_countdown(timer_count, done)
    base_deadline_seconds = asyncio.get_running_loop().time() + 0.05
    start_cpu_ns = time.process_time_ns()
    for offset_seconds in offsets_seconds:
        call_at(base_deadline_seconds + offset_seconds, count_down)
    await done.wait()
    return (time.process_time_ns() - start_cpu_ns) / timer_count


def measure_deadline_distributions(subject, scale, timer_count):
    """The subject is `tickwheel.aio` on an asyncio loop, or the name of a peer's loop."""
    is_tickwheel = subject == "aio"
    if not is_tickwheel and not find_spec(subject):
        return None

    async def measure_on_loop():
        call_at = aio.call_at if is_tickwheel else asyncio.get_running_loop().call_at
        return {
            f"{name} ns": await measure_cpu_ns_per_timer(call_at, int(timer_count * scale), generate_offset)
            for name, generate_offset in DEADLINE_DISTRIBUTIONS.items()
        }

    return run_on_loop("asyncio" if is_tickwheel else subject, measure_on_loop())


def generate_key():
    return f"{random.getrandbits(64):x}"


class DurableWorkload(NamedTuple):
    name: str
    timer_count: int
    build_options: Callable  # returns the arguments of one timer
    topic_count: int = 1


DURABLE_WORKLOADS = [
    DurableWorkload("one due time", 10_000, lambda: {"key": generate_key(), "at": "2020-01-01T00:00Z"}),
    DurableWorkload("500-byte keys", 10_000, lambda: {"key": generate_key().ljust(500, "k"), "delay": 0}),
    DurableWorkload("64 KiB payloads", 200, lambda: {"payload": "x" * 65_536, "delay": 0}),
    DurableWorkload("1,000 topics", 10_000, lambda: {"delay": 0}, topic_count=1000),
    DurableWorkload("recurring", 10_000, lambda: {"key": generate_key(), "every": "1h", "first": 0}),
    DurableWorkload("failing", 5000, lambda: {"payload": "fail", "delay": 0, "retry": Retry(delay="1h")}),
]
SIZE_FACTORS = [1, 10]


def measure_schedule_and_drain(store_type, topic_count, timer_count, build_options):
    """Return the rates of scheduling and of draining. The latter includes starting and stopping the worker."""
    handled_timers = []

    def handle(delivery):
        handled_timers.append(None)
        if delivery.payload == "fail":
            raise RuntimeError("simulated handler failure")

    with create_temporary_store(store_type) as (location, _), Timers(location) as timers:
        topics = [f"t{index}" for index in range(topic_count)]
        timers_per_topic = max(timer_count // topic_count, 1)
        batches = [[{"payload": PAYLOAD, **build_options()} for _ in range(timers_per_topic)] for _ in topics]
        worker = Worker(timers, on_error=lambda delivery, error: None)
        for topic in topics:
            worker.handler(topic)(handle)
        timers.ping()
        schedule_start_seconds = time.perf_counter()
        scheduled_count = sum(map(timers.schedule_many, topics, batches))
        drain_start_seconds = time.perf_counter()
        with worker:
            while len(handled_timers) < scheduled_count:
                time.sleep(0.002)
        drain_seconds = time.perf_counter() - drain_start_seconds
    return scheduled_count / (drain_start_seconds - schedule_start_seconds), scheduled_count / drain_seconds


def measure_durable_workload(store_type, scale, workload):
    topic_count = max(int(workload.topic_count * scale), 1)
    values = {}
    for factor in SIZE_FACTORS:
        timer_count = int(workload.timer_count * factor * scale)
        schedule_rate, drain_rate = measure_schedule_and_drain(
            store_type, topic_count, timer_count, workload.build_options
        )
        values[f"schedule/s, ×{factor}"] = schedule_rate
        values[f"drain/s, ×{factor}"] = drain_rate
    return values


TABLES = [
    Table(
        "workloads.deadlines",
        "call_at + fire, CPU per timer",
        measure_deadline_distributions,
        metrics=[f"{name} ns" for name in DEADLINE_DISTRIBUTIONS],
        subjects=["aio"],
        peers=["asyncio", "uvloop", "rloop"],
        cases=create_size_cases("timer_count", 100_000, 1_000_000),
        rounds=1,
    ),
    Table(
        "workloads.durable",
        "Durable workloads",
        measure_durable_workload,
        metrics=[f"{operation}/s, ×{factor}" for operation in ("schedule", "drain") for factor in SIZE_FACTORS],
        subjects=STORE_TYPES,
        cases={f"{workload.timer_count:,}: {workload.name}": {"workload": workload} for workload in DURABLE_WORKLOADS},
        rounds=1,
    ),
]
