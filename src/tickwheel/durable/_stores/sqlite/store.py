"""The `Store` and `Connection` protocols for SQLite."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tickwheel._drivers.manual_clock import ManualClock
from tickwheel.durable._stores.protocol import OnDue, Operation, Purpose, TransactionMode
from tickwheel.durable._stores.sqlite.database import Database
from tickwheel.durable._stores.sqlite.notifications import InProcessChannel, PipeChannel
from tickwheel.durable._stores.sqlite.opening import MEMORY_PATH
from tickwheel.durable._stores.sqlite.pipeline import Pipeline
from tickwheel.durable._stores.sqlite.session import SqliteSession


class SqliteStore:
    supports_asyncio = False
    prefers_sorted_keys = True

    def __init__(self, path: str, clock: ManualClock | None, create: bool) -> None:
        self._path = path
        self._create = create
        self._wall_ns = time.time_ns if clock is None else clock.wall_ns
        # An in-memory database exists only in its connection, so that belongs to the store and survives a fork.
        self._memory_database = Database(path, create) if path == MEMORY_PATH else None
        uses_pipes = path != MEMORY_PATH and hasattr(os, "mkfifo")
        self._channel = PipeChannel(path) if uses_pipes else InProcessChannel(is_only_writer=path == MEMORY_PATH)

    def select_connection(self, purpose: Purpose) -> bool:
        """A commit invalidates the page cache of every other connection, so only renewals have their own."""
        return purpose is Purpose.RENEWAL and self._memory_database is None

    def locate_keys(self, keys: Sequence[str]) -> None:
        return None

    def create_connection(self, blocking: bool) -> "SqliteConnection":
        database = self._memory_database or Database(self._path, self._create)
        return SqliteConnection(database, self._channel, self._wall_ns)

    async def listen(self, on_due: OnDue, request_poll: Callable[[], None]) -> None:
        await self._channel.listen(on_due, request_poll)


class SqliteConnection:
    def __init__(self, database: Database, channel: PipeChannel | InProcessChannel, wall_ns: Callable[[], int]) -> None:
        self._database = database
        self._channel = channel
        self._wall_ns = wall_ns

    async def run_in_session(
        self, mode: TransactionMode, deadline_seconds: float, operations: Sequence[Operation]
    ) -> list[Any]:
        pipeline = Pipeline(self._database, self._wall_ns, mode is TransactionMode.DURABLE_WRITE)
        session = SqliteSession(self._database, pipeline)
        results = self._database.run_session(
            mode, deadline_seconds, partial(pipeline.run_operations, operations, session)
        )
        if pipeline.notifications:
            self._channel.notify(
                [(topic, session.to_monotonic_ns(time_us)) for topic, time_us in pipeline.notifications.items()]
            )
        return results

    def close(self) -> None:
        if self._database.path != MEMORY_PATH:
            self._database.close()
