"""The backend for a store that this process accesses directly. It validates arguments, and submits store requests."""

import asyncio
import copy
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, Self, TypeVar

from tickwheel._fork import keep_inherited
from tickwheel._time.durations import Duration
from tickwheel.durable._backend import leases, operations, scans
from tickwheel.durable._backend.batching import BatchFunction
from tickwheel.durable._backend.claimer import Claimer
from tickwheel.durable._backend.claims import ClaimLimits
from tickwheel.durable._backend.connection_pool import ConnectionPool, TopicItems, create_request
from tickwheel.durable._backend.due_notifier import DueNotifier
from tickwheel.durable._backend.protocol import ReceiptsByTopic
from tickwheel.durable._backup_records import from_backup_record, to_backup_record
from tickwheel.durable._models import (
    STATES,
    STATES_AND_ALL,
    BackupPage,
    BackupRecord,
    CancelResult,
    Delivery,
    Failure,
    Page,
    Record,
    RescheduleRequest,
    ScheduleRequest,
    State,
    TopicStats,
)
from tickwheel.durable._requests import convert_items, item_to_upsert_request, parse_due_time, to_upsert_request
from tickwheel.durable._resources import ResourceOwner, close_in_background
from tickwheel.durable._rows import LeaseStatus, UpsertRequest
from tickwheel.durable._serialization import to_record
from tickwheel.durable._stores.protocol import Purpose, ScanScope, Session, Store, TransactionMode
from tickwheel.durable._topics import check_topic_limits, check_topic_set
from tickwheel.durable._validation import (
    MAX_BATCH_SIZE,
    MAX_UPCOMING_LIMIT,
    check_count,
    check_key,
    check_prefix,
    check_topic,
    parse_delay_us,
    parse_lease_us,
    parse_state,
    parse_wait_seconds,
)

ResultT = TypeVar("ResultT")

READ = TransactionMode.READ
WRITE = TransactionMode.WRITE
DURABLE_WRITE = TransactionMode.DURABLE_WRITE
GENERAL = Purpose.GENERAL


class _StoreResources:
    """The connections and threads that serve a store. The copies made by `with_blocking_mode` share them."""

    def __init__(self, store: Store) -> None:
        self.pool = ConnectionPool(store)
        self.due_notifier = DueNotifier(self.pool)

    def reset_after_fork(self) -> None:
        self.pool.reset_after_fork()
        keep_inherited(self.due_notifier)
        self.due_notifier = DueNotifier(self.pool)

    def close(self) -> None:
        self.due_notifier.close()
        self.pool.close()


class LocalBackend:
    """Implements `Backend` on a `Store`."""

    def __init__(self, store: Store, wall_ns: Callable[[], int], blocking: bool) -> None:
        self._resources = _StoreResources(store)
        self._resource_owner = ResourceOwner(self._resources)
        self._pool = self._resources.pool
        self._wall_ns = wall_ns
        self._blocking = blocking

    def with_blocking_mode(self, blocking: bool) -> Self:
        backend = copy.copy(self)
        backend._blocking = blocking
        return backend

    async def close(self) -> None:
        if self._blocking and self._pool.is_in_use_by_this_thread():  # a signal handler interrupted a worker's call
            close_in_background(self._resource_owner.close)
        elif self._blocking:
            self._resource_owner.close()
        else:
            await self._pool.close_loop_connections()
            await asyncio.to_thread(self._resource_owner.close)

    async def schedule(self, topic: str, request: ScheduleRequest) -> Record:
        topic = check_topic(topic)
        upsert = to_upsert_request(request, self._wall_ns)
        operation = partial(operations.upsert_timers, topic, [upsert])
        ((result,),) = await self._pool.execute_for_key(GENERAL, DURABLE_WRITE, operation, upsert.key, self._blocking)
        if not isinstance(result, int):
            return to_record(topic, result)
        upsert.due_us = result
        return to_record(topic, upsert)

    async def schedule_many(self, topic: str, items: Iterable[object]) -> int:
        topic = check_topic(topic)
        upserts = convert_items(items, item_to_upsert_request, self._wall_ns)
        return len(await self._write_rows(operations.upsert_timers, topic, upserts))

    async def reset(self, topic: str, key: str, request: RescheduleRequest) -> bool:
        topic = check_topic(topic)
        key = check_key(key)
        operation = partial(operations.reschedule_timers, topic, [(key, *parse_due_time(request, self._wall_ns))])
        ((was_rescheduled,),) = await self._pool.execute_for_key(GENERAL, DURABLE_WRITE, operation, key, self._blocking)
        return bool(was_rescheduled)

    async def cancel(self, topic: str, keys: Iterable[str]) -> list[CancelResult]:
        topic = check_topic(topic)
        keys = [check_key(key) for key in keys]
        results: list[CancelResult] = []
        for start in range(0, len(keys), MAX_BATCH_SIZE):
            batch = keys[start : start + MAX_BATCH_SIZE]
            results += await self._pool.execute_for_items(
                GENERAL, DURABLE_WRITE, operations.cancel_timers, [TopicItems(topic, batch, batch)], self._blocking
            )
        return results

    async def get(self, topic: str, key: str) -> Record | None:
        topic = check_topic(topic)
        key = check_key(key)
        operation = partial(operations.get_rows, topic, [key])
        ((row,),) = await self._pool.execute_for_key(GENERAL, READ, operation, key, self._blocking)
        return None if row is None else to_record(topic, row)

    async def page(self, topic: str, state: str | None, prefix: str | None, cursor: str | None, limit: int) -> Page:
        topic = check_topic(topic)
        state_filter = None if state is None else parse_state(state, STATES)
        prefix = check_prefix(prefix or "")
        store_cursor = scans.decode_cursor(cursor)
        limit = check_count(limit, "limit")
        list_page = partial(scans.list_page, topic, state_filter, prefix, store_cursor, limit)
        rows, next_cursor = await self._execute(READ, list_page)
        return Page([to_record(topic, row) for row in rows], next_cursor)

    async def upcoming(self, topic: str, limit: int) -> list[Record]:
        topic = check_topic(topic)
        limit = check_count(limit, "limit", maximum=MAX_UPCOMING_LIMIT)
        rows = await self._execute(READ, lambda session: session.get_upcoming_rows(topic, limit))
        return [to_record(topic, row) for row in rows]

    async def replay(self, topic: str, key: str | None) -> int:
        topic = check_topic(topic)
        if key is None:
            return await self._execute_for_each_page(partial(scans.replay_page, topic))
        keys = [check_key(key)]
        return await self._execute(DURABLE_WRITE, lambda session: session.replay_dead_letters(topic, keys), keys[0])

    async def purge(self, topic: str, state: str) -> int:
        topic = check_topic(topic)
        state_filter = parse_state(state, STATES_AND_ALL)
        if state_filter != "all":
            return await self._purge_scope(topic, scans.SCOPE_BY_STATE[state_filter], [state_filter])
        deleted_count = await self._purge_scope(topic, "live", ["pending", "running"])
        deleted_count += await self._purge_scope(topic, "dead", ["dead"])
        await self._execute(WRITE, lambda session: session.delete_empty_topic(topic))
        return deleted_count

    async def set_paused(self, topic: str, paused: bool) -> None:
        topic = check_topic(topic)
        await self._execute(DURABLE_WRITE, lambda session: session.set_paused(topic, paused))

    async def stats(self) -> dict[str, TopicStats]:
        return await self._execute(READ, lambda session: session.get_stats())

    async def wait(self, topics: Collection[str], wait: Duration) -> list[str]:
        return await self._resources.due_notifier.wait(
            check_topic_set(frozenset(topics)), parse_wait_seconds(wait), self._blocking
        )

    async def claim(
        self,
        limits_by_topic: Mapping[str, int],
        limit: int,
        wait: Duration,
        lease: Duration,
        suspects: int | None = None,
        was_notified: bool = False,
    ) -> list[Delivery]:
        max_suspects = MAX_BATCH_SIZE if suspects is None else check_count(suspects, "suspects", minimum=0)
        limits = ClaimLimits(check_topic_limits(limits_by_topic), check_count(limit, "limit"), max_suspects)
        claimer = Claimer(self._pool, self._resources.due_notifier, parse_lease_us(lease), self._blocking)
        if wait_seconds := parse_wait_seconds(wait):
            return await claimer.wait_and_claim(limits, wait_seconds)
        return await claimer.claim(limits, was_notified)

    async def renew(self, receipts: ReceiptsByTopic, lease: Duration) -> list[str]:
        return await leases.renew_leases(self._pool, receipts, parse_lease_us(lease), self._blocking)

    async def ack(self, receipts: ReceiptsByTopic) -> list[str]:
        return await leases.end_leases(self._pool, receipts, "done", LeaseStatus.STALE, self._blocking)

    async def fail(self, receipts: ReceiptsByTopic, failure: Failure) -> list[str]:
        if failure.retry_after is not None:
            parse_delay_us(failure.retry_after, "retry_after")  # an invalid value must not fail a shared session
        return await leases.end_leases(self._pool, receipts, failure, LeaseStatus.STALE, self._blocking)

    async def release(self, receipts: ReceiptsByTopic) -> list[str]:
        return await leases.end_leases(self._pool, receipts, "unstarted", LeaseStatus.STALE, self._blocking)

    async def release_unless_superseded(self, receipts: ReceiptsByTopic) -> list[str]:
        return await leases.end_leases(self._pool, receipts, "unstarted", LeaseStatus.KEPT, self._blocking)

    async def export(self, topic: str, cursor: str | None) -> BackupPage:
        store_cursor = scans.decode_cursor(cursor)
        list_page = partial(scans.list_page, check_topic(topic), None, "", store_cursor, scans.SCAN_PAGE_SIZE)
        rows, next_cursor = await self._execute(READ, list_page)
        return BackupPage([to_backup_record(row) for row in rows], next_cursor)

    async def restore(self, topic: str, records: Sequence[BackupRecord]) -> int:
        topic = check_topic(topic)
        upserts = convert_items(records, from_backup_record, self._wall_ns())
        timers = [upsert for upsert in upserts if upsert.state != "dead"]
        dead_letters = [upsert for upsert in upserts if upsert.state == "dead"]
        inserted_flags = await self._write_rows(operations.restore_timers, topic, timers)
        inserted_flags += await self._write_rows(operations.restore_dead_letters, topic, dead_letters)
        return sum(inserted_flags)

    async def ping(self) -> None:
        await self._execute(READ, lambda session: session.ping())

    async def _execute(
        self,
        mode: TransactionMode,
        operation: Callable[[Session], Coroutine[Any, Any, ResultT]],
        key: str | None = None,
    ) -> ResultT:
        servers = None if key is None else self._pool.store.locate_keys([key])
        committer = self._pool.get_committer(GENERAL, servers and servers[0], self._blocking)
        result: ResultT = (await committer.execute(create_request(mode, [operation]), self._blocking))[0]
        return result

    async def _write_rows(
        self, function: BatchFunction[UpsertRequest, ResultT], topic: str, upserts: list[UpsertRequest]
    ) -> list[ResultT]:
        """Return the results in unspecified order. Other requests can run between the batches."""
        if len(upserts) > MAX_BATCH_SIZE and self._pool.store.prefers_sorted_keys:
            upserts.sort(key=attrgetter("key"))  # each batch then rewrites only its own range of the key index
        results: list[ResultT] = []
        for batch in operations.split_into_batches(upserts):
            items = TopicItems(topic, [upsert.key for upsert in batch], batch)
            results += await self._pool.execute_for_items(GENERAL, DURABLE_WRITE, function, [items], self._blocking)
        return results

    async def _execute_for_each_page(
        self, page_operation: Callable[[str, Session], Coroutine[Any, Any, tuple[int, str | None]]]
    ) -> int:
        """Sum the counts of `page_operation` over a scan. Other requests can run between its pages."""
        total_count = 0
        store_cursor: str | None = ""
        while store_cursor is not None:
            count, store_cursor = await self._execute(DURABLE_WRITE, partial(page_operation, store_cursor))
            total_count += count
        return total_count

    async def _purge_scope(self, topic: str, scope: ScanScope, states: list[State]) -> int:
        return await self._execute_for_each_page(partial(scans.purge_page, topic, scope, states))
