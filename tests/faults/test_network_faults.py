"""Producers, scans and workers share a store through proxies that delay and cut connections. No guarantee is broken.

The seed fixes each producer's calls and each proxy's sequence of cuts, but not how the threads interleave.
"""

import asyncio
import io
import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

from tests.faults.history import History, PlannedFailure, Timer
from tickwheel import GiveUp
from tickwheel.durable import AsyncTimers, StoreUnavailable, Timers, TopicStats, Worker
from tickwheel.durable._internal import write_backup

pytestmark = pytest.mark.stress

SEED = int(os.environ.get("TEST_FAULT_SEED", "0"))
ROUND_TRIP_SECONDS = 0.002
CUT_PROBABILITY = 0.04
LEASE_SECONDS = 4
SLOW_RUN_SECONDS = [LEASE_SECONDS * 0.4, LEASE_SECONDS * 1.1]  # longer than the renewal interval, and than the lease
TOPICS = ["a", "b", "c", "d"]
PRODUCER_COUNT = 12
KEYS_PER_PRODUCER = 40
SCANNED_TOPIC = "scanned"  # it has no handler
SCANNED_KEYS = {str(index) for index in range(1500)}  # more than one page


class ThreadedClient:
    """Gives `Timers` the interface of `AsyncTimers`, by making each call on a thread."""

    def __init__(self, timers):
        self._timers = timers

    def __getattr__(self, name):
        return partial(asyncio.to_thread, getattr(self._timers, name))


async def wait_until_any_runs(timers):
    async with asyncio.timeout(60):
        while timers and not any(timer.runs for timer in timers):
            await asyncio.sleep(0.01)


class Simulation:
    def __init__(self, location):
        self.location = location
        self.history = History()
        self.unexpected_errors = []
        self.is_producing = True

    async def run(self):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(32))
        with Timers(self.location) as timers:
            async with (
                AsyncTimers(self.location) as async_timers,
                self.create_worker(timers, async_topics=[]),
                self.create_worker(async_timers, async_topics=TOPICS),
                asyncio.TaskGroup() as background_tasks,
            ):
                background_tasks.create_task(asyncio.to_thread(self.start_and_stop_workers))
                background_tasks.create_task(asyncio.to_thread(self.scan_repeatedly, timers))
                background_tasks.create_task(self.fail_and_replay_repeatedly(async_timers))
                try:
                    await self.run_producers([ThreadedClient(timers), async_timers])
                finally:
                    self.is_producing = False
                await self.wait_until_drained(async_timers)

    def create_worker(self, timers, async_topics):
        """It has few slots, so that timers wait in its prefetch queue while producers cancel and replace them."""

        def handle(delivery):
            with self.history.record_run(delivery) as run_seconds:
                time.sleep(run_seconds)

        async def handle_async(delivery):
            with self.history.record_run(delivery) as run_seconds:
                await asyncio.sleep(run_seconds)

        def record_error(delivery, error):
            if not isinstance(error, PlannedFailure):
                self.unexpected_errors.append(error)

        worker = Worker(timers, concurrency=4, lease=LEASE_SECONDS, on_error=record_error)
        for topic in TOPICS:
            worker.handler(topic)(handle_async if topic in async_topics else handle)
        return worker

    def start_and_stop_workers(self):
        while self.is_producing:
            with Timers(self.location) as timers, self.create_worker(timers, async_topics=TOPICS[::2]):
                time.sleep(0.4)

    async def run_producers(self, clients):
        await asyncio.gather(
            *[self.replace_slow_timer(*arguments) for arguments in zip(clients, SLOW_RUN_SECONDS, strict=True)],
            self.cancel_prefetched_timers(clients[1]),
            *[self.produce(clients[index % 2], index) for index in range(PRODUCER_COUNT)],
        )

    async def replace_slow_timer(self, client, run_seconds):
        """The replacement is due while the original runs, so it overlaps unless the lease is renewed."""
        with suppress(StoreUnavailable):
            timer = Timer(TOPICS[0], f"slow-{run_seconds}", run_seconds)
            await self.history.schedule(client, timer, 0)
            await wait_until_any_runs([timer])
            await self.history.schedule(client, Timer(timer.topic, timer.key), 0, replaced_timer=timer)

    async def cancel_prefetched_timers(self, client):
        """Quick runs make workers prefetch. Long ones then fill their slots, so that they release what they hold."""

        async def call_for_each(method, timers, *arguments):
            async def call(timer):
                with suppress(StoreUnavailable):
                    await method(client, timer, *arguments)

            await asyncio.gather(*map(call, timers))

        for topic in TOPICS[1:3]:
            run_durations = [0] * 150 + [0.4] * 12 + [0] * 40
            timers = [Timer(topic, f"burst-{index}", seconds) for index, seconds in enumerate(run_durations)]
            await call_for_each(self.history.schedule, timers, 0)
            accepted_timers = [timer for timer in timers[150:] if timer.must_succeed]
            await wait_until_any_runs(accepted_timers)
            await call_for_each(self.history.cancel, accepted_timers[6:])
            await asyncio.sleep(0.6)

    async def produce(self, client, producer_index):
        for key_index in range(KEYS_PER_PRODUCER):
            key = f"{producer_index}-{key_index}"
            with suppress(StoreUnavailable):  # the key's state is then unknown, so it is not used again
                await self.make_random_calls(client, key, random.Random(f"{SEED}-{key}"))

    async def make_random_calls(self, client, key, rng):
        topic = rng.choice(TOPICS)
        timer = None
        for _ in range(rng.randint(1, 4)):
            action = rng.choice(["schedule", "reset", "cancel"]) if timer else "schedule"
            delay_seconds = rng.choice([0, rng.uniform(0, 0.03), rng.uniform(0, 0.3)])
            if action == "schedule":
                replaced_timer = timer
                timer = Timer(topic, key, rng.choice([0, 0, rng.uniform(0, 0.1)]), rng.choice([0, 0, 0, 1]))
                await self.history.schedule(client, timer, delay_seconds, replaced_timer)
            elif action == "reset":
                await self.history.reset(client, timer, delay_seconds)
            else:
                await self.history.cancel(client, timer)
                timer = None
            await asyncio.sleep(rng.uniform(0, 0.03))

    async def fail_and_replay_repeatedly(self, client):
        """Move the scanned keys between live and dead."""
        while self.is_producing:
            with suppress(StoreUnavailable):
                await client.fail(await client.claim(SCANNED_TOPIC, 300), GiveUp())
                await asyncio.sleep(0.02)
                await client.replay(SCANNED_TOPIC)

    def scan_repeatedly(self, timers):
        def list_keys():
            return [record.key for record in timers.list(SCANNED_TOPIC)]

        def export_keys():
            file = io.BytesIO()
            write_backup(timers, {SCANNED_TOPIC: TopicStats()}, file, lambda timer_count: None)
            return [line["timer"]["key"] for line in map(json.loads, file.getvalue().splitlines()) if "timer" in line]

        while self.is_producing or self.history.scan_count < 2:
            for scan_keys in (list_keys, export_keys):
                with suppress(StoreUnavailable):
                    self.history.record_scan(scan_keys(), SCANNED_KEYS)
                time.sleep(0.03)

    async def wait_until_drained(self, client):
        async with asyncio.timeout(60):
            while True:
                with suppress(StoreUnavailable):
                    stats = await client.stats()
                    if not any(stats[topic].pending or stats[topic].running for topic in TOPICS):
                        return
                await asyncio.sleep(0.05)


def test_no_run_is_lost_early_overlapping_misreported_or_repeated(proxied_store):
    location, proxies = proxied_store
    with Timers(location) as timers:
        timers.schedule_many(SCANNED_TOPIC, [{"key": key, "delay": 0} for key in SCANNED_KEYS])
    for index, proxy in enumerate(proxies):
        proxy.random.seed(f"{SEED}-{index}")
        proxy.round_trip_seconds = ROUND_TRIP_SECONDS
        proxy.cut_probability = CUT_PROBABILITY

    simulation = Simulation(location)
    asyncio.run(simulation.run())

    history = simulation.history
    violations = history.find_violations()
    assert {name: len(evidence) for name, evidence in violations.items()} == {}, violations
    assert simulation.unexpected_errors == []
    # The result means nothing unless the faults occurred, and most calls succeeded nevertheless.
    assert all(proxy.dropped_request_count > 0 for proxy in proxies)
    assert all(proxy.dropped_reply_count > 0 for proxy in proxies)
    assert sum(timer.has_succeeded() for timer in history.timers) > len(history.timers) / 4
    assert {timer.cancel_result for timer in history.timers} == {True, False, None}
