"""Multi-threaded workloads that assert their own results, shared by the tests that run with and without a GIL."""

import os
import random
import select
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.waiting import wait_until
from tickwheel import Retry, Scheduler

DISPATCH_MODES = ["one-thread", "four-threads", "executor"]


@contextmanager
def shorten_switch_interval():
    """Make threads that share a GIL interleave as finely as possible."""
    original_seconds = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(original_seconds)


def check_each_timer_fires_or_is_cancelled_once(dispatch_mode, timers_per_thread):
    """Eight threads cancel, reset and replace timers near their deadlines.

    For each timer, either `cancel()` returns True and it never fires, or it fires exactly once.
    """
    thread_count = 8
    scheduled = []  # (timer_id, options, timer)
    finished_ids = []

    def run_operations(seed):
        rng = random.Random(seed)
        for index in range(timers_per_thread):
            options = rng.choice([{}, {}, {"priority": 1}, {"retry": Retry()}, {"key": rng.randrange(20)}])
            timer_id = (seed, index)
            timer = scheduler.call_later(rng.random() / 2000, finished_ids.append, timer_id, **options)
            scheduled.append((timer_id, options, timer))

            timer_id, options, timer = rng.choice(scheduled[-40:])
            if "retry" in options:
                continue  # it is active during its callback, so a successful cancel or reset may follow its run
            if rng.random() < 0.5:
                timer.reset(rng.random() / 2000)
            elif "key" not in options and timer.cancel():
                finished_ids.append(timer_id)

    with ThreadPoolExecutor(thread_count) as callers, ThreadPoolExecutor(3) as executor:
        options_by_mode = {"one-thread": {}, "four-threads": {"threads": 4}, "executor": {"executor": executor}}
        with Scheduler(**options_by_mode[dispatch_mode]) as scheduler:
            list(callers.map(run_operations, range(thread_count)))
            wait_until(lambda: len(scheduler) == 0)

    replaced_ids = [timer_id for timer_id, options, timer in scheduled if "key" in options and timer.cancelled()]
    finish_counts = Counter(finished_ids + replaced_ids)
    wrong_counts = {timer_id: finish_counts[timer_id] for timer_id, _, _ in scheduled if finish_counts[timer_id] != 1}
    assert not wrong_counts, f"timers that did not finish exactly once: {wrong_counts}"
    stats = scheduler.stats()
    assert stats.fired + stats.cancelled == thread_count * timers_per_thread, stats
    assert stats.fired > 0, stats
    assert stats.cancelled > 0, stats


def check_executor_runs_every_timer(round_count, timers_per_thread):
    """Four threads schedule timers while four executor threads run them.

    No timer is cancelled, because its unused job would run a timer that had lost its own job, and hide that loss.
    """

    def schedule_timers(scheduler):
        for _ in range(timers_per_thread):
            scheduler.call_later(0, int)
            time.sleep(0)

    with ThreadPoolExecutor(4) as callers, ThreadPoolExecutor(4) as executor:
        for _ in range(round_count):
            with Scheduler(executor=executor, slack=0) as scheduler:
                list(callers.map(schedule_timers, [scheduler] * 4))
                wait_until(lambda: len(scheduler) == 0)


def check_forked_child_can_use_scheduler(scheduler, timer):
    """Fork a child that calls `timer.cancel()` and `len(scheduler)`. It deadlocks if it inherited a held lock."""
    read_fd, write_fd = os.pipe()
    child_pid = os.fork()
    if child_pid == 0:
        os._exit(timer.cancel() or len(scheduler))
    os.close(write_fd)
    has_exited = bool(select.select([read_fd], [], [], 20)[0])
    os.close(read_fd)
    if not has_exited:
        os.kill(child_pid, signal.SIGKILL)
    _, wait_status = os.waitpid(child_pid, 0)
    assert has_exited, "the forked child did not exit within 20 s"
    assert wait_status == 0, f"the forked child failed with wait_status={wait_status}"


def check_fork_under_lock_contention(fork_count):
    """Fork repeatedly while six threads contend for the lock of the shard that holds keyed timers."""
    scheduler = Scheduler()
    timer = scheduler.call_later(60, int, key="k")
    stop_event = threading.Event()

    def replace_timer_until_stopped(key):
        while not stop_event.is_set():
            scheduler.call_later(60, int, key=key)

    for key in range(6):
        threading.Thread(target=replace_timer_until_stopped, args=(key,)).start()
    try:
        for _ in range(fork_count):
            check_forked_child_can_use_scheduler(scheduler, timer)
    finally:
        stop_event.set()
