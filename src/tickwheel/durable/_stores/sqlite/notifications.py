r"""Notifies the processes that wait on a SQLite store when a topic's next due time moves earlier.

Each listener owns a named pipe, `<database>-wake/<random>.pipe`. After its commit, a writer sends every pipe one
message per topic: `<topic> <delay_ns>\n`. It carries a delay, not a time, because each container may have its own
monotonic clock. Delivery is best effort, since listeners also poll.

Different releases can share a database, so these paths and messages are part of the stored format.
"""

import asyncio
import errno
import math
import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TypeAlias

from tickwheel.durable._stores.protocol import OnDue

NO_PIPE_POLL_INTERVAL_SECONDS = 0.1
PIPE_CHECK_INTERVAL_SECONDS = 1.0  # a pipe that was deleted is created again

Notification: TypeAlias = tuple[str, int]  # topic, next_due_ns


def write_to_pipes(directory: str, notifications: Sequence[Notification]) -> None:
    try:
        file_names = os.listdir(directory)
    except OSError:
        return
    for file_name in file_names:
        if not file_name.endswith(".pipe"):
            continue
        path = os.path.join(directory, file_name)
        try:
            pipe_fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        except OSError as error:
            if error.errno == errno.ENXIO:  # The pipe has no reader, so its process has exited.
                with suppress(OSError):
                    os.unlink(path)
            continue
        with suppress(OSError):
            for topic, next_due_ns in notifications:
                os.write(pipe_fd, f"{topic} {next_due_ns - time.monotonic_ns()}\n".encode())
        os.close(pipe_fd)


@contextmanager
def open_pipe(directory: str) -> Iterator[tuple[str, int]]:
    """Create a listener's pipe in `directory`, and yield its path and descriptor."""
    path = os.path.join(directory, f"{secrets.token_hex(8)}.pipe")
    # `write_to_pipes` unlinks a *.pipe that has no reader, so the pipe gets that name only once it is open.
    temporary_path = f"{path}.new"
    with suppress(FileExistsError):
        os.mkdir(directory)
    os.mkfifo(temporary_path)
    pipe_fd = os.open(temporary_path, os.O_RDWR | os.O_NONBLOCK)
    try:
        os.rename(temporary_path, path)
        yield path, pipe_fd
    finally:
        os.close(pipe_fd)
        with suppress(OSError):
            os.unlink(path)
            os.rmdir(directory)  # fails while other listeners have pipes there


def read_pipe(pipe_fd: int, on_due: OnDue) -> None:
    fields = os.read(pipe_fd, 1 << 20).decode().split()
    now_ns = time.monotonic_ns()
    for topic, delay_ns in zip(fields[::2], fields[1::2], strict=True):
        on_due(topic, 0, now_ns + int(delay_ns))


class PipeChannel:
    """Reaches every process. A listener polls for as long as its pipe cannot be created."""

    def __init__(self, database_path: str) -> None:
        self._database_path = database_path

    @cached_property
    def _directory(self) -> str:
        return f"{os.path.realpath(self._database_path)}-wake"

    def notify(self, notifications: Sequence[Notification]) -> None:
        write_to_pipes(self._directory, notifications)

    async def listen(self, on_due: OnDue, request_poll: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        while True:
            with suppress(OSError), open_pipe(self._directory) as (path, pipe_fd):
                loop.add_reader(pipe_fd, read_pipe, pipe_fd, on_due)
                try:
                    request_poll()
                    while os.path.exists(path):
                        await asyncio.sleep(PIPE_CHECK_INTERVAL_SECONDS)
                finally:
                    loop.remove_reader(pipe_fd)
            request_poll()
            await asyncio.sleep(NO_PIPE_POLL_INTERVAL_SECONDS)


class InProcessChannel:
    """Reaches the listeners of its own store only, so they also poll unless that store `is_only_writer`.

    It serves in-memory databases, and platforms without named pipes.
    """

    def __init__(self, is_only_writer: bool) -> None:
        self._is_only_writer = is_only_writer
        self._callbacks: list[OnDue] = []

    def notify(self, notifications: Sequence[Notification]) -> None:
        for on_due in self._callbacks.copy():
            for topic, next_due_ns in notifications:
                on_due(topic, 0, next_due_ns)

    async def listen(self, on_due: OnDue, request_poll: Callable[[], None]) -> None:
        self._callbacks.append(on_due)
        try:
            while True:
                request_poll()
                await asyncio.sleep(math.inf if self._is_only_writer else NO_PIPE_POLL_INTERVAL_SECONDS)
        finally:
            self._callbacks.remove(on_due)
