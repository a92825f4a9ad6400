"""Long polls: wakeup by notification, client disconnection and shutdown.

The service's fallback poll is disabled, and each poll's `wait` and `lease` far exceed the socket timeout. Only a
notification can therefore complete a poll before its test fails.
"""

import itertools
import json
import select
import socket
from contextlib import closing, contextmanager
from http.client import HTTPResponse

import pytest

from tests.service.http_client import create_http_client
from tests.service.patched_service import PatchedServiceProcess
from tests.support import servers
from tests.support.store_fixtures import FALLBACK_POLL_CONSTANT
from tests.support.waiting import wait_until
from tickwheel.durable import StoreUnavailable, Timers

SOCKET_TIMEOUT_SECONDS = 15
WAIT_OPTIONS = {"wait": 300}
CLAIM_OPTIONS = {"wait": 300, "lease": "1h"}
NO_FALLBACK_POLL = {FALLBACK_POLL_CONSTANT: 1000}
RETENTION_CONSTANT = "tickwheel.service._result_cache.RETENTION_SECONDS"

_topic_ids = itertools.count()


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    directory = tmp_path_factory.mktemp("long_polls")
    with PatchedServiceProcess(directory, directory / "timers.db", NO_FALLBACK_POLL) as service:
        yield service
    assert "Traceback" not in service.log


@pytest.fixture
def client(service):
    with create_http_client(service.url) as client:
        yield client


@pytest.fixture
def topic():
    return f"topic-{next(_topic_ids)}"


@contextmanager
def start_long_poll(client, path, options):
    """Yield the socket of a POST request that the service has begun to execute."""
    body = json.dumps(options).encode()
    head = (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {servers.TOKEN}\r\n"
        f"Content-Length: {len(body)}\r\nExpect: 100-continue\r\n\r\n"
    )
    address = (client.base_url.host, client.base_url.port)
    with socket.create_connection(address, timeout=SOCKET_TIMEOUT_SECONDS) as connection:
        connection.sendall(head.encode())
        assert connection.recv(1024).startswith(b"HTTP/1.1 100 ")  # the handler is waiting for the body
        connection.sendall(body)
        advance_event_loop(client)
        yield connection


@contextmanager
def start_waiting_long_poll(client, path, options):
    """Yield the socket of a long poll that has queried the store, found nothing due, and is waiting."""
    with start_long_poll(client, path, options) as connection:
        client.get("/v1/ping").raise_for_status()  # store calls complete in order, so this follows the poll's query
        advance_event_loop(client)
        readable_sockets, _, _ = select.select([connection], [], [], 0)
        assert not readable_sockets, "the long poll returned although no timer was due"
        yield connection


def advance_event_loop(client):
    """Let the service process the input that it has received, which takes a few iterations of its event loop.

    Each request takes at least one iteration, however loaded the machine is, and does not use the store.
    """
    for _ in range(8):
        client.get("/icon.svg").raise_for_status()


def disconnect_long_poll(client, connection):
    """Return once the service has processed the disconnection."""
    connection.shutdown(socket.SHUT_WR)
    assert connection.recv(1024) == b""
    advance_event_loop(client)


def read_json_response(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return json.loads(response.read())


def read_delivered_keys(connection):
    return [delivery["key"] for delivery in read_json_response(connection)["deliveries"]]


def test_schedule_wakes_waiting_claim(client, topic):
    with start_waiting_long_poll(client, f"/v1/topics/{topic}/claim", CLAIM_OPTIONS) as connection:
        client.put(f"/v1/topics/{topic}/timers/k", json={"delay": 0.01})
        assert read_delivered_keys(connection) == ["k"]


def test_reset_wakes_waiting_claim(client, topic):
    client.put(f"/v1/topics/{topic}/timers/k", json={"delay": "1h"})
    with start_waiting_long_poll(client, f"/v1/topics/{topic}/claim", CLAIM_OPTIONS) as connection:
        client.patch(f"/v1/topics/{topic}/timers/k", json={"delay": 0.01})
        assert read_delivered_keys(connection) == ["k"]


def test_retry_wakes_waiting_claim(client, topic):
    client.put(f"/v1/topics/{topic}/timers/k", json={"delay": 0, "retry": {"delay": 0}})
    (delivery,) = client.post(f"/v1/topics/{topic}/claim", json=CLAIM_OPTIONS).json()["deliveries"]
    with start_waiting_long_poll(client, f"/v1/topics/{topic}/claim", CLAIM_OPTIONS) as connection:
        client.post(f"/v1/topics/{topic}/fail", json={"receipts": [delivery["receipt"]]})
        assert read_delivered_keys(connection) == ["k"]


def test_schedule_in_another_process_wakes_waiting_claim(service, client, topic):
    with (
        Timers(service.store) as timers,
        start_waiting_long_poll(client, f"/v1/topics/{topic}/claim", CLAIM_OPTIONS) as connection,
    ):
        timers.schedule(topic, key="k", delay=0)
        assert read_delivered_keys(connection) == ["k"]


def test_schedule_completes_wait_without_claiming(client, topic):
    # Until a claim has found the topic empty, /wait returns immediately that a timer may be due.
    client.post(f"/v1/topics/{topic}/claim", json={"wait": 0.01})
    with start_waiting_long_poll(client, f"/v1/topics/{topic}/wait", WAIT_OPTIONS) as connection:
        client.put(f"/v1/topics/{topic}/timers/k", json={"delay": 0})
        assert read_json_response(connection) == {"due": True}
    assert client.get(f"/v1/topics/{topic}/timers/k").json()["state"] == "pending"


def test_disconnected_long_poll_claims_nothing(client, topic):
    claim_path = f"/v1/topics/{topic}/claim"
    with start_waiting_long_poll(client, claim_path, CLAIM_OPTIONS) as connection:
        disconnect_long_poll(client, connection)
    # Waiting claims are woken in FIFO order, so the first one would get the timer if it were still waiting.
    with start_waiting_long_poll(client, claim_path, CLAIM_OPTIONS) as connection:
        client.put(f"/v1/topics/{topic}/timers/k", json={"delay": 0})
        assert read_delivered_keys(connection) == ["k"]
    assert client.get("/v1/stats").json()["topics"][topic]["claims"] == 1


@pytest.mark.parametrize("wait", [0, 300])
@pytest.mark.parametrize("is_multi_topic", [False, True])
def test_disconnect_during_claim_transaction_releases_lease(service, client, topic, wait, is_multi_topic):
    import apsw  # not at module level, because it enables the GIL on free-threaded Python

    claim_path = "/v1/claim" if is_multi_topic else f"/v1/topics/{topic}/claim"
    options = CLAIM_OPTIONS | {"wait": wait} | ({"topics": [topic]} if is_multi_topic else {})
    timer_path = f"/v1/topics/{topic}/timers/k"
    client.put(timer_path, json={"delay": 0})
    client.post(f"/v1/topics/{topic}/wait", json=WAIT_OPTIONS)  # caches the due time, so the claim needs no query first
    with closing(apsw.Connection(str(service.store))) as database:
        database.set_busy_timeout(5000)
        database.execute("BEGIN IMMEDIATE")  # the write lock blocks the claim until the client has disconnected
        with start_long_poll(client, claim_path, options) as connection:
            disconnect_long_poll(client, connection)
    wait_until(lambda: client.get("/v1/stats").json()["topics"][topic]["claims"] == 1)
    wait_until(lambda: client.get(timer_path).json()["state"] == "pending")
    assert client.get(timer_path).json()["attempt"] == 0


def test_claim_with_request_id_is_kept_for_a_resend_and_released_at_shutdown(tmp_path):
    import apsw

    def claim_and_disconnect(topic):
        options = {"topics": [topic], "lease": "1h", "request_id": {"slot": topic, "sequence": 0}}
        client.put(f"/v1/topics/{topic}/timers/k", json={"delay": 0})
        with closing(apsw.Connection(str(service.store))) as database:
            database.set_busy_timeout(5000)
            database.execute("BEGIN IMMEDIATE")
            with start_long_poll(client, "/v1/claim", options) as connection:
                disconnect_long_poll(client, connection)
        wait_until(lambda: client.get(f"/v1/topics/{topic}/timers/k").json()["state"] == "running")
        return options

    with (
        PatchedServiceProcess(tmp_path, tmp_path / "t.db", {RETENTION_CONSTANT: 1000}) as service,
        create_http_client(service.url) as client,
    ):
        assert len(client.post("/v1/claim", json=claim_and_disconnect("resent")).json()["deliveries"]) == 1
        claim_and_disconnect("abandoned")
        service.process.terminate()
        assert service.process.wait(SOCKET_TIMEOUT_SECONDS) == 0
    with Timers(service.store) as timers:
        assert timers.get("resent", "k").state == "running"
        assert timers.get("abandoned", "k").state == "pending"


def test_sigterm_ends_long_polls_and_exits_cleanly(tmp_path, monkeypatch):
    with (
        servers.ServiceProcess(tmp_path, tmp_path / "t.db") as service,
        create_http_client(service.url) as client,
        start_waiting_long_poll(client, "/v1/topics/t/claim", CLAIM_OPTIONS) as connection,
    ):
        service.process.terminate()
        assert read_json_response(connection) == {"deliveries": []}
        assert service.process.wait(8) == 0
        assert len(service.log.splitlines()) == 2  # only the banner
    monkeypatch.setattr("tickwheel.durable._backend.protocol.STORE_TIMEOUT_SECONDS", 0.2)
    with Timers(service.url) as timers, pytest.raises(StoreUnavailable):
        timers.stats()
