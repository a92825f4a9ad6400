"""A SQLite store whose files are deleted or replaced, or opened by another copy of SQLite, while it is in use."""

import os
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import apsw
import pytest

from tests.support.subprocesses import assert_script_succeeds
from tests.support.waiting import wait_until
from tickwheel.durable import StoreRefused, StoreUnavailable, Timers, Worker
from tickwheel.durable._stores.sqlite.files import TIMESTAMP_RESOLUTION_SECONDS


@pytest.fixture
def store(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data" / "timers.db"


def delete_files(store, suffixes):
    for suffix in suffixes:
        os.unlink(f"{store}{suffix}")


def replace_with_backup(store):
    backup_path = store.with_name("backup.db")
    with Timers(backup_path) as backup:
        backup.schedule_many("other", [{"delay": 99}] * 2000)
        backup.schedule("t", key="restored", delay=99)
    backup_path.rename(store)


def read_keys(store):
    """Check the database's integrity in another process, and return the keys of topic t."""
    return assert_script_succeeds(f"""
        import apsw
        connection = apsw.Connection("{store}")
        assert connection.pragma("integrity_check") == "ok"
        for (key,) in connection.execute("SELECT key FROM timers JOIN topics ON topic = topics.id AND name = 't'"):
            print(key)
    """).split()


@contextmanager
def start_producer(store):
    """Yield a function that schedules a key from another process, which is otherwise idle."""
    source = f"""if True:
        import sys
        from tickwheel.durable import Timers
        with Timers("{store}") as timers:
            for line in sys.stdin:
                print(timers.schedule("t", key=line.strip(), delay=99).key, flush=True)"""
    with subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def schedule(key):
            os.write(process.stdin.fileno(), f"{key}\n".encode())
            assert process.stdout.readline() == f"{key}\n".encode()

        yield schedule


@pytest.mark.parametrize(
    ("deleted_suffixes", "is_replaced", "expected_keys"),
    [
        ([""], False, []),
        (["", "-wal", "-shm"], False, []),
        ([], True, ["restored"]),
        (["-wal", "-shm"], True, ["restored"]),
        (["-wal"], False, ["before"]),
        (["-shm"], False, ["before"]),
        (["-wal", "-shm"], False, ["before"]),
    ],
    ids=str,
)
def test_every_connection_follows_the_path(timers, store, warning_log, deleted_suffixes, is_replaced, expected_keys):
    with start_producer(store) as schedule_remotely, Timers(store) as reader:
        timers.ping()
        reader.ping()
        schedule_remotely("before")
        for _ in range(2):  # From now on, `timers` examines only the directory.
            time.sleep(2 * TIMESTAMP_RESOLUTION_SECONDS)
            timers.ping()
        delete_files(store, deleted_suffixes)
        if is_replaced:
            replace_with_backup(store)
        timers.schedule("t", key="x", delay=99)
        schedule_remotely("y")
        assert [record.key for record in reader.list("t")] == [*expected_keys, "x", "y"]
        assert sorted(read_keys(store)) == [*expected_keys, "x", "y"]
    assert "deleted or replaced" in warning_log.text


def test_new_process_does_not_apply_an_idle_process_wal_to_a_replacement(timers, store):
    with start_producer(store) as schedule_remotely:
        schedule_remotely("before")
        replace_with_backup(store)
        timers.schedule("t", key="x", delay=99)
        schedule_remotely("y")
    assert sorted(read_keys(store)) == ["restored", "x", "y"]


def test_new_process_is_unavailable_until_a_deleted_wal_is_recovered(timers, store, monkeypatch):
    with start_producer(store) as schedule_remotely:
        schedule_remotely("before")
        delete_files(store, ["-wal"])
        with monkeypatch.context() as patch:
            patch.setattr("tickwheel.durable._backend.protocol.STORE_TIMEOUT_SECONDS", 0.1)
            with pytest.raises(StoreUnavailable, match="-wal was deleted"):
                timers.schedule("t", key="x", delay=99)
    assert [record.key for record in timers.list("t")] == ["before"]


def test_close_leaves_no_stale_wal_beside_a_replacement(store):
    with Timers(store) as timers:
        timers.schedule("t", key="before", delay=99)
        replace_with_backup(store)
    assert read_keys(store) == ["restored"]


def test_renamed_file_keeps_its_commits(timers, store):
    timers.schedule("t", key="before", delay=99)
    renamed_path = store.rename(store.with_name("renamed.db"))
    timers.schedule("t", key="after", delay=99)
    assert read_keys(renamed_path) == ["before"]
    assert read_keys(store) == ["after"]


def test_calls_fail_without_the_directory_and_a_waiting_worker_resumes_with_it(timers, store):
    deliveries = []
    worker = Worker(timers)
    worker.handler("t")(deliveries.append)
    pipe_directory = Path(f"{store}-wake")
    with worker:
        wait_until(lambda: list(pipe_directory.glob("*.pipe")))
        shutil.rmtree(store.parent.rename(store.parent.with_name("deleted")))
        with pytest.raises(StoreRefused, match="does not exist"):
            timers.schedule("t", delay=0)
        wait_until(lambda: not worker.healthy)
        store.parent.mkdir()
        with Timers(store) as producer:
            producer.schedule("t", key="after", delay=0)
        wait_until(lambda: deliveries and worker.healthy and list(pipe_directory.glob("*.pipe")))
    assert [delivery.key for delivery in deliveries] == ["after"]


@pytest.mark.parametrize(
    "interference",
    [
        pytest.param("read_with_sqlite3()", id="sqlite3 reads"),
        pytest.param("open(path).close(); open(path + '-shm').close(); read_in_subprocess()", id="files are closed"),
        pytest.param("other = Timers(path); other.ping(); other.close(); read_with_sqlite3()", id="a client closes"),
        pytest.param("os.fork() or os._exit(0); timers.ping(); read_with_sqlite3()", id="after a fork"),
    ],
)
def test_commit_survives_a_crash_after_the_process_loses_its_posix_locks(store, interference):
    assert_script_succeeds(f"""
        import os, sqlite3, subprocess, sys
        from tickwheel.durable import Timers
        path = "{store}"
        source = f"import sqlite3; c = sqlite3.connect('{{path}}'); c.execute('SELECT * FROM timers'); c.close()"
        read_with_sqlite3 = lambda: exec(source)
        read_in_subprocess = lambda: subprocess.check_call([sys.executable, "-c", source])
        timers = Timers(path)
        timers.schedule("t", key="a", delay=99)
        {interference}
        timers.schedule("t", key="b", delay=99)
        os._exit(0)
    """)
    assert sorted(read_keys(store)) == ["a", "b"]


@pytest.mark.parametrize("checkpoint", ["", "PRAGMA wal_checkpoint"])
def test_refusing_the_applications_open_database_does_not_lose_its_commits(store, checkpoint):
    assert_script_succeeds(f"""
        import os, sqlite3, subprocess, sys, pytest
        from tickwheel.durable import StoreRefused, Timers
        connection = sqlite3.connect("{store}", isolation_level=None)
        connection.executescript("PRAGMA journal_mode = wal; CREATE TABLE orders (id); {checkpoint}")
        with pytest.raises(StoreRefused, match="not a tickwheel store"), Timers("{store}") as timers:
            timers.ping()
        source = "import sqlite3; c = sqlite3.connect('{store}'); c.execute('SELECT * FROM orders'); c.close()"
        subprocess.check_call([sys.executable, "-c", source])
        connection.execute("INSERT INTO orders VALUES (1)")
        os._exit(0)
    """)
    with closing(sqlite3.connect(store)) as connection:
        assert connection.execute("SELECT id FROM orders").fetchall() == [(1,)]


def test_store_whose_schema_is_still_in_the_wal_is_not_refused(timers, store):
    with closing(apsw.Connection(str(store))) as connection:
        connection.pragma("journal_mode", "wal")
    with start_producer(store) as schedule_remotely:
        schedule_remotely("a")
        assert timers.get("t", "a").state == "pending"


def test_closing_a_client_keeps_the_locks_of_the_applications_apsw_connection(store):
    with Timers(store) as timers:
        timers.schedule("t", key="a", delay=99)
        connection = apsw.Connection(str(store))
        connection.execute("SELECT * FROM timers").fetchall()
    with closing(connection):
        assert read_keys(store) == ["a"]
        assert os.path.exists(f"{store}-wal")
