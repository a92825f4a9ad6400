"""Runs a steady workload on every component, each in its own process, and fails if its resource usage grows."""

import argparse
import asyncio
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import tickwheel
from benchmarks.adapters.schedulers import noop
from benchmarks.fixtures import create_temporary_store, get_store_bytes
from benchmarks.metrics import get_resident_bytes
from benchmarks.report import format_markdown_table
from tests.support import servers
from tickwheel import aio
from tickwheel.durable import Timers, Worker

WARMUP_FRACTION = 0.2
MAX_GROWTH = {"MB": 8, "descriptors": 8, "threads": 16, "store MB": 8}  # pools may still grow to their limits


def get_resource_usage(pid="self", store_bytes=0):
    return {
        "MB": get_resident_bytes(pid) / 1e6,
        "descriptors": len(list(Path(f"/proc/{pid}/fd").iterdir())),
        "threads": len(list(Path(f"/proc/{pid}/task").iterdir())),
        "store MB": store_bytes / 1e6,
    }


def run_workload(duration_seconds, step, get_usage=get_resource_usage):
    """Call `step` repeatedly. Return the resource usage after the warmup, and at the end."""
    samples = []
    for fraction in (WARMUP_FRACTION, 1 - WARMUP_FRACTION):
        deadline_seconds = time.monotonic() + duration_seconds * fraction
        while time.monotonic() < deadline_seconds:
            step()
            time.sleep(0.02)
        samples.append(get_usage())
    return samples


def exercise_scheduler(scheduler):
    for _ in range(500):
        timer = scheduler.call_later(random.uniform(0, 2), noop, key=random.randrange(20_000))
        random.choice([timer.cancel, partial(timer.reset, random.random()), noop])()
    scheduler.call_every(0.01, noop, key=-random.randrange(1, 100))


async def exercise_aio():
    exercise_scheduler(aio)
    async with aio.timeout(60):
        await asyncio.gather(*[aio.wait_for(aio.sleep(random.random() / 100), 60) for _ in range(50)])


def exercise_store(timers):
    keys = [f"{random.getrandbits(64):x}" for _ in range(50)]
    timers.schedule_many("t", [{"key": key, "payload": key, "delay": random.random()} for key in keys])
    timers.cancel_many("t", keys[:20])
    timers.reset("t", keys[20], delay=0.1)
    timers.schedule("t", key=f"repeat-{random.randrange(20)}", every=random.choice([0.1, 0.2]))


def retry_occasionally(delivery):
    if random.random() < 0.02:
        raise tickwheel.RetryAfter(0.01)


def get_durable_usage(pid, location, redis_nodes):
    wal_bytes = 0 if redis_nodes else os.path.getsize(f"{location}-wal")
    return get_resource_usage(pid, get_store_bytes(location, redis_nodes) + wal_bytes)


def run_durable_workload(duration_seconds, location, get_usage):
    with Timers(location, token=servers.TOKEN) as timers:
        worker = Worker(timers, on_error=lambda delivery, error: None)
        worker.handler("t")(retry_occasionally)
        with worker:
            return run_workload(duration_seconds, partial(exercise_store, timers), get_usage)


def soak_scheduler(duration_seconds):
    return run_workload(duration_seconds, partial(exercise_scheduler, tickwheel))


def soak_aio(duration_seconds):
    with asyncio.Runner(loop_factory=aio.new_uvloop) as runner:
        return run_workload(duration_seconds, lambda: runner.run(exercise_aio()))


def soak_store(store_type, duration_seconds):
    with create_temporary_store(store_type) as (location, redis_nodes):
        get_usage = partial(get_durable_usage, "self", location, redis_nodes)
        return run_durable_workload(duration_seconds, location, get_usage)


def soak_service(duration_seconds):
    with (
        create_temporary_store("SQLite") as (location, redis_nodes),
        tempfile.TemporaryDirectory() as directory,
        servers.ServiceProcess(directory, location) as service,
    ):
        get_usage = partial(get_durable_usage, service.process.pid, location, redis_nodes)
        return run_durable_workload(duration_seconds, service.url, get_usage)


COMPONENTS = {
    "Scheduler": soak_scheduler,
    "aio": soak_aio,
    "SQLite": partial(soak_store, "SQLite"),
    "Redis": partial(soak_store, "Redis"),
    "service": soak_service,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak")
    parser.add_argument("--seconds", type=float, default=600, help="duration of the run (default: %(default)s)")
    duration_seconds = parser.parse_args().seconds
    with ProcessPoolExecutor(len(COMPONENTS)) as pool:
        futures = {component: pool.submit(soak, duration_seconds) for component, soak in COMPONENTS.items()}
    rows = []
    failures = []
    for component, future in futures.items():
        initial, final = future.result()
        rows.append([component, *(f"{initial[resource]:.3g} → {final[resource]:.3g}" for resource in MAX_GROWTH)])
        for resource, max_growth in MAX_GROWTH.items():
            growth = final[resource] - initial[resource]
            if growth > max_growth:
                failures.append(f"{component}: {resource} grew by {growth:.3g}, expected at most {max_growth}")
    title = f"After {duration_seconds * WARMUP_FRACTION:g} s → {duration_seconds:g} s"
    print(format_markdown_table([title], list(MAX_GROWTH), rows))
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
