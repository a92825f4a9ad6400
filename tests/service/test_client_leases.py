"""The Python client's claims and leases, when a response is lost or the caller is cancelled."""

import asyncio
import secrets
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.service.http_client import create_http_client
from tests.support.waiting import wait_until
from tickwheel.durable import AsyncTimers, StoreUnavailable, Timers, Worker
from tickwheel.durable._http import backend as http_backend
from tickwheel.durable._http.receipts import MAX_RECEIPTS_PER_REQUEST
from tickwheel.durable._internal import get_backend, group_receipts, run_sync

pytestmark = pytest.mark.parametrize("store", ["http"], indirect=True)


def assert_timer_is_unclaimed(timers):
    record = timers.get("t", "k")
    assert record.state == "pending"
    assert record.attempt == 0


async def start_held_call(proxy, coroutine):
    """Return the task once the service has replied. The caller holds the proxy's replies."""
    task = asyncio.create_task(coroutine)
    await asyncio.to_thread(wait_until, lambda: proxy.held_reply_count)
    return task


def test_claim_whose_response_is_lost_returns_the_same_deliveries(proxied_timers, proxy):
    proxied_timers.schedule_many("t", [{"key": key, "delay": 0} for key in "ab"])
    proxy.drop_next_reply(b"/v1/claim")
    (delivery,) = proxied_timers.claim("t", limit=1)
    assert proxy.dropped_reply_count == 1
    assert delivery.attempt == 1
    assert proxied_timers.stats()["t"].claims == 1
    assert proxied_timers.ack(delivery) == []


@pytest.mark.parametrize(("method", "arguments"), [("ack", []), ("fail", ["error"]), ("release", []), ("renew", [])])
def test_lease_operation_whose_response_is_lost_reports_only_stale_receipts(proxied_timers, proxy, method, arguments):
    proxied_timers.schedule_many("t", [{"delay": 0}] * 2)
    stale_delivery, held_delivery = proxied_timers.claim("t")
    proxied_timers.ack(stale_delivery)
    proxy.drop_next_reply()
    assert getattr(proxied_timers, method)([stale_delivery, held_delivery], *arguments) == [stale_delivery.receipt]
    assert proxy.dropped_reply_count == 1


def test_resent_claim_omits_delivery_whose_lease_was_lost(store, timers):
    timers.schedule_many("t", [{"delay": 0}] * 2)
    body = {"topics": ["t"], "request_id": {"slot": secrets.token_hex(8), "sequence": 1}}
    with create_http_client(store) as client:
        lost_delivery, held_delivery = client.post("/v1/claim", json=body).json()["deliveries"]
        client.post("/v1/release", json={"receipts": {"t": [lost_delivery["receipt"]]}})
        assert client.post("/v1/claim", json=body).json()["deliveries"] == [held_delivery]


def test_release_unless_superseded_keeps_the_lease_of_a_cancelled_timer(timers):
    timers.schedule_many("t", [{"key": key, "delay": 0} for key in ("cancelled", "k")])
    deliveries = {delivery.key: delivery for delivery in timers.claim("t")}
    assert not timers.cancel("t", "cancelled")
    kept_receipts = run_sync(get_backend(timers).release_unless_superseded(group_receipts(deliveries.values())))
    assert kept_receipts == [deliveries["cancelled"].receipt]
    assert_timer_is_unclaimed(timers)


def test_request_count_does_not_depend_on_topic_count(timers, proxy):
    topics = [f"topic-{index}" for index in range(20_000)]
    for topic in topics[::1000]:
        timers.schedule(topic, delay=0)
    with Timers(proxy.url) as proxied_timers:
        deliveries = proxied_timers.claim(topics)
        assert len(deliveries) == 20
        assert proxied_timers.renew(deliveries) == []
        assert proxied_timers.ack(deliveries) == []
    assert proxy.round_trip_count == 3


def test_receipts_of_several_topics_are_split_into_requests(timers):
    timer_count = MAX_RECEIPTS_PER_REQUEST * 3 // 4
    for topic in "abc":
        timers.schedule_many(topic, [{"delay": 0}] * timer_count)
    deliveries = timers.claim(list("abc"), limit=3 * timer_count, lease="1h")
    assert len(deliveries) == 3 * timer_count
    assert timers.ack(deliveries) == []
    assert sorted(timers.ack(deliveries)) == sorted(delivery.receipt for delivery in deliveries)


def test_claim_waits_longer_than_one_long_poll(proxied_timers, proxy, timers, monkeypatch):
    monkeypatch.setattr(http_backend, "LONG_POLL_SECONDS", 0.01)
    with ThreadPoolExecutor() as executor:
        claim = executor.submit(proxied_timers.claim, "t", wait=30)
        wait_until(lambda: proxy.round_trip_count > 4)
        timers.schedule("t", key="k", delay=0)
        assert [delivery.key for delivery in claim.result()] == ["k"]


def test_renewal_times_out_while_other_calls_still_wait(proxied_timers, proxy, monkeypatch):
    monkeypatch.setattr("tickwheel.durable._http.transport.RESPONSE_MARGIN_SECONDS", 60)
    proxied_timers.schedule("t", delay=0)
    deliveries = proxied_timers.claim("t")
    with ThreadPoolExecutor() as executor:
        with proxy.stall():
            ping = executor.submit(proxied_timers.ping)
            with pytest.raises(StoreUnavailable, match="timed out"):
                proxied_timers.renew(deliveries, lease=1)
            assert not ping.done()
        ping.result()


def test_renewal_does_not_wait_for_other_calls(proxied_timers, proxy, monkeypatch):
    monkeypatch.setattr("tickwheel.durable._backend.protocol.STORE_TIMEOUT_SECONDS", 60)  # so that no ping times out
    call_count = 110  # above aiohttp's default connection limit
    proxied_timers.schedule("t", delay=0)
    deliveries = proxied_timers.claim("t")
    with ThreadPoolExecutor(call_count) as executor, proxy.hold_replies(b"/v1/ping"):
        pings = [executor.submit(proxied_timers.ping) for _ in range(call_count)]
        wait_until(lambda: proxy.held_reply_count >= call_count)
        assert proxied_timers.renew(deliveries, "5m") == []
        assert [ping.exception() for ping in pings if ping.done()] == []


@pytest.mark.parametrize("wait", [0, 30])
def test_cancelled_claim_is_released_before_close_returns(timers, proxy, wait):
    async def cancel_claim():
        async with AsyncTimers(proxy.url) as async_timers:
            with proxy.hold_replies():
                task = await start_held_call(proxy, async_timers.claim("t", wait=wait, lease="1h"))
                task.cancel()
                await asyncio.wait([task])
            assert task.cancelled()
        assert_timer_is_unclaimed(timers)

    timers.schedule("t", key="k", delay=0)
    asyncio.run(cancel_claim())
    assert timers.stats()["t"].claims == 1


def test_claim_cancelled_after_any_loop_iteration_leaves_nothing_leased(store, timers):
    async def cancel_claim(iteration_count):
        """False if the claim returned first."""
        async with AsyncTimers(store) as async_timers:
            await async_timers.ping()
            task = asyncio.create_task(async_timers.claim("t", lease="1h"))
            for _ in range(iteration_count):
                await asyncio.sleep(0)
                timers.ping()  # lets the service respond before the next iteration
            return task.cancel()

    timers.schedule("t", key="k", delay=0)
    iteration_count = 0
    while asyncio.run(cancel_claim(iteration_count)):
        assert_timer_is_unclaimed(timers)
        iteration_count += 1
    assert iteration_count > 3


def test_claim_in_flight_when_its_loop_shuts_down_is_released(timers, proxy):
    timers.schedule("t", key="k", delay=0)
    async_timers = AsyncTimers(proxy.url)
    with proxy.hold_replies():
        asyncio.run(start_held_call(proxy, async_timers.claim("t", lease="1h")))
    asyncio.run(async_timers.close())
    assert_timer_is_unclaimed(timers)


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, TimeoutError])
def test_claim_interrupted_by_a_signal_handler_is_released(timers, proxy, error_type):
    def raise_error(*_):
        raise error_type

    def interrupt_claim():
        wait_until(lambda: proxy.held_reply_count)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    timers.schedule("t", key="k", delay=0)
    previous_handler = signal.signal(signal.SIGUSR1, raise_error)
    try:
        with Timers(proxy.url) as proxied_timers, proxy.hold_replies(), ThreadPoolExecutor() as executor:
            executor.submit(interrupt_claim)
            with pytest.raises(error_type):
                proxied_timers.claim("t", lease="1h")
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert_timer_is_unclaimed(timers)


def test_claim_cancelled_while_waiting_takes_no_later_timer(timers, proxy):
    async def cancel_claim():
        async with AsyncTimers(proxy.url) as async_timers:
            task = asyncio.create_task(async_timers.claim("t", wait=30))
            await asyncio.to_thread(wait_until, lambda: proxy.round_trip_count >= 2)
            task.cancel()
            await asyncio.wait([task])
            await async_timers.schedule("t", key="k", delay=0)

    asyncio.run(cancel_claim())
    assert_timer_is_unclaimed(timers)


@pytest.mark.parametrize("method", ["ack", "renew", "release"])
def test_response_of_a_cancelled_call_reaches_no_later_call(timers, proxy, method):
    async def cancel_call():
        async with AsyncTimers(proxy.url) as async_timers:
            deliveries = await async_timers.claim("t")
            with proxy.hold_replies():
                task = await start_held_call(proxy, getattr(async_timers, method)(deliveries))
                task.cancel()
                await asyncio.wait([task])
            assert task.cancelled()
            await async_timers.schedule("u", key="later", delay=0)
            assert [delivery.key for delivery in await async_timers.claim("u")] == ["later"]

    timers.schedule("t", delay=0)
    asyncio.run(cancel_call())


def test_worker_runs_a_timer_although_its_long_poll_gets_no_response(timers, proxy, monkeypatch):
    monkeypatch.setattr("tickwheel.durable._worker.due_topics.WAIT_TIMEOUT_SECONDS", 0.1)
    deliveries = []
    timers.schedule("t", key="k", delay=0)
    with Timers(proxy.url) as proxied_timers, proxy.hold_replies(b"/v1/wait"):
        worker = Worker(proxied_timers)
        worker.handler("t")(deliveries.append)
        with worker:
            wait_until(lambda: deliveries)
    assert [(delivery.key, delivery.attempt) for delivery in deliveries] == [("k", 1)]


def test_claim_whose_response_never_arrives_is_resent(proxied_timers, proxy, monkeypatch):
    monkeypatch.setattr(http_backend, "CLAIM_RESEND_SECONDS", 1.0)
    proxied_timers.schedule("t", key="k", delay=0)
    with ThreadPoolExecutor() as pool:
        with proxy.hold_replies(b"/v1/claim"):
            claim = pool.submit(proxied_timers.claim, "t")
            wait_until(lambda: proxy.held_reply_count and proxy.connection_count > 1)
        (delivery,) = claim.result()
    assert delivery.attempt == 1
