"""`Scheduler(executor=...)`: each due timer submits one job, and each job runs the most urgent submitted timer."""

import logging
import threading
import time
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from tests.support.subprocesses import assert_script_succeeds
from tests.support.waiting import wait_until
from tickwheel import Scheduler


def test_priority_cancel_and_reset_apply_to_timers_queued_in_the_executor(unblock_event):
    fired = []
    with ThreadPoolExecutor(1, "executor") as executor, Scheduler(executor=executor) as scheduler:
        executor.submit(unblock_event.wait, 20)
        cancelled_timer = scheduler.call_later(0, fired.append, "cancelled")
        postponed_timer = scheduler.call_later(0, fired.append, "postponed")
        scheduler.call_later(0, fired.append, "default priority")
        wait_until(lambda: executor._work_queue.qsize() >= 3)
        scheduler.call_later(0, lambda: fired.append(f"high priority on {threading.current_thread().name}"), priority=1)
        wait_until(lambda: executor._work_queue.qsize() >= 4)
        assert cancelled_timer.cancel()
        assert postponed_timer.reset(60)
        unblock_event.set()
        wait_until(lambda: len(fired) == 2)
    assert fired == ["high priority on executor_0", "default priority"]


def test_timer_still_fires_if_the_executor_rejects_its_job(warning_log):
    executor = ThreadPoolExecutor(1)
    executor.shutdown()
    fired = threading.Event()
    with Scheduler(executor=executor) as scheduler:
        scheduler.call_later(0, fired.set)
        assert fired.wait(20)
    assert "the executor refused" in warning_log.text


def test_timers_fire_without_the_executor_after_fork_and_after_shutdown_cancels_their_jobs():
    assert_script_succeeds("""
        import os, threading, time, tickwheel
        from concurrent.futures import ThreadPoolExecutor
        unblock_event, fired = threading.Event(), threading.Event()
        executor = ThreadPoolExecutor(1)
        scheduler = tickwheel.Scheduler(executor=executor)
        scheduler.call_later(0, unblock_event.wait)
        scheduler.call_later(0, fired.set)
        time.sleep(0.1)
        if os.fork() == 0:
            scheduler.call_later(0, os._exit, 0)
            time.sleep(20)
            os._exit(1)
        assert os.wait()[1] == 0
        executor.shutdown(wait=False, cancel_futures=True)
        assert fired.wait(20)
        unblock_event.set()
    """)


def test_process_pool_executor_is_rejected():
    with ProcessPoolExecutor(1) as executor, pytest.raises(TypeError, match="threads of this process"):
        Scheduler(executor=executor)


def test_delayed_executor_job_skips_unsubmitted_occurrence(monkeypatch, unblock_event):
    """Two jobs select the same repeat. The slower one must run the other timer, not the repeat's next occurrence."""
    jobs, fired = [], []

    class ManualExecutor:
        def submit(self, job):
            jobs.append(job)
            if len(jobs) == 2:
                unblock_event.wait(30)  # blocks the scheduler's thread, so that it submits nothing more
            return Future()

    def run_other_job(*_):
        if jobs:
            jobs.pop()()

    # A job logs the lag warning after it selects a timer and before it commits to running it.
    monkeypatch.setattr(logging.getLogger("tickwheel"), "warning", run_other_job)
    with Scheduler(executor=ManualExecutor()) as scheduler:
        scheduler.call_every(0.01, fired.append, "repeat", first=0.01, on_missed="all")
        scheduler.call_later(0.02, fired.append, "one-shot")
        wait_until(lambda: len(jobs) == 2)
        time.sleep(0.3)  # exceeds the lag warning threshold
        jobs.pop()()
        unblock_event.set()
    assert fired == ["repeat", "one-shot"]
