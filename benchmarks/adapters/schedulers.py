"""In-process schedulers behind one interface. All delays are in seconds.

Each adapter implements the timed loops itself, so that a measurement includes no per-timer call to the adapter.
"""

import asyncio
import heapq
import math
import select
import threading
import time
from bisect import bisect_left, insort
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import NamedTuple

import tickwheel
from benchmarks.adapters.loops import PEER_LOOPS, TICKWHEEL_LOOPS, run_on_loop
from tickwheel import aio

PEER_SCHEDULERS = [*PEER_LOOPS, "gevent"]


def noop():
    pass


class SchedulerAdapter:
    """A scheduler with asyncio's `call_later`, driven by the running event loop."""

    operation_count = 500_000  # per measurement
    max_pending_count = math.inf

    def __init__(self, call_later):
        self.call_later = call_later

    def schedule(self, delays, callback):
        call_later = self.call_later
        for delay in delays:
            call_later(delay, callback)

    def schedule_and_cancel(self, delays):
        call_later = self.call_later
        for delay in delays:
            call_later(delay, noop).cancel()

    def reset(self, timers, updates):
        """Give `timers[index]` a new delay, for each `(index, delay)` in `updates`."""
        call_later = self.call_later
        for index, delay in updates:
            timers[index].cancel()
            timers[index] = call_later(delay, noop)

    async def run_loop_once(self):
        await asyncio.sleep(0)

    async def run_until(self, done):
        """Run timers until the `threading.Event` `done` is set."""
        await asyncio.to_thread(done.wait)


class NoLoopAdapter(SchedulerAdapter):
    """A scheduler that does not use the event loop."""

    async def run_loop_once(self):
        pass

    async def run_until(self, done):
        done.wait()


class TickwheelAdapter(NoLoopAdapter):
    def reset(self, timers, updates):
        for index, delay in updates:
            timers[index].reset(delay)


class WheelAdapter(TickwheelAdapter):
    """A `Wheel`, driven by a `select` loop."""

    def __init__(self, **geometry):
        self.wheel = tickwheel.Wheel(**geometry)
        super().__init__(self.wheel.call_later)

    async def run_loop_once(self):
        self.wheel.run_due()

    async def run_until(self, done):
        while not done.is_set():
            select.select([self.wheel], [], [])
            self.wheel.run_due()


class GeventAdapter(SchedulerAdapter):
    """gevent's libev loop.

    gevent's own timeouts update the loop's cached clock, as `update_clock=True` does. Without that, a delay counts
    from the last loop iteration, so timers can fire early.
    """

    def __init__(self, update_clock=True):
        from gevent.libev.corecext import loop

        self.update_clock = update_clock
        self.loop = loop(default=False)

    def call_later(self, delay, callback, *args):
        timer = self.loop.timer(delay)
        timer.start(callback, *args, update=True)
        return timer

    def schedule(self, delays, callback):
        create_timer = self.loop.timer
        update_clock = self.update_clock
        for delay in delays:
            create_timer(delay).start(callback, update=update_clock)

    def schedule_and_cancel(self, delays):
        create_timer = self.loop.timer
        update_clock = self.update_clock
        for delay in delays:
            timer = create_timer(delay)
            timer.start(noop, update=update_clock)
            timer.stop()

    def reset(self, timers, updates):
        create_timer = self.loop.timer
        update_clock = self.update_clock
        for index, delay in updates:
            timers[index].stop()
            timers[index] = timer = create_timer(delay)
            timer.start(noop, update=update_clock)

    async def run_loop_once(self):
        self.loop.run(nowait=True)

    async def run_until(self, done):
        while not done.is_set():
            self.loop.run(once=True)


def get_deadline(entry):
    return entry[0]


class SortedListBaseline(NoLoopAdapter):
    operation_count = 500

    def __init__(self):
        self.entries = []

    def schedule(self, delays, callback):
        self.entries += [(time.monotonic() + delay, callback) for delay in delays]
        self.entries.sort(key=get_deadline)

    def schedule_and_cancel(self, delays):
        for delay in delays:
            entry = (time.monotonic() + delay, noop)
            insort(self.entries, entry, key=get_deadline)
            del self.entries[bisect_left(self.entries, entry[0], key=get_deadline)]


class HeapBaseline(NoLoopAdapter):
    """Entries are `[deadline, tie-breaker, callback]`. Cancelling leaves a tombstone: an entry with no callback.

    The heap is rebuilt when more than half of its entries are tombstones.
    """

    def __init__(self):
        self.entries = []
        self.tombstone_count = 0

    def schedule(self, delays, callback):
        self.entries += [[time.monotonic() + delay, id(delay), callback] for delay in delays]
        heapq.heapify(self.entries)

    def schedule_and_cancel(self, delays):
        for delay in delays:
            entry = [time.monotonic() + delay, self.tombstone_count, noop]
            heapq.heappush(self.entries, entry)
            entry[2] = None
            self.tombstone_count += 1
        if 2 * self.tombstone_count > len(self.entries):
            self.entries = [entry for entry in self.entries if entry[2]]
            heapq.heapify(self.entries)
            self.tombstone_count = 0


def start_timer_thread(delay, callback):
    timer = threading.Timer(delay, callback)
    timer.daemon = True
    timer.start()
    return timer


class ThreadPerTimerBaseline(NoLoopAdapter):
    operation_count = 500
    max_pending_count = 1000

    def __init__(self):
        super().__init__(start_timer_thread)


class ThreadPoolBaseline(NoLoopAdapter):
    """Each timer is a job that sleeps. Only the queueing is timed: such a pool is late once all its threads sleep."""

    max_pending_count = 100_000

    def __init__(self):
        pool = ThreadPoolExecutor(8)
        exiting = threading.Event()

        def stop_pool():
            pool.shutdown(wait=False, cancel_futures=True)
            exiting.set()

        threading._register_atexit(stop_pool)  # `atexit` hooks run only after the pool's threads are joined
        super().__init__(lambda delay, callback: pool.submit(lambda: exiting.wait(delay) or callback()))


def create_running_loop_adapter():
    return SchedulerAdapter(asyncio.get_running_loop().call_later)


class SchedulerSubject(NamedTuple):
    create_adapter: Callable
    loop_name: str = "asyncio"
    required_module: str | None = None  # a peer, which may not be available for this version of Python


SCHEDULER_SUBJECTS = {
    "Wheel": SchedulerSubject(WheelAdapter),
    "shared scheduler": SchedulerSubject(lambda: TickwheelAdapter(tickwheel.call_later)),
    "aio on asyncio": SchedulerSubject(lambda: SchedulerAdapter(aio.call_later)),
    "aio on uvloop": SchedulerSubject(lambda: SchedulerAdapter(aio.call_later), "uvloop", required_module="uvloop"),
    **{name: SchedulerSubject(create_running_loop_adapter, name) for name in TICKWHEEL_LOOPS},
    **{name: SchedulerSubject(create_running_loop_adapter, name, required_module=name) for name in PEER_LOOPS},
    "gevent": SchedulerSubject(GeventAdapter, required_module="gevent"),
    "gevent, stale clock": SchedulerSubject(lambda: GeventAdapter(update_clock=False), required_module="gevent"),
    "one level of 512 slots": SchedulerSubject(lambda: WheelAdapter(slots=(512,))),
    "sorted list": SchedulerSubject(SortedListBaseline),
    "heapq": SchedulerSubject(HeapBaseline),
    "thread per timer": SchedulerSubject(ThreadPerTimerBaseline),
    "thread pool": SchedulerSubject(ThreadPoolBaseline),
}


def with_scheduler(measure):
    """Turn `async def measure(adapter, scale, **case)` into a `Table.measure` for any of SCHEDULER_SUBJECTS."""

    def measure_subject(subject, scale, **case):
        create_adapter, loop_name, required_module = SCHEDULER_SUBJECTS[subject]
        if required_module and not find_spec(required_module):
            return None

        async def measure_on_loop():
            return await measure(create_adapter(), scale, **case)

        return run_on_loop(loop_name, measure_on_loop())

    return measure_subject
