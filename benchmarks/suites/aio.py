"""`tickwheel.aio`: timeouts, sleeps and event loops, compared with asyncio's own."""

import asyncio
import contextlib
import math
import random
import statistics
import time

from benchmarks.adapters.loops import PEER_LOOPS, TICKWHEEL_LOOPS, run_on_loop
from benchmarks.batches import BATCH_SIZE
from benchmarks.delays import generate_mixed_delays
from benchmarks.metrics import LATENESS_US_METRICS, measure_rate, summarize_lateness, wait_for_count
from benchmarks.programs import run_in_background
from benchmarks.suites.wheel import measure_schedule_and_cancel
from benchmarks.table import Table, create_size_cases
from tickwheel import aio

CONNECTION_COUNT = 100
FUNCTIONS = {
    "aio.timeout": aio.timeout,
    "asyncio.timeout": asyncio.timeout,
    "aio.sleep": aio.sleep,
    "asyncio.sleep": asyncio.sleep,
}
LOOP_VARIANTS = {
    "tickwheel": {"asyncio": "aio.new_event_loop", "uvloop": "aio.new_uvloop"},
    "unmodified": {"asyncio": "asyncio", "uvloop": "uvloop"},
}


def with_function(measure):
    """Turn `async def measure(function, scale)` into a `Table.measure` whose subjects are FUNCTIONS."""
    return lambda subject, scale, loop_name: run_on_loop(loop_name, measure(FUNCTIONS[subject], scale))


def with_loop_variant(measure):
    """Turn `async def measure(scale)` into a `Table.measure` whose subjects are LOOP_VARIANTS."""
    return lambda subject, scale, loop_name: run_on_loop(LOOP_VARIANTS[subject][loop_name], measure(scale))


@contextlib.asynccontextmanager
async def generate_load(port, request, get_request_count):
    """Send `request` repeatedly from another process. The block starts after a warmup of 1,000 requests."""
    with run_in_background("load_generator", port, CONNECTION_COUNT, request):
        await wait_for_count(get_request_count, 1000, poll_interval_seconds=0.05)
        yield


@with_function
async def measure_timeout(timeout, scale):
    batch_count = max(int(300 * scale), 1)
    start_ns = time.perf_counter_ns()
    for _ in range(batch_count):
        for _ in range(BATCH_SIZE):
            async with timeout(30):
                pass
        await asyncio.sleep(0)
    return {"ns": (time.perf_counter_ns() - start_ns) / batch_count / BATCH_SIZE}


@with_function
async def measure_echo_server(timeout, scale):
    """One server alternates short intervals with and without the timeout, because the machine's speed drifts."""
    use_timeout = False
    request_count = 0

    def get_request_count():
        return request_count

    async def handle_connection(reader, writer):
        nonlocal request_count
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while True:
                if use_timeout:
                    async with timeout(30):
                        data = await reader.read(4096)
                else:
                    data = await reader.read(4096)
                if not data:
                    return
                writer.write(data)
                request_count += 1

    server = await asyncio.start_server(handle_connection, "127.0.0.1", 0)
    rates = []
    relative_rates = []
    async with generate_load(server.sockets[0].getsockname()[1], "x" * 100, get_request_count):
        for _ in range(max(int(40 * scale), 1)):
            use_timeout = False
            baseline_rate = await measure_rate(get_request_count, 0.05)
            use_timeout = True
            rate = await measure_rate(get_request_count, 0.05)
            rates.append(rate)
            relative_rates.append(rate / (baseline_rate or 1))  # 0 if the load generator was descheduled
    await asyncio.sleep(0.1)  # lets the handlers see their connections close
    return {"echoes/s": statistics.median(rates), "% of no timeout": 100 * statistics.median(relative_rates)}


@with_function
async def measure_concurrent_sleeps(sleep, scale):
    task_count = int(100_000 * scale)
    sleep_count = task_count * 5
    delays = [delay * scale for delay in generate_mixed_delays(sleep_count)]
    start_signal = asyncio.get_running_loop().create_future()

    async def sleep_repeatedly():
        await start_signal
        while delays:
            await sleep(delays.pop())

    all_tasks = asyncio.gather(*(sleep_repeatedly() for _ in range(task_count)))
    await asyncio.sleep(0)
    start_cpu_ns = time.process_time_ns()
    start_signal.set_result(None)
    await all_tasks
    return {"CPU ns": (time.process_time_ns() - start_cpu_ns) / sleep_count}


@with_function
async def measure_sleep_lateness(sleep, scale):
    lateness_seconds = []
    for _ in range(int(1000 * scale)):
        delay_seconds = random.uniform(0.001, 0.003)
        deadline_seconds = time.monotonic() + delay_seconds
        await sleep(delay_seconds)
        lateness_seconds.append(time.monotonic() - deadline_seconds)
    return summarize_lateness(lateness_seconds)


@with_loop_variant
async def measure_task_switch(scale):
    task_count = 10
    switches_per_task = max(int(1000 * scale), 1)

    async def yield_repeatedly():
        for _ in range(switches_per_task):
            await asyncio.sleep(0)

    min_duration_ns = math.inf
    for _ in range(20):
        start_ns = time.perf_counter_ns()
        await asyncio.gather(*(yield_repeatedly() for _ in range(task_count)))
        min_duration_ns = min(min_duration_ns, time.perf_counter_ns() - start_ns)
    return {"ns": min_duration_ns / switches_per_task / task_count}


@with_loop_variant
async def measure_web_server(scale):
    from aiohttp import web

    request_count = 0

    def get_request_count():
        return request_count

    async def handle_request(request):
        nonlocal request_count
        request_count += 1
        return web.Response(text="hello")

    app = web.Application()
    app.router.add_get("/", handle_request)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    async with generate_load(runner.addresses[0][1], "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", get_request_count):
        rates = [await measure_rate(get_request_count, 0.1) for _ in range(max(int(15 * scale), 1))]
    await runner.cleanup()
    return {"requests/s": statistics.median(rates)}


LOOP_CASES = {loop_name: {"loop_name": loop_name} for loop_name in ("asyncio", "uvloop")}
TIMEOUT_OPTIONS = {"subjects": ["aio.timeout"], "peers": ["asyncio.timeout"]}
SLEEP_OPTIONS = {"subjects": ["aio.sleep"], "peers": ["asyncio.sleep"], "cases": LOOP_CASES}
LOOP_OPTIONS = {"subjects": ["tickwheel"], "peers": ["unmodified"], "cases": LOOP_CASES}

TABLES = [
    Table("aio.timeout", "Enter and exit", measure_timeout, metrics=["ns"], cases=LOOP_CASES, **TIMEOUT_OPTIONS),
    Table(
        "aio.echo",
        "Echo on uvloop, a timeout on each read",
        measure_echo_server,
        metrics=["echoes/s", "% of no timeout"],
        higher_is_better=["% of no timeout"],
        cases={"": {"loop_name": "uvloop"}},
        rounds=3,
        **TIMEOUT_OPTIONS,
    ),
    Table(
        "aio.cancel",
        "Schedule + cancel",
        measure_schedule_and_cancel,
        metrics=["ns"],
        subjects=["aio on asyncio", "aio on uvloop", *TICKWHEEL_LOOPS],
        peers=PEER_LOOPS,
        cases=create_size_cases("pending_count", 100_000),
    ),
    Table(
        "aio.sleep",
        "100,000 tasks, per sleep",
        measure_concurrent_sleeps,
        metrics=["CPU ns"],
        rounds=3,
        **SLEEP_OPTIONS,
    ),
    Table(
        "aio.lateness",
        "Lateness of a sleep",
        measure_sleep_lateness,
        metrics=LATENESS_US_METRICS,
        rounds=1,
        **SLEEP_OPTIONS,
    ),
    Table("aio.switch", "A task switch, no timers", measure_task_switch, metrics=["ns"], **LOOP_OPTIONS),
    Table("aio.web", "Unchanged aiohttp", measure_web_server, metrics=["requests/s"], **LOOP_OPTIONS),
]
