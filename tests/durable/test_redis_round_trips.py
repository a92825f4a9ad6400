"""How many round trips the Redis store makes, and what a call does when its reply is lost."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partialmethod

import pytest

from tests.support import servers
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until
from tickwheel import GiveUp
from tickwheel.durable import AsyncTimers, Timers, Worker
from tickwheel.durable._stores.redis import primary, scripts, topic_status
from tickwheel.durable._stores.redis.session import RedisSession
from tickwheel.durable._stores.redis.transports import AsyncioTransport, BlockingTransport


@pytest.fixture
def server(tmp_path):
    with servers.RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def proxy(server, monkeypatch):
    monkeypatch.setattr(primary, "RECHECK_INTERVAL_SECONDS", 3600)
    monkeypatch.setattr(primary, "REPLY_TIMEOUT_SECONDS", 20)
    with Proxy(server.url) as proxy:
        yield proxy


@pytest.fixture
def pipeline_sizes(monkeypatch):
    """The script count of each pipeline. The proxy would count a long one as several, if replies overtake its end."""
    monkeypatch.setattr(primary, "REPLY_TIMEOUT_SECONDS", 20)  # a resend would count
    sizes = []

    def record_and_send(transport, send, payload, timeout_seconds):
        if script_count := payload.count(b"EVALSHA"):
            sizes.append(script_count)
        send(transport, payload, timeout_seconds)

    for transport_type in (BlockingTransport, AsyncioTransport):
        monkeypatch.setattr(transport_type, "send", partialmethod(record_and_send, transport_type.send))
    return sizes


@pytest.fixture(params=[1, 24], ids=["1 shard", "24 shards"])
def url(request, server):
    url = f"{server.url}?shards={request.param}"
    with Timers(url) as timers:
        timers.ping()
    return url


def test_concurrent_calls_on_many_topics_and_methods_share_round_trips(url, pipeline_sizes):
    async def main():
        async with AsyncTimers(url) as timers:
            await timers.ping()
            pipeline_sizes.clear()
            calls = []
            for topic in map(str, range(200)):
                calls += [
                    timers.schedule(topic, key="k", cron="0 6 * * *"),
                    timers.reset(topic, "k", delay=9),
                    timers.cancel(topic, "k"),
                    timers.get(topic, "k"),
                ]
            return await asyncio.gather(*calls)

    results = asyncio.run(main())
    assert len(pipeline_sizes) <= 10  # a few batches, each of which reads the time first
    assert results[1::4] == [True] * 200, "calls on one key ran out of order"
    assert results[2::4] == [True] * 200
    assert results[3::4] == [None] * 200


def test_async_calls_start_no_thread(url):
    async def main():
        async with AsyncTimers(url) as timers:
            threads = set(threading.enumerate())
            await asyncio.gather(*[timers.schedule("t", delay=0) for _ in range(10)])
            deliveries = await timers.claim("t")
            assert await timers.renew(deliveries) == []
            assert await timers.ack(deliveries) == []
            assert set(threading.enumerate()) <= threads

    asyncio.run(main())


def test_batch_calls_make_no_round_trip_for_each_topic_shard_or_duplicate_key(url, pipeline_sizes):
    def call_within(max_round_trips, method, *args):
        pipeline_sizes.clear()
        result = method(*args)
        assert 0 < len(pipeline_sizes) <= max_round_trips
        return result

    topics = [f"t{index}" for index in range(60)]
    with Timers(url) as timers:
        for topic in topics:
            timers.schedule_many(topic, [{"key": key, "delay": 0} for key in "ab"])
        call_within(1, timers.schedule_many, "u", [{"key": "k", "payload": index, "delay": 9} for index in range(300)])
        assert [record.payload for record in call_within(1, lambda: list(timers.list("u")))] == [299]
        assert call_within(1, timers.cancel_many, "u", ["k"] * 300) == 1
        assert len(call_within(2, timers.stats)) == 61
        deliveries = call_within(2, timers.claim, topics, 1000)
        assert len(deliveries) == 120
        assert call_within(1, timers.renew, deliveries) == []
        assert call_within(2, timers.fail, deliveries[::2], "failed") == []
        assert call_within(1, timers.ack, deliveries[1::2]) == []


def test_worker_with_many_topics_needs_few_round_trips(url, pipeline_sizes, no_fallback_poll):
    deliveries = []
    with Timers(url) as timers:
        timers.schedule("t999", delay=0)
        worker = Worker(timers)
        for index in range(1000):
            worker.handler(f"t{index}")(deliveries.append)
        with worker:
            wait_until(lambda: deliveries)
            assert len(pipeline_sizes) < 50


def test_stats_of_many_topics_are_read_in_bounded_steps(url, monkeypatch, pipeline_sizes):
    async def schedule_on_each_topic():
        async with AsyncTimers(url) as timers:
            await asyncio.gather(*[timers.schedule(f"t{index}", delay=9) for index in range(5000)])

    asyncio.run(schedule_on_each_topic())
    monkeypatch.setattr(topic_status, "TOPIC_SCAN_COUNT", 50)
    with Timers(url) as timers:
        assert [stats.pending for stats in timers.stats().values()] == [1] * 5000
    assert max(pipeline_sizes) <= 2000


@pytest.mark.parametrize("is_evicting", [False, True], ids=["noeviction", "volatile-lru at maxmemory"])
def test_call_resent_after_a_lost_reply_is_applied_once(server, proxy, is_evicting):
    def call_with_lost_reply(script, method, *args):
        dropped_count = proxy.dropped_reply_count
        proxy.drop_next_reply(script.digest)
        result = method(*args)
        assert proxy.dropped_reply_count == dropped_count + 1
        return result

    with Timers(proxy.url) as timers:
        timers.schedule_many("t", [{"key": key, "delay": 0} for key in "abc"])
        if is_evicting:
            server.client.config_set("maxmemory-policy", "volatile-lru", "maxmemory", 1)
        assert call_with_lost_reply(scripts.DELETE_TIMERS, timers.cancel, "t", "a")
        first, second = call_with_lost_reply(scripts.CLAIM_TIMERS, timers.claim, "t")
        assert first.attempt == 1
        assert call_with_lost_reply(scripts.DELETE_COMPLETED, timers.ack, first) == []
        assert call_with_lost_reply(scripts.END_LEASES, timers.fail, second, GiveUp()) == []
        assert call_with_lost_reply(scripts.REPLAY_DEAD_LETTERS, timers.replay, "t") == 1
        assert timers.stats()["t"].claims == 2
        assert call_with_lost_reply(scripts.DELETE_TIMERS, timers.purge, "t", "all") == 1


@pytest.mark.parametrize("delay", ["1h", "3h"], ids=["earliest", "fast path"])
def test_resent_schedule_does_not_undo_a_later_cancel(server, proxy, delay):
    with Timers(proxy.url) as timers, Timers(server.url) as other_client, ThreadPoolExecutor() as pool:
        timers.schedule("t", delay="2h")
        with proxy.hold_replies(scripts.UPSERT_TIMERS.digest):
            call = pool.submit(timers.schedule, "t", key="k", delay=delay)
            wait_until(lambda: other_client.get("t", "k"))
            record = other_client.get("t", "k")
            assert other_client.cancel("t", "k")
            proxy.cut_connections()
        assert call.result() == record
        assert timers.get("t", "k") is None


def test_resent_claim_delivers_a_timer_that_cancel_reported_as_running(server, proxy, monkeypatch):
    monkeypatch.setattr(scripts, "MAX_ROWS_PER_SCRIPT", 3)
    with Timers(server.url) as producer, Timers(proxy.url) as consumer, ThreadPoolExecutor() as pool:
        producer.schedule_many("t", [{"key": key, "payload": key, "delay": 0} for key in "abcdefghijkl"])
        with proxy.hold_replies(scripts.CLAIM_TIMERS.digest):
            claim = pool.submit(consumer.claim, "t", 11)
            wait_until(lambda: producer.stats()["t"].running == 11)
            assert not producer.cancel("t", "b")
            proxy.cut_connections()
        deliveries = claim.result()
        assert [delivery.payload for delivery in deliveries] == list("abcdefghijk")
        assert {delivery.attempt for delivery in deliveries} == {1}
        assert consumer.ack(deliveries) == []
        assert [record.key for record in producer.list("t")] == ["l"]


def test_claim_of_large_payloads_that_follow_small_ones_is_bounded(server):
    with Timers(server.url) as timers:
        timers.schedule_many("t", [{"delay": 0}] * 2)
        timers.schedule_many("t", [{"delay": 0, "payload": "x" * 250_000}] * 100)
        assert 2 < len(timers.claim("t", limit=400)) < 50  # 8 MiB is 33 of them


def test_memos_of_departed_clients_are_deleted(server):
    state_key = "tickwheel:{1}state"
    expired_memo = bytes(16) + b"\0"  # written at the epoch
    with Timers(server.url) as timers:
        timers.ping()
        server.client.hset(state_key, mapping={f"client{index}:1": expired_memo for index in range(10)})
        wait_until(lambda: server.client.hlen(state_key) == 2, step=lambda: timers.cancel("t", "k"))


def test_claim_that_outlasts_its_lease_delivers_each_key_once(server, monkeypatch):
    monkeypatch.setattr(scripts, "MAX_ROWS_PER_SCRIPT", 2)
    with Timers(server.url) as timers:
        timers.schedule_many("t", [{"key": key, "delay": 0} for key in "ab"])
        deliveries = timers.claim("t", 4, lease=1e-6)
        assert sorted(delivery.key for delivery in deliveries) == ["a", "b"]
        assert min(delivery.attempt for delivery in deliveries) > 1
        assert timers.ack(deliveries) == []
        assert list(timers.list("t")) == []


def test_result_for_a_superseded_lease_changes_nothing_if_the_replacement_is_undone(server, monkeypatch):
    """As when a failover loses the cancellation between the read of the row and the end of its lease."""

    async def get_no_rows(session, topic, keys):
        return [None] * len(keys)

    with Timers(server.url) as timers:
        timers.schedule("t", key="k", every="1h", first=0)
        (delivery,) = timers.claim("t")
        with monkeypatch.context() as patch:
            patch.setattr(RedisSession, "get_rows", get_no_rows)
            assert timers.ack(delivery) == [delivery.receipt]
        assert timers.get("t", "k").state == "running"
