"""A worker recovers from the failure of a background thread, task or loop, or stops with that error."""

import asyncio
import gc
import sys
import threading
import time

import pytest

from tests.durable.worker_helpers import (
    both_handler_types,
    create_worker,
    intercept_backend,
    schedule_due_timers,
    sqlite_only,
)
from tests.support.waiting import wait_until
from tickwheel.durable import StoreUnavailable, Timers, Worker
from tickwheel.durable._worker.stall_detector import StallDetector

pytestmark = sqlite_only


class InjectedError(Exception):
    pass


def raise_injected_error(*args):
    raise InjectedError


@pytest.fixture(autouse=True)
def check_asyncio_log(caplog):
    """asyncio logs an exception that nothing retrieved, and one that escaped from a callback."""
    gc.collect()
    yield
    gc.collect()
    assert [
        record.getMessage() for record in caplog.get_records("call") + caplog.records if record.name == "asyncio"
    ] == []


@pytest.mark.parametrize(
    ("target", "handler_type"),
    [
        ("_backend.local.LocalBackend.wait", "def"),
        ("_backend.local.LocalBackend.ack", "def"),
        ("_backend.local.LocalBackend.renew", "def"),
        ("_backend.local.LocalBackend.stats", "def"),
        ("_worker.fetcher.Fetcher._claim", "def"),
        ("_worker.completer.Completer._collect_results", "def"),
        ("_worker.health.StoreHealth.record_success", "def"),
        ("_worker.lease_renewer.LeaseRenewer.run", "def"),
        ("_worker.thread_timeouts.ThreadTimeouts._interrupt", "def"),
        ("_worker.handler.Handler.call", "def"),
        ("_worker.handler.Handler.call_async", "async def"),
        ("_worker.handler_pool.HandlerPool.finish_job", "def"),
        ("_worker.handler_pool.HandlerPool.finish_job", "async def"),
        ("_worker.handler_tasks.HandlerTasks._create_task", "async def"),
        ("_worker.handler_tasks.HandlerTasks._end_orphaned_jobs", "async def"),
    ],
)
def test_unexpected_error_stops_the_worker_and_is_raised_by_run(
    timers, monkeypatch, unblock_event, warning_log, target, handler_type
):
    monkeypatch.setattr(f"tickwheel.durable.{target}", raise_injected_error)
    monkeypatch.setattr("tickwheel.durable._worker.runtime.FAILURE_GRACE_SECONDS", 0)
    monkeypatch.setattr("tickwheel.durable._worker.runtime.SHUTDOWN_FLUSH_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr("tickwheel.durable._worker.handler_tasks.CHECK_INTERVAL_SECONDS", 0.01)
    needs_blocked_handler = target.endswith(("renew", "stats", "_interrupt"))
    if needs_blocked_handler:
        worker = Worker(timers, concurrency=1, lease=1)
        timeout = 0.01 if target.endswith("_interrupt") else None
        worker.handler("t", timeout=timeout)(lambda delivery: unblock_event.wait())
    else:
        worker = create_worker(timers, repr, handler_type)
    schedule_due_timers(timers, 2)
    with pytest.raises(InjectedError):
        worker.run()
    assert not worker.healthy
    assert "InjectedError" in warning_log.text


def test_failing_worker_is_unhealthy_and_lets_its_running_handler_finish(timers, monkeypatch, unblock_event):
    handler_started = threading.Event()

    async def fail_after_handler_start(call):
        return raise_injected_error() if handler_started.is_set() else await call()

    intercept_backend(monkeypatch, "ping", fail_after_handler_start)
    timers.schedule("t", key="k", delay=0)
    worker = create_worker(timers, lambda delivery: (handler_started.set(), unblock_event.wait()))
    worker.start()
    wait_until(lambda: handler_started.is_set() and not worker.healthy)
    stopped = worker._stopped
    unblock_event.set()
    assert isinstance(stopped.exception(20), InjectedError)
    assert timers.get("t", "k") is None


def test_closing_the_client_stops_its_worker(store, warning_log):
    timers = Timers(store)
    worker = create_worker(timers, repr)
    worker.start()
    timers.close()
    assert "closed" in str(worker._stopped.exception(20))
    assert "closed" in warning_log.text


@pytest.mark.parametrize(
    ("thread_name", "handler_type"),
    [
        ("tickwheel-worker", "def"),
        ("tickwheel-lease-renewer", "def"),
        ("tickwheel-handler", "def"),
        ("tickwheel-handler-loop", "async def"),
    ],
)
def test_failure_to_start_a_thread_is_raised_and_uses_no_attempt(timers, monkeypatch, thread_name, handler_type):
    start_thread = threading.Thread.start

    def fail_to_start(thread):
        if thread.name == thread_name:
            raise RuntimeError("can't start new thread")
        start_thread(thread)

    attempts = []
    worker = create_worker(timers, lambda delivery: attempts.append(delivery.attempt), handler_type)
    schedule_due_timers(timers, 3)
    with monkeypatch.context() as thread_patch:
        thread_patch.setattr(threading.Thread, "start", fail_to_start)
        with pytest.raises(RuntimeError, match="can't start new thread"):
            worker.run()
    with worker:
        wait_until(lambda: len(attempts) == 3)
    assert attempts == [1, 1, 1]


@pytest.mark.parametrize("action", ["exit in a task", "exit in a callback", "stop the loop"])
def test_handler_loop_resumes_after_a_handler_ends_it(timers, action):
    worker = Worker(timers, concurrency=1)
    child_tasks = []

    async def exit_program():
        sys.exit(1)

    @worker.handler("t")
    async def end_loop(delivery):
        if action == "exit in a task":
            child_tasks.append(asyncio.create_task(exit_program()))
        elif action == "exit in a callback":
            asyncio.get_running_loop().call_soon(sys.exit)
        else:
            asyncio.get_running_loop().stop()
        await asyncio.sleep(0.001)
        child_tasks.clear()

    schedule_due_timers(timers, 3)
    with worker:
        wait_until(lambda: list(timers.list("t")) == [])
        wait_until(lambda: worker.healthy)


@pytest.mark.parametrize("has_due_timer", [False, True])
def test_closing_the_applications_loop_stops_the_worker(timers, has_due_timer):
    worker = create_worker(timers, repr, "async def")
    asyncio.run(worker.__aenter__())
    timers.schedule("t", key="k", delay=0 if has_due_timer else "1h")
    assert "event loop of the async def handlers was closed" in str(worker._stopped.exception(20))
    record = timers.get("t", "k")
    assert record.state == "pending"
    assert record.attempt == 0


def test_delivery_whose_task_is_cancelled_before_it_starts_is_delivered_again(timers, monkeypatch):
    monkeypatch.setattr("tickwheel.durable._worker.handler_tasks.CHECK_INTERVAL_SECONDS", 0.01)
    attempts = []

    async def main():
        async with create_worker(timers, lambda delivery: attempts.append(delivery.attempt), "async def"):
            timers.schedule("t", delay=0)
            while not (handler_tasks := asyncio.all_tasks() - {asyncio.current_task()}):
                await asyncio.sleep(0)
            handler_tasks.pop().cancel()
            assert attempts == []
            await asyncio.to_thread(wait_until, lambda: attempts)

    asyncio.run(main())
    assert attempts == [1]


@both_handler_types
@pytest.mark.usefixtures("short_stall_timeout")
def test_hung_handlers_make_the_worker_unhealthy_and_their_stacks_are_logged(
    timers, unblock_event, warning_log, handler_type
):
    def hang_on_thread(delivery):
        unblock_event.wait()

    async def hang_in_nested_coroutine():
        while not unblock_event.is_set():
            await asyncio.sleep(0.05)

    async def hang_on_loop(delivery):
        await hang_in_nested_coroutine()

    worker = Worker(timers, concurrency=2)
    worker.handler("t")(hang_on_thread if handler_type == "def" else hang_on_loop)
    schedule_due_timers(timers, 5)
    with worker:
        wait_until(lambda: "no handler has finished" in warning_log.text)
        wait_until(lambda: not worker.healthy)
        unblock_event.set()
        wait_until(lambda: worker.healthy)
    assert ("in hang_on_thread" if handler_type == "def" else "in hang_in_nested_coroutine") in warning_log.text


@pytest.fixture
def short_stall_timeout(monkeypatch):
    """A stall is normally a lease long. The lease itself stays long, so that a stalled test process cannot lose it."""
    initialize = StallDetector.__init__
    monkeypatch.setattr(StallDetector, "__init__", lambda *args: initialize(*args[:-1], 0.3))


@pytest.mark.usefixtures("short_stall_timeout")
def test_long_handler_is_not_a_stall_while_no_timer_is_waiting(timers, warning_log):
    timers.schedule("t", key="k", delay=0)
    timers.schedule("unhandled", delay=0)
    with create_worker(timers, lambda delivery: time.sleep(1), concurrency=1):
        wait_until(lambda: timers.get("t", "k") is None)
    assert "unhealthy" not in warning_log.text


@pytest.mark.parametrize("fault", ["error", "no reply"])
def test_worker_that_starts_during_an_outage_is_unhealthy_until_it_ends(timers, monkeypatch, unblock_event, fault):
    async def ping_during_outage(call):
        while not unblock_event.is_set():
            if fault == "error":
                raise StoreUnavailable("the store is full")
            await asyncio.sleep(0.01)
        return await call()

    intercept_backend(monkeypatch, "ping", ping_during_outage)
    with create_worker(timers, repr) as worker:
        assert not worker.healthy
        unblock_event.set()
        wait_until(lambda: worker.healthy)
