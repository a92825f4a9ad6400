"""The three files of an open database: protects them from other copies of SQLite, and detects their removal."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tickwheel._time.units import NS_PER_SECOND
from tickwheel.durable._stores.sqlite.locks import ByteRange, FileId, LockFile, get_file_id, open_lock_file
from tickwheel.durable._stores.sqlite.schema import APPLICATION_ID

# The locks that SQLite holds while a connection is open. Without the first, a connection that closes deletes the WAL.
# Without the second, which is in the -shm file, a connection that opens resets that file.
SQLITE_SHARED_LOCK = ByteRange(0x40000002, 510)
SQLITE_SHM_LOCK = ByteRange(128, 1)

# tickwheel's own locks. Different releases can share a database, so these offsets are part of the stored format.
IN_USE_LOCK = ByteRange(2**32, 1)  # in the database file, and for a shorter time in the -shm file
PRIORITY_LOCK = ByteRange(2**32 + 2, 1)  # a lease renewal is waiting for the write lock

SQLITE_MAGIC = b"SQLite format 3\0"
HEADER_BYTES = 105  # the database header, and the start of the schema table's root page
EMPTY_SCHEMA = b"\x0d\0\0\0\0"  # a leaf page with no cells
WAL_FIRST_PAGE_OFFSET = 56

TIMESTAMP_RESOLUTION_SECONDS = 0.025  # an upper bound, for file systems that store fractions of a second


def is_foreign_database(path: str) -> bool:
    """True for another application's database. SQLite must not open it, because closing would delete its WAL."""
    if not os.path.isfile(path):
        return False
    file = open_lock_file(path)
    header = file.read_header(HEADER_BYTES)
    if header.endswith(EMPTY_SCHEMA):  # If the schema has not been checkpointed, it is in the WAL's first frame.
        with suppress(FileNotFoundError), open(f"{os.path.realpath(path)}-wal", "rb") as wal:
            wal.seek(WAL_FIRST_PAGE_OFFSET)
            header = wal.read(HEADER_BYTES)
    has_schema = header.startswith(SQLITE_MAGIC) and not header.endswith(EMPTY_SCHEMA)
    if has_schema and int.from_bytes(header[68:72]) != APPLICATION_ID:
        return True  # `file` stays open, because closing it would drop the application's locks.
    file.close()
    return False


class DatabaseFiles:
    """Lives from before a connection's first read until after it is closed."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._wal_path = f"{os.path.realpath(path)}-wal"
        self._shm_path = f"{os.path.realpath(path)}-shm"
        self._main = open_lock_file(path)
        self._shm: LockFile | None = None
        self._wal_id: FileId | None = None
        self._directory = os.path.dirname(path)
        self._is_direct = not os.path.islink(path)  # all the files are in _directory
        self._first_seen: tuple[object, float] = (None, 0.0)  # the directory's latest version, and a monotonic time
        self._verified_version: object = None

    def prepare(self) -> None:
        """Call before the connection's first read, which would apply any WAL that it finds."""
        with suppress(FileNotFoundError):
            shm = self._shm = open_lock_file(self._shm_path)
            if shm.is_locked(IN_USE_LOCK):
                with self._main.try_lock_exclusive(IN_USE_LOCK) as is_unused:
                    if is_unused and shm.is_locked(IN_USE_LOCK):  # They are in use with a file that was replaced.
                        self._remove_wal_files(shm)
            if shm.has_other_locks(SQLITE_SHM_LOCK):  # possibly by a copy of SQLite whose locks ours cannot see
                with suppress(BlockingIOError):
                    shm.lock_shared(SQLITE_SHM_LOCK, self)

    def has_orphaned_wal(self) -> bool:
        """True if the WAL was deleted, and the connections that have it open have not yet checkpointed it."""
        return self._main.is_locked(IN_USE_LOCK) and not os.path.exists(self._wal_path)

    def lock(self) -> None:
        """Call after the connection's first read, which resets a -shm file that a crash has left."""
        shm = open_lock_file(self._shm_path)
        if self._shm is not None:
            self._shm.unlock(SQLITE_SHM_LOCK, self)
            self._shm.close()
        self._shm = shm
        self._wal_id = get_file_id(self._wal_path)
        self._main.lock_shared(SQLITE_SHARED_LOCK, self)
        self._main.lock_shared(IN_USE_LOCK, self)
        shm.lock_shared(SQLITE_SHM_LOCK, self)
        shm.lock_shared(IN_USE_LOCK, self)

    def unlock(self) -> None:
        """Call before the connection closes, so that the last one can delete the WAL."""
        if self._shm is not None:
            self._shm.unlock(IN_USE_LOCK, self)
            self._shm.unlock(SQLITE_SHM_LOCK, self)
        for byte_range in (PRIORITY_LOCK, IN_USE_LOCK, SQLITE_SHARED_LOCK):
            self._main.unlock(byte_range, self)

    def close(self) -> None:
        if self._shm is not None:
            self._shm.close()
        self._main.close()

    @contextmanager
    def request_priority(self) -> Iterator[None]:
        try:
            self._main.lock_shared(PRIORITY_LOCK, self)
            yield
        finally:
            self._main.unlock(PRIORITY_LOCK, self)

    def is_priority_requested(self) -> bool:
        return self._main.is_locked(PRIORITY_LOCK)

    def _has_stale_wal(self) -> bool:
        return get_file_id(self._wal_path) != self._wal_id

    def are_stale(self) -> bool:
        """True if a file that the connection has open is no longer at its path.

        The files are examined only after their directory has changed. On Linux, reading a file's timestamps makes its
        next write update the inode, which adds a fifth to the time of a synced commit.
        """
        now_seconds = time.monotonic()
        version = self._get_directory_version()
        if version is not None and version == self._verified_version:
            return False
        if self._has_stale_file():
            return True
        if version != self._first_seen[0]:
            self._first_seen = (version, time.monotonic())
        elif now_seconds > self._first_seen[1] + TIMESTAMP_RESOLUTION_SECONDS:  # so any later change has a new ctime
            self._verified_version = version
        return False

    def _get_directory_version(self) -> tuple[int, int] | None:
        """None if the version cannot show every change, as when timestamps are whole seconds."""
        try:
            status = os.stat(self._directory)
        except OSError:
            return None
        return (status.st_ino, status.st_ctime_ns) if status.st_ctime_ns % NS_PER_SECOND and self._is_direct else None

    def _has_stale_file(self) -> bool:
        return (
            self._shm is None
            or get_file_id(self._path) != self._main.file_id
            or get_file_id(self._shm_path) != self._shm.file_id
            or self._has_stale_wal()
        )

    def recover(self, checkpoint: Callable[[], object]) -> None:
        """If the files `are_stale`, make their paths safe to open again. `checkpoint` checkpoints the open WAL."""
        assert self._shm is not None
        if get_file_id(self._path) != self._main.file_id:
            self._remove_wal_files(self._shm)  # SQLite would apply them to a replacement, and corrupt it.
            checkpoint()  # The file may only have been renamed.
            return
        with self._shm.hold_mutex():
            if not os.path.exists(self._wal_path) and get_file_id(self._shm_path) in (None, self._shm.file_id):
                checkpoint()
                Path(self._shm_path).unlink(missing_ok=True)
                Path(self._wal_path).touch()  # This ends `has_orphaned_wal` for every process.
            elif self._has_stale_wal() and get_file_id(self._shm_path) == self._shm.file_id:
                os.unlink(self._shm_path)

    def _remove_wal_files(self, shm: LockFile) -> None:
        """Remove `shm` and its WAL, unless another connection has already replaced them."""
        with shm.hold_mutex():
            has_same_shm = get_file_id(self._shm_path) == shm.file_id
            if not self._has_stale_wal() if self._wal_id else has_same_shm:
                Path(self._wal_path).unlink(missing_ok=True)
            if has_same_shm:
                os.unlink(self._shm_path)
