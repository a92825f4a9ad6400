"""One connection to a SQLite database: its lifetime, its turns at the write lock, and fork safety."""

import os
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import apsw

from tickwheel._fork import ForkStage, register_fork_handlers
from tickwheel._logging import logger
from tickwheel.durable._errors import StoreUnavailable
from tickwheel.durable._stores.protocol import TransactionMode
from tickwheel.durable._stores.sqlite import checkpoints
from tickwheel.durable._stores.sqlite.checkpoints import Checkpointer, run_blocking_checkpoint, wait_for_lock
from tickwheel.durable._stores.sqlite.files import DatabaseFiles
from tickwheel.durable._stores.sqlite.opening import MEMORY_PATH, close_database, open_database, translate_error

T = TypeVar("T")

CONNECTION_PRAGMAS = """
PRAGMA fullfsync = ON; PRAGMA temp_store = MEMORY; PRAGMA cache_size = -49152;
PRAGMA journal_size_limit = 134217728;
"""

# A renewal waits for the write lock inside SQLite, without the GIL. After one timeout, other writers let it go first.
RENEWAL_BUSY_TIMEOUT_MS = 100
MAX_YIELD_SECONDS = 1.0  # bounds the delay that a stopped process can cause
MAX_TRANSACTION_SECONDS = 0.25  # a transaction of several statements holds the write lock while it waits for the GIL

PROBE_BYTES = 64 * 1024
MIN_FREE_BYTES = 16 * PROBE_BYTES


class Database:
    """Connects on first use, and again after `close`, a fork, or the removal of one of its files."""

    def __init__(self, path: str, create: bool) -> None:
        self.path = path
        self._create = create
        self._connection: Any = None
        self._files: DatabaseFiles | None = None
        self._write_mode: TransactionMode | None = None  # the mode that the connection is configured for
        self._definitions: set[str] = set()
        self._is_known_writable = False
        self._mode = TransactionMode.READ  # of the current session
        self._deadline_seconds = 0.0  # of the current session
        self._lock = threading.RLock()  # prevents a fork during a session
        with _registry_lock:
            _databases.add(self)

    def run_session(self, mode: TransactionMode, deadline_seconds: float, function: Callable[[], T]) -> T:
        """Not a context manager, because a KeyboardInterrupt can prevent `__exit__` from running."""
        try:
            while True:
                with self._lock:
                    self._mode = mode
                    self._deadline_seconds = deadline_seconds
                    if self._connection is not None and not self._is_stale():
                        return self._run_connected(function)
                self._reconnect(deadline_seconds)
        except (apsw.Error, OSError) as error:
            raise translate_error(error, self.path, self._create) from error

    def _run_connected(self, function: Callable[[], T]) -> T:
        try:
            result = function()
        finally:
            self._roll_back()
        if self._mode is TransactionMode.DURABLE_WRITE and self._is_stale():
            raise StoreUnavailable(f"{self.path} was deleted or replaced during this call, which may not be stored")
        return result

    def _roll_back(self) -> None:
        if self._connection.in_transaction:
            self._definitions.clear()
            self._connection.execute("ROLLBACK")

    def run_step(self, function: Callable[[apsw.Connection], T], is_write: bool) -> T:
        """Call `function` until it does not find the database locked. Each of its statements commits by itself."""
        try:
            if not is_write:
                return self._retry_while_locked(function, is_write=False)
            if self._write_mode is not self._mode:
                self._configure_writes()
            if self._mode is TransactionMode.AUTOCOMMIT and self._files is not None:
                with suppress(apsw.BusyError):
                    return function(self._connection)
                with self._files.request_priority():
                    return self._retry_while_locked(function, is_write=False)
            return self._retry_while_locked(function, is_write=True)
        except (apsw.Error, OSError) as error:
            self._is_known_writable = False
            self._definitions.clear()
            self._roll_back()
            raise translate_error(error, self.path, self._create) from error

    def run_transaction(self, functions: Sequence[Callable[[apsw.Connection], Any]]) -> list[Any]:
        """Call `functions` in order for up to MAX_TRANSACTION_SECONDS, and commit. Return their results."""

        def run_and_commit(connection: apsw.Connection) -> list[Any]:
            commit_at_seconds = time.monotonic() + MAX_TRANSACTION_SECONDS
            connection.execute("BEGIN IMMEDIATE")
            results = []
            for function in functions:
                results.append(function(connection))
                if time.monotonic() >= commit_at_seconds:
                    break
            connection.execute("COMMIT")
            return results

        results = self.run_step(run_and_commit, is_write=True)
        if len(results) < len(functions):  # The next transaction needs time to yield to a renewal and take the lock.
            self._deadline_seconds = max(self._deadline_seconds, time.monotonic() + 2 * MAX_YIELD_SECONDS)
        return results

    def _retry_while_locked(self, function: Callable[[apsw.Connection], T], is_write: bool) -> T:
        retry_count = 0
        while True:
            if is_write and self._files is not None and self._files.is_priority_requested():
                deadline_seconds = min(self._deadline_seconds, time.monotonic() + MAX_YIELD_SECONDS)
                while self._files.is_priority_requested() and time.monotonic() < deadline_seconds:
                    time.sleep(0.001)
            try:
                return function(self._connection)
            except apsw.BusyError:
                if not wait_for_lock(self._deadline_seconds, retry_count):
                    raise
            retry_count += 1

    def _configure_writes(self) -> None:
        self._write_mode = None  # in case this method is interrupted
        connection = self._connection
        connection.pragma("synchronous", "FULL" if self._mode is TransactionMode.DURABLE_WRITE else "NORMAL")
        if self._mode is TransactionMode.AUTOCOMMIT and self._files is not None:
            connection.set_busy_timeout(RENEWAL_BUSY_TIMEOUT_MS)
            connection.wal_autocheckpoint(checkpoints.MAX_CHECKPOINT_PAGES)  # replaces the hook, which needs the GIL
        self._write_mode = self._mode

    def define_once(self, definition: str) -> None:
        """Create temporary schema objects, unless this connection has them."""
        if definition not in self._definitions:
            self._connection.execute(definition)
            self._definitions.add(definition)

    def should_probe(self) -> bool:
        """True if there is a reason to doubt that a write would succeed."""
        if self._files is None:
            return False
        with suppress(OSError):
            return not self._is_known_writable or shutil.disk_usage(self.path).free < MIN_FREE_BYTES
        return True

    def probe_write(self, connection: apsw.Connection) -> None:
        """Write PROBE_BYTES to the WAL, and roll back."""
        if not connection.in_transaction:  # Otherwise its commit is the probe.
            connection.execute("BEGIN IMMEDIATE")
            connection.execute("INSERT INTO dead VALUES (0, '', 0, 0, 0, 0, 0, x'', zeroblob(?))", (PROBE_BYTES,))
            connection.cache_flush()
            connection.execute("ROLLBACK")
            self._is_known_writable = True

    def _is_stale(self) -> bool:
        files = self._files
        return files is not None and files.are_stale()

    def _reconnect(self, deadline_seconds: float) -> None:
        retry_count = 0
        while True:
            try:
                # SQLite gives all the connections of a process the same mapping of a -shm file, even a deleted one.
                for database in _find_databases(self.path):
                    if database._is_stale():  # checked first without its lock, which a long session may hold
                        database._close_if_stale()
                with self._lock:
                    if self._connection is None:
                        self._connect()
                return
            except (apsw.BusyError, BlockingIOError, StoreUnavailable):
                if not wait_for_lock(deadline_seconds, retry_count):
                    raise
            retry_count += 1

    def _connect(self) -> None:
        self._write_mode = None
        self._definitions.clear()
        self._connection, self._files = open_database(self.path, self._create, CONNECTION_PRAGMAS)
        if self._files is not None:
            self._connection.set_wal_hook(Checkpointer(self._files))

    def _close_if_stale(self) -> None:
        with self._lock:
            if self._files is not None and self._files.are_stale():
                self._connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
                self._files.recover(partial(run_blocking_checkpoint, self._connection))
                self._disconnect()
                logger.warning(
                    "%s, or its -wal or -shm file, was deleted or replaced; the store is now whatever is at that path",
                    self.path,
                )

    def _disconnect(self) -> None:
        connection, files = self._connection, self._files
        self._connection = self._files = None
        if connection is not None:
            close_database(connection, files)

    def close(self) -> None:
        with self._lock:
            with suppress(apsw.Error, OSError):
                self._close_if_stale()
            self._disconnect()


_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_registry_lock = threading.RLock()
_locked_for_fork: list[Database] = []


def _find_databases(path: str) -> list[Database]:
    with _registry_lock:
        databases = list(_databases)
    return [database for database in databases if os.path.realpath(database.path) == os.path.realpath(path)]


def _close_before_fork() -> None:
    """In a child that inherits an open database, SQLite assumes the parent's file locks, even in a new connection."""
    _registry_lock.acquire()
    for database in list(_databases):
        database._lock.acquire()
        _locked_for_fork.append(database)
        if database.path != MEMORY_PATH:
            database.close()


def _unlock_after_fork() -> None:
    while _locked_for_fork:
        _locked_for_fork.pop()._lock.release()
    _registry_lock.release()


register_fork_handlers(
    ForkStage.SQLITE, before=_close_before_fork, after_in_parent=_unlock_after_fork, after_in_child=_unlock_after_fork
)
