"""How a worker renews, releases and ends its leases, also when the store is slow or a timer is cancelled."""

import asyncio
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
from tickwheel import GiveUp, Retry
from tickwheel.durable import StoreUnavailable, Worker
from tickwheel.durable._backend.local import LocalBackend
from tickwheel.durable._client import get_backend
from tickwheel.durable._worker.claim_planner import ClaimPlanner
from tickwheel.durable._worker.completer import MAX_CONCURRENT_FAIL_CALLS


@pytest.fixture
def forced_prefetch(monkeypatch):
    """Make the first claim take 20 timers, whatever the worker's concurrency."""
    plan_claim = ClaimPlanner.plan_claim

    def plan_large_claim(planner, due_topics, unwritten_count):
        if not due_topics:
            return {}, 0
        monkeypatch.setattr(ClaimPlanner, "plan_claim", plan_claim)
        return dict.fromkeys(due_topics, 20), 20

    monkeypatch.setattr(ClaimPlanner, "plan_claim", plan_large_claim)


@sqlite_only
@both_handler_types
@pytest.mark.usefixtures("forced_prefetch")
@pytest.mark.parametrize("cause", ["prefetch timeout", "final attempt", "shutdown"])
def test_delivery_that_cancel_could_not_prevent_starts_instead_of_being_released(
    timers, monkeypatch, unblock_event, handler_type, cause
):
    started_keys = []
    cancel_results = {}
    release_finished = threading.Event()

    def handle(delivery):
        started_keys.append(delivery.key)
        unblock_event.wait()

    async def cancel_before_release(call, receipts):
        if not cancel_results:
            cancel_results.update({key: timers.cancel("t", key) for key in map(str, range(10))})
        superseded_receipts = await call()
        release_finished.set()
        return superseded_receipts

    intercept_backend(monkeypatch, "release_unless_superseded", cancel_before_release)
    if cause != "prefetch timeout":
        monkeypatch.setattr("tickwheel.durable._worker.fetcher.PREFETCH_TIMEOUT_WINDOWS", 1e6)
    schedule_due_timers(timers, 20, retry=Retry(1 if cause == "final attempt" else 20))
    with create_worker(timers, handle, handler_type, concurrency=1) as worker:
        wait_until(lambda: started_keys)
        if cause == "shutdown":
            worker._request_stop(20)
        wait_until(release_finished.is_set)
        unblock_event.set()
    assert not any(cancel_results.values())
    assert set(started_keys) >= set(cancel_results)
    assert len(started_keys) + timers.stats()["t"].pending == 20


@sqlite_only
@pytest.mark.usefixtures("forced_prefetch")
def test_superseded_lease_is_released_if_the_grace_period_ends_before_its_run(
    timers, monkeypatch, unblock_event, warning_log
):
    started_keys = []

    def handle(delivery):
        started_keys.append(delivery.key)
        schedule_due_timers(timers, 20, payload="replacement")
        started_keys.append(delivery.key)
        unblock_event.wait()

    schedule_due_timers(timers, 20)
    monkeypatch.setattr("tickwheel.durable._worker.fetcher.PREFETCH_TIMEOUT_WINDOWS", 1e6)
    monkeypatch.setattr("tickwheel.durable._worker.runtime.SHUTDOWN_FLUSH_TIMEOUT_SECONDS", 20)
    with create_worker(timers, handle, concurrency=1) as worker:
        wait_until(lambda: len(started_keys) == 2)
        worker.stop(0.2)
    assert len(timers.claim("t")) == 19
    assert "could not be started" in warning_log.text


def test_run_due_runs_a_delivery_that_cancel_could_not_prevent(manual_clock_timers):
    """The retry of "t" is claimed and held for the next call, and then the second timer of "u" cancels it."""
    timers = manual_clock_timers
    attempts = []
    cancel_results = []

    def fail(delivery):
        attempts.append(delivery.attempt)
        raise KeyError

    worker = create_worker(timers, fail, on_error=lambda delivery, error: None)

    @worker.handler("u")
    def cancel_retry(delivery):
        if delivery.key == "1":
            cancel_results.append(timers.cancel("t", "k"))

    timers.schedule("t", key="k", delay=0, retry=Retry(delay=0))
    schedule_due_timers(timers, 2, "u")
    assert worker.run_due() == 4
    assert cancel_results == [False]
    assert attempts == [1, 2]


@sqlite_only
def test_leases_are_renewed_while_the_workers_event_loop_is_blocked(timers, monkeypatch, unblock_event):
    renewals = []

    async def record_renewal(call, receipts, lease):
        renewals.append(await call())
        return renewals[-1]

    monkeypatch.setattr("tickwheel.durable._worker.lease_renewer.RENEWALS_PER_LEASE", 300)
    intercept_backend(monkeypatch, "renew", record_renewal)
    timers.schedule("t", delay=0)
    handler_started = threading.Event()
    with create_worker(timers, lambda delivery: (handler_started.set(), unblock_event.wait())) as worker:
        wait_until(handler_started.is_set)
        worker._runtime._supervisor.call_soon_threadsafe(unblock_event.wait, 30)
        start = len(renewals) + 1  # the first call only opens the connection
        wait_until(lambda: len(renewals) >= start + 3)
        unblock_event.set()
    assert renewals[start : start + 3] == [[], [], []]


def test_idle_worker_opens_its_renewal_connection_without_changing_the_store(timers, monkeypatch):
    stale_counts = []
    backend_type = type(get_backend(timers))
    renew = backend_type.renew

    async def record_renewal(*args):
        stale_receipts = await renew(*args)
        stale_counts.append(len(stale_receipts))
        return stale_receipts

    monkeypatch.setattr(backend_type, "renew", record_renewal)
    with create_worker(timers, repr):
        wait_until(lambda: stale_counts)
    assert stale_counts == [1]
    assert timers.stats() == {}


@sqlite_only
@pytest.mark.parametrize("fault", ["slow", "failing"])
def test_result_that_cannot_be_written_delays_no_other_timer(timers, monkeypatch, unblock_event, warning_log, fault):
    """As on a cluster with one stopped node, each write takes effect, and then hangs or raises."""
    deliveries = []

    async def ack_partially(call, receipts):
        stale_receipts = await call()
        while deliveries[0].receipt in receipts["t"] and not unblock_event.is_set():
            if fault == "failing":
                raise StoreUnavailable("one node is stopped")
            await asyncio.sleep(0.01)
        return stale_receipts

    intercept_backend(monkeypatch, "ack", ack_partially)
    timers.schedule("t", key="k", delay=0, retry=Retry(1))
    with create_worker(timers, deliveries.append, concurrency=1) as worker:
        wait_until(lambda: timers.get("t", "k") is None)
        schedule_due_timers(timers, 50, retry=Retry(1))
        wait_until(lambda: list(timers.list("t")) == [])
        unblock_event.set()
        wait_until(lambda: worker.healthy)
    assert len(deliveries) == 51
    assert "leases had expired" not in warning_log.text


@sqlite_only
def test_claims_pause_while_too_many_results_are_unwritten(timers, monkeypatch, unblock_event):
    deliveries = []

    async def fail_until_unblocked(call, receipts):
        if not unblock_event.is_set():
            raise StoreUnavailable("the store is unavailable")
        return await call()

    intercept_backend(monkeypatch, "ack", fail_until_unblocked)
    monkeypatch.setattr("tickwheel.durable._worker.fetcher.MAX_UNWRITTEN_RESULTS", 5)
    schedule_due_timers(timers, 20, retry=Retry(1))
    with create_worker(timers, deliveries.append, concurrency=1):
        wait_until(lambda: len(deliveries) >= 5)
        time.sleep(0.1)
        assert len(deliveries) == 5
        unblock_event.set()
        wait_until(lambda: list(timers.list("t")) == [])
    assert len(deliveries) == 20


@sqlite_only
def test_store_that_fails_every_ping_is_still_drained(timers, monkeypatch):
    failed_operations = set()

    async def report_full_store(call):
        raise StoreUnavailable("the store is full")

    def create_interceptor(name):
        async def fail_once(call, *args):
            if name not in failed_operations:
                failed_operations.add(name)
                raise StoreUnavailable("the store is locked")
            return await call()

        return fail_once

    intercept_backend(monkeypatch, "ping", report_full_store)
    for name in ("wait", "claim", "ack"):
        intercept_backend(monkeypatch, name, create_interceptor(name))
    schedule_due_timers(timers, 5)
    worker = Worker(timers)
    worker.handler("t")(repr)
    with worker:
        wait_until(lambda: list(timers.list("t")) == [])
        wait_until(lambda: not worker.healthy)
    assert failed_operations == {"wait", "claim", "ack"}


@sqlite_only
def test_superseded_delivery_whose_lease_has_expired_does_not_run_beside_its_replacement(timers, monkeypatch):
    """Simulates a worker that is paused for a whole lease, between its claim and the start of the handler."""
    claim = LocalBackend.claim
    claims_during_run = []

    async def claim_and_let_lease_expire(backend, limits_by_topic, limit, *args, **kwargs):
        monkeypatch.setattr(LocalBackend, "claim", claim)
        monkeypatch.setattr(ClaimPlanner, "plan_claim", lambda *args: ({}, 0))
        deliveries = await claim(backend, limits_by_topic, limit, 0, lease=1)
        timers.schedule("t", "replacement", key="k", delay=0)
        await asyncio.sleep(1.1)
        return deliveries

    monkeypatch.setattr(LocalBackend, "claim", claim_and_let_lease_expire)
    monkeypatch.setattr("tickwheel.durable._worker.fetcher.monotonic", lambda: time.monotonic() - 3600)
    timers.schedule("t", key="k", delay=0)
    with create_worker(timers, lambda delivery: claims_during_run.append(timers.claim("t")), lease="1h"):
        wait_until(lambda: claims_during_run)
    assert claims_during_run == [[]]
    assert [delivery.payload for delivery in timers.claim("t")] == ["replacement"]


@sqlite_only
def test_distinct_failures_are_written_with_a_bounded_number_of_concurrent_calls(timers, monkeypatch, unblock_event):
    """Over HTTP, each call in flight has a connection."""
    timer_count = 3 * MAX_CONCURRENT_FAIL_CALLS
    failed_keys = []
    written_failures = []

    def raise_distinct_error(delivery):
        failed_keys.append(delivery.key)
        raise GiveUp(delivery.key)

    async def fail_once_unblocked(call, receipts, failure):
        written_failures.append(failure)
        while not unblock_event.is_set():
            await asyncio.sleep(0.01)
        return await call()

    intercept_backend(monkeypatch, "fail", fail_once_unblocked)
    schedule_due_timers(timers, timer_count)
    with create_worker(timers, raise_distinct_error, on_error=lambda delivery, error: None) as worker:
        wait_until(lambda: len(written_failures) >= MAX_CONCURRENT_FAIL_CALLS)
        wait_until(lambda: len(failed_keys) == timer_count and not worker._runtime._completer.recent_result_count)
        concurrent_call_count = len(written_failures)
        unblock_event.set()
    assert concurrent_call_count == MAX_CONCURRENT_FAIL_CALLS
    errors_by_key = {record.key: record.error for record in timers.list("t", "dead")}
    assert errors_by_key == {str(index): f"GiveUp: {index}" for index in range(timer_count)}
