"""The Redis store through server crashes, failovers and slot migrations."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

import pytest

from tests.faults.process_group import ProcessGroup
from tests.support import servers
from tests.support.redis_helpers import TIMEOUT_SECONDS, ListenerSpy, get_schedule_error
from tests.support.waiting import wait_until
from tickwheel.durable import StoreUnavailable, Timers, Worker
from tickwheel.durable._stores.redis.schema import compute_shards

pytestmark = pytest.mark.stress


def migrate_slot(slot, source, target, third_node):
    source_id = source.execute("CLUSTER", "MYID")
    target_id = target.execute("CLUSTER", "MYID")
    target.execute("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.execute("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    while keys := source.execute("CLUSTER", "GETKEYSINSLOT", slot, 1):
        source.execute("MIGRATE", "127.0.0.1", target.port, keys[0], 0, 5000)
        time.sleep(0.01)  # so that clients see the slot partly migrated
    for node in (target, source, third_node):
        node.execute("CLUSTER", "SETSLOT", slot, "NODE", target_id)


def test_server_that_is_loading_its_aof_is_retried_not_refused(tmp_path):
    """While loading, INFO reports aof_enabled:0, which would otherwise raise StoreRefused."""

    def is_loading():
        return servers.is_listening(server.port) and b"loading:1" in server.execute("INFO", "persistence").split()

    with servers.RedisServer(tmp_path, "key-load-delay 20") as server, Timers(server.url) as timers:
        timers.schedule("t", key="before", delay=60)
        with server.client.pipeline(transaction=False) as pipeline:
            for _ in range(30_000):  # a loading server serves clients once every 1,024 commands
                pipeline.incr("filler")
            pipeline.execute()
        server.kill()
        with ThreadPoolExecutor(1) as executor:
            executor.submit(server.start)
            wait_until(is_loading)
            with suppress(StoreUnavailable):
                timers.ping()
        assert timers.get("t", "before").state == "pending"


def test_script_flush_and_server_crash_lose_no_timers(tmp_path):
    with servers.RedisServer(tmp_path) as server, ProcessGroup(server.url, tmp_path) as group:
        group.start_load()
        server.client.script_flush()
        server.client.client_kill_filter(_type="pubsub")
        group.wait_for_progress()
        server.kill()
        time.sleep(0.5)  # long enough for clients to reach their maximum retry backoff
        server.start()
        group.wait_for_progress()
        duplicate_count = group.drain_and_verify()
        assert duplicate_count < 50


@pytest.mark.parametrize("is_planned", [False, True], ids=["crash", "planned"])
def test_sentinel_failover_loses_no_timers(tmp_path, is_planned):
    with servers.start_sentinels(tmp_path) as (url, primary, replica, sentinel), ProcessGroup(url, tmp_path) as group:
        assert "redis+sentinel://" in get_schedule_error(sentinel.url)
        group.start_load()
        if is_planned:
            sentinel.execute("SENTINEL", "FAILOVER", "main")
        else:
            primary.kill()
            # Set any earlier, this would let a stall of the primary start a failover.
            sentinel.execute("SENTINEL", "SET", "main", "down-after-milliseconds", 500)
        wait_until(
            lambda: int(sentinel.execute("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main")[1]) == replica.port,
            timeout_seconds=60,  # after a stall of 2 s, Sentinel takes no action for 30 s
        )
        group.wait_for_progress(500)
        duplicate_count = group.drain_and_verify()
        assert duplicate_count < 200


def test_cluster_failover_loses_no_timers(tmp_path):
    with servers.start_cluster(tmp_path, replicas=True) as (url, nodes), ProcessGroup(url, tmp_path) as group:
        primary, replica = nodes[0], nodes[servers.CLUSTER_PRIMARY_COUNT]
        group.start_load()
        primary.kill()
        group.wait_for_progress()
        assert replica.client.info("replication")["role"] == "master"
        duplicate_count = group.drain_and_verify()
        assert duplicate_count < 200


def test_slot_migration_under_load_loses_and_duplicates_no_timers(tmp_path):
    with servers.start_cluster(tmp_path) as (url, nodes), ProcessGroup(url, tmp_path, lease_seconds=60) as group:
        group.start_load()
        for shard in compute_shards(24)[:6]:
            migrate_slot(shard.slot, *nodes)
            group.wait_for_progress(20)
        duplicate_count = group.drain_and_verify(had_failures=False)
        assert duplicate_count == 0


def test_worker_is_notified_by_each_shards_primary_before_and_after_slot_migration(tmp_path, monkeypatch):
    def count_channels_by_node():
        return [len(node.execute("PUBSUB", "SHARDCHANNELS")) for node in nodes]

    def assert_worker_is_notified():
        for key in map(str, range(20)):
            timers.schedule("t", key=key, delay=0.005)
            assert listener_spy.wait_for_notification() == "t"
            assert delivered_keys.get(timeout=TIMEOUT_SECONDS) == key
        wait_until(lambda: not list(timers.list("t")))  # a key that is still leased is replaced without a notification

    listener_spy = ListenerSpy(monkeypatch)
    delivered_keys = SimpleQueue()
    with servers.start_cluster(tmp_path) as (url, nodes), Timers(f"{url}?shards=3") as timers:
        worker = Worker(timers)
        worker.handler("t")(lambda delivery: delivered_keys.put(delivery.key))
        with worker:
            wait_until(lambda: count_channels_by_node() == [1, 1, 1])
            assert_worker_is_notified()
            migrate_slot(compute_shards(3)[0].slot, *nodes)
            wait_until(lambda: count_channels_by_node() == [0, 2, 1])
            assert_worker_is_notified()
        for node in nodes:
            assert b"publish" not in node.execute("CLUSTER", "INFO"), "a message crossed the cluster bus"
