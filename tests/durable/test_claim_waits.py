"""What wakes a waiting claim, and what a cancelled claim leaves behind.

Two mechanisms would hide a missed wakeup: a claim is also tried when its wait times out, and the fallback poll queries
the store every second. So these claims wait far longer than the tests wait for their results, and the poll is disabled.
"""

import asyncio
import itertools
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
import uvicorn

from tests.support import servers
from tests.support.waiting import wait_until
from tickwheel import GiveUp
from tickwheel.durable import AsyncTimers, Timers
from tickwheel.durable._backend import due_notifier
from tickwheel.durable._backend.due_cache import DueCache
from tickwheel.durable._internal import get_backend
from tickwheel.service._app import create_app
from tickwheel.service._auth import TokenAuthenticator
from tickwheel.service._long_polls import LongPollRunner

LONG_WAIT = "1h"
RESULT_TIMEOUT_SECONDS = 15  # less than the 25 s after which an HTTP client repeats its long poll

sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


pytestmark = pytest.mark.usefixtures("no_fallback_poll")


@pytest.fixture
def service(tmp_path):
    """Replaces the service process behind the `store` fixture with a thread, so that monkeypatching reaches it."""
    path = tmp_path / "service.db"
    with Timers(path) as timers:
        timers.ping()
    service_timers = AsyncTimers(path)
    app = create_app(get_backend(service_timers), LongPollRunner(), TokenAuthenticator(servers.TOKEN, None), [])
    config = uvicorn.Config(app, lifespan="off", ws="none", log_config=None, timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)

    async def serve(listener):
        async with service_timers:
            await server.serve([listener])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=asyncio.run, args=[serve(listener)])
        thread.start()
        yield SimpleNamespace(store=path, url=url)
        server.should_exit = True
        thread.join()


@pytest.fixture
def start_claim():
    """A function that starts a claim on another thread, and returns its future once the claim is waiting."""
    clients = []

    def start(timers):
        clients.append(timers)
        # This caches the topic's next due time, so that the long claim does not query the store until it is woken.
        # It also outlasts the poll that a listener makes when it starts.
        assert timers.claim("t", wait=0.1) == []
        future = pool.submit(timers.claim, "t", wait=LONG_WAIT)
        time.sleep(0.05)
        return future

    with ThreadPoolExecutor() as pool:
        yield start
        for client in clients:
            client.close()  # ends a claim that was never woken


def get_claimed_keys(claim):
    return [delivery.key for delivery in claim.result(RESULT_TIMEOUT_SECONDS)]


def test_claim_returns_when_the_timer_is_due_and_no_earlier(timers):
    scheduled_at = datetime.now(UTC)
    record = timers.schedule("t", delay="150ms")
    assert record.due >= scheduled_at + timedelta(milliseconds=150)
    with ThreadPoolExecutor() as pool, timers:
        (delivery,) = pool.submit(timers.claim, "t", wait=LONG_WAIT).result(RESULT_TIMEOUT_SECONDS)
        assert datetime.now(UTC) >= record.due
    assert delivery.key == record.key
    assert delivery.payload is None


def test_claim_with_nothing_due_returns_no_earlier_than_its_wait(timers):
    start_seconds = time.monotonic()
    assert timers.claim("t", wait=0.05) == []
    assert time.monotonic() - start_seconds >= 0.05


def test_schedule_wakes_a_waiting_claim(timers, store, start_claim):
    timers.schedule("t", key="k", delay="1d")
    claim = start_claim(timers)
    with Timers(store) as producer:
        producer.schedule("t", key="k", delay=0.01)
    assert get_claimed_keys(claim) == ["k"]


def test_reset_wakes_a_waiting_claim(timers, store, start_claim):
    timers.schedule("t", key="k", delay="1d")
    claim = start_claim(timers)
    with Timers(store) as producer:
        producer.reset("t", "k", delay=0.01)
    assert get_claimed_keys(claim) == ["k"]


def test_resume_wakes_a_waiting_claim(timers, store, start_claim):
    timers.pause("t")
    timers.schedule("t", key="k", delay=0)
    claim = start_claim(timers)
    with Timers(store) as producer:
        producer.resume("t")
    assert get_claimed_keys(claim) == ["k"]


def test_replay_wakes_a_waiting_claim(timers, store, start_claim):
    timers.schedule("t", key="k", delay=0)
    timers.fail(timers.claim("t"), GiveUp())
    timers.schedule("t", key="other", delay="1d")
    claim = start_claim(timers)
    with Timers(store) as producer:
        producer.replay("t")
    assert get_claimed_keys(claim) == ["k"]


def test_schedule_wakes_a_waiting_claim_on_an_in_memory_store(start_claim):
    with Timers(":memory:") as timers:
        claim = start_claim(timers)
        timers.schedule("t", key="k", delay=0)
        assert get_claimed_keys(claim) == ["k"]


@sqlite_only
def test_fallback_poll_recovers_from_lost_notification(timers, start_claim, monkeypatch):
    monkeypatch.setattr(due_notifier, "FALLBACK_POLL_INTERVAL_SECONDS", 0.3)
    monkeypatch.setattr("tickwheel.durable._stores.sqlite.notifications.write_to_pipes", lambda *args: None)
    timers.schedule("t", delay="1d")
    claim = start_claim(timers)
    timers.schedule("t", key="k", delay=0)
    assert get_claimed_keys(claim) == ["k"]


@sqlite_only
def test_listener_polls_for_other_clients_without_named_pipes(store, start_claim, monkeypatch):
    monkeypatch.delattr(os, "mkfifo")
    with Timers(store) as timers, Timers(store) as producer:
        claim = start_claim(timers)
        producer.schedule("t", key="k", delay=0)
        assert get_claimed_keys(claim) == ["k"]


def assert_claimed_and_released(timers, timer_count):
    """The lease is an hour long, so only a release makes the timers pending again."""

    def is_released():
        stats = timers.stats()["t"]
        return stats.claims == timer_count and stats.pending == timer_count

    wait_until(is_released, timeout_seconds=RESULT_TIMEOUT_SECONDS)
    assert [delivery.attempt for delivery in timers.claim("t")] == [1] * timer_count


@pytest.fixture
def waiting_event(monkeypatch):
    """Set when a call starts to wait for a due timer; over HTTP, in the service."""
    event = threading.Event()
    original_wait = due_notifier.DueNotifier.wait_until_due

    def record_wait(*args):
        event.set()
        return original_wait(*args)

    monkeypatch.setattr(due_notifier.DueNotifier, "wait_until_due", record_wait)
    return event


def test_claim_cancelled_while_waiting_takes_no_later_timer(timers, store, waiting_event):
    async def main():
        async with AsyncTimers(store) as client:
            task = asyncio.create_task(client.claim("t", wait=LONG_WAIT))
            assert await asyncio.to_thread(waiting_event.wait, RESULT_TIMEOUT_SECONDS)
            await asyncio.sleep(0.05)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            await client.schedule("t", delay=0)
            await asyncio.sleep(0.1)  # time for a claim that is still waiting to take the timer

    asyncio.run(main())
    assert timers.stats()["t"].claims == 0


def test_each_waiting_claim_gets_a_timer_in_turn(timers):
    with ThreadPoolExecutor(5) as pool, timers:
        claims = [pool.submit(timers.claim, ["s", "t"], limit=1, wait=LONG_WAIT) for _ in range(5)]
        for index in range(5):
            timers.schedule("st"[index % 2], key=str(index), delay=0.01)
        assert sorted(key for claim in claims for key in get_claimed_keys(claim)) == list("01234")


@pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)
@pytest.mark.parametrize("method_name", ["record_notification", "evict_idle_topics"], ids=["listener", "poll"])
def test_notifier_task_that_dies_is_restarted(timers, store, start_claim, monkeypatch, warning_log, method_name):
    original_method = getattr(DueCache, method_name)
    errors = [ZeroDivisionError()]
    decreasing_delays = itertools.count(10**6, -1)  # each causes a notification

    def raise_once(*args):
        if errors:
            raise errors.pop()
        return original_method(*args)

    monkeypatch.setattr(DueCache, method_name, raise_once)
    claim = start_claim(timers)
    with Timers(store) as producer:
        wait_until(lambda: not errors, step=lambda: producer.schedule("t", key="k", delay=next(decreasing_delays)))
        wait_until(lambda: "ZeroDivisionError" in warning_log.text)
        producer.schedule("t", key="k", delay=0)
    assert get_claimed_keys(claim) == ["k"]


@sqlite_only
@pytest.mark.parametrize("cancel_first", [True, False], ids=["before the future resolves", "after the future resolves"])
def test_claim_cancelled_as_its_result_reaches_the_loop_releases_its_timers(timers, store, cancel_first, monkeypatch):
    async def main():
        loop = asyncio.get_running_loop()
        call_soon_threadsafe = loop.call_soon_threadsafe

        def resolve_and_cancel(resolve, *args):
            if cancel_first:
                task.cancel()
                resolve(*args)
            else:
                resolve(*args)
                task.cancel()

        async with AsyncTimers(store) as client:
            with monkeypatch.context() as patch:  # The store thread returns the result through this method.
                patch.setattr(
                    loop, "call_soon_threadsafe", lambda *args: call_soon_threadsafe(resolve_and_cancel, *args)
                )
                task = asyncio.create_task(client.claim("t", lease="1h"))
                with pytest.raises(asyncio.CancelledError):
                    await task
            assert_claimed_and_released(timers, timer_count=3)

    timers.schedule_many("t", [{"delay": 0}] * 3)
    asyncio.run(main())
