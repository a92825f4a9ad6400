"""Behaviour specific to the Redis store: server checks, URLs, replicas, sharding and unavailable servers."""

import asyncio
import signal
import subprocess
import time
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from redis.crc import REDIS_CLUSTER_HASH_SLOTS

from tests.support import servers
from tests.support.redis_helpers import TIMEOUT_SECONDS, ListenerSpy, get_schedule_error
from tests.support.waiting import wait_until
from tickwheel import GiveUp
from tickwheel.durable import AsyncTimers, StoreRefused, StoreUnavailable, Timers, Worker
from tickwheel.durable._stores.redis.schema import compute_shards

ROWS_KEY = "tickwheel:{1}:t:rows"
ACL_SETTINGS = ("user shop on >s3cr/et@ ~shop:* &shop:* +@all -@dangerous +info", "requirepass other")


@pytest.fixture
def server(tmp_path):
    with servers.RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def short_store_timeout(monkeypatch):
    monkeypatch.setattr("tickwheel.durable._backend.protocol.STORE_TIMEOUT_SECONDS", 0.3)


@pytest.fixture
def listener_spy(monkeypatch):
    return ListenerSpy(monkeypatch)


def start_listener(timers, listener_spy):
    assert timers.claim("t", wait=0.01) == []
    listener_spy.wait_until_subscribed()


def schedule_and_claim_on_notification(timers, listener_spy):
    timers.schedule("t", delay=0.002)
    assert listener_spy.wait_for_notification() == "t"
    deadline_seconds = time.monotonic() + TIMEOUT_SECONDS
    (delivery,) = timers.claim("t", wait=TIMEOUT_SECONDS)
    assert time.monotonic() < deadline_seconds, "the claim returned only because its wait timed out"
    return delivery


# Server checks and the stored format


@pytest.mark.parametrize(
    ("setting", "expected_fix"), [("appendonly no", "appendonly yes"), ("maxmemory-policy allkeys-lru", "noeviction")]
)
def test_server_that_can_lose_timers_is_refused_without_allow_loss(tmp_path, setting, expected_fix):
    with servers.RedisServer(tmp_path, setting) as server:
        assert expected_fix in get_schedule_error(server.url)
        assert server.client.dbsize() == 0
        with Timers(f"{server.url}/2?Allow_Loss=True") as timers:
            assert timers.schedule("t", key="k", delay=1) == timers.get("t", "k")


def test_scheme_that_does_not_match_the_server_is_refused(redis_cluster, server):
    _, nodes = redis_cluster
    assert "redis+cluster://" in get_schedule_error(nodes[0].url)
    assert "cluster support disabled" in get_schedule_error(server.url.replace("redis", "redis+cluster"))


def test_client_opened_before_the_store_exists_adopts_the_stored_shard_count(server):
    with Timers(server.url, create=False) as reader:
        assert reader.stats() == {}
        with pytest.raises(StoreRefused, match="no store"):
            reader.schedule("t", delay=9)
        assert server.client.dbsize() == 0
        with Timers(f"{server.url}?shards=8") as timers:
            timers.schedule_many("t", [{"key": str(index), "delay": 9} for index in range(50)])
        assert reader.cancel_many("t", map(str, range(50))) == 50


@pytest.mark.parametrize("command", ["FLUSHALL", "FLUSHDB"])
def test_timers_accepted_after_the_store_is_lost_are_found_by_a_new_client(server, warning_log, command):
    with Timers(f"{server.url}?shards=8") as producer, Timers(server.url) as consumer:
        producer.schedule("t", delay="1h")
        server.execute(command)
        producer.schedule_many("t", [{"delay": 0}] * 200)
        assert len(consumer.claim("t", 1000)) == 200
    assert warning_log.text.count("has lost its data") == 1


def test_live_clients_adopt_the_shard_count_of_a_recreated_store(server, warning_log):
    deliveries = []
    with Timers(f"{server.url}?shards=8") as producer, Timers(f"{server.url}?shards=8") as consumer:
        worker = Worker(consumer)
        worker.handler("t")(deliveries.append)
        with worker:
            producer.schedule("t", delay=0)
            wait_until(lambda: deliveries)
            with server.client.pipeline() as transaction:
                transaction.flushall().set("tickwheel:format", "1 4").execute()
            producer.schedule_many("t", [{"delay": 0}] * 200)
            producer.schedule_many("u", [{"key": str(index), "delay": "1h"} for index in range(50)])
            wait_until(lambda: len(deliveries) == 201)
    with Timers(server.url) as new_client:
        assert new_client.cancel_many("u", map(str, range(50))) == 50
    assert "has lost its data" in warning_log.text


def test_managed_server_without_wait_is_refused_before_any_write(tmp_path):
    with (
        servers.RedisServer(tmp_path, 'rename-command WAIT ""', "appendonly no") as server,
        servers.RedisServer(tmp_path, f"replicaof 127.0.0.1 {server.port}"),
    ):
        wait_until(server.has_confirming_replica)
        assert "allow_loss=true" in get_schedule_error(server.url)
        assert "replicas=0" in get_schedule_error(f"{server.url}?allow_loss=true")
        assert server.client.dbsize() == 0
        with Timers(f"{server.url}?allow_loss=true&replicas=0") as timers:
            assert timers.schedule("t", key="k", delay=9) == timers.get("t", "k")


def test_newer_format_is_refused(server):
    server.client.set("tickwheel:format", "2 8")
    assert "format 2" in get_schedule_error(server.url)


def test_format_1_record_is_decoded(server):
    header = bytes.fromhex(
        "4316f2f0c2b20000"  # due_us
        "0000000000000000"  # due_offset_us
        "4000000000000001"  # generation_id
        "0000000000000000"  # schedule_hash
        "00000001"  # attempt
        "001b"  # length of attempt_metadata
    )
    server.client.set("tickwheel:format", "1 1")
    server.client.hset(ROWS_KEY, "k", header + b'{"error":"boom","failed":1}[[1.5]]')
    server.client.zadd("tickwheel:{1}:t:due", {"k": 1614891340038144})
    server.client.hset("tickwheel:{1}topics", "t", "0")
    with Timers(server.url) as timers:
        assert timers.get("t", "k").error == "boom"
        assert timers.stats()["t"].pending == 1
        (delivery,) = timers.claim("t")
    assert delivery.id.startswith("4000000000000001")
    assert delivery.payload == [1.5]
    assert delivery.attempt == 2


@pytest.mark.parametrize(
    "corrupt_record",
    [b"", b"short", b"\xff" * 60, b"\0" * 38 + b"{no"],
    ids=["empty", "truncated", "invalid-header", "invalid-body"],
)
def test_corrupt_record_is_dead_lettered_and_other_timers_are_delivered(server, corrupt_record):
    with Timers(server.url) as timers:
        timers.schedule_many("t", [{"key": key, "delay": 0} for key in "abc"])
        server.client.hset(ROWS_KEY, "b", corrupt_record)
        assert "cannot be read" in timers.get("t", "b").error
        assert [delivery.key for delivery in timers.claim("t")] == ["a", "c"]
        dead_letter = timers.get("t", "b")
    assert dead_letter.state == "dead"
    assert "cannot be read" in dead_letter.error
    assert server.client.hget("tickwheel:{1}:t:dead", "b").endswith(corrupt_record[-3:])


def test_index_and_record_have_the_same_due_time(server):
    instants = ["1900-01-01T00:00Z", "1950-01-01T00:00:00.000001Z", "2030-01-01T00:00Z", "2100-01-01T00:01:39.999999Z"]
    with Timers(server.url) as timers:
        for instant in instants:
            due = timers.schedule("t", key=instant, at=instant).due
            expected_us = (due - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1)
            assert server.client.zscore("tickwheel:{1}:t:due", instant) == expected_us


def test_due_times_use_the_server_clock(server, monkeypatch):
    real_time_ns = time.time_ns
    started_at = datetime.now(UTC)
    monkeypatch.setattr(time, "time_ns", lambda: real_time_ns() - 300 * 10**9)
    with Timers(server.url) as timers:
        assert timers.schedule("t", delay="3m").due >= started_at + timedelta(minutes=3)
        assert timers.schedule("t", cron="* * * * *").due > started_at


# Authentication and TLS


def test_acl_user_can_schedule_subscribe_and_claim_within_its_prefix(tmp_path, listener_spy):
    with (
        servers.RedisServer(tmp_path, *ACL_SETTINGS) as server,
        Timers(f"redis://shop:s3cr%2Fet%40@127.0.0.1:{server.port}?prefix=shop") as timers,
    ):
        start_listener(timers, listener_spy)
        delivery = schedule_and_claim_on_notification(timers, listener_spy)
        assert timers.ack(delivery) == []


def test_read_only_user_can_read_a_store_whose_shards_have_no_marker(tmp_path):
    with servers.RedisServer(tmp_path, "user reader on >secret ~* +@read +@scripting +info +time") as server:
        with Timers(f"{server.url}?shards=4") as timers:
            timers.schedule_many("t", [{"delay": 9}] * 20)
        server.client.delete(*server.client.keys("*state"))
        with Timers(f"redis://reader:secret@127.0.0.1:{server.port}") as reader:
            assert reader.stats()["t"].pending == 20
            assert len(list(reader.list("t"))) == 20


def test_store_errors_omit_the_password(tmp_path, short_store_timeout):
    with servers.RedisServer(tmp_path, *ACL_SETTINGS) as server:
        address = f"127.0.0.1:{server.port}"
        assert "s3cr" not in get_schedule_error(f"redis://shop:s3cr%2Fet%40@{address}?prefix=forbidden")
        assert "s3cr" not in get_schedule_error(f"redis://shop:s3cr@{address}")
        assert "password" in get_schedule_error(f"redis://{address}")
    assert "s3cr" not in get_schedule_error(f"redis://shop:s3cr@{address}", StoreUnavailable)


@pytest.mark.parametrize(
    "url",
    ["redis://:s3cr/et@host", "redis://:12?s3cr@host", "redis://host?s3cr=1", "redis://s3cr:s3cr", "redis://h/s3cr"],
)
def test_invalid_url_error_omits_what_may_be_a_password(url):
    with pytest.raises(ValueError, match=r"^store") as raised:
        Timers(url)
    assert "s3cr" not in str(raised.value)


def create_tls_settings(directory, subject_alternative_name):
    """Return the TLS port, the path of a new self-signed certificate, and the server settings that use them."""
    key_path = directory / "key.pem"
    cert_path = directory / "cert.pem"
    command = (
        f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName={subject_alternative_name}"
    )
    subprocess.run([*command.split(), "-keyout", key_path, "-out", cert_path], check=True, capture_output=True)
    port = servers.find_free_port()
    settings = [f"tls-port {port}", f"tls-cert-file {cert_path}", f"tls-key-file {key_path}", "tls-auth-clients no"]
    return port, cert_path, settings


def test_tls_connects_only_with_a_trusted_certificate_for_the_host(tmp_path, listener_spy):
    port, cert_path, settings = create_tls_settings(tmp_path, "IP:127.0.0.1")
    url = f"rediss://127.0.0.1:{port}"
    with servers.RedisServer(tmp_path, *settings), Timers(f"{url}?ssl_ca_certs={cert_path}") as timers:
        start_listener(timers, listener_spy)
        schedule_and_claim_on_notification(timers, listener_spy)
        assert "CERTIFICATE_VERIFY_FAILED" in get_schedule_error(url)
        assert "mismatch" in get_schedule_error(f"rediss://localhost:{port}?ssl_ca_certs={cert_path}")
        assert "ssl_ca_certs" in get_schedule_error(f"{url}?ssl_ca_certs={tmp_path / 'missing.pem'}")


def test_node_announced_by_ip_address_is_verified_against_the_configured_host(tmp_path):
    async def get_record():
        async with AsyncTimers(url) as timers:
            return await timers.get("t", "k")

    port, cert_path, settings = create_tls_settings(tmp_path, "DNS:localhost")
    settings += ["cluster-enabled yes", f"cluster-port {servers.find_free_port()}", "cluster-announce-ip 127.0.0.1"]
    settings += ["tls-cluster yes", f"tls-ca-cert-file {cert_path}"]
    url = f"rediss+cluster://localhost:{port}?ssl_ca_certs={cert_path}"
    with servers.RedisServer(tmp_path, *settings) as node, Timers(url) as timers:
        node.execute("CLUSTER", "ADDSLOTSRANGE", 0, REDIS_CLUSTER_HASH_SLOTS - 1)
        wait_until(lambda: b"cluster_state:ok" in node.execute("CLUSTER", "INFO"))
        assert timers.schedule("t", key="k", delay=9) == asyncio.run(get_record())
        assert "mismatch" in get_schedule_error(url.replace("localhost", "127.0.0.1"))


# Replicas and sharding


def test_write_fails_without_the_configured_replica_count(server, short_store_timeout):
    assert "0 of 1 replicas" in get_schedule_error(f"{server.url}?replicas=1", StoreUnavailable)


def test_write_waits_for_an_online_replica(tmp_path, server, request):
    with servers.RedisServer(tmp_path, f"replicaof 127.0.0.1 {server.port}") as replica, Timers(server.url) as timers:
        wait_until(server.has_confirming_replica)
        timers.schedule("t", key="k", delay=9)
        assert replica.client.hexists(ROWS_KEY, "k")
        request.getfixturevalue("short_store_timeout")  # only now, because the write above must not time out
        replica.process.send_signal(signal.SIGSTOP)
        with pytest.raises(StoreUnavailable, match="replicas"):
            timers.cancel("t", "k")


def test_write_does_not_wait_for_a_replica_that_is_loading_its_data(tmp_path, server):
    server.client.mset({f"filler:{index}": "x" for index in range(600)})
    with servers.RedisServer(tmp_path) as replica, Timers(server.url) as timers:
        replica.client.config_set("key-load-delay", 100_000)  # microseconds, so loading takes a minute
        replica.execute("REPLICAOF", "127.0.0.1", server.port)
        wait_until(server.has_replica)
        assert timers.schedule("t", key="k", delay=9) == timers.get("t", "k")
        assert server.client.info()["slave0"]["offset"] == 0


def test_default_shards_divide_evenly_among_three_primaries():
    shard_counts = Counter(shard.slot * 3 // REDIS_CLUSTER_HASH_SLOTS for shard in compute_shards(24))
    assert shard_counts == {0: 8, 1: 8, 2: 8}


def test_topic_is_spread_over_a_cluster_and_a_single_due_timer_queries_one_shard(redis_cluster, listener_spy):
    url, nodes = redis_cluster

    def count_script_calls():
        return sum(node.client.info("commandstats")["cmdstat_evalsha"]["calls"] for node in nodes)

    with Timers(f"{url}?prefix=even") as timers:
        timers.schedule_many("t", [{"key": f"order-{index}", "delay": 999} for index in range(9000)])
        row_counts = [sum(map(node.client.hlen, node.client.keys("even:*:rows"))) for node in nodes]
        assert sum(row_counts) == 9000
        assert max(row_counts) < 3200

        start_listener(timers, listener_spy)
        initial_call_count = count_script_calls()
        for _ in range(50):
            timers.ack(schedule_and_claim_on_notification(timers, listener_spy))
        calls_per_timer = (count_script_calls() - initial_call_count) / 50
        assert calls_per_timer < 12  # querying every shard would take more than 24


# Unavailable servers


def test_hung_server_fails_a_batch_after_one_timeout_and_marks_the_worker_unhealthy(
    server, short_store_timeout, monkeypatch
):
    async def schedule_concurrently():
        calls = [timers.schedule(f"t{index}", delay=0) for index in range(50)]
        calls += [timers.schedule(f"u{index}", cron="@daily") for index in range(50)]  # each needs the server's time
        return await asyncio.gather(*calls, return_exceptions=True)

    def count_connections():
        return server.client.info("stats")["total_connections_received"]

    monkeypatch.setattr("tickwheel.durable._stores.redis.primary.REPLY_TIMEOUT_SECONDS", 0.5)
    timers = AsyncTimers(server.url)
    worker = Worker(timers, concurrency=1)
    worker.handler("t0")(lambda delivery: None)
    with worker:
        initial_connection_count = count_connections()
        server.process.send_signal(signal.SIGSTOP)
        assert {type(result) for result in asyncio.run(schedule_concurrently())} == {StoreUnavailable}
        wait_until(lambda: not worker.healthy)
        server.process.send_signal(signal.SIGCONT)
        wait_until(lambda: worker.healthy)
    assert count_connections() - initial_connection_count < 30  # each timeout causes one reconnection
    asyncio.run(timers.close())


def test_out_of_memory_server_rejects_new_timers_but_can_be_drained(server):
    with Timers(server.url) as timers:
        timers.schedule_many("t", [{"key": str(index), "delay": 0} for index in range(900)])
        server.client.config_set("maxmemory", 1)
        with pytest.raises(StoreUnavailable, match="out of memory"):
            timers.schedule("t", key="rejected", delay=0)
        with pytest.raises(StoreUnavailable, match="out of memory"):
            timers.ping()
        assert timers.cancel("t", "0")
        with Timers(server.url) as new_client:
            assert new_client.fail(new_client.claim("t", 1), GiveUp()) == []
            assert new_client.ack(new_client.claim("t", 1000)) == []
        assert [timer.state for timer in timers.list("t")] == ["dead"]
