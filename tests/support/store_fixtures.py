"""Fixtures for durable timers: servers, an empty store of each type, and clients."""

import itertools
from contextlib import closing

import pytest

from tests.support import servers
from tickwheel.durable import Timers, Worker
from tickwheel.testing import ManualClock

FALLBACK_POLL_CONSTANT = "tickwheel.durable._backend.due_notifier.FALLBACK_POLL_INTERVAL_SECONDS"
STORE_TYPES = ["sqlite", "redis", "cluster", "http"]

_prefix_ids = itertools.count()


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with servers.RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def redis_cluster(tmp_path_factory):
    with servers.start_cluster(tmp_path_factory.mktemp("cluster")) as (url, nodes):
        yield url, nodes


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    directory = tmp_path_factory.mktemp("service")
    with servers.ServiceProcess(directory, directory / "timers.db") as process:
        yield process
    assert "Traceback" not in process.log


def truncate_sqlite_store(path):
    """Unlike `purge`, this also deletes leases."""
    import apsw  # not at module level, because it enables the GIL on free-threaded Python

    with closing(apsw.Connection(str(path))) as connection:
        connection.set_busy_timeout(5000)
        connection.execute("BEGIN IMMEDIATE; DELETE FROM timers; DELETE FROM dead; DELETE FROM topics; COMMIT")


def create_empty_store(request):
    """Return the location of an empty store of the type `request.param`."""
    if request.param == "sqlite":
        return str(request.getfixturevalue("tmp_path") / "timers.db")
    if request.param == "http":
        request.getfixturevalue("monkeypatch").setenv("TICKWHEEL_TOKEN", servers.TOKEN)
        service = request.getfixturevalue("service")
        truncate_sqlite_store(service.store)
        return service.url
    if request.param == "redis":
        url = request.getfixturevalue("redis_server").url
    else:
        url, _ = request.getfixturevalue("redis_cluster")
    return f"{url}?prefix=test{next(_prefix_ids)}"


@pytest.fixture(params=STORE_TYPES)
def store(request):
    """The location of an empty store of each type."""
    return create_empty_store(request)


@pytest.fixture
def timers(store):
    with Timers(store) as timers:
        yield timers


@pytest.fixture
def no_fallback_poll(monkeypatch):
    """Disable this process's fallback poll, which would hide a lost notification."""
    monkeypatch.setattr(FALLBACK_POLL_CONSTANT, 3600)


@pytest.fixture
def clock():
    return ManualClock("2024-01-01T00:00:00Z")


@pytest.fixture
def manual_clock_timers(clock):
    with Timers(":memory:", clock=clock) as timers:
        yield timers


@pytest.fixture
def recording_worker(manual_clock_timers):
    """A worker for topic "t" that appends each delivery to its `runs`. Its handler raises if the payload is "fail"."""
    worker = Worker(manual_clock_timers, on_error=lambda delivery, error: None)
    worker.runs = []

    @worker.handler("t")
    def record_delivery(delivery):
        worker.runs.append(delivery)
        if delivery.payload == "fail":
            raise KeyError("no")

    return worker
