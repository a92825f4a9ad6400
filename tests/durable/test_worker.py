import asyncio
import contextlib
import contextvars
import functools
import gc
import sys
import threading
import time
from collections import Counter
from datetime import UTC, datetime

import pytest

from tests.durable.worker_helpers import both_handler_types, create_worker, schedule_due_timers, sqlite_only
from tests.support.subprocesses import run_python_source
from tests.support.waiting import wait_until
from tickwheel import GiveUp, Retry
from tickwheel.durable import AsyncTimers, Timers, Worker


@pytest.mark.usefixtures("no_fallback_poll")
@both_handler_types
def test_two_workers_run_each_timer_once_and_never_early(timers, store, handler_type):
    runs = []

    def handle(delivery):
        runs.append((delivery, datetime.now(UTC)))

    timers.schedule("unhandled", delay=0)
    with (
        Timers(store) as first_client,
        Timers(store) as second_client,
        create_worker(first_client, handle, handler_type),
        create_worker(second_client, handle, handler_type),
    ):
        # The workers are idle between batches, so only a notification from the store can start the next batch.
        for first_key in range(0, 3000, 1000):
            items = [{"key": str(first_key + index), "delay": index / 10_000} for index in range(1000)]
            timers.schedule_many("t", items)
            wait_until(lambda: len(runs) >= first_key + 1000)  # noqa: B023
    assert sorted(int(delivery.key) for delivery, _ in runs) == list(range(3000))
    assert {delivery.attempt for delivery, _ in runs} == {1}
    assert [delivery.key for delivery, started_at in runs if started_at < delivery.due] == []
    stats = timers.stats()
    assert {topic: counts.pending for topic, counts in stats.items()} == {"t": 0, "unhandled": 1}
    assert {topic: counts.running for topic, counts in stats.items()} == {"t": 0, "unhandled": 0}


def test_lease_starts_at_the_claim_and_is_renewed_while_a_handler_blocks(timers, monkeypatch):
    """The wait for the due time and the handlers each last longer than the lease."""
    # Frequent renewals let the lease survive a stall of this process for almost its whole duration.
    monkeypatch.setattr("tickwheel.durable._worker.lease_renewer.RENEWALS_PER_LEASE", 20)
    attempts_by_topic = {"def": [], "async": []}

    def block_thread(delivery):
        attempts_by_topic[delivery.topic].append(delivery.attempt)
        time.sleep(2.4)

    async def block_loop(delivery):
        block_thread(delivery)

    first_worker, second_worker = (Worker(timers, lease=2) for _ in range(2))
    for topic, handler in (("def", block_thread), ("async", block_loop)):
        first_worker.handler(topic)(handler)
        second_worker.handler(topic)(handler)
        timers.schedule(topic, key="k", delay=2.1)
    with first_worker, second_worker:
        wait_until(lambda: all(timers.get(topic, "k") is None for topic in attempts_by_topic))
    assert attempts_by_topic == {"def": [1], "async": [1]}


@pytest.mark.usefixtures("no_fallback_poll")
def test_handler_can_replace_its_own_timer(timers):
    payloads = []

    def handle(delivery):
        if delivery.payload < 3:
            timers.schedule("t", delivery.payload + 1, key="k", delay=0)
        time.sleep(0.02)
        payloads.append(delivery.payload)

    timers.schedule("t", 0, key="k", delay=0)
    with create_worker(timers, handle):
        wait_until(lambda: len(payloads) == 4)
    assert payloads == [0, 1, 2, 3]


@sqlite_only
@both_handler_types
@pytest.mark.parametrize("error_type", [KeyError, SystemExit, asyncio.CancelledError, StopIteration])
def test_any_exception_fails_the_attempt_even_if_on_error_raises(timers, handler_type, error_type):
    reported_attempts = []

    def handle(delivery):
        raise error_type

    def on_error(delivery, error):
        reported_attempts.append(delivery.attempt)
        raise ValueError("raised by on_error")

    timers.schedule("t", key="k", delay=0, retry=Retry(3, delay=0))
    with create_worker(timers, handle, handler_type, on_error=on_error):
        wait_until(lambda: timers.get("t", "k").state == "dead")
    assert reported_attempts == [1, 2, 3]


@sqlite_only
def test_def_handler_that_returns_a_coroutine_fails_the_attempt(timers):
    timers.schedule("t", key="k", delay=0, retry=Retry(1))
    assert create_worker(timers, lambda delivery: asyncio.sleep(0)).run_due() == 1
    assert "make it an async def" in timers.get("t", "k").error


@sqlite_only
def test_concurrency_limit_is_shared_by_def_and_async_handlers(timers):
    worker = Worker(timers, concurrency=3)
    running_ids = set()
    running_counts = []

    @worker.handler("t")
    def handle_on_thread(delivery):
        running_ids.add(delivery.id)
        running_counts.append(len(running_ids))
        time.sleep(0.005)
        running_ids.remove(delivery.id)

    @worker.handler("u")
    async def handle_on_loop(delivery):
        running_ids.add(delivery.id)
        running_counts.append(len(running_ids))
        await asyncio.sleep(0.005)
        running_ids.remove(delivery.id)

    schedule_due_timers(timers, 60)
    schedule_due_timers(timers, 60, "u")
    with worker:
        wait_until(lambda: len(running_counts) == 120)
    assert max(running_counts) == 3


@sqlite_only
def test_backlog_in_one_topic_does_not_starve_another(timers):
    handled_topics = []

    def handle_slowly(delivery):
        handled_topics.append("t")
        time.sleep(0.001)

    worker = create_worker(timers, handle_slowly, concurrency=2)
    worker.handler("u")(lambda delivery: handled_topics.append("u"))
    schedule_due_timers(timers, 5000)
    schedule_due_timers(timers, 5, "u")
    with worker:
        wait_until(lambda: handled_topics.count("u") == 5)
    assert len(handled_topics) < 2500


def test_prefetched_deliveries_that_cannot_start_are_released_without_using_an_attempt(timers, unblock_event):
    started_keys = []

    def handle(delivery):
        started_keys.append(delivery.key)
        if len(started_keys) > 1500:
            unblock_event.wait()

    schedule_due_timers(timers, 6000)
    with create_worker(timers, handle, concurrency=2):
        wait_until(lambda: len(started_keys) == 1502 and timers.stats()["t"].running == 2)
        assert {record.attempt for record in timers.list("t", "pending")} == {0}
        unblock_event.set()
    stats = timers.stats()["t"]
    assert stats.running == 0
    assert stats.pending + len(started_keys) == 6000


@sqlite_only
def test_final_attempts_are_not_prefetched(timers):
    leased_counts = []
    schedule_due_timers(timers, 200, retry=Retry(1))
    with create_worker(timers, lambda delivery: leased_counts.append(timers.stats()["t"].running), concurrency=2):
        wait_until(lambda: len(leased_counts) == 200)
    assert max(leased_counts) <= 2


@sqlite_only
def test_final_attempts_that_follow_a_prefetched_backlog_are_not_prefetched(timers):
    leased_counts = []
    timers.schedule_many("t", [{"delay": 0}] * 3000)
    schedule_due_timers(timers, 300, payload="final", retry=Retry(1))

    def handle(delivery):
        if delivery.payload == "final":
            leased_counts.append(sum(record.payload == "final" for record in timers.list("t", "running")))

    with create_worker(timers, handle, concurrency=2):
        wait_until(lambda: len(leased_counts) > 20)
    assert max(leased_counts) <= 2


@sqlite_only
def test_stop_waits_for_handlers_only_until_the_grace_period_ends(timers, unblock_event, warning_log):
    worker = Worker(timers)
    started_topics = []

    @worker.handler("short")
    def finish_within_grace(delivery):
        started_topics.append(delivery.topic)
        time.sleep(0.1)

    @worker.handler("blocked")
    def block_thread(delivery):
        started_topics.append(delivery.topic)
        unblock_event.wait()

    @worker.handler("suspended")
    async def suspend_task(delivery):
        started_topics.append(delivery.topic)
        await asyncio.sleep(100)

    for topic in worker.topics:
        timers.schedule(topic, key="k", delay=0)
    worker.start()
    wait_until(lambda: len(started_topics) == 3)
    assert worker.healthy
    worker.stop(grace=2)
    assert not worker.healthy
    assert timers.get("short", "k") is None
    assert timers.get("blocked", "k").state == "running"
    cancelled_record = timers.get("suspended", "k")
    assert cancelled_record.state == "pending"
    assert cancelled_record.error == "CancelledError: the worker was stopped"
    assert "1 runs unfinished" in warning_log.text


@sqlite_only
@both_handler_types
def test_stop_with_zero_grace_releases_every_unstarted_delivery(timers, handler_type):
    started_keys = set()
    schedule_due_timers(timers, 60_000)
    for _ in range(15):
        worker = create_worker(timers, lambda delivery: started_keys.add(delivery.key), handler_type)
        previous_count = len(started_keys)
        worker.start()
        wait_until(lambda: len(started_keys) > previous_count + 50)  # noqa: B023
        worker.stop(0)
        assert {record.key for record in timers.list("t", "running")} <= started_keys


@sqlite_only
def test_stopped_worker_can_restart_and_leaks_no_threads(store):
    initial_threads = set(threading.enumerate())
    deliveries = []
    with Timers(store) as timers:
        worker = create_worker(timers, deliveries.append)
        for expected_count in (50, 100):
            schedule_due_timers(timers, 50)
            with worker:
                wait_until(lambda: len(deliveries) == expected_count)  # noqa: B023
    wait_until(lambda: set(threading.enumerate()) <= initial_threads)


@sqlite_only
def test_handler_can_stop_its_own_worker(timers):
    worker = create_worker(timers, lambda delivery: worker.stop())
    timers.schedule("t", key="k", delay=0)
    worker.run()
    assert timers.get("t", "k") is None


@sqlite_only
def test_stop_during_a_restart_stops_the_worker(timers, monkeypatch):
    ping_started = threading.Event()

    async def ping_slowly(backend):
        ping_started.set()
        await asyncio.sleep(0.1)

    worker = create_worker(timers, print)
    worker.start()
    worker.stop()
    monkeypatch.setattr(type(timers._backend), "ping", ping_slowly)
    run_thread = threading.Thread(target=worker.run)
    run_thread.start()
    ping_started.wait()
    worker.stop()
    run_thread.join(10)
    assert not run_thread.is_alive()


def test_async_with_runs_async_handlers_on_the_callers_loop_with_context_timeout_and_hooks(store):
    variable = contextvars.ContextVar("variable")
    loops_by_topic = {"t": [], "u": []}
    variable_values = []
    error_types = []
    around_call_counts = Counter()

    @contextlib.contextmanager
    def around(delivery):
        around_call_counts[delivery.topic] += 1
        yield

    def on_error(delivery, error):
        error_types.append(type(error))

    async def handle_on_loop(delivery):
        loops_by_topic["t"].append(asyncio.get_running_loop())
        variable_values.append(variable.get())
        variable.set("set by a handler")
        await asyncio.sleep(delivery.payload)

    def handle_on_thread(delivery):
        loops_by_topic["u"].append(asyncio._get_running_loop())
        raise GiveUp

    async def main():
        async with AsyncTimers(store) as timers:
            worker = Worker(timers, 1, around=around, on_error=on_error)
            worker.handler("t", timeout="50ms")(handle_on_loop)
            worker.handler("u")(handle_on_thread)
            variable.set("set by the application")
            await timers.schedule_many(
                "t", [{"payload": sleep_seconds, "delay": 0, "retry": Retry(1)} for sleep_seconds in (0, 9, 0)]
            )
            await timers.schedule("u", delay=0)
            async with worker, asyncio.timeout(20):
                while len(variable_values) < 3 or len(error_types) < 2:
                    await asyncio.sleep(0.005)
            stored_errors = [record.error async for record in timers.list("t")]
        assert stored_errors == ["TimeoutError: handler exceeded timeout=0.05 s"]
        assert loops_by_topic == {"t": [asyncio.get_running_loop()] * 3, "u": [None]}

    asyncio.run(main())
    assert variable_values == ["set by the application"] * 3
    assert Counter(error_types) == {TimeoutError: 1, GiveUp: 1}
    assert around_call_counts == {"t": 3, "u": 1}


@sqlite_only
def test_system_exit_on_the_applications_loop_propagates_and_fails_the_attempt(timers, caplog):
    async def main():
        async with create_worker(timers, lambda delivery: sys.exit(3), "async def"):
            await asyncio.sleep(20)

    timers.schedule("t", key="k", delay=0)
    with pytest.raises(SystemExit):
        asyncio.run(main())
    record = timers.get("t", "k")
    assert record.state == "pending"
    assert "exited" in record.error
    gc.collect()
    assert "never retrieved" not in caplog.text


@sqlite_only
def test_child_forked_by_a_handler_inherits_neither_the_worker_nor_its_signal_handlers(store):
    process = run_python_source(f"""
        import os, signal, time
        from tickwheel.durable import Timers, Worker
        timers = Timers({store!r})
        worker = Worker(timers)
        @worker.handler("t")
        def fork_child(delivery):
            child_pid = os.fork()
            if child_pid == 0:
                worker.stop()
                print("healthy in child:", worker.healthy, flush=True)
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(20)
            print("child terminated:", os.waitpid(child_pid, 0)[1] == signal.SIGTERM)
            worker.stop()
        timers.schedule("t", delay=0.1)
        worker.run()
    """)
    assert process.stdout == "healthy in child: False\nchild terminated: True\n", process.stderr


@sqlite_only
def test_invalid_configuration_raises_a_descriptive_error(timers):
    def generator_handler(delivery):
        yield

    worker = Worker(timers)
    with pytest.raises(RuntimeError, match="no handlers"):
        worker.start()
    with pytest.raises(ValueError, match="concurrency"):
        worker.handler("t", concurrency=0)(print)
    with pytest.raises(TypeError, match="is a generator"):
        worker.handler("t")(generator_handler)
    worker.handler("t")(print)
    with pytest.raises(ValueError, match="already has a handler"):
        worker.handler("t")(print)
    with pytest.raises(ValueError, match="concurrency"):
        Worker(timers, concurrency=0)


@sqlite_only
def test_each_async_delivery_has_its_own_task(timers):
    tasks = []
    schedule_due_timers(timers, 200)
    with create_worker(timers, lambda delivery: tasks.append(asyncio.current_task()), "async def"):
        wait_until(lambda: len(tasks) == 200)
    assert len(set(tasks)) == 200


@sqlite_only
def test_handler_that_cancels_its_own_task_affects_no_other_delivery(timers):
    worker = Worker(timers, concurrency=1)

    @worker.handler("t")
    async def cancel_own_task(delivery):
        await asyncio.sleep(0)
        asyncio.current_task().cancel()

    schedule_due_timers(timers, 50, retry=Retry(1))
    with worker:
        wait_until(lambda: {record.state for record in timers.list("t")} <= {"dead"})
    assert timers.stats()["t"].dead == 0


@contextlib.asynccontextmanager
async def wrap_asynchronously(delivery):
    yield


class AsyncOnlyManager:
    def __init__(self, delivery):
        self.delivery = delivery

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exc_info):
        return False


class AsyncManagerFactory:
    @contextlib.asynccontextmanager
    async def __call__(self, delivery):
        yield


@pytest.mark.parametrize(
    "around",
    [
        wrap_asynchronously,
        functools.partial(wrap_asynchronously),
        AsyncOnlyManager,
        AsyncManagerFactory(),
        AsyncManagerFactory().__call__,
    ],
    ids=["function", "partial", "class", "callable", "method"],
)
def test_async_around_is_rejected_for_a_def_handler_and_accepted_for_an_async_one(manual_clock_timers, around):
    with pytest.raises(TypeError, match="cannot wrap the def handler"):
        create_worker(manual_clock_timers, print, around=around)
    deliveries = []
    manual_clock_timers.schedule("t", delay=0)
    create_worker(manual_clock_timers, deliveries.append, "async def", around=around).run_due()
    assert len(deliveries) == 1


def test_async_around_that_is_undetectable_at_registration_fails_the_attempt_with_the_cause(manual_clock_timers):
    manual_clock_timers.schedule("t", key="k", delay=0)
    create_worker(manual_clock_timers, print, around=lambda delivery: AsyncOnlyManager(delivery)).run_due()
    assert "around returns an asynchronous context manager" in manual_clock_timers.get("t", "k").error


def test_run_due_async_runs_each_async_delivery_in_a_task_on_the_callers_loop(store):
    tasks = []
    loops_of_def_handlers = []

    async def main():
        async with AsyncTimers(store) as timers:
            worker = create_worker(timers, lambda delivery: tasks.append(asyncio.current_task()), "async def")
            worker.handler("u")(lambda delivery: loops_of_def_handlers.append(asyncio._get_running_loop()))
            for topic, delay in (("t", 0), ("t", 0), ("u", 0), ("t", "1h")):
                await timers.schedule(topic, delay=delay)
            assert await worker.run_due_async() == 3
            assert (await timers.stats())["t"].pending == 1
        assert {task.get_loop() for task in tasks} == {asyncio.get_running_loop()}
        assert len(set(tasks) - {asyncio.current_task()}) == 2

    asyncio.run(main())
    assert loops_of_def_handlers == [None]


@sqlite_only
def test_cancelling_run_due_async_cancels_the_handler_and_releases_its_delivery(timers):
    worker = Worker(timers, on_error=lambda delivery, error: None)
    handler_started = asyncio.Event()

    @worker.handler("t")
    async def wait_forever(delivery):
        handler_started.set()
        await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(worker.run_due_async())
        await handler_started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    timers.schedule("t", key="k", delay=0)
    asyncio.run(main())
    assert timers.get("t", "k").state == "pending"
