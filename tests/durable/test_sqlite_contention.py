"""Lease renewal on SQLite, while other threads hold the GIL or other connections hold the write lock."""

import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import apsw
import pytest

from tests.support.waiting import wait_until
from tickwheel.durable import Timers
from tickwheel.durable._concurrency import run_sync
from tickwheel.durable._stores.protocol import TransactionMode
from tickwheel.durable._stores.sqlite import database
from tickwheel.durable._stores.sqlite.files import PRIORITY_LOCK
from tickwheel.durable._stores.sqlite.locks import open_lock_file
from tickwheel.durable._stores.sqlite.store import SqliteStore

LEASE_SECONDS = 6


@pytest.fixture
def store(tmp_path):
    return tmp_path / "timers.db"


@contextmanager
def start_script(source):
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(source)]) as process:
        try:
            yield process
        finally:
            process.kill()


def test_no_lease_expires_while_cpu_bound_handlers_run_and_others_keep_finishing(timers, store):
    timers.schedule_many("endless", [{"delay": 0}] * 12)
    source = f"""
        from tickwheel.durable import Timers, Worker
        timers = Timers("{store}")
        worker = Worker(timers, concurrency=16, lease={LEASE_SECONDS})

        @worker.handler("endless")
        def spin_forever(delivery):
            while True:
                pass

        @worker.handler("brief")
        def spin_briefly(delivery):
            for _ in range(100_000):
                pass
            timers.schedule("follow-up", delay=99)

        worker.run()
    """
    with start_script(source) as process:
        wait_until(lambda: timers.stats()["endless"].running == 12, timeout_seconds=60)
        timers.schedule_many("brief", [{"delay": 0}] * 5000)
        deadline_seconds = time.monotonic() + 1.5 * LEASE_SECONDS
        while time.monotonic() < deadline_seconds:
            assert timers.claim("endless") == []
            timers.schedule("other", delay=99)
            time.sleep(0.1)
        wait_until(lambda: timers.stats()["brief"].claims > timers.stats()["brief"].running)
        assert process.poll() is None


def test_waiting_renewal_gets_the_write_lock_before_a_writer_that_waited_longer(timers, store, monkeypatch):
    monkeypatch.setattr(database, "MAX_YIELD_SECONDS", 60)
    monkeypatch.setattr("tickwheel.durable._backend.protocol.STORE_TIMEOUT_SECONDS", 30)
    timers.schedule("t", key="k", delay=0)
    deliveries = timers.claim("t")
    is_yielding = threading.Event()
    is_priority_requested = database.DatabaseFiles.is_priority_requested

    def record_yield(files):
        if is_requested := is_priority_requested(files):
            is_yielding.set()
        return is_requested

    monkeypatch.setattr(database.DatabaseFiles, "is_priority_requested", record_yield)
    with closing(apsw.Connection(str(store))) as connection, ThreadPoolExecutor() as pool:
        connection.execute("""
            CREATE TABLE log (event);
            CREATE TRIGGER log_insert AFTER INSERT ON timers BEGIN INSERT INTO log VALUES ('schedule'); END;
            CREATE TRIGGER log_update AFTER UPDATE ON timers BEGIN INSERT INTO log VALUES ('renewal'); END;
            BEGIN IMMEDIATE""")
        schedule = pool.submit(timers.schedule, "t", delay=99)
        renewal = pool.submit(timers.renew, deliveries, 600)
        wait_until(is_yielding.is_set)
        connection.execute("COMMIT")
        assert schedule.result().state == "pending"
        assert renewal.result() == []
        assert connection.execute("SELECT event FROM log").get == ["renewal", "schedule"]


def test_renewal_runs_between_the_steps_of_a_long_durable_session(timers, store, monkeypatch):
    monkeypatch.setattr(database, "MAX_TRANSACTION_SECONDS", 0)
    monkeypatch.setattr(database, "MAX_YIELD_SECONDS", 60)
    monkeypatch.setattr("tickwheel.durable._backend.protocol.STORE_TIMEOUT_SECONDS", 30)
    timers.schedule("t", key="k", delay=0)
    deliveries = timers.claim("t")
    renewals = []

    def start_renewal():
        if not renewals:
            renewals.append(pool.submit(timers.renew, deliveries, 600))
            wait_until(lambda: file.is_locked(PRIORITY_LOCK))

    def define_function(connection):
        connection.create_scalar_function("start_renewal", start_renewal)

    async def pause_topic(session):
        await session.set_paused("paused", True)

    async def replay_missing_key(session):
        return await session.replay_dead_letters("t", ["missing"])

    async def resume_topic(session):
        await session.set_paused("paused", False)

    monkeypatch.setattr(apsw, "connection_hooks", [define_function])
    with (
        closing(apsw.Connection(str(store))) as reader,
        closing(SqliteStore(str(store), None, False).create_connection(True)) as connection,
        closing(open_lock_file(str(store))) as file,
        ThreadPoolExecutor() as pool,
    ):
        reader.execute("""
            CREATE TABLE log (event);
            CREATE TRIGGER log_renewal AFTER UPDATE ON timers BEGIN INSERT INTO log VALUES ('renewal'); END;
            CREATE TRIGGER log_pause AFTER UPDATE OF paused ON topics BEGIN
                INSERT INTO log VALUES (iif(NEW.paused, 'pause', 'resume')); SELECT start_renewal();
            END""")
        operations = [pause_topic, replay_missing_key, resume_topic]
        expired_deadline_seconds = time.monotonic()
        session = connection.run_in_session(TransactionMode.DURABLE_WRITE, expired_deadline_seconds, operations)
        assert run_sync(session) == [None, 0, None]
        assert renewals[0].result() == []
        assert reader.execute("SELECT event FROM log").get == ["pause", "renewal", "resume"]


def test_renewal_of_a_stopped_process_does_not_block_writers(store):
    store.touch()
    with Timers(store) as timers, closing(open_lock_file(str(store))) as file:
        file.lock_shared(PRIORITY_LOCK, owner=file)
        assert timers.schedule("t", key="k", delay=99) == timers.get("t", "k")
        file.unlock(PRIORITY_LOCK, owner=file)
