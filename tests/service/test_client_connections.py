"""The Python client's connections, on both transports: retries, closing, event loops, HTTP framing and TLS."""

import asyncio
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from tests.support import servers
from tests.support.proxy import Proxy
from tests.support.resources import list_resources
from tests.support.subprocesses import assert_script_succeeds
from tests.support.waiting import wait_until
from tickwheel import aio
from tickwheel.durable import AsyncTimers, StoreRefused, StoreUnavailable

use_shared_service = pytest.mark.parametrize("store", ["http"], indirect=True)

HEALTHY_BODY = b'{"healthy":true}'
HEALTHY_RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Length: 16\r\n\r\n" + HEALTHY_BODY


@contextmanager
def serve_responses(responses, ssl_context=None):
    """Yield a server's URL and the requests that it receives. It closes each connection after one of `responses`."""

    def serve_connections():
        while True:
            connection, _ = listener.accept()
            with suppress(OSError, IndexError), connection:
                if stop_event.is_set():
                    return
                with ssl_context.wrap_socket(connection, server_side=True) if ssl_context else connection as stream:
                    requests.append(stream.recv(65536))
                    stream.sendall(responses[len(requests) - 1])

    requests = []
    stop_event = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as executor:
        executor.submit(serve_connections)
        try:
            yield f"{'https' if ssl_context else 'http'}://127.0.0.1:{listener.getsockname()[1]}", requests
        finally:
            stop_event.set()
            socket.create_connection(listener.getsockname()).close()


@use_shared_service
def test_write_whose_response_is_lost_is_not_resent(proxied_timers, proxy):
    proxy.drop_next_reply()
    with pytest.raises(StoreUnavailable):
        proxied_timers.schedule("t", delay=99)
    assert proxied_timers.stats()["t"].pending == 1


@use_shared_service
def test_read_whose_response_is_lost_is_resent(proxied_timers, proxy):
    proxy.drop_next_reply()
    assert proxied_timers.get("t", "k") is None
    assert proxy.dropped_reply_count == 1


def test_write_is_retried_until_the_service_accepts_connections(open_client, tmp_path, monkeypatch):
    monkeypatch.setattr("tickwheel.durable._backend.protocol.STORE_TIMEOUT_SECONDS", 30)
    port = servers.find_free_port()
    with open_client(f"http://127.0.0.1:{port}") as timers, ThreadPoolExecutor() as executor:
        schedule = executor.submit(timers.schedule, "t", key="k", delay=99)
        with servers.ServiceProcess(tmp_path, ":memory:", port=port):
            assert schedule.result().key == "k"


@use_shared_service
def test_connection_is_reused_until_the_server_closes_it(proxied_timers, proxy):
    for expected_count in (1, 2):
        proxied_timers.schedule("t", delay=99)
        proxied_timers.schedule("t", delay=99)
        assert proxy.connection_count == expected_count
        proxy.cut_connections()


@use_shared_service
@pytest.mark.parametrize("uvloop", [False, True])
def test_connection_closed_while_the_loop_is_blocked_causes_no_error(proxy, uvloop):
    async def schedule_twice():
        async with AsyncTimers(proxy.url) as timers:
            await timers.schedule("t", delay=99)
            proxy.cut_connections()
            await timers.schedule("t", delay=99)
            return await timers.stats()

    assert aio.run(schedule_twice(), uvloop=uvloop)["t"].pending == 2
    assert proxy.connection_count == 2


@use_shared_service
def test_close_ends_waits_and_waits_for_other_calls(proxied_timers, proxy):
    with ThreadPoolExecutor() as executor:
        claim = executor.submit(proxied_timers.claim, "u", wait="1h")
        wait_until(lambda: proxy.round_trip_count >= 2)
        with proxy.hold_replies(b"/timers"):
            schedule = executor.submit(proxied_timers.schedule, "t", key="k", delay=99)
            wait_until(lambda: proxy.held_reply_count)
            close = executor.submit(proxied_timers.close)
            with pytest.raises(RuntimeError, match="closed"):
                claim.result(15)
            assert not close.done()
        assert schedule.result().key == "k"
        close.result()


@use_shared_service
def test_close_ends_a_wait_on_another_loop(proxy):
    timers = AsyncTimers(proxy.url)
    with ThreadPoolExecutor() as executor:
        claim = executor.submit(asyncio.run, timers.claim("t", wait="1h"))
        wait_until(lambda: proxy.round_trip_count >= 2)
        asyncio.run(timers.close())
        with pytest.raises(RuntimeError, match="closed"):
            claim.result(15)


@use_shared_service
def test_close_leaves_no_socket_or_thread(open_client, store):
    initial_resources = list_resources()
    with open_client(store) as timers, ThreadPoolExecutor() as executor:
        assert list(executor.map(timers.claim, "abcd")) == [[]] * 4
    assert list_resources() <= initial_resources


@use_shared_service
def test_each_loop_closes_its_connections_and_starts_no_thread(store):
    async def list_threads_after_call():
        await timers.ping()
        return set(threading.enumerate())

    timers = AsyncTimers(store)
    initial_resources = list_resources()
    for _ in range(3):
        assert asyncio.run(list_threads_after_call()) <= initial_resources
        assert list_resources() <= initial_resources
    asyncio.run(timers.close())


@use_shared_service
def test_program_that_closes_neither_client_nor_loop_prints_nothing(store):
    assert_script_succeeds(f"""
        import asyncio
        from tickwheel.durable import AsyncTimers

        timers = AsyncTimers({store!r})
        for index in range(3):
            loop = asyncio.new_event_loop()
            loop.run_until_complete(timers.ping())
            if index < 2:
                loop.close()
    """)


@use_shared_service
def test_async_client_works_in_parent_and_child_after_fork(store):
    with Proxy(store) as proxy:
        assert_script_succeeds(f"""
            import asyncio, os
            from tickwheel.durable import AsyncTimers

            async def run_timer(key):
                await timers.schedule("t", key=key, delay=0)
                deliveries = await timers.claim("t")
                assert [delivery.key for delivery in deliveries] == [key]
                assert await timers.ack(deliveries) == []

            timers = AsyncTimers({proxy.url!r})
            with asyncio.Runner() as runner:
                runner.run(run_timer("before"))
                if os.fork() == 0:
                    asyncio.run(run_timer("child"))
                    asyncio.run(timers.close())
                    os._exit(0)
                assert os.wait()[1] == 0
                runner.run(run_timer("after"))
        """)
    assert proxy.connection_count == 2


@pytest.mark.parametrize(
    "response",
    [
        pytest.param(
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n10\r\n%b\r\n0\r\n\r\n" % HEALTHY_BODY, id="chunked"
        ),
        pytest.param(b"HTTP/1.0 200 OK\r\n\r\n" + HEALTHY_BODY, id="ends at EOF"),
        pytest.param(b"HTTP/1.1 103 Early Hints\r\n\r\n" + HEALTHY_RESPONSE, id="interim response"),
    ],
)
def test_client_reads_the_responses_of_a_reverse_proxy(open_client, response):
    with serve_responses([response]) as (url, requests), open_client(f"{url}/prefix/") as timers:
        timers.ping()
    (request,) = requests
    assert request.startswith(b"GET /prefix/v1/ping HTTP/1.1\r\n")
    assert f"\r\nHost: {url.removeprefix('http://')}\r\n".encode() in request


@pytest.mark.parametrize(
    ("response", "expected_error"),
    [
        pytest.param(HEALTHY_RESPONSE[:-1], StoreUnavailable, id="truncated"),
        pytest.param(b"-ERR unknown command\r\n", StoreUnavailable, id="not HTTP"),
        pytest.param(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n", StoreUnavailable, id="502"),
        pytest.param(b"HTTP/1.1 307 Redirect\r\nLocation: /\r\nContent-Length: 0\r\n\r\n", StoreRefused, id="307"),
        pytest.param(b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n<html>", StoreRefused, id="not JSON"),
    ],
)
def test_unexpected_response_raises_a_store_error(open_client, response, expected_error):
    with serve_responses([response]) as (url, requests), open_client(url) as timers, pytest.raises(expected_error):
        timers.pause("t")
    assert len(requests) == 1


def test_idempotent_request_is_resent_after_status_502(open_client):
    bad_gateway_response = b"HTTP/1.1 502 Bad Gateway\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
    with serve_responses([bad_gateway_response, HEALTHY_RESPONSE]) as (url, requests), open_client(url) as timers:
        timers.ping()
    assert len(requests) == 2


def test_tls_certificate_is_verified(open_client, tmp_path):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", "key", "-out", "cert"], cwd=tmp_path, check=True, capture_output=True)
    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ssl_context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with serve_responses([HEALTHY_RESPONSE] * 2, ssl_context) as (url, requests):
        with open_client(url) as timers, pytest.raises(StoreRefused, match="TLS"):
            timers.ping()
        assert requests == []
        assert_script_succeeds(f"""
            import asyncio, os
            os.environ["SSL_CERT_FILE"] = {str(tmp_path / "cert")!r}
            from tickwheel.durable import AsyncTimers, Timers

            Timers({url!r}).ping()
            asyncio.run(AsyncTimers({url!r}).ping())
        """)
        assert len(requests) == 2
