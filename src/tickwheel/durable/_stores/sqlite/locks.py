"""Open file description (OFD) locks on a database's files. They exist on Linux only, and elsewhere nothing is locked.

SQLite uses POSIX locks, which belong to the process: a second copy of SQLite, such as the `sqlite3` module, does not
see them, and closing any descriptor of the file drops them all. OFD locks have neither fault, and conflict with POSIX
locks even within a process.
"""

import os
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypeAlias

if sys.platform == "linux":
    import fcntl

FileId: TypeAlias = tuple[int, int]  # device, inode

_FLOCK = struct.Struct("hhqqi0q")  # l_type, l_whence, l_start, l_len, l_pid


class ByteRange(NamedTuple):
    start: int
    length: int


WHOLE_FILE = ByteRange(0, 0)


def get_file_id(file: str | int) -> FileId | None:
    try:
        status = os.stat(file)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_dev, status.st_ino


class LockFile:
    """A file that is neither opened nor locked, which is all that platforms other than Linux have."""

    def __init__(self, path: str) -> None:
        self.file_id = get_file_id(path)

    def read_header(self, byte_count: int) -> bytes:
        return b""

    def is_locked(self, byte_range: ByteRange) -> bool:
        """True if any process has a lock in `byte_range`, unless it is a POSIX lock of this process."""
        return False

    def has_other_locks(self, byte_range: ByteRange) -> bool:
        """True if there is a lock in `byte_range` other than this object's."""
        return False

    def lock_shared(self, byte_range: ByteRange, owner: object) -> None:
        """Raises BlockingIOError if there is an exclusive lock."""

    def unlock(self, byte_range: ByteRange, owner: object) -> None:
        pass

    @contextmanager
    def try_lock_exclusive(self, byte_range: ByteRange) -> Iterator[bool]:
        yield False

    @contextmanager
    def hold_mutex(self) -> Iterator[None]:
        """Exclude the other threads and processes that call this method for the same file."""
        with _registry_lock:
            yield

    def close(self) -> None:
        pass


class _LinuxLockFile(LockFile):
    """The process's one descriptor of a file, shared by its connections."""

    def __init__(self, path: str) -> None:
        self.fd = os.open(path, os.O_RDWR if os.access(path, os.W_OK, effective_ids=True) else os.O_RDONLY)
        self.file_id = get_file_id(self.fd)
        self.pid = os.getpid()  # A forked child shares the locks, so it must not release them.
        self.user_count = 0
        self._owners_by_range: dict[ByteRange, set[object]] = {}

    def _call_fcntl(self, command: int, lock_type: int, byte_range: ByteRange) -> int:
        result = fcntl.fcntl(self.fd, command, _FLOCK.pack(lock_type, os.SEEK_SET, *byte_range, 0))
        result_type: int = _FLOCK.unpack(result)[0]
        return result_type

    def read_header(self, byte_count: int) -> bytes:
        return os.pread(self.fd, byte_count, 0)

    def is_locked(self, byte_range: ByteRange) -> bool:
        return self._call_fcntl(fcntl.F_GETLK, fcntl.F_WRLCK, byte_range) != fcntl.F_UNLCK

    def has_other_locks(self, byte_range: ByteRange) -> bool:
        return self._call_fcntl(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, byte_range) != fcntl.F_UNLCK

    def lock_shared(self, byte_range: ByteRange, owner: object) -> None:
        with _registry_lock:
            self._owners_by_range.setdefault(byte_range, set()).add(owner)
            self._call_fcntl(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, byte_range)

    def unlock(self, byte_range: ByteRange, owner: object) -> None:
        with _registry_lock:
            owners = self._owners_by_range.get(byte_range, set())
            owners.discard(owner)
            if not owners and self.pid == os.getpid():
                self._call_fcntl(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, byte_range)

    @contextmanager
    def try_lock_exclusive(self, byte_range: ByteRange) -> Iterator[bool]:
        with _registry_lock:
            is_acquired = False
            try:
                if not self._owners_by_range.get(byte_range):
                    with suppress(OSError):
                        self._call_fcntl(fcntl.F_OFD_SETLK, fcntl.F_WRLCK, byte_range)
                        is_acquired = True
                yield is_acquired
            finally:
                self.unlock(byte_range, owner=None)

    @contextmanager
    def hold_mutex(self) -> Iterator[None]:
        with _registry_lock:
            try:
                fcntl.flock(self.fd, fcntl.LOCK_EX)
                yield
            finally:
                fcntl.flock(self.fd, fcntl.LOCK_UN)

    def close(self) -> None:
        """Closing would drop the POSIX locks of the application's own connections, so it waits until there are none."""
        with _registry_lock:
            self.user_count -= 1
            for file in [file for file in _open_files if not file.user_count]:
                if not file.has_other_locks(WHOLE_FILE):
                    _open_files.remove(file)
                    os.close(file.fd)


_open_files: list[_LinuxLockFile] = []
_registry_lock = threading.RLock()  # taken only under a `Database`'s lock, so it is free at a fork


def open_lock_file(path: str) -> LockFile:
    if sys.platform != "linux":
        return LockFile(path)
    with _registry_lock:
        identity = (get_file_id(path), os.getpid())
        file = next((file for file in _open_files if (file.file_id, file.pid) == identity), None)
        if file is None:
            file = _LinuxLockFile(path)
            _open_files.append(file)
        file.user_count += 1
        return file
