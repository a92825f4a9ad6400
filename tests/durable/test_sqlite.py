"""Behaviour specific to the SQLite store: paths, file errors, locks, syncs, the WAL and query plans."""

import gc
import math
import os
import sqlite3
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import apsw
import pytest

from tests.support.subprocesses import assert_script_succeeds, run_python_source
from tests.support.waiting import wait_until
from tickwheel import GiveUp
from tickwheel.durable import StoreRefused, StoreUnavailable, Timers, Worker
from tickwheel.durable._concurrency import run_sync
from tickwheel.durable._rows import UpsertRequest
from tickwheel.durable._stores.protocol import TransactionMode
from tickwheel.durable._stores.sqlite import checkpoints
from tickwheel.durable._stores.sqlite.store import SqliteStore


@pytest.fixture
def store(tmp_path):
    return tmp_path / "timers.db"


@pytest.fixture
def sqlite_connections(monkeypatch):
    """The apsw connections that are opened during the test."""
    connections = []
    monkeypatch.setattr(apsw, "connection_hooks", [connections.append])
    return connections


def test_constructor_does_no_io_and_path_and_url_open_the_same_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Timers("a b.db") as path_timers, Timers(f" SQLITE://{tmp_path}/a%20b.db ") as url_timers:
        assert os.listdir() == []
        monkeypatch.chdir("/")
        assert path_timers.schedule("t", key="k", delay=1) == url_timers.get("t", "k")


@pytest.mark.parametrize(
    "location",
    [
        "",
        "sqlite://timers.db",
        "postgres://user:secret@host/db",
        "redis:/host",
        "localhost:6379/0",
        ":secret@host:6379",
        '"redis://:secret@host"',
    ],
)
def test_invalid_location_is_rejected_without_revealing_its_password(location):
    with pytest.raises(ValueError, match=r"^store") as raised:
        Timers(location)
    assert "secret" not in str(raised.value)


def create_foreign_database(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE orders (id)")


def create_format_2_store(path):
    with Timers(path) as timers:
        timers.schedule("t", delay=1)
    with closing(apsw.Connection(str(path))) as connection:
        connection.pragma("user_version", 2)


@pytest.mark.parametrize(
    ("create_file", "expected_message"),
    [
        pytest.param(create_foreign_database, "not a tickwheel store", id="foreign database"),
        pytest.param(lambda path: path.write_text("notes\n" * 100), "not a tickwheel store", id="text file"),
        pytest.param(lambda path: path.write_text("x"), "not a tickwheel store", id="one-byte file"),
        pytest.param(create_format_2_store, "format 2.*upgrade", id="newer format"),
    ],
)
def test_incompatible_file_is_refused_and_not_modified(store, create_file, expected_message):
    create_file(store)
    original_bytes = store.read_bytes()
    with Timers(store) as timers:
        with pytest.raises(StoreRefused, match=expected_message):
            timers.schedule("t", delay=1)
        worker = Worker(timers)
        worker.handler("t")(print)
        with pytest.raises(StoreRefused, match=expected_message):
            worker.start()
    assert store.read_bytes() == original_bytes
    assert os.listdir(store.parent) == [store.name]


def test_missing_directory_is_reported(tmp_path):
    with Timers(tmp_path / "missing" / "t.db") as timers, pytest.raises(StoreRefused, match="does not exist"):
        timers.ping()


def test_read_only_directory_is_reported():
    with tempfile.TemporaryDirectory() as directory:  # not tmp_path, whose parents only their owner can search
        os.chmod(directory, 0o555)
        process = run_python_source(f"""
            import os
            from tickwheel.durable import Timers
            timers = Timers("{directory}/t.db")
            if os.geteuid() == 0:  # root ignores file permissions
                os.setuid(65534)
            timers.schedule("t", delay=1)
        """)
        assert "StoreRefused" in process.stderr
        assert "writable directory" in process.stderr
        assert os.listdir(directory) == []


def test_full_disk_fails_the_call_and_loses_no_accepted_timer(store):
    process = run_python_source(f"""
        import resource
        from tickwheel.durable import StoreUnavailable, Timers
        timers = Timers("{store}")
        accepted_count = 0
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, resource.RLIM_INFINITY))
        try:
            while True:
                accepted_count += timers.schedule_many("t", [dict(payload="x" * 999, delay=9)] * 50)
        except StoreUnavailable as error:
            assert "disk full" in str(error)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        timers.schedule("t", delay=9)
        print(accepted_count + 1)
    """)
    assert process.returncode == 0, process.stderr
    accepted_count = int(process.stdout)
    assert accepted_count > 100
    with Timers(store) as timers:
        assert timers.stats()["t"].pending == accepted_count
        assert len(list(timers.list("t"))) == accepted_count


def test_ping_fails_while_writes_fail_and_recovers_without_another_call(store):
    assert_script_succeeds(f"""
        import contextlib, resource, pytest
        from tickwheel.durable import StoreUnavailable, Timers
        timers = Timers("{store}")
        timers.ping()
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, resource.RLIM_INFINITY))
        with contextlib.suppress(StoreUnavailable):
            while True:
                timers.schedule("t", delay=9)
        for client in (timers, timers, Timers("{store}")):
            with pytest.raises(StoreUnavailable, match="disk full"):
                client.ping()
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        timers.ping()
    """)


def test_ping_of_a_writable_store_changes_nothing_and_needs_the_write_lock_only_once(timers, store):
    timers.ping()
    with closing(apsw.Connection(str(store))) as connection:
        assert connection.execute("SELECT count(*) FROM dead").get == 0
        connection.execute("BEGIN IMMEDIATE")
        timers.ping()


def test_statement_count_does_not_grow_with_rows_or_topics_and_no_transaction_spans_statements(
    timers, sqlite_connections
):
    def trace_statements(topics, row_count):
        statements = []

        def record_statement(cursor, statement, bindings):
            assert not cursor.connection.in_transaction
            statements.append(statement)
            return True

        for topic in topics:
            timers.schedule_many(topic, [{"delay": 0}] * row_count)
        for connection in sqlite_connections:
            connection.exec_trace = record_statement
        deliveries = timers.claim(topics, len(topics) * row_count)
        assert len(deliveries) == len(topics) * row_count
        assert timers.renew(deliveries, 60) == []
        assert timers.ack(deliveries) == []
        for connection in sqlite_connections:
            connection.exec_trace = None
        return statements

    trace_statements(["a", "b"], row_count=2)  # connects, and defines the procedures
    assert trace_statements([f"t{index}" for index in range(50)], 20) == trace_statements(["a", "b"], 2)


def test_claim_stops_at_the_byte_limit_across_topics(timers):
    for topic in "ab":
        timers.schedule_many(topic, [{"payload": "x" * 250_000, "delay": 0}] * 30)
    assert [len(timers.claim(["a", "b"], 100)) for _ in range(3)] == [34, 26, 0]


def test_waiting_for_the_write_lock_does_not_shorten_a_new_lease(store, clock):
    with Timers(store, clock=clock) as timers, closing(apsw.Connection(str(store))) as connection:
        timers.schedule("t", delay=0)
        connection.execute("BEGIN IMMEDIATE")
        with ThreadPoolExecutor() as pool:
            claim = pool.submit(timers.claim, "t", lease=30)
            time.sleep(0.1)
            clock.advance(60)
            time.sleep(0.1)
            connection.execute("COMMIT")
        assert len(claim.result()) == 1
        assert timers.claim("t") == []


def test_failed_operation_does_not_affect_the_others_in_its_session(timers, store):
    def upsert(key):
        return lambda session: session.upsert_timers("t", [UpsertRequest(key, 7, 0, 1, 0, 0, b"", b"[null]")])

    with closing(SqliteStore(str(store), None, True).create_connection(True)) as connection:
        operations = [upsert("a"), upsert(object()), upsert("b")]
        first, error, last = run_sync(connection.run_in_session(TransactionMode.DURABLE_WRITE, math.inf, operations))
    assert first == last == [7]
    assert isinstance(error, TypeError)
    assert timers.stats()["t"].pending == 2


def test_schedule_reset_and_cancel_sync_but_claim_and_ack_do_not(store):
    syncs = []

    class SyncRecordingFile(apsw.VFSFile):
        def xSync(self, flags):
            syncs.append(flags)
            super().xSync(flags)

    class SyncRecordingVfs(apsw.VFS):
        def xOpen(self, name, flags):
            return SyncRecordingFile("unix", name, flags)

    def count_syncs(operation):
        syncs.clear()
        operation()
        return len(syncs)

    vfs = SyncRecordingVfs("sync-recording", "unix", makedefault=True)
    try:
        with Timers(store) as timers:
            timers.schedule("t", delay=0)
            assert count_syncs(lambda: timers.ack(timers.claim("t"))) == 0
            assert count_syncs(lambda: timers.schedule("t", key="k", delay=9)) > 0
            assert count_syncs(lambda: timers.reset("t", "k", delay=8)) > 0
            assert count_syncs(lambda: timers.cancel("t", "k")) > 0
    finally:
        vfs.unregister()
        apsw.set_default_vfs("unix")


def test_locked_store_fails_calls_and_worker_recovers_after_unlock(timers, store, monkeypatch, warning_log):
    monkeypatch.setattr("tickwheel.durable._backend.protocol.STORE_TIMEOUT_SECONDS", 0.2)
    deliveries = []
    worker = Worker(timers)
    worker.handler("t")(deliveries.append)
    with worker, closing(apsw.Connection(str(store))) as connection:
        timers.schedule("t", delay=0.3)
        connection.set_busy_timeout(5000)
        connection.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreUnavailable, match="locked"):
            timers.schedule("t", delay=0)
        wait_until(lambda: not worker.healthy)
        connection.execute("ROLLBACK")
        wait_until(lambda: deliveries and worker.healthy)
    assert [delivery.attempt for delivery in deliveries] == [1]
    assert warning_log.text.count("waiting for its store") == 1


@pytest.mark.parametrize(
    "corruption", ["body = x'ff00'", f"body = x'ff00', due = {2**62}", f"shift = {-(2**63)}, body = x'ff00'"]
)
def test_corrupt_record_is_logged_and_kept_as_a_dead_letter(timers, store, warning_log, corruption):
    timers.schedule_many("t", [{"key": key, "delay": 0} for key in "abc"])
    with closing(apsw.Connection(str(store))) as connection:
        connection.execute(f"UPDATE timers SET {corruption} WHERE key = 'b'")
        assert ["cannot be read" in (record.error or "") for record in timers.list("t")] == [False, True, False]
        assert timers.stats()["t"].pending == 3
        assert [delivery.key for delivery in timers.claim("t")] == ["a", "c"]
        assert timers.get("t", "b").state == "dead"
        assert connection.execute("SELECT body FROM dead").get == b"\xff\0"
    assert "'b' of topic t became a dead letter" in warning_log.text


def test_signal_handler_may_raise_or_close_during_a_transaction(store):
    process = run_python_source(f"""
        import signal, apsw
        from tickwheel.durable import Timers
        timers = Timers("{store}")
        timers.ping()
        connection = apsw.Connection("{store}")
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        def schedule_forever():
            while True:
                timers.schedule_many("t", [dict(delay=9)] * 100)

        for iteration in range(200):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001 + iteration / 77_000)
                schedule_forever()
            except KeyboardInterrupt:
                connection.execute("BEGIN IMMEDIATE; COMMIT")  # raises if a transaction was left open
        assert timers.stats()["t"].pending == connection.execute("SELECT count(*) FROM timers").get

        signal.signal(signal.SIGALRM, lambda *_: timers.close())
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        while True:
            timers.schedule("t", delay=9)
    """)
    assert process.stderr.endswith("RuntimeError: this Timers instance is closed\n"), process.stderr


def test_wal_size_is_bounded_under_continuous_writers(timers, store, monkeypatch):
    # At a tenth of the real thresholds the limit is 10 MB, so 75 MB of writes exceed it several times.
    for name in ("MIN_CHECKPOINT_PAGES", "MAX_CHECKPOINT_PAGES", "LARGE_COMMIT_PAGES"):
        monkeypatch.setattr(checkpoints, name, getattr(checkpoints, name) // 10)
    monkeypatch.setattr(checkpoints, "WAL_RESTART_BACKOFF_SECONDS", checkpoints.WAL_RESTART_BACKOFF_SECONDS / 100)

    def write_25_megabytes():
        with Timers(store) as writer:
            for version in range(250):
                payload = f"{version:03}" * 3300
                writer.schedule_many("t", [{"key": str(index), "payload": payload, "delay": 9} for index in range(10)])

    timers.ping()  # This connection keeps the WAL file, which never shrinks below journal_size_limit (128 MiB).
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(write_25_megabytes) for _ in range(3)]
    for future in futures:
        future.result()
    assert os.path.getsize(f"{store}-wal") < 25e6


def test_bulk_calls_handle_each_key_according_to_its_state(timers):
    timers.schedule_many("t", [{"key": key, "delay": 0} for key in ("dead", "dead and pending")])
    timers.fail(timers.claim("t"), GiveUp("error"))
    leased_keys = ["released", "replaced", "running"]
    timers.schedule_many("t", [{"key": key, "delay": 0} for key in leased_keys])
    deliveries = timers.claim("t")
    timers.schedule_many("t", [{"key": key, "every": 99, "payload": 1} for key in ("kept", "changed")])
    kept_timer = timers.get("t", "kept")

    intervals = {"kept": 99, "changed": 999, "replaced": 999, "dead and pending": 999}
    timers.schedule_many("t", [{"key": key, "every": every, "payload": 2} for key, every in intervals.items()])
    assert timers.get("t", "kept").due == kept_timer.due < timers.get("t", "changed").due
    assert [timers.get("t", key).payload for key in intervals] == [2, 2, 2, 2]

    assert timers.cancel_many("t", ["dead", "dead and pending", "running", "changed", "missing"]) == 2
    assert timers.get("t", "dead and pending").state == "dead"

    assert timers.release(deliveries) == []
    stats = timers.stats()["t"]
    assert (stats.pending, stats.running, stats.dead) == (3, 0, 1)
    assert [delivery.key for delivery in timers.claim("t")] == ["released"]


def test_query_cost_does_not_grow_with_the_row_count(timers, sqlite_connections):
    def count_vm_instructions(row_count):
        timers.schedule_many("t", [{"key": f"k{index}", "at": "2040-01-01T00:00Z"} for index in range(row_count)])
        timers.schedule_many("t", [{"delay": 0}] * 2)
        instruction_count = 0

        def count_instruction():
            nonlocal instruction_count
            instruction_count += 1
            return False  # True would abort the statement

        (connection,) = sqlite_connections
        connection.set_progress_handler(count_instruction, 1)
        timers.get("t", "k5")
        timers.reset("t", "k5", delay=99)
        timers.cancel("t", "k5")
        for payload in ("first", "second"):
            timers.schedule_many("t", [{"key": key, "every": 99, "payload": payload} for key in ("k1", "k2")])
        timers.cancel_many("t", ["k1", "k2", "missing"])
        timers.stats()
        timers.page("t", limit=5)
        timers.page("t", "pending", limit=5)
        timers.page("t", "running")
        timers.page("t", prefix="k7", limit=1)
        timers.upcoming("t", 3)
        timers.release(timers.claim("t"))
        timers.ack(timers.claim("t"))
        connection.set_progress_handler(None)
        return instruction_count

    count_vm_instructions(row_count=30)  # defines the procedures
    small_store_cost = count_vm_instructions(row_count=30)
    large_store_cost = count_vm_instructions(row_count=30_000)
    assert large_store_cost < 1.2 * small_store_cost


def test_garbage_collected_client_stops_its_threads_and_removes_its_files(store):
    initial_threads = set(threading.enumerate())
    Timers(store).claim("t", wait=0.01)
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= initial_threads)
    wait_until(lambda: os.listdir(store.parent) == [store.name])
