"""Recurring timers, keys, threads and callbacks that do work."""

import asyncio
import random
import sys
import threading
import time
from datetime import UTC, datetime, timedelta

import tickwheel
from benchmarks.adapters.loops import run_on_loop
from benchmarks.adapters.schedulers import PEER_SCHEDULERS, noop
from benchmarks.batches import measure_ns_per_item
from benchmarks.delays import generate_long_delays
from benchmarks.metrics import LATENESS_US_METRICS, create_countdown
from benchmarks.suites.wheel import measure_mixed_delays
from benchmarks.table import Table

TIME_ZONES = ["UTC", "Europe/Paris", "America/New_York", "Asia/Kolkata"]
THREAD_COUNTS = {"one thread": 1, "two threads": 2}


class TickwheelRecurring:
    """Starts paused: a callback blocks the scheduler until `resume`."""

    def __init__(self):
        self.scheduler = tickwheel.Scheduler()
        resumed = threading.Event()
        self.scheduler.call_later(0, resumed.wait)
        self.resume = resumed.set

    def add_interval_timers(self, schedules, callback):
        scheduler = self.scheduler
        return [scheduler.call_every(interval_seconds, callback) for interval_seconds, _, _ in schedules]

    def add_cron_timers(self, schedules, callback):
        scheduler = self.scheduler
        return [scheduler.call_cron(expression, callback, tz=zone) for _, expression, zone in schedules]

    def make_due(self, timer):
        timer.reset(0)


class APSchedulerRecurring:
    """Starts paused, in its fastest configuration: jobs run on the scheduler's own thread."""

    def __init__(self):
        from apscheduler.executors.debug import DebugExecutor
        from apscheduler.schedulers.background import BackgroundScheduler
        from apscheduler.triggers.cron import CronTrigger
        from apscheduler.triggers.interval import IntervalTrigger

        self.create_interval_trigger = IntervalTrigger
        self.create_cron_trigger = CronTrigger.from_crontab
        self.scheduler = BackgroundScheduler(
            executors={"default": DebugExecutor()},
            job_defaults={"misfire_grace_time": None, "coalesce": True},
            timezone=UTC,
        )
        self.scheduler.start(paused=True)
        self.resume = self.scheduler.resume

    def add_interval_timers(self, schedules, callback):
        return [
            self.scheduler.add_job(callback, self.create_interval_trigger(seconds=interval_seconds, timezone=UTC))
            for interval_seconds, _, _ in schedules
        ]

    def add_cron_timers(self, schedules, callback):
        return [
            self.scheduler.add_job(callback, self.create_cron_trigger(expression, zone))
            for _, expression, zone in schedules
        ]

    def make_due(self, job):
        job.modify(next_run_time=datetime.now(UTC) - timedelta(seconds=0.001))


RECURRING_ADAPTERS = {"Scheduler": TickwheelRecurring, "APScheduler": APSchedulerRecurring}


def measure_recurring_timers(subject, scale, timer_count, use_cron):
    """Every timer is made due explicitly, fires once and computes its next occurrence."""
    timer_count = int(timer_count * scale)
    schedules = [
        (random.uniform(60, 600), f"{random.randrange(60)} {random.randrange(24)} * * *", random.choice(TIME_ZONES))
        for _ in range(timer_count)
    ]
    done = threading.Event()
    count_down = create_countdown(timer_count, done)
    adapter = RECURRING_ADAPTERS[subject]()
    add_timers = adapter.add_cron_timers if use_cron else adapter.add_interval_timers

    start_cpu_seconds = time.process_time()
    timers = add_timers(schedules, count_down)
    add_cpu_seconds = time.process_time() - start_cpu_seconds

    for timer in timers:
        adapter.make_due(timer)
    start_cpu_seconds = time.process_time()
    adapter.resume()
    done.wait()
    fire_cpu_seconds = time.process_time() - start_cpu_seconds
    return {"add µs": add_cpu_seconds * 1e6 / timer_count, "fire µs": fire_cpu_seconds * 1e6 / timer_count}


async def measure_keyed_operations(scale, schedule_batch, cancel_batch, run_loop_once):
    """Each batch is a list of `(key, delay_seconds)`."""
    items = [(f"session-{random.getrandbits(64):x}", delay) for delay in generate_long_delays(1_000_000 * scale)]
    operations = {"schedule ns": schedule_batch, "replace ns": schedule_batch, "cancel ns": cancel_batch}
    values = {}
    for metric, process_batch in operations.items():
        random.shuffle(items)
        values[metric] = await measure_ns_per_item(process_batch, items, run_loop_once)
    return values


async def measure_tickwheel_keys(scale):
    call_later = tickwheel.call_later
    cancel = tickwheel.cancel

    def schedule_batch(batch):
        for key, delay_seconds in batch:
            call_later(delay_seconds, noop, key=key)

    def cancel_batch(batch):
        for key, _ in batch:
            cancel(key)

    async def skip_loop_iteration():
        pass

    return await measure_keyed_operations(scale, schedule_batch, cancel_batch, skip_loop_iteration)


async def measure_dict_of_handles(scale):
    call_later = asyncio.get_running_loop().call_later
    handles = {}

    def schedule_batch(batch):
        for key, delay_seconds in batch:
            if (previous_handle := handles.get(key)) is not None:
                previous_handle.cancel()
            handles[key] = call_later(delay_seconds, noop)

    def cancel_batch(batch):
        for key, _ in batch:
            handles.pop(key).cancel()

    return await measure_keyed_operations(scale, schedule_batch, cancel_batch, lambda: asyncio.sleep(0))


KEYED_SUBJECTS = {
    "shared scheduler": ("asyncio", measure_tickwheel_keys),
    "dict of handles on uvloop": ("uvloop", measure_dict_of_handles),
}


def measure_keys(subject, scale):
    loop_name, measure = KEYED_SUBJECTS[subject]
    return run_on_loop(loop_name, measure(scale))


def measure_thread_scaling(subject, scale, share_callback):
    """Needs a free-threaded interpreter. With `share_callback`, threads contend for one object's reference count."""
    if getattr(sys, "_is_gil_enabled", lambda: True)():
        return None
    scheduler = tickwheel.Scheduler()
    thread_count = THREAD_COUNTS[subject]
    operation_count = int(3_000_000 * scale)
    barrier = threading.Barrier(thread_count + 1)

    def schedule_and_cancel():
        call_later = scheduler.call_later
        delays = generate_long_delays(operation_count)
        callback = noop if share_callback else [].clear
        for delay_seconds in generate_long_delays(10_000 * scale):
            call_later(delay_seconds, callback)
        barrier.wait()
        for delay_seconds in delays:
            call_later(delay_seconds, callback).cancel()
        barrier.wait()

    for _ in range(thread_count):
        threading.Thread(target=schedule_and_cancel).start()
    barrier.wait()
    start_seconds = time.perf_counter()
    barrier.wait()
    return {"pairs/s": thread_count * operation_count / (time.perf_counter() - start_seconds)}


TABLES = [
    Table(
        "features.recurring",
        "Recurring timers, CPU per timer",
        measure_recurring_timers,
        metrics=["add µs", "fire µs"],
        subjects=["Scheduler"],
        peers=["APScheduler"],
        cases={
            "100,000 intervals": {"timer_count": 100_000, "use_cron": False},
            "10,000 cron": {"timer_count": 10_000, "use_cron": True},
        },
        rounds=3,
    ),
    Table(
        "features.keys",
        "A million keys",
        measure_keys,
        metrics=["schedule ns", "replace ns", "cancel ns"],
        subjects=["shared scheduler"],
        peers=["dict of handles on uvloop"],
        rounds=3,
    ),
    Table(
        "features.threads",
        "Schedule + cancel on one scheduler",
        measure_thread_scaling,
        metrics=["pairs/s"],
        subjects=["two threads"],
        peers=["one thread"],
        cases={"callback per thread": {"share_callback": False}, "shared callback": {"share_callback": True}},
    ),
    Table(
        "features.callbacks",
        "Mixed delays, 10,000 callbacks of 50 ± 20 µs per second",
        measure_mixed_delays,
        metrics=LATENESS_US_METRICS,
        subjects=["shared scheduler"],
        peers=PEER_SCHEDULERS,
        cases={"": {"timers_per_second": 10_000, "mean_work_seconds": 50e-6}},
        rounds=3,
    ),
]
