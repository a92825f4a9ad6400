"""Behaviour that exists only in the compiled build on an interpreter without a GIL.

Each test runs in a subprocess, because pytest's own process imports hiredis, which enables the GIL.
"""

import functools
import gc
import importlib
import logging
import os
import pkgutil
import sys
import threading
import time
from concurrent.futures import Future

import pytest

import tickwheel
from tests.core import race_scenarios
from tests.support.subprocesses import REPOSITORY_ROOT, assert_script_succeeds
from tests.support.waiting import wait_until
from tickwheel import Scheduler

pytestmark = pytest.mark.free_threading

SHARD_COUNT = 8


def run_without_gil(test):
    """Run the decorated test in a new interpreter, through `call_with_shards`."""

    @functools.wraps(test)
    def run_in_subprocess(**parameters):
        # PYTHON_GIL=0 would keep the GIL disabled even for an extension module that requires it.
        environment = {name: value for name, value in os.environ.items() if name != "PYTHON_GIL"}
        script = f"from {__name__} import *; call_with_shards({test.__name__}.__wrapped__, {parameters!r})"
        assert_script_succeeds(script, cwd=REPOSITORY_ROOT, env=environment)

    return run_in_subprocess


def call_with_shards(test, parameters):
    """Call `test`, and assert that the GIL is disabled throughout and that schedulers have SHARD_COUNT shards."""
    assert not sys._is_gil_enabled(), "the GIL is enabled after importing tickwheel"
    logging.getLogger("tickwheel").setLevel(logging.ERROR)  # these workloads can cause lag warnings
    os.cpu_count = lambda: SHARD_COUNT  # makes the shard count independent of the machine
    shard_count = len(Scheduler()._driver.shards)
    assert shard_count == SHARD_COUNT, f"shard_count={shard_count}, tickwheel.compiled={tickwheel.compiled}"
    test(**parameters)
    assert not sys._is_gil_enabled(), "the GIL was enabled during the test"


def start_thread(target, *args):
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread


def busy_wait(duration_seconds):
    """Wait without blocking. A thread that blocks releases the locks of its critical sections."""
    deadline_seconds = time.monotonic() + duration_seconds
    while time.monotonic() < deadline_seconds:
        pass


def call_with_shard_locked(scheduler, key, function):
    """Call `function` in the critical section of the shard that holds the timer with `key`, from a key comparison."""

    class CollidingKey:
        def __hash__(self):
            return hash(key)

        def __eq__(self, other):
            function()
            return False

    scheduler.get(CollidingKey())


@run_without_gil
def test_importing_and_using_the_in_process_modules_leaves_the_gil_disabled():
    for package_name in ("tickwheel._core", "tickwheel._time", "tickwheel.aio"):
        package = importlib.import_module(package_name)
        for module in pkgutil.iter_modules(package.__path__):
            importlib.import_module(f"{package_name}.{module.name}")
    tickwheel.call_cron("@daily", print)
    assert not sys._is_gil_enabled()


@run_without_gil
def test_threads_schedule_on_separate_shards():
    with Scheduler() as scheduler:
        for _ in range(SHARD_COUNT):
            start_thread(scheduler.call_later, 60, int).join()
        assert [shard.pending_count for shard in scheduler._driver.shards] == [1] * SHARD_COUNT


@run_without_gil
def test_operations_wait_for_the_lock_of_their_shard():
    def check_operation_waits(name, operation):
        is_shard_locked, results = [], []

        def run_operation():
            while not is_shard_locked:
                time.sleep(0.001)
            results.append(operation())

        def assert_operation_is_blocked():
            is_shard_locked.append(True)
            busy_wait(0.1)
            assert not results, f"{name} completed while another thread held the shard's lock"

        thread = start_thread(run_operation)
        call_with_shard_locked(scheduler, "k", assert_operation_is_blocked)
        thread.join()
        assert results[0], f"{name} returned {results[0]!r}"

    gc.disable()  # a collection stops all threads, which releases their locks
    with Scheduler() as scheduler:
        scheduler.call_later(60, int, key="k")
        timer = scheduler.call_later(60, int, key="target")
        check_operation_waits("call_later", lambda: scheduler.call_later(60, int, key="new"))
        check_operation_waits("get", lambda: scheduler.get("target"))
        check_operation_waits("reset", lambda: timer.reset(60))
        check_operation_waits("cancel", timer.cancel)


@pytest.mark.parametrize("dispatch_mode", race_scenarios.DISPATCH_MODES)
@run_without_gil
def test_each_timer_fires_or_is_cancelled_exactly_once_across_shards(dispatch_mode):
    race_scenarios.check_each_timer_fires_or_is_cancelled_once(dispatch_mode, timers_per_thread=4000)


@run_without_gil
def test_executor_runs_every_timer_across_shards():
    race_scenarios.check_executor_runs_every_timer(round_count=2, timers_per_thread=2000)


@run_without_gil
def test_executor_job_rescans_if_a_timer_is_queued_on_a_shard_that_it_already_scanned():
    """The first job blocks on the last shard, whose timer the second job takes. It must find the second job's timer."""
    jobs, fired = [], []
    unblock_event = threading.Event()

    class ManualExecutor:
        def submit(self, job):
            jobs.append(job)
            if len(jobs) == 1:
                unblock_event.wait(30)  # keeps the scheduler's thread from contending for the shard locks
            return Future()

    def run_second_job_while_first_is_blocked():
        is_shard_locked.append(True)
        busy_wait(0.2)  # lets the first job scan the other shards
        scheduler.call_later(0, fired.append, "scanned shard")
        driver.run_pass(10**9)
        jobs[1]()

    def run_first_job():
        while not is_shard_locked:
            time.sleep(0.001)
        jobs[0]()

    gc.disable()  # a collection stops all threads, which releases their locks
    with Scheduler(executor=ManualExecutor()) as scheduler:
        driver = scheduler._driver
        driver.shards.reverse()  # the shard of keyed timers is now scanned last
        scheduler.call_later(0, fired.append, "last shard", key="k")
        wait_until(lambda: jobs)
        is_shard_locked = []
        first_job_thread = start_thread(run_first_job)
        call_with_shard_locked(scheduler, "k", run_second_job_while_first_is_blocked)
        first_job_thread.join()
        unblock_event.set()
    assert len(jobs) == 2, jobs
    assert sorted(fired) == ["last shard", "scanned shard"], fired


@run_without_gil
def test_child_forked_during_a_lock_handoff_does_not_deadlock():
    """A fork suspends the holder of a shard's lock, which then passes to a waiter that does not exist in the child."""
    is_shard_locked, has_forked = [], []

    def busy_wait_until_fork():
        is_shard_locked.append(True)
        while not has_forked:
            pass

    gc.disable()  # a collection stops all threads, which releases their locks
    with Scheduler() as scheduler:
        timer = scheduler.call_later(60, int, key="k")
        start_thread(call_with_shard_locked, scheduler, "k", busy_wait_until_fork)
        wait_until(lambda: is_shard_locked)
        start_thread(scheduler.get, "other key")
        time.sleep(0.2)  # CPython hands a lock directly to a thread that has waited for more than 1 ms
        try:
            race_scenarios.check_forked_child_can_use_scheduler(scheduler, timer)
        finally:
            has_forked.append(True)


@run_without_gil
def test_child_forked_under_parallel_lock_contention_inherits_no_held_lock():
    race_scenarios.check_fork_under_lock_contention(fork_count=60)
