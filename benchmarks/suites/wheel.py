"""`Wheel` and the shared scheduler, compared with the fastest event loops."""

import itertools
import random
import resource
import threading
import time

import tickwheel
from benchmarks.adapters.schedulers import PEER_SCHEDULERS, noop, with_scheduler
from benchmarks.batches import measure_ns_per_item, split_into_batches
from benchmarks.delays import MIXED_DELAY_MEAN_SECONDS, generate_long_delays, generate_mixed_delays
from benchmarks.metrics import LATENESS_US_METRICS, create_countdown, get_resident_bytes, summarize_lateness
from benchmarks.table import Table, create_size_cases
from tickwheel.testing import ManualClock

# The top level never cascades early, and with these three levels it is the one that holds the measured timers.
CASCADE_GEOMETRIES = {"default": {}, "no early cascade": {"slots": (256, 64, 64)}}


@with_scheduler
async def measure_schedule_and_cancel(adapter, scale, pending_count):
    if pending_count > adapter.max_pending_count:
        return None
    adapter.schedule(generate_long_delays(pending_count * scale), noop)
    delays = generate_long_delays(adapter.operation_count * scale)
    return {"ns": await measure_ns_per_item(adapter.schedule_and_cancel, delays, adapter.run_loop_once)}


@with_scheduler
async def measure_reset(adapter, scale, pending_count):
    timers = [adapter.call_later(delay, noop) for delay in generate_long_delays(pending_count * scale)]
    updates = [
        (random.randrange(len(timers)), delay) for delay in generate_long_delays(adapter.operation_count * scale)
    ]
    return {"ns": await measure_ns_per_item(lambda batch: adapter.reset(timers, batch), updates, adapter.run_loop_once)}


@with_scheduler
async def measure_schedule_and_fire(adapter, scale, pending_count):
    adapter.schedule(generate_long_delays(pending_count * scale), noop)
    delays = [random.uniform(0.001, 0.02) for _ in range(int(adapter.operation_count * scale))]
    batches = split_into_batches(delays)
    done = threading.Event()
    count_down = create_countdown(len(delays), done)
    await adapter.run_loop_once()
    start_cpu_ns = time.process_time_ns()
    for batch in batches:
        adapter.schedule(batch, count_down)
        await adapter.run_loop_once()
    await adapter.run_until(done)
    return {"CPU ns": (time.process_time_ns() - start_cpu_ns) / len(delays)}


@with_scheduler
async def measure_memory(adapter, scale):
    timers = [None] * int(1_000_000 * scale)
    adapter.call_later(600, noop)  # triggers any lazy initialization
    await adapter.run_loop_once()
    initial_bytes = get_resident_bytes()
    for index in range(len(timers)):
        timers[index] = adapter.call_later(random.uniform(60, 600), noop)
    await adapter.run_loop_once()
    return {"bytes": (get_resident_bytes() - initial_bytes) / len(timers)}


@with_scheduler
async def measure_single_timer_lateness(adapter, scale):
    lateness_seconds = []
    done = threading.Event()

    def on_timer(deadline_seconds):
        lateness_seconds.append(time.monotonic() - deadline_seconds)
        if len(lateness_seconds) > 1000 * scale:
            done.set()
        else:
            schedule_next()

    def schedule_next():
        delay_seconds = random.uniform(0.001, 0.003)
        adapter.call_later(delay_seconds, on_timer, time.monotonic() + delay_seconds)

    schedule_next()
    await adapter.run_until(done)
    return summarize_lateness(lateness_seconds)


@with_scheduler
async def measure_mixed_delays(adapter, scale, timers_per_second, mean_work_seconds=0):
    """Each callback spins for about `mean_work_seconds` and schedules the next timer, which keeps the rate steady."""
    delays = itertools.cycle(generate_mixed_delays(200_000 * scale))
    work_durations = itertools.cycle(
        [max(random.gauss(mean_work_seconds, 0.4 * mean_work_seconds), 0) for _ in range(1000)]
    )
    call_later = adapter.call_later
    monotonic = time.monotonic
    lateness_seconds = []
    checkpoints = []  # (timers fired, CPU seconds), at the start and the end of the measured interval
    done = threading.Event()

    def on_timer(deadline_seconds):
        start_seconds = monotonic()
        lateness_seconds.append(start_seconds - deadline_seconds)
        if mean_work_seconds:
            end_seconds = start_seconds + next(work_durations)
            while monotonic() < end_seconds:
                pass
        delay_seconds = next(delays)
        call_later(delay_seconds, on_timer, monotonic() + delay_seconds)

    def record_checkpoint():
        checkpoints.append((len(lateness_seconds), time.process_time()))
        if len(checkpoints) == 2:
            done.set()

    # Start in the steady state. There, the probability that a timer is pending is proportional to its delay, and a
    # uniformly distributed fraction of that delay remains.
    population = generate_mixed_delays(100_000 * scale)
    pending_count = max(int(timers_per_second * MIXED_DELAY_MEAN_SECONDS * scale), 1)
    for delay_seconds in random.choices(population, weights=population, k=pending_count):
        remaining_seconds = delay_seconds * random.random()
        call_later(remaining_seconds, on_timer, monotonic() + remaining_seconds)
    warmup_seconds = 0.5 * scale
    call_later(warmup_seconds, record_checkpoint)
    call_later(warmup_seconds + max(2.5 * scale, 0.3), record_checkpoint)
    await adapter.run_until(done)
    (start_index, start_cpu_seconds), (end_index, end_cpu_seconds) = checkpoints
    cpu_ns_per_timer = (end_cpu_seconds - start_cpu_seconds) * 1e9 / max(end_index - start_index, 1)
    return summarize_lateness(lateness_seconds[start_index:end_index] or [0]) | {"CPU ns": cpu_ns_per_timer}


def measure_longest_wakeup(subject, scale):
    """All timers share one coarse slot. The clock is manual, so that only the wheel's own work is timed."""
    timer_count = int(1_000_000 * scale)
    clock = ManualClock()
    wheel = tickwheel.Wheel(clock=clock, **CASCADE_GEOMETRIES[subject])
    for _ in range(timer_count):
        wheel.call_later(random.uniform(52, 68), noop)
    longest_cpu_seconds = 0
    while (timeout_seconds := wheel.timeout()) is not None:
        start_cpu_seconds = time.thread_time()
        clock.stall(max(timeout_seconds, 0.0005))
        longest_cpu_seconds = max(longest_cpu_seconds, time.thread_time() - start_cpu_seconds)
    assert wheel.stats().fired == timer_count
    return {"CPU ms": longest_cpu_seconds * 1000}


def count_voluntary_context_switches():
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def measure_idle_wakeups(subject, scale):
    for delay_seconds in generate_long_delays(1_000_000 * scale):
        tickwheel.call_later(3600 + delay_seconds, noop)
    time.sleep(0.2)
    initial_count = count_voluntary_context_switches()
    time.sleep(5 * scale)
    return {"wakeups": count_voluntary_context_switches() - initial_count - 1}  # the sleep above causes one


SUBJECTS = ["Wheel", "shared scheduler"]
OPERATION_OPTIONS = {
    "subjects": SUBJECTS,
    "peers": PEER_SCHEDULERS,
    "baselines": ["gevent, stale clock"],
    "cases": create_size_cases("pending_count", 10_000, 1_000_000),
}

TABLES = [
    Table("wheel.cancel", "Schedule + cancel", measure_schedule_and_cancel, metrics=["ns"], **OPERATION_OPTIONS),
    Table("wheel.reset", "Reset a timer", measure_reset, metrics=["ns"], rounds=3, **OPERATION_OPTIONS),
    Table(
        "wheel.fire", "Schedule + fire", measure_schedule_and_fire, metrics=["CPU ns"], rounds=3, **OPERATION_OPTIONS
    ),
    Table(
        "wheel.memory",
        "Memory per timer",
        measure_memory,
        metrics=["bytes"],
        subjects=SUBJECTS,
        peers=PEER_SCHEDULERS,
        rounds=1,
    ),
    Table(
        "wheel.lateness",
        "Lateness of a single timer",
        measure_single_timer_lateness,
        metrics=LATENESS_US_METRICS,
        subjects=SUBJECTS,
        peers=PEER_SCHEDULERS,
        rounds=3,
    ),
    Table(
        "wheel.mixed",
        "Mixed delays, 100,000 timers per second",
        measure_mixed_delays,
        metrics=[*LATENESS_US_METRICS, "CPU ns"],
        subjects=["shared scheduler"],
        peers=PEER_SCHEDULERS,
        cases={"": {"timers_per_second": 100_000}},
        rounds=3,
    ),
    Table(
        "wheel.cascade",
        "Longest wakeup",
        measure_longest_wakeup,
        metrics=["CPU ms"],
        subjects=["default"],
        baselines=["no early cascade"],
        rounds=3,
    ),
    Table(
        "wheel.idle",
        "Five idle seconds",
        measure_idle_wakeups,
        metrics=["wakeups"],
        subjects=["shared scheduler"],
        rounds=1,
    ),
    Table(
        "wheel.scaling",
        "Schedule + cancel",
        measure_schedule_and_cancel,
        metrics=["ns"],
        subjects=["Wheel"],
        baselines=["one level of 512 slots", "heapq", "sorted list", "thread pool", "thread per timer"],
        cases=create_size_cases("pending_count", 1000, 100_000, 10_000_000),
        rounds=1,
    ),
]
