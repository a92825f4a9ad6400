"""The threads of `Scheduler`: startup, wakeups, takeover from blocked callbacks, CPU affinity and shutdown."""

import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tickwheel
from tests.support.resources import list_resources
from tests.support.subprocesses import assert_script_succeeds, run_python_source
from tests.support.waiting import wait_until
from tickwheel import Scheduler
from tickwheel._drivers import default

parametrize_executor_use = pytest.mark.parametrize("uses_executor", [False, True], ids=["own-thread", "executor"])


@pytest.mark.parametrize("thread_count", [1, 4])
def test_threads_start_on_first_use_and_exit_on_close(alarm_backend, thread_count):
    gc.collect()
    initial_resources = list_resources()
    fired = threading.Event()
    scheduler = Scheduler(threads=thread_count)
    assert list_resources() <= initial_resources
    scheduler.call_cron("@yearly", print)
    scheduler.call_later(0, fired.set)
    assert fired.wait(20)
    assert scheduler.close() == 1
    wait_until(lambda: list_resources() <= initial_resources)


def test_unreferenced_scheduler_runs_its_timers_and_then_releases_its_resources(alarm_backend):
    gc.collect()
    initial_resources = list_resources()
    fired = threading.Event()
    Scheduler(threads=2).call_later(0.05, fired.set)
    gc.collect()
    assert fired.wait(20)
    wait_until(lambda: list_resources() <= initial_resources, gc.collect)


def test_unreferenced_scheduler_exits_when_its_last_timer_is_cancelled():
    initial_threads = set(threading.enumerate())
    scheduler = Scheduler()
    timer = scheduler.call_later("1h", print)
    time.sleep(0.05)  # lets the thread go to sleep, so that the scheduler's finalizer must wake it
    del scheduler
    time.sleep(0.05)
    timer.cancel()
    wait_until(lambda: set(threading.enumerate()) <= initial_threads)


def test_failed_thread_start_fails_the_call_and_the_next_call_retries(monkeypatch):
    def fail_to_start(thread):
        raise RuntimeError("can't start new thread")

    with Scheduler() as scheduler:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", fail_to_start)
            with pytest.raises(RuntimeError, match="can't start"):
                scheduler.call_later(0, print)
            assert len(scheduler) == 0
        scheduler.call_later(0.01, int)
        wait_until(lambda: scheduler.stats().fired == 1)


@pytest.mark.parametrize(("option", "value"), [("threads", 0), ("slack", -1), ("cpus", []), ("cpus", [10**6])], ids=str)
def test_invalid_option_is_named_in_the_error(option, value):
    with pytest.raises(ValueError, match=option):
        Scheduler(**{option: value})


def test_idle_scheduler_does_not_wake_up(alarm_backend):
    with Scheduler(threads=2) as scheduler:
        scheduler.call_later("1h", print)
        wait_until(lambda: scheduler.stats().wakeups)
        time.sleep(0.3)
        assert scheduler.stats().wakeups == 1


def test_slack_coalesces_the_wakeups_of_dense_timers():
    with Scheduler(slack=0.02) as scheduler:
        start_seconds = scheduler.now() + 0.1
        for index in range(2000):
            scheduler.call_at(start_seconds + index // 2 * 0.0002, int)
        wait_until(lambda: len(scheduler) == 0)
        assert scheduler.stats().wakeups < 60


def test_callbacks_never_overlap_with_one_thread():
    def record_slow_run():
        events.append("start")
        time.sleep(0.04)
        events.append("end")

    events = []
    with Scheduler() as scheduler:
        for _ in range(3):
            scheduler.call_later(0, record_slow_run)
        wait_until(lambda: len(events) == 6)
    assert events == ["start", "end"] * 3


def test_followers_take_over_from_blocked_callbacks_up_to_the_thread_limit(alarm_backend):
    def check_takeover(scheduler):
        started_callbacks = []
        unblock_event = threading.Event()

        def record_and_block():
            started_callbacks.append(1)
            unblock_event.wait(20)

        for _ in range(4):
            scheduler.call_later(0, record_and_block)
        wait_until(lambda: len(started_callbacks) >= 3)
        time.sleep(0.1)
        assert len(started_callbacks) == 3
        unblock_event.set()
        wait_until(lambda: len(started_callbacks) == 4)

    with Scheduler(threads=3) as scheduler:
        check_takeover(scheduler)
        check_takeover(scheduler)  # the pool must be able to grow again after its extra threads exit


def test_blocked_repeat_on_the_default_scheduler_neither_overlaps_nor_blocks_other_timers(unblock_event):
    def record_and_block():
        repeat_runs.append(1)
        unblock_event.wait(20)

    repeat_runs = []
    other_timer_fired = threading.Event()
    repeat = tickwheel.call_every(0.001, record_and_block)
    tickwheel.call_later(0.1, other_timer_fired.set)
    assert other_timer_fired.wait(10)
    assert repeat_runs == [1]
    assert repeat.cancel()


def test_thread_survives_errors_raised_while_reporting_an_error():
    process = run_python_source("""
        import functools, logging, threading, weakref, tickwheel
        scheduler = tickwheel.Scheduler()
        referent_freed, done = threading.Event(), threading.Event()

        # A dead proxy raises ReferenceError when it is called, and again when its name is read for the log.
        referent = functools.partial(int)  # not a function, which a free-threaded build frees only in a collection
        scheduler.call_later(0, referent_freed.wait)
        scheduler.call_later(0.02, weakref.proxy(referent))
        del referent
        referent_freed.set()

        # With this filter, logging the next callback's error raises ZeroDivisionError.
        scheduler.call_later(0.03, logging.getLogger("tickwheel").addFilter, lambda record: 1 / 0)
        scheduler.call_later(0.04, int, "x")

        scheduler.call_later(0.05, done.set)
        assert done.wait(20)
    """)
    assert process.returncode == 0, process.stderr
    assert "ReferenceError" in process.stderr
    assert "ZeroDivisionError" in process.stderr


def test_each_numa_node_has_its_own_pinned_scheduler(tmp_path, monkeypatch):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    for node_id, cpu in enumerate(cpus):
        (tmp_path / f"node{node_id}" / f"cpu{cpu}").mkdir(parents=True)
        (tmp_path / f"node{node_id}" / "cpulist").touch()
    monkeypatch.setattr(default, "NUMA_NODE_DIRECTORY", tmp_path)
    monkeypatch.setattr(default, "_read_numa_topology", default._read_numa_topology.__wrapped__)
    affinity_by_cpu = {}

    def schedule_from_cpu(cpu):
        os.sched_setaffinity(0, [cpu])
        scheduler = tickwheel.node_scheduler()
        assert scheduler is tickwheel.node_scheduler()
        os.sched_setaffinity(0, cpus)  # or the scheduler's thread would inherit the expected affinity
        scheduler.call_later(0, lambda: affinity_by_cpu.update({cpu: os.sched_getaffinity(0)}))
        return scheduler

    with ThreadPoolExecutor(1) as executor:
        schedulers = list(executor.map(schedule_from_cpu, cpus))
    wait_until(lambda: len(affinity_by_cpu) == len(cpus))
    for scheduler in schedulers:
        scheduler.close()
    assert affinity_by_cpu == {cpu: {cpu} for cpu in cpus}


@parametrize_executor_use
def test_close_waits_for_a_running_callback_and_cancel_does_not(alarm_backend, uses_executor, unblock_event):
    def block_then_finish():
        started.set()
        unblock_event.wait(20)
        time.sleep(0.05)
        finished_runs.append(1)

    started = threading.Event()
    finished_runs = []
    with ThreadPoolExecutor(1) as executor:
        scheduler = Scheduler(executor=executor if uses_executor else None)
        timer = scheduler.call_every(0.001, block_then_finish)
        assert started.wait(20)
        assert timer.cancel()
        assert finished_runs == []
        unblock_event.set()
        assert scheduler.close() == 0
        assert finished_runs == [1]


@parametrize_executor_use
def test_callback_can_close_its_scheduler(uses_executor):
    cancelled_counts = []
    with ThreadPoolExecutor(1) as executor:
        scheduler = Scheduler(executor=executor if uses_executor else None)
        scheduler.call_later(60, print)
        scheduler.call_later(0, lambda: cancelled_counts.append(scheduler.close()))
        wait_until(lambda: cancelled_counts == [1])


def test_close_waits_for_a_callback_that_already_closed_the_scheduler():
    def close_then_finish():
        scheduler.close()
        events.append("closed")
        time.sleep(0.1)
        events.append("finished")

    scheduler = Scheduler()
    events = []
    scheduler.call_later(0, close_then_finish)
    wait_until(lambda: events)
    scheduler.close()
    assert events == ["closed", "finished"]


def test_pending_and_running_timers_do_not_block_interpreter_exit():
    assert_script_succeeds("""
        import time, tickwheel
        tickwheel.call_later("1h", print)
        tickwheel.Scheduler().call_later(0, time.sleep, 3600)
        tickwheel.call_every(0.0001, print, "x" * 1000)  # often holds the lock of stdout, which exit must flush
        time.sleep(0.05)
    """)
