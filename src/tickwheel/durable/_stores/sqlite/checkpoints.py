"""When and how a connection copies its WAL into the database file."""

import time

import apsw

from tickwheel.durable._stores.sqlite.files import DatabaseFiles

MIN_CHECKPOINT_PAGES = 1000  # the WAL size at which a series of small commits runs a checkpoint
MAX_CHECKPOINT_PAGES = 24_000  # the same, for any commit
LARGE_COMMIT_PAGES = 40
MIN_SMALL_COMMITS = 8  # the length of such a series
LOCK_TIMEOUT_SECONDS = 0.25
WAL_RESTART_BACKOFF_SECONDS = 1.0


def wait_for_lock(deadline_seconds: float, retry_count: int) -> bool:
    """Sleep before a retry, or return False at the deadline. SQLite's own handler sleeps up to 100 ms."""
    if time.monotonic() >= deadline_seconds:
        return False
    time.sleep(0.00005 if retry_count < 40 else 0.0005 if retry_count < 1000 else 0.005)
    return True


def run_blocking_checkpoint(connection: apsw.Connection) -> None:
    """Wait for the other connections, and copy the whole WAL. The next commit then reuses it from its start."""
    deadline_seconds = time.monotonic() + LOCK_TIMEOUT_SECONDS
    connection.set_busy_handler(lambda retry_count: wait_for_lock(deadline_seconds, retry_count))
    try:
        connection.wal_checkpoint("main", apsw.SQLITE_CHECKPOINT_RESTART)
    finally:
        connection.set_busy_handler(None)


class Checkpointer:
    """The WAL hook, which SQLite calls after each commit, when it has released the write lock.

    Small commits sync faster in a short WAL that is reused, so they checkpoint early. Large commits rewrite the same
    pages repeatedly, so they checkpoint late, and so do the small ones between them.
    """

    def __init__(self, files: DatabaseFiles) -> None:
        self._files = files
        self._previous_wal_pages = 0
        self._small_commit_count = 0  # since the last large one
        self._restart_allowed_at_seconds = 0.0

    def __call__(self, connection: apsw.Connection, database_name: str, wal_pages: int) -> int:
        # A WAL that did not grow was restarted, so this commit wrote all of it.
        commit_pages = wal_pages - self._previous_wal_pages if wal_pages > self._previous_wal_pages else wal_pages
        self._previous_wal_pages = wal_pages
        self._small_commit_count = 0 if commit_pages > LARGE_COMMIT_PAGES else self._small_commit_count + 1
        if wal_pages < (MAX_CHECKPOINT_PAGES if self._small_commit_count < MIN_SMALL_COMMITS else MIN_CHECKPOINT_PAGES):
            return apsw.SQLITE_OK

        # After a PASSIVE checkpoint the WAL is reused only if no connection wrote meanwhile, so continuous writers
        # would grow it without bound.
        is_oversized = wal_pages > MAX_CHECKPOINT_PAGES + MIN_CHECKPOINT_PAGES
        start_seconds = time.monotonic()
        try:
            if self._files.are_stale():
                return apsw.SQLITE_OK
            if is_oversized and start_seconds > self._restart_allowed_at_seconds:
                run_blocking_checkpoint(connection)
            else:
                connection.wal_checkpoint(database_name, apsw.SQLITE_CHECKPOINT_PASSIVE)
        except (apsw.Error, OSError):  # The commit has succeeded, and a later one retries the checkpoint.
            if time.monotonic() > start_seconds + LOCK_TIMEOUT_SECONDS:  # timed out behind a long-running reader
                self._restart_allowed_at_seconds = time.monotonic() + WAL_RESTART_BACKOFF_SECONDS
        return apsw.SQLITE_OK
