"""A hung replica, cluster node or Sentinel delays only the calls that need it."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from tests.support import servers
from tests.support.redis_helpers import get_schedule_error
from tests.support.waiting import wait_until
from tickwheel.durable import StoreUnavailable, Timers, Worker
from tickwheel.durable._stores.redis.schema import compute_shards, get_shard_indexes

pytestmark = pytest.mark.stress

LEASE_SECONDS = 5  # shorter than a call's wait for an unavailable server


class BlockingHandler:
    """Records each delivery, and holds those with the payload "block" until `unblock` is set."""

    def __init__(self):
        self.deliveries = []
        self.unblock = threading.Event()

    def __call__(self, delivery):
        self.deliveries.append(delivery)
        if delivery.payload == "block":
            self.unblock.wait()


def start_worker(stack, timers):
    handler = BlockingHandler()
    worker = Worker(timers, lease=LEASE_SECONDS)
    worker.handler("t")(handler)
    stack.enter_context(worker)
    stack.callback(handler.unblock.set)
    return handler


def stop_server(stack, server):
    server.process.send_signal(signal.SIGSTOP)
    stack.callback(server.process.send_signal, signal.SIGCONT)


def test_producers_that_wait_for_a_hung_replica_do_not_delay_lease_renewal(tmp_path):
    with ExitStack() as stack:
        primary = stack.enter_context(servers.RedisServer(tmp_path))
        replica = stack.enter_context(servers.RedisServer(tmp_path, f"replicaof 127.0.0.1 {primary.port}"))
        wait_until(primary.has_confirming_replica)
        timers = stack.enter_context(Timers(primary.url))
        handler = start_worker(stack, timers)
        timers.schedule("t", "block", delay=0)
        wait_until(lambda: handler.deliveries)
        stop_server(stack, replica)
        with pytest.raises(StoreUnavailable, match="replicas"):
            timers.schedule("u", delay=9)
        assert timers.stats()["t"].claims == 1
        assert timers.stats()["t"].overdue == 0


def test_stopped_cluster_node_affects_only_its_own_shards(tmp_path):
    stopped_index = key_slot(b"tickwheel:format") * 3 // REDIS_CLUSTER_HASH_SLOTS  # the node that a new client needs
    keys_by_node = [[], [], []]
    keys = [f"k{index}" for index in range(150)]
    for key, shard in zip(keys, get_shard_indexes(keys, 24), strict=True):
        keys_by_node[shard // 8].append(key)
    stopped_keys = keys_by_node.pop(stopped_index)
    running_key, new_client_key, *available_keys = keys_by_node[0] + keys_by_node[1]

    with ExitStack() as stack:
        url, nodes = stack.enter_context(servers.start_cluster(tmp_path))
        for node in nodes:
            node.client.config_set("cluster-node-timeout", 120_000)
        timers = stack.enter_context(Timers(url))
        handler = start_worker(stack, timers)
        timers.schedule_many(
            "t", [{"key": key, "payload": "block", "delay": 0} for key in (running_key, stopped_keys[0])]
        )
        wait_until(lambda: len(handler.deliveries) == 2)

        with ThreadPoolExecutor() as pool, ExitStack() as outage:
            stop_server(outage, nodes[stopped_index])
            blocked_call = pool.submit(timers.schedule, "t", key=stopped_keys[1], delay="1h")
            for key in available_keys:
                timers.schedule("t", key=key, delay=0)
            with Timers(url) as new_client:
                new_client.schedule("t", key=new_client_key, delay=0)
                new_client.schedule("u", key=new_client_key, cron="* * * * * *")
                assert len(new_client.claim("u", wait=20)) == 1
            wait_until(lambda: len(handler.deliveries) >= len(available_keys) + 3)
            with pytest.raises(StoreUnavailable):
                blocked_call.result()
            assert timers.get("t", running_key).attempt == 1

        timers.schedule("t", key=stopped_keys[2], delay=0)
        wait_until(lambda: any(delivery.key == stopped_keys[2] for delivery in handler.deliveries))
        assert [delivery.key for delivery in handler.deliveries].count(running_key) == 1


@pytest.mark.parametrize("outage", ["migration", "refusal", "busy script"])
def test_claim_delivers_the_available_shards_and_loses_no_attempt(tmp_path, monkeypatch, outage):
    monkeypatch.setattr("tickwheel.durable._stores.redis.primary.REPLY_TIMEOUT_SECONDS", 20)  # no node is hung here
    monkeypatch.setattr("tickwheel.durable._stores.redis.pipeline.CONNECT_TIMEOUT_SECONDS", 20)

    def claim_keys():
        deliveries = timers.claim("t", 1000, lease="1h")
        assert {delivery.attempt for delivery in deliveries} <= {1}
        return {delivery.key for delivery in deliveries}

    keys = [f"k{index}" for index in range(240)]
    unavailable_shards = [0] if outage == "migration" else range(8)  # those of nodes[0]
    shards = get_shard_indexes(keys, 24)
    available_keys = {key for key, shard in zip(keys, shards, strict=True) if shard not in unavailable_shards}
    slot = compute_shards(24)[0].slot
    with servers.start_cluster(tmp_path) as (url, nodes), Timers(url) as timers:
        timers.schedule_many("t", [{"key": key, "delay": 0} for key in keys])
        if outage == "migration":
            nodes[0].execute("CLUSTER", "SETSLOT", slot, "MIGRATING", nodes[1].execute("CLUSTER", "MYID"))
        elif outage == "refusal":
            nodes[0].execute("ACL", "SETUSER", "default", "-zremrangebyrank")
        else:
            nodes[0].client.config_set("busy-reply-threshold", 1)
            nodes[0].client.connection_pool.get_connection().send_command("EVAL", "while true do end", 0)
        assert claim_keys() == available_keys
        if outage == "migration":
            nodes[0].execute("CLUSTER", "SETSLOT", slot, "STABLE")
            assert claim_keys() == set(keys) - available_keys


def test_writes_resume_at_the_promotion_while_another_replica_resynchronises(tmp_path):
    def is_failover_in_progress():
        return b"failover_in_progress" in b" ".join(sentinel.execute("SENTINEL", "MASTER", "main"))

    def count_replicas():
        return sum(b"ok" in state for state in sentinel.execute("SENTINEL", "REPLICAS", "main"))

    with ExitStack() as stack:
        primary = stack.enter_context(servers.RedisServer(tmp_path))
        follow_primary = f"replicaof 127.0.0.1 {primary.port}"
        promoted = stack.enter_context(servers.RedisServer(tmp_path, follow_primary))
        other = stack.enter_context(servers.RedisServer(tmp_path, follow_primary, "replica-priority 0"))
        wait_until(lambda: primary.client.set("x", 1) and primary.client.wait(2, 100) == 2)
        monitor = f"sentinel monitor main 127.0.0.1 {primary.port} 1"
        sentinel = stack.enter_context(servers.RedisServer(tmp_path, monitor, sentinel=True))
        wait_until(lambda: count_replicas() == 2)
        timers = stack.enter_context(Timers(f"redis+sentinel://127.0.0.1:{sentinel.port}/main"))
        timers.schedule("t", key="before", delay=60)

        other.client.config_set("masterauth", "incorrect")  # so that it never finishes its resynchronisation
        primary.kill()
        sentinel.execute("SENTINEL", "SET", "main", "down-after-milliseconds", 500)
        wait_until(
            lambda: int(sentinel.execute("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main")[1]) == promoted.port,
            timeout_seconds=60,
        )
        timers.schedule("t", key="after", delay=60)
        assert is_failover_in_progress()


def test_sentinel_errors_name_their_cause_and_discovered_sentinels_replace_lost_ones(tmp_path, monkeypatch):
    with ExitStack() as stack:
        primary = stack.enter_context(servers.RedisServer(tmp_path))
        monitor = f"sentinel monitor main 127.0.0.1 {primary.port} 2"
        first, second = [stack.enter_context(servers.RedisServer(tmp_path, monitor, sentinel=True)) for _ in range(2)]
        unaware = stack.enter_context(servers.RedisServer(tmp_path, sentinel=True))
        wait_until(lambda: first.execute("SENTINEL", "SENTINELS", "main"))
        assert "'main'" in get_schedule_error(f"redis+sentinel://127.0.0.1:{unaware.port}/main")

        url = f"redis+sentinel://127.0.0.1:{unaware.port},127.0.0.1:{first.port}/main"
        timers = stack.enter_context(Timers(url))
        timers.schedule("t", key="k", delay=60)
        first.kill()
        unaware.kill()
        primary.client.client_kill_filter(_type="normal")
        assert timers.cancel("t", "k")

        second.kill()
        monkeypatch.setattr("tickwheel.durable._backend.protocol.STORE_TIMEOUT_SECONDS", 0.3)
        assert "no Sentinel is reachable" in get_schedule_error(url, StoreUnavailable)
