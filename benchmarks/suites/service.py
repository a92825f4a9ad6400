"""The HTTP service in one process under load from another, and the command line."""

import asyncio
import http.client
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from datetime import datetime
from itertools import islice
from pathlib import Path

import msgspec
import uvloop

from benchmarks.fixtures import PAYLOAD, create_temporary_store, generate_keys, start_producer
from benchmarks.metrics import LATENESS_MS_METRICS, measure_rate, summarize_lateness, wait_for_count
from benchmarks.programs import run_in_background
from benchmarks.table import Table
from tests.support import servers
from tests.support.waiting import wait_until
from tickwheel.durable import Timers

AUTHORIZATION = f"Bearer {servers.TOKEN}"
BULK_SIZE = 1000

# The response body of each PUT baseline. A body costs the server a second write.
BASELINE_RESPONSE_BODIES = {"empty route, no body": "", "empty route, {} body": "{}"}


@contextmanager
def create_service(store_type, *arguments):
    """Yield the location of an empty store, and a service for it that starts when it is entered."""
    with create_temporary_store(store_type) as (location, _), tempfile.TemporaryDirectory() as directory:
        yield location, servers.ServiceProcess(directory, location, *arguments)


def encode_request(method_and_path, body):
    content = json.dumps(body)
    headers = f"Host: localhost\r\nAuthorization: {AUTHORIZATION}\r\nContent-Length: {len(content)}"
    return f"{method_and_path} HTTP/1.1\r\n{headers}\r\n\r\n{content}".encode()


class HttpProtocol(asyncio.Protocol):
    """Calls `on_message(transport, head, body)` for each HTTP request or response. Does not support pipelining."""

    def __init__(self, on_message):
        self.on_message = on_message
        self.buffer = b""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.buffer += data
        head, separator, body = self.buffer.partition(b"\r\n\r\n")
        # The pattern matches both "Content-Length" and "content-length".
        if separator and len(body) >= int(re.search(rb"ength: (\d+)", head)[1]):
            self.buffer = b""
            self.on_message(self.transport, head, body)


async def connect(port, on_response):
    loop = asyncio.get_running_loop()
    transport, _ = await loop.create_connection(lambda: HttpProtocol(on_response), "127.0.0.1", port)
    return transport


async def start_webhook_receiver(port, on_body):
    def on_request(transport, head, body):
        on_body(body)
        transport.write(b"HTTP/1.1 204 No Content\r\n\r\n")

    return await asyncio.get_running_loop().create_server(lambda: HttpProtocol(on_request), "127.0.0.1", port)


async def measure_append_rate(items, duration_seconds):
    """Return the growth of the list `items` per second, after a warmup of 200 items."""
    await wait_for_count(lambda: len(items), 200, poll_interval_seconds=0.01)
    return await measure_rate(lambda: len(items), duration_seconds)


async def measure_put_rate(port, duration_seconds):
    request_template = encode_request("PUT /v1/topics/t/timers/%b", {"payload": PAYLOAD, "delay": "1d"})
    keys = generate_keys()
    status_codes = []

    def on_response(transport, head, body):
        status_codes.append(head[9:12])
        transport.write(request_template % next(keys).encode())

    for _ in range(64):
        transport = await connect(port, on_response)
        transport.write(request_template % next(keys).encode())
    rate = await measure_append_rate(status_codes, duration_seconds)
    assert set(status_codes) == {b"200"}
    return {"PUT/s": rate}


def measure_puts(subject, scale, store_type):
    if subject in BASELINE_RESPONSE_BODIES:
        port = servers.find_free_port()
        with run_in_background("empty_route", port, BASELINE_RESPONSE_BODIES[subject]):
            wait_until(lambda: servers.is_listening(port))
            return uvloop.run(measure_put_rate(port, 3 * scale))
    with create_service(store_type) as (_, service), service:
        return uvloop.run(measure_put_rate(service.port, 3 * scale))


class PlainHttpClient:
    """The bulk methods of `Timers` on a minimal HTTP client, such as a program in another language might use."""

    def __init__(self, port):
        self.connection = http.client.HTTPConnection("127.0.0.1", port)

    def post(self, topic, operation, body):
        path = f"/v1/topics/{topic}/{operation}"
        self.connection.request("POST", path, msgspec.json.encode(body), {"Authorization": AUTHORIZATION})
        return msgspec.json.decode(self.connection.getresponse().read())

    def schedule_many(self, topic, items):
        self.post(topic, "timers", items)

    def claim(self, topic, limit):
        return self.post(topic, "claim", {"limit": limit})["deliveries"]

    def ack(self, deliveries):
        self.post("t", "ack", {"receipts": [delivery["receipt"] for delivery in deliveries]})


def measure_bulk_operations(subject, scale, store_type):
    keys = generate_keys()
    batch_count = max(int(100 * scale), 1)
    timer_count = batch_count * BULK_SIZE
    batches = [
        [{"key": key, "payload": PAYLOAD, "delay": 0} for key in islice(keys, BULK_SIZE)] for _ in range(batch_count)
    ]
    with (
        create_service(store_type) as (location, service),
        service,
        Timers(service.url if subject == "Timers over HTTP" else location, token=servers.TOKEN) as timers,
    ):
        client = PlainHttpClient(service.port) if subject == "plain HTTP" else timers
        timers.ping()
        schedule_start_seconds = time.perf_counter()
        for batch in batches:
            client.schedule_many("t", batch)
        claim_start_seconds = time.perf_counter()
        for _ in batches:
            client.ack(client.claim("t", BULK_SIZE))
        end_seconds = time.perf_counter()
        stats = timers.stats()["t"]
        assert stats.claims == timer_count
        assert stats.running == 0
    return {
        "schedule/s": timer_count / (claim_start_seconds - schedule_start_seconds),
        "claim + ack/s": timer_count / (end_seconds - claim_start_seconds),
    }


def measure_webhook_rate(subject, scale, store_type):
    port = servers.find_free_port()
    url = f"http://127.0.0.1:{port}/"
    received_requests = []

    async def measure_sender(sender):
        await start_webhook_receiver(port, lambda body: received_requests.append(None))
        with sender:
            return {"sent/s": await measure_append_rate(received_requests, 3 * scale)}

    if subject == "aiohttp baseline":
        return uvloop.run(measure_sender(run_in_background("webhook_sender", url)))
    with create_service(store_type, "--webhook", f"t={url}") as (location, service), Timers(location) as timers:
        timers.schedule_many("t", [{"payload": PAYLOAD, "delay": 0}] * int(5000 + 150_000 * scale))
        return uvloop.run(measure_sender(service))


def measure_webhook_lateness(store_type, scale):
    port = servers.find_free_port()
    timer_count = max(int(2000 * scale), 5)
    lateness_seconds = []

    def record_lateness(body):
        lateness_seconds.append(time.time() - datetime.fromisoformat(json.loads(body)["due"]).timestamp())

    async def receive_webhooks(location):
        await start_webhook_receiver(port, record_lateness)
        with start_producer(location, timer_count):
            await wait_for_count(lambda: len(lateness_seconds), timer_count, poll_interval_seconds=0.05)

    with create_service(store_type, "--webhook", f"t=http://127.0.0.1:{port}/") as (location, service), service:
        uvloop.run(receive_webhooks(location))
    return summarize_lateness(lateness_seconds, "ms")


def get_cpu_seconds(pid):
    user_ticks, system_ticks = Path(f"/proc/{pid}/stat").read_text().split()[13:15]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def measure_idle_long_polls(store_type, scale):
    """Each of 1,000 connections polls its own topic, and each poll lasts 20 to 40 s."""
    duration_seconds = 30 * scale

    def send_poll(transport, head=None, body=None):
        transport.write(encode_request(f"POST /v1/topics/t{id(transport)}/claim", {"wait": random.uniform(20, 40)}))

    async def measure_cpu_usage(service):
        for _ in range(int(1000 * scale)):
            send_poll(await connect(service.port, send_poll))
        await asyncio.sleep(2 * scale)
        start_cpu_seconds = get_cpu_seconds(service.process.pid)
        await asyncio.sleep(duration_seconds)
        return {"% of a core": 100 * (get_cpu_seconds(service.process.pid) - start_cpu_seconds) / duration_seconds}

    with create_service(store_type) as (_, service), service:
        return uvloop.run(measure_cpu_usage(service))


def measure_command_seconds(location, *arguments):
    command = [sys.executable, "-m", "tickwheel", "--store", location, *arguments]
    start_seconds = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start_seconds


def measure_command_line(subject, scale):
    timer_count = max(int(200_000 * scale), 1)
    with create_temporary_store("SQLite") as (location, _), Timers(location) as timers:
        timers.schedule_many("t", [{"payload": PAYLOAD, "delay": 0}] * timer_count)
        backup_path = f"{location}.jsonl"
        return {
            "stats ms": 1000 * measure_command_seconds(location, "stats"),
            "list/s": timer_count / measure_command_seconds(location, "list", "t", "--json"),
            "export/s": timer_count / measure_command_seconds(location, "export", backup_path),
            "consume/s": timer_count / measure_command_seconds(location, "consume", "t", "--drain"),
            "import/s": timer_count / measure_command_seconds(location, "import", backup_path),
        }


STORE_TYPES = ["SQLite", "Redis"]
STORE_CASES = {store_type: {"store_type": store_type} for store_type in STORE_TYPES}

TABLES = [
    Table(
        "service.put",
        "64 connections",
        measure_puts,
        metrics=["PUT/s"],
        subjects=["tickwheel"],
        peers=list(BASELINE_RESPONSE_BODIES),
        cases=STORE_CASES,
        rounds=3,
    ),
    Table(
        "service.bulk",
        "Batches of 1,000",
        measure_bulk_operations,
        metrics=["schedule/s", "claim + ack/s"],
        subjects=["plain HTTP", "Timers over HTTP"],
        peers=["direct"],
        cases=STORE_CASES,
        rounds=3,
    ),
    Table(
        "service.webhooks",
        "Webhooks",
        measure_webhook_rate,
        metrics=["sent/s"],
        subjects=["tickwheel"],
        peers=["aiohttp baseline"],
        cases=STORE_CASES,
        rounds=3,
    ),
    Table(
        "service.lateness",
        "Lateness at the webhook receiver",
        measure_webhook_lateness,
        metrics=LATENESS_MS_METRICS,
        subjects=STORE_TYPES,
        rounds=1,
    ),
    Table(
        "service.idle",
        "1,000 idle long polls",
        measure_idle_long_polls,
        metrics=["% of a core"],
        subjects=STORE_TYPES,
        rounds=1,
    ),
    Table(
        "service.cli",
        "The command line, including startup",
        measure_command_line,
        metrics=["stats ms", "list/s", "export/s", "import/s", "consume/s"],
        subjects=["200,000 timers on SQLite"],
        rounds=3,
    ),
]
