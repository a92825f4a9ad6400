"""A client that is shared by threads, tasks and processes, and then closed."""

import asyncio
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.durable.conformance.helpers import (
    assert_counts,
)
from tests.support.transports import use_after_fork
from tickwheel.durable import AsyncTimers, Timers


def test_threads_can_share_a_client(timers):
    def schedule_reset_and_cancel(key):
        assert timers.schedule("t", key=key, delay=60).key == key
        assert timers.reset("t", key, delay=9) is True
        assert timers.cancel("t", key) is True

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(schedule_reset_and_cancel, map(str, range(100))))
    assert_counts(timers)


def test_tasks_can_share_an_async_client(store):
    async def main():
        async with AsyncTimers(store) as client:
            records = await asyncio.gather(
                *[client.schedule("t", index, key=str(index), delay=0) for index in range(100)]
            )
            assert [record.payload for record in records] == list(range(100))
            assert sum(await asyncio.gather(*[client.cancel("t", "0") for _ in range(9)])) == 1
            assert len([record async for record in client.list("t")]) == 99
            assert await client.ack(await client.claim("t", wait=1, limit=1)) == []
            assert (await client.stats())["t"].pending == 98

    asyncio.run(main())


def test_async_client_works_on_one_event_loop_after_another(store):
    client = AsyncTimers(store)
    for key in "abc":
        assert asyncio.run(client.schedule("t", key=key, delay=60)).key == key
    assert asyncio.run(client.cancel_many("t", ["a", "b", "c"])) == 3
    asyncio.run(client.close())


def test_client_works_in_parent_and_children_after_fork(timers):
    def run_child(timers, child_index):
        # A claim is also tried when its wait times out, so SIGALRM kills the child long before that.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        for index in range(20):
            timers.schedule("t", key=f"{child_index}-{index}", delay=0)
        topic = f"child-{child_index}"
        assert timers.claim(topic, wait=0.01) == []  # From now on, only the child's own listener can wake a claim.
        timers.schedule(topic, delay=0.01)
        assert len(timers.claim(topic, wait="1h")) == 1

    timers.claim("t", wait=0.01)  # starts the client's threads, which a child does not inherit
    child_pids = []
    for child_index in range(3):
        pid = os.fork()
        if pid == 0:
            try:
                with use_after_fork(timers) as child_timers:
                    run_child(child_timers, child_index)
                os._exit(0)
            finally:
                os._exit(1)
        child_pids.append(pid)
    assert [os.waitpid(pid, 0)[1] for pid in child_pids] == [0, 0, 0]
    assert len({delivery.id for delivery in timers.claim("t")}) == 60


def test_close_ends_waiting_claims_and_stops_threads(open_client, monkeypatch):
    monkeypatch.setattr("tickwheel.durable._backend.due_notifier.JOIN_TIMEOUT_SECONDS", 20)
    initial_threads = set(threading.enumerate())
    with open_client() as timers, ThreadPoolExecutor() as pool:
        claim = pool.submit(timers.claim, "t", wait=30)
        time.sleep(0.1)
        timers.close()
        with pytest.raises(RuntimeError, match="closed"):
            claim.result(10)
        with pytest.raises(RuntimeError, match="closed"):
            timers.stats()
    assert set(threading.enumerate()) <= initial_threads


@pytest.mark.parametrize("client_type", [Timers, AsyncTimers])
def test_unused_client_starts_no_thread(store, client_type):
    initial_threads = set(threading.enumerate())
    client = client_type(store)
    assert set(threading.enumerate()) <= initial_threads, client
