"""Temporary stores and test data for the durable and service benchmarks."""

import itertools
import json
import logging
import os
import random
import tempfile
from contextlib import contextmanager

from benchmarks.programs import start_program
from tests.support import servers

PAYLOAD = {"order": 12345678, "reason": "payment not received"}  # 50 bytes as JSON

logging.disable(logging.WARNING)  # several peers log every job, which would be timed


@contextmanager
def _start_sqlite(directory):
    yield f"{directory}/timers.db", []


@contextmanager
def _start_redis(directory):
    with servers.RedisServer(directory, "auto-aof-rewrite-percentage 0") as server:
        yield server.url, [server]


@contextmanager
def _start_service(directory):
    os.environ["TICKWHEEL_TOKEN"] = servers.TOKEN  # for clients in this process and its children
    with servers.ServiceProcess(directory, f"{directory}/timers.db") as service:
        yield service.url, []


_STORE_STARTERS = {
    "SQLite": _start_sqlite,
    "Redis": _start_redis,
    "Redis Cluster": servers.start_cluster,
    "HTTP": _start_service,
}
STORE_TYPES = list(_STORE_STARTERS)


@contextmanager
def create_temporary_store(store_type):
    """Yield the location of an empty store, and its Redis nodes, if any."""
    with tempfile.TemporaryDirectory() as directory, _STORE_STARTERS[store_type](directory) as (location, redis_nodes):
        yield location, redis_nodes


def get_store_bytes(location, redis_nodes):
    """Return the memory that `redis_nodes` use or, without any, the size of the SQLite database at `location`."""
    if redis_nodes:
        return sum(node.client.info("memory")["used_memory"] for node in redis_nodes)
    import apsw

    query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    return apsw.Connection(location).execute(query).get


def generate_keys(key_order="random"):
    """Return an endless, thread-safe iterator of 18-byte keys. `key_order` is "random" or "ascending"."""
    order_ids = itertools.count() if key_order == "ascending" else iter(lambda: random.getrandbits(48), None)
    return map("order-{:012x}".format, order_ids)


def start_producer(location, timer_count):
    return start_program("producer", location, timer_count, json.dumps(PAYLOAD))
