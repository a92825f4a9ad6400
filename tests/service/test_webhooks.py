"""Webhook delivery from a service process to a local receiver."""

import json
import threading
import time
from codecs import BOM_UTF8
from collections import Counter
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest
from standardwebhooks import Webhook

from tests.support import servers
from tests.support.waiting import wait_until
from tickwheel import Retry
from tickwheel.durable import Timers

PREVIOUS_SECRET = "whsec_b2xkb2xkb2xkb2xkb2xkb2xkb2xkb2xk"
WEBHOOK_LEASE_US = 30_000_000


class ReceivedRequest(NamedTuple):
    delivery: dict
    body: bytes
    headers: dict
    arrival_time_seconds: float


class WebhookReceiver(ThreadingHTTPServer):
    """Records requests, and responds as each delivery's payload specifies.

    [status, headers]: respond with these.
    "block": respond with 200 once `unblock_event` is set.
    "endless body": respond with 200 and a body that never ends.
    Any other payload: respond with 200.
    """

    request_queue_size = 256

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), WebhookRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/hook"
        self.requests = []
        self.unblock_event = threading.Event()
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}).start()

    def count_requests_by_key(self):
        return Counter(request.delivery["key"] for request in self.requests)

    def __exit__(self, *exc_info):
        self.unblock_event.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Ignore errors, because a killed service resets its connections."""


class WebhookRequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        delivery = json.loads(body)
        self.server.requests.append(ReceivedRequest(delivery, body, dict(self.headers), time.time()))
        payload = delivery["payload"]
        if payload == "block":
            self.server.unblock_event.wait()
        status, headers = payload if isinstance(payload, list) else (200, {})
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            while payload == "endless body":
                self.wfile.write(b"x" * 65536)

    def log_message(self, *args):
        pass


@pytest.fixture
def store(tmp_path):
    return tmp_path / "timers.db"


@pytest.fixture
def receiver():
    with WebhookReceiver() as receiver:
        yield receiver


def create_service_with_webhooks(directory, store, *webhooks):
    """The config file has a byte order mark and CRLF line endings, as a Windows editor may write."""
    lines = []
    for webhook in webhooks:
        lines += ["[[webhook]]", *(f"{name} = {json.dumps(value)}" for name, value in webhook.items())]
    config_path = directory / "config.toml"
    config_path.write_bytes(BOM_UTF8 + "\r\n".join(lines).encode())
    return servers.ServiceProcess(directory, store, "--config", config_path)


def wait_until_topic_is_empty(timers, topic):
    wait_until(lambda: not list(timers.list(topic)))


def expire_webhook_leases(store):
    """Move every lease's expiry back by WEBHOOK_LEASE_US, as if that much time had passed without a renewal."""
    import apsw  # not at module level, because it enables the GIL on free-threaded Python

    with closing(apsw.Connection(str(store))) as connection:
        connection.set_busy_timeout(5000)
        connection.execute("UPDATE timers SET wake = wake - ? WHERE holder > 0", (WEBHOOK_LEASE_US,))


def test_signature_verifies_with_either_secret(tmp_path, store, timers, receiver):
    secrets = [servers.SECRET, PREVIOUS_SECRET]
    with create_service_with_webhooks(tmp_path, store, {"topic": "t", "url": receiver.url, "secrets": secrets}):
        record = timers.schedule("t", {"é": 1}, key="k\r\nX: y", delay=0.05)
        wait_until_topic_is_empty(timers, "t")
    ((delivery, body, headers, arrival_time_seconds),) = receiver.requests
    for secret in secrets:
        assert Webhook(secret).verify(body, headers) == delivery
    assert delivery.keys() == {"id", "topic", "key", "payload", "due", "attempt", "missed"}
    assert delivery["key"] == record.key
    assert delivery["payload"] == {"é": 1}
    assert headers["webhook-id"] == delivery["id"]
    assert arrival_time_seconds >= record.due.timestamp()


def test_status_code_selects_ack_retry_or_dead_letter(tmp_path, store, timers, receiver):
    payloads_by_key = {
        "no content": [204, {}],
        "endless body": "endless body",
        "gone": [410, {}],
        "server error": [500, {}],
        "redirect": [307, {"Location": receiver.url}],
        "retry after seconds": [429, {"Retry-After": "3600"}],
        "retry after date": [503, {"Retry-After": "Fri, 31 Dec 2100 23:59:59 GMT"}],
    }
    timers.schedule_many(
        "t",
        [
            {"key": key, "payload": payload, "delay": 0, "retry": Retry(2, 0)}
            for key, payload in payloads_by_key.items()
        ],
    )
    timers.schedule("slow", "block", key="timeout", delay=0, retry=Retry(2, 0))
    webhooks = [{"topic": "t", "url": receiver.url}, {"topic": "slow", "url": receiver.url, "timeout": "500ms"}]
    with create_service_with_webhooks(tmp_path, store, *webhooks):
        wait_until(lambda: sum(topic_stats.dead for topic_stats in timers.stats().values()) == 4)

    records = {record.key: record for topic in ("t", "slow") for record in timers.list(topic)}
    assert {key: record.state for key, record in records.items()} == {
        "gone": "dead",
        "server error": "dead",
        "redirect": "dead",
        "retry after seconds": "pending",
        "retry after date": "pending",
        "timeout": "dead",
    }
    assert {key: record.attempt for key, record in records.items()} == {
        "gone": 1,
        "server error": 2,
        "redirect": 2,
        "retry after seconds": 1,
        "retry after date": 1,
        "timeout": 2,
    }
    assert {key: record.error for key, record in records.items()} == {
        "gone": "GiveUp: the receiver returned status 410",
        "server error": "WebhookFailed: the receiver returned status 500",
        "redirect": "WebhookFailed: the receiver returned status 307",
        "retry after seconds": "WebhookRetryAfter: the receiver returned status 429; retry after 3600 s",
        "retry after date": "WebhookRetryAfter: the receiver returned status 503; retry after 86400 s",
        "timeout": "TimeoutError: handler exceeded timeout=0.5 s",
    }
    assert receiver.count_requests_by_key()["redirect"] == 2  # one for each attempt, so no redirect was followed
    assert records["retry after seconds"].due.timestamp() > time.time() + 3500


def test_restarted_receiver_gets_retry_with_same_id(tmp_path, store, timers):
    port = servers.find_free_port()
    timers.schedule("t", key="k", delay=0, retry=Retry(999, delay=0.05, factor=1))
    (first_delivery,) = timers.claim("t")
    timers.release(first_delivery)
    url = f"http://127.0.0.1:{port}/hook?key=sensitive"
    with servers.ServiceProcess(tmp_path, store, "--webhook", f"t={url}") as service:
        wait_until(lambda: timers.get("t", "k").error)
        assert "sensitive" not in timers.get("t", "k").error
        assert "sensitive" not in service.log
        with WebhookReceiver(port) as receiver:
            wait_until(lambda: receiver.requests)
    request = receiver.requests[0]
    assert Webhook(servers.SECRET).verify(request.body, request.headers)["id"] == first_delivery.id
    assert request.delivery["attempt"] > 1


def test_blocked_receiver_does_not_delay_other_topics(tmp_path, store, timers, receiver):
    timers.schedule_many("slow", [{"payload": "block", "delay": 0}] * 50)
    webhooks = [{"topic": "slow", "url": receiver.url, "concurrency": 3}, {"topic": "t", "url": receiver.url}]
    with create_service_with_webhooks(tmp_path, store, *webhooks):
        wait_until(lambda: len(receiver.requests) == 3)
        timers.schedule_many("t", [{"delay": 0}] * 50)
        wait_until_topic_is_empty(timers, "t")
        assert len(receiver.requests) == 3 + 50


@pytest.mark.stress
def test_second_service_redelivers_webhooks_of_killed_service(tmp_path, store, timers, receiver):
    arguments = (tmp_path, store, "--webhook", f"t={receiver.url}")
    keys = [str(index) for index in range(300)]
    with servers.ServiceProcess(*arguments) as first_service:
        timers.schedule("t", "block", key="in flight", delay=0)
        wait_until(lambda: receiver.requests)
        with servers.ServiceProcess(*arguments), Timers(first_service.url, token=servers.TOKEN) as client:
            client.schedule_many("t", [{"key": key, "delay": index / 500} for index, key in enumerate(keys)])
            wait_until(lambda: len(receiver.requests) > 100)
            first_service.kill()
            unacknowledged_keys = {record.key for record in timers.list("t")}
            receiver.unblock_event.set()
            wait_until(lambda: timers.stats()["t"].pending == 0)
            assert receiver.count_requests_by_key()["in flight"] == 1  # the killed service still has its lease
            expire_webhook_leases(store)
            wait_until_topic_is_empty(timers, "t")
    request_counts = receiver.count_requests_by_key()
    assert request_counts.keys() == {"in flight", *keys}
    assert request_counts["in flight"] == 2
    assert max(request_counts.values()) == 2
    assert {key for key, count in request_counts.items() if count > 1} <= unacknowledged_keys
