"""What compiling each module saves, in instructions counted by valgrind, which other processes do not disturb.

Each row loads one module from its source and the rest from their extensions. A module that another one cimports
cannot be loaded that way, so it has no row. Only this process's user-space instructions are counted.
"""

import argparse
import asyncio
import gc
import logging
import os
import random
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from importlib.util import find_spec, spec_from_file_location
from pathlib import Path
from unittest import mock

PAYLOAD = {"order": 42, "user": "someone@example.com"}


class SourceFinder:
    """Imports `module_name` from its `.py` file, although an extension exists."""

    def __init__(self, module_name):
        self.module_name = module_name

    def find_spec(self, name, path, target=None):
        if name != self.module_name:
            return None
        origin = Path(PathFinder.find_spec(name, path).origin)
        return spec_from_file_location(name, origin.with_name(origin.name.partition(".")[0] + ".py"))


def count_instructions(name, workload):
    """valgrind writes its counters, and resets them, at each call of getppid."""
    gc.collect()  # or a full collection would fall in different workloads in different runs
    os.getppid()
    workload()
    os.getppid()
    print(name, flush=True)


def run_in_process_workloads():
    import tickwheel

    logging.disable(logging.WARNING)  # `stall` makes every timer late
    clock = tickwheel.testing.ManualClock("2030-01-01T00:00Z")
    wheel = tickwheel.Wheel(clock=clock)

    def add_and_fire(schedule, arguments):
        timers = [schedule(argument, int) for argument in arguments]
        clock.stall("1h")
        for timer in timers:
            timer.cancel()

    expressions = [f"{number % 60} * * * *" for number in range(2000)]
    add_and_fire(wheel.call_cron, expressions[:60])
    count_instructions("text delay", lambda: add_and_fire(wheel.call_later, ["30s"] * 2000))
    count_instructions("interval", lambda: add_and_fire(wheel.call_every, range(1, 2001)))
    count_instructions("cron", lambda: add_and_fire(wheel.call_cron, expressions))


def run_store_workloads(store_name, location):
    from tickwheel.durable import AsyncTimers, Timers

    rng = random.Random(1)
    items = [{"key": f"order-{rng.getrandbits(48):012x}", "payload": PAYLOAD, "delay": 0} for _ in range(5000)]

    async def schedule_from_one_task():
        for item in items[:300]:
            await async_timers.schedule("one-task", **item)

    async def schedule_from_tasks():
        for start in range(0, 1280, 64):
            await asyncio.gather(*[async_timers.schedule("tasks", **item) for item in items[start : start + 64]])

    def drain():
        while deliveries := timers.claim("bulk", 500):
            timers.ack(deliveries)

    async_timers = AsyncTimers(location)
    with Timers(location) as timers, asyncio.Runner() as runner:
        timers.schedule("warm-up", **items[0])  # opens the store, and loads the Redis scripts
        timers.ack(timers.claim("warm-up"))
        runner.run(async_timers.schedule("warm-up", **items[0]))
        count_instructions(f"{store_name} single", lambda: [timers.schedule("single", **item) for item in items[:300]])
        count_instructions(f"{store_name} one task", lambda: runner.run(schedule_from_one_task()))
        count_instructions(f"{store_name} 64 tasks", lambda: runner.run(schedule_from_tasks()))
        count_instructions(f"{store_name} bulk", lambda: timers.schedule_many("bulk", items))
        count_instructions(f"{store_name} drain", drain)
        runner.run(async_timers.close())


def measure_module(module_name, redis_url):
    """Instructions for each workload, with `module_name` uncompiled."""
    with tempfile.TemporaryDirectory() as directory:
        valgrind = ["valgrind", "--quiet", "--tool=callgrind", "--dump-before=getppid"]
        child = [sys.executable, __file__, "--child", module_name, f"{directory}/timers.db"]
        output = subprocess.check_output(
            [*valgrind, f"--callgrind-out-file={directory}/counts", *child, f"{redis_url}?prefix={module_name}"],
            env=os.environ | {"PYTHONHASHSEED": "0"},
            text=True,
        )
        return {
            name: int(re.search(r"^summary: (\d+)", Path(directory, f"counts.{2 * index}").read_text(), re.M)[1])
            for index, name in enumerate(output.splitlines(), 1)
        }


def find_independent_modules():
    """The compiled modules, except those that another one cimports, and the asyncio ones, which need C types."""
    source_root = Path(find_spec("tickwheel").origin).parents[1]
    suffix = EXTENSION_SUFFIXES[0]
    module_names = []
    for extension in sorted(source_root.glob(f"tickwheel/**/*{suffix}")):
        module_names.append(".".join(extension.relative_to(source_root).parts).removesuffix(suffix))
    declarations = "".join(path.read_text() for path in source_root.glob("tickwheel/**/*.pxd"))
    return [name for name in module_names if f"from {name} cimport" not in declarations and ".aio." not in name]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compilation", description=__doc__)
    parser.add_argument("modules", nargs="*", help="by default, each compiled module that can be loaded from source")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        module_name, sqlite_path, redis_url = options.child
        sys.meta_path.insert(0, SourceFinder(module_name))
        run_in_process_workloads()
        run_store_workloads("SQLite", sqlite_path)
        # This check runs on a timer, so its share of the count would depend on the machine's load.
        with mock.patch("tickwheel.durable._stores.redis.primary.RECHECK_INTERVAL_SECONDS", 3600):
            run_store_workloads("Redis", redis_url)
        return

    from tests.support.servers import RedisServer

    module_names = options.modules or find_independent_modules()
    with tempfile.TemporaryDirectory() as directory, RedisServer(directory) as server, ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda name: measure_module(name, server.url), ["none", *module_names])
        baseline = next(results)
        print("| Uncompiled module |", " | ".join(baseline), "|")
        print("|---|" + "--:|" * len(baseline))
        print(
            "| none: millions of instructions |", " | ".join(f"{count / 1e6:.1f}" for count in baseline.values()), "|"
        )
        for module_name, counts in zip(module_names, results, strict=True):
            changes = [f"{count / baseline[name] - 1:+.1%}" for name, count in counts.items()]
            print(f"| `{module_name.removeprefix('tickwheel.')}` |", " | ".join(changes), "|", flush=True)


if __name__ == "__main__":
    main()
