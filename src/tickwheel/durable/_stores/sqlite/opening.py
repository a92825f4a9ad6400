"""Opens a database, checks or creates its schema, and explains failures."""

import errno
import os

import apsw

from tickwheel.durable._errors import StoreError, StoreRefused, StoreUnavailable
from tickwheel.durable._stores.protocol import FORMAT_VERSION
from tickwheel.durable._stores.sqlite.files import DatabaseFiles, is_foreign_database
from tickwheel.durable._stores.sqlite.schema import APPLICATION_ID, CREATE_SCHEMA

MEMORY_PATH = ":memory:"

OPEN_BUSY_TIMEOUT_MS = 50  # the caller retries after it


def open_database(path: str, create: bool, pragmas: str) -> tuple[apsw.Connection, DatabaseFiles | None]:
    if path == MEMORY_PATH:
        connection = apsw.Connection(path)
        connection.execute(pragmas + CREATE_SCHEMA).fetchall()
        return connection, None

    if is_foreign_database(path):
        raise _build_foreign_file_error(path)
    connection = apsw.Connection(path, apsw.SQLITE_OPEN_READWRITE | (apsw.SQLITE_OPEN_CREATE if create else 0))
    files = None
    try:
        files = DatabaseFiles(path)
        files.prepare()
        if files.has_orphaned_wal():
            raise StoreUnavailable(
                f"{path}-wal was deleted while another process had it open; "
                "that process will recover its commits at its next call, or when it closes the store"
            )
        connection.set_busy_timeout(OPEN_BUSY_TIMEOUT_MS)
        if not _check_format(connection, path):
            if not create:
                raise StoreRefused(f"{path} is empty, and not yet a store")
            _create_schema(connection, path)
        connection.execute(f"PRAGMA journal_mode = wal; {pragmas} SELECT 1 FROM topics LIMIT 1").fetchall()
        connection.set_busy_timeout(0)
        files.lock()
    except BaseException:
        close_database(connection, files)
        raise
    return connection, files


def close_database(connection: apsw.Connection, files: DatabaseFiles | None) -> None:
    if files is not None:
        files.unlock()
    connection.close(force=True)  # Committed data is in the WAL, which the next connection recovers.
    if files is not None:
        files.close()


def _check_format(connection: apsw.Connection, path: str) -> bool:
    """Return True for a store of FORMAT_VERSION and False for an empty database. Raise for anything else."""
    query = "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version"
    application_id, version, schema_object_count = connection.execute(query).get
    # SQLite also reports any one-byte file as an empty database.
    if application_id == version == schema_object_count == 0 and os.path.getsize(path) != 1:
        return False
    if application_id != APPLICATION_ID:
        raise _build_foreign_file_error(path)
    if version != FORMAT_VERSION:
        raise StoreRefused(
            f"{path} has format {version}, but this version reads format {FORMAT_VERSION}; upgrade tickwheel"
        )
    return True


def _create_schema(connection: apsw.Connection, path: str) -> None:
    connection.execute("BEGIN IMMEDIATE")
    if not _check_format(connection, path):  # Another process may have created it before we took the write lock.
        connection.execute(CREATE_SCHEMA)
    connection.execute("COMMIT")


def _build_foreign_file_error(path: str) -> StoreRefused:
    return StoreRefused(f"{path} is not a tickwheel store; use a separate file for timers")


def translate_error(error: apsw.Error | OSError, path: str, create: bool) -> StoreError:
    directory = os.path.dirname(path)
    match error:
        case apsw.BusyError() | apsw.LockedError() | BlockingIOError():
            return StoreUnavailable(f"{path} is locked by another connection; timed out waiting for it")
        case apsw.FullError() | apsw.IOError() | OSError(errno=errno.ENOSPC):
            return StoreUnavailable(f"{path} cannot be written; is its disk full? ({error})")
        case apsw.NotADBError():
            return _build_foreign_file_error(path)
        case apsw.CantOpenError() if os.path.isdir(path):
            return StoreRefused(f"{path} is a directory; pass the path of a file in it")
        case apsw.CantOpenError() if not os.path.isdir(directory):
            return StoreRefused(f"{path} cannot be opened: the directory {directory} does not exist")
        case apsw.CantOpenError() if not create and not os.path.exists(path):
            return StoreRefused(f"there is no store at {path}")
        case apsw.CantOpenError() | apsw.ReadOnlyError() | apsw.PermissionsError() | PermissionError():
            return StoreRefused(f"{path} must be a writable file in a writable directory, not read-only ({error})")
        case OSError():
            return StoreUnavailable(f"{path} cannot be accessed: {error}")
    return StoreRefused(f"{path} may be corrupt: {error}")
