"""The proxy does what the fault tests rely on."""

import select
import socket
import time
from contextlib import contextmanager

import pytest

from tests.support.proxy import Proxy, start_proxy_process
from tests.support.waiting import wait_until


@pytest.fixture
def counter(redis_server, request):
    """An INCR command for a new key, and a function that reads the key without the proxy."""
    key = f"counter:{request.node.name}"
    redis_server.client.delete(key)
    return f"INCR {key}\r\n".encode(), lambda: int(redis_server.client.get(key) or 0)


@contextmanager
def connect(proxy_url):
    with socket.create_connection(("127.0.0.1", int(proxy_url.rpartition(":")[2])), timeout=20) as client:
        yield client


def call(client, request):
    client.sendall(request)
    return client.recv(1000)


def test_each_round_trip_is_counted_and_a_pipeline_counts_once(redis_server):
    with Proxy(redis_server.url) as proxy, connect(proxy.url) as client:
        call(client, b"PING\r\n")
        call(client, b"PING\r\n" * 3)
        assert proxy.round_trip_count == 2


def test_a_proxy_process_adds_the_round_trip_time(redis_server):
    with start_proxy_process(redis_server.url, 0.05) as url, connect(url) as client:
        start_seconds = time.monotonic()
        assert call(client, b"PING\r\n") == b"+PONG\r\n"
        assert time.monotonic() - start_seconds >= 0.05


def test_a_request_runs_although_its_reply_is_dropped(redis_server, counter):
    increment, get_value = counter
    with Proxy(redis_server.url) as proxy, connect(proxy.url) as client:
        proxy.drop_next_reply(b"INCR")
        assert call(client, b"PING\r\n") == b"+PONG\r\n"
        assert call(client, increment) == b""
    assert get_value() == 1


def test_random_cuts_drop_both_requests_and_replies(redis_server, counter):
    increment, get_value = counter
    with Proxy(redis_server.url, cut_probability=1) as proxy:
        for _ in range(20):
            with connect(proxy.url) as client:
                assert call(client, increment) == b""
    assert 0 < proxy.dropped_reply_count < 20
    assert get_value() == proxy.dropped_reply_count == 20 - proxy.dropped_request_count


def test_only_the_marked_connection_has_its_replies_held(redis_server, counter):
    increment, _ = counter
    with Proxy(redis_server.url) as proxy, connect(proxy.url) as client, connect(proxy.url) as other_client:
        with proxy.hold_replies(b"INCR"):
            client.sendall(increment)
            wait_until(lambda: proxy.held_reply_count == 1)
            assert call(other_client, b"PING\r\n") == b"+PONG\r\n"
            assert select.select([client], [], [], 0)[0] == []
        assert client.recv(1000) == b":1\r\n"


def test_a_stalled_request_runs_after_the_stall(redis_server, counter):
    increment, get_value = counter
    with Proxy(redis_server.url) as proxy, connect(proxy.url) as client:
        with proxy.stall():
            client.sendall(increment)
            wait_until(lambda: proxy.round_trip_count == 1)
            assert get_value() == 0
        assert client.recv(1000) == b":1\r\n"
