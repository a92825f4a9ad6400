"""The `Session` protocol for SQLite. It encodes the arguments of `procedures` and `sql`, and decodes their results."""

import time
from collections.abc import Collection, Sequence
from contextlib import closing
from functools import partial
from itertools import accumulate, chain, groupby, starmap
from typing import Any

import apsw
from msgspec import Struct, json, structs

from tickwheel._time.units import NEVER, NS_PER_MICROSECOND
from tickwheel.durable._errors import raise_first_error
from tickwheel.durable._models import STATES, State, TopicStats
from tickwheel.durable._rows import LeaseStatus, LeaseTransition, Row, RowAction, UpsertRequest
from tickwheel.durable._stores.interleaving import run_interleaved
from tickwheel.durable._stores.protocol import MAX_RESULT_BYTES, ClaimBatch, DueTimes, Operation, ScanScope, ShardClaim
from tickwheel.durable._stores.sqlite import sql
from tickwheel.durable._stores.sqlite.database import Database
from tickwheel.durable._stores.sqlite.pipeline import Pipeline
from tickwheel.durable._stores.sqlite.procedures import dead_letters as dead_letter_procedures
from tickwheel.durable._stores.sqlite.procedures import leases as lease_procedures
from tickwheel.durable._stores.sqlite.procedures import timers as timer_procedures
from tickwheel.durable._stores.sqlite.procedures import topics as topic_procedures

MIN_LARGE_BODY_BYTES = 1024  # the mean size from which the bodies of a batch are passed outside JSON


class _OneShot(Struct, array_like=True, gc=False):
    """Unlike tuples, thousands of these do not trigger garbage collections."""

    key: str
    due_us: int
    generation_id: int
    body: str


class _EncodedRow(Struct, array_like=True, gc=False):
    key: str
    due_us: int
    due_offset_us: int
    generation_id: int
    schedule_hash: int
    attempt: int
    attempt_metadata: str
    body: str


class _RowUpdate(Struct, array_like=True, gc=False):
    key: str
    lease_token: int
    due_us: int
    due_offset_us: int
    attempt: int
    attempt_metadata: str


_DELETION_BY_RESULT: dict[str | None, tuple[State, bool] | None] = {
    None: None,
    **{state: (state, False) for state in STATES},
    **{f"{state} repeat": (state, True) for state in STATES},
}


def _encode_row(row: Row, due_us: int) -> _EncodedRow:
    metadata, body = row.attempt_metadata.hex(), row.body.hex()
    return _EncodedRow(
        row.key, due_us, row.due_offset_us, row.generation_id, row.schedule_hash, row.attempt, metadata, body
    )


def _decode_kept_row(record: list[Any], request: UpsertRequest) -> Row:
    record[6:8] = bytes.fromhex(record[6]), bytes.fromhex(record[7]) if request.if_absent else request.body
    return Row(*record)


def _is_if_absent(entry: tuple[UpsertRequest, int]) -> bool:
    return entry[0].if_absent


def _decode_columns(columns: list[Any]) -> list[Row]:
    return list(map(Row, *columns[:6], map(bytes.fromhex, columns[6]), columns[7]))


def _encode_transition(topic: str, transition: LeaseTransition) -> tuple[object, ...]:
    key, lease_token, action, next_row, dead_letter, keep_superseded = transition
    encoded_dead_letter = None if dead_letter is None else _encode_row(dead_letter, dead_letter.due_us)
    call = (topic, key, lease_token, action, keep_superseded, encoded_dead_letter)
    if next_row is None:
        return call
    return *call, next_row.due_us, next_row.due_offset_us, next_row.attempt, next_row.attempt_metadata.hex()


def _is_new_one_shot(request: UpsertRequest) -> bool:
    return not (
        request.schedule_hash
        or request.if_absent
        or request.attempt
        or request.due_offset_us
        or request.attempt_metadata
    )


class SqliteSession:
    shard_count = 1

    def __init__(self, database: Database, pipeline: Pipeline) -> None:
        self._database = database
        self._pipeline = pipeline

    def to_monotonic_ns(self, time_us: int) -> int:
        if time_us == NEVER:
            return NEVER
        return (time_us - self._pipeline.get_now_us()) * NS_PER_MICROSECOND + time.monotonic_ns()

    async def _fetch_all(self, query: str, *parameters: Any) -> list[Any]:
        return await self._pipeline.call_function(lambda connection: connection.execute(query, parameters).fetchall())

    async def run_concurrently(self, operations: Sequence[Operation]) -> list[Any]:
        if len(operations) == 1:
            return [await operations[0](self)]
        self._pipeline.is_interleaving = True
        return raise_first_error(await run_interleaved(operations, self))

    async def now_us(self, key: str) -> int:
        return self._pipeline.get_now_us()

    async def ping(self) -> None:
        if self._database.should_probe():
            await self._pipeline.call_function(self._database.probe_write, is_write=True)
        await self._fetch_all("SELECT 1 FROM topics LIMIT 1")

    # Scheduling

    async def upsert_timers(self, topic: str, requests: Sequence[UpsertRequest]) -> list[int | Row]:
        now_us = self._pipeline.get_now_us()
        due_times = [request.due_us + now_us if request.is_relative else request.due_us for request in requests]
        if len(requests) == 1 and not self._pipeline.is_interleaving and _is_new_one_shot(request := requests[0]):
            arguments = (topic, request.key, due_times[0], request.generation_id, request.body)
            if self._database.run_step(partial(self._upsert_silently, arguments), True):
                return [*due_times]
        if len(requests) > 1 and all(map(_is_new_one_shot, requests)):
            await self._upsert_one_shots(topic, requests, due_times)
            return [*due_times]
        if len(requests) == 1:
            (request,) = requests
            call = (topic, request.if_absent, *structs.astuple(_encode_row(request, due_times[0])))
            (record,) = await self._pipeline.call_procedure(timer_procedures.UPSERT_TIMER, [call])
            return [due_times[0] if record is None else _decode_kept_row(record, request)]
        calls = []
        for if_absent, group in groupby(zip(requests, due_times, strict=True), _is_if_absent):
            encoded_rows = list(starmap(_encode_row, group))
            calls.append((topic, if_absent, min([row.due_us for row in encoded_rows]), encoded_rows))
        kept_records = chain.from_iterable(await self._pipeline.call_procedure(timer_procedures.UPSERT_TIMERS, calls))
        return [
            due_us if record is None else _decode_kept_row(record, request)
            for record, request, due_us in zip(kept_records, requests, due_times, strict=True)
        ]

    async def _upsert_one_shots(self, topic: str, requests: Sequence[UpsertRequest], due_times: list[int]) -> None:
        bodies = [request.body for request in requests]
        rows: list[object]
        if sum(map(len, bodies)) < MIN_LARGE_BODY_BYTES * len(bodies):
            rows = [
                _OneShot(request.key, due_us, request.generation_id, request.body.decode())
                for request, due_us in zip(requests, due_times, strict=True)
            ]
            await self._pipeline.call_procedure(timer_procedures.UPSERT_ONE_SHOTS, [(topic, min(due_times), rows)])
            return
        positions = accumulate(map(len, bodies), initial=1)
        rows = [
            (request.key, due_us, request.generation_id, position, len(request.body))
            for request, due_us, position in zip(requests, due_times, positions, strict=False)
        ]
        call = (topic, min(due_times), rows)
        await self._pipeline.call_procedure(timer_procedures.UPSERT_LARGE_ONE_SHOTS, [call], b"".join(bodies))

    def _upsert_silently(self, arguments: tuple[Any, ...], connection: apsw.Connection) -> bool:
        self._database.define_once(timer_procedures.DEFINE_UPSERT_SILENTLY)
        change_count = connection.total_changes()
        connection.execute(timer_procedures.UPSERT_SILENTLY, arguments)
        return connection.total_changes() != change_count

    async def reschedule_timers(self, topic: str, changes: Sequence[tuple[str, int, bool]]) -> list[bool]:
        now_us = self._pipeline.get_now_us()
        calls = [(topic, key, due_us + now_us if is_relative else due_us) for key, due_us, is_relative in changes]
        return list(map(bool, await self._pipeline.call_procedure(timer_procedures.RESCHEDULE_TIMER, calls)))

    async def delete_timers(
        self, topic: str, keys: Sequence[str], states: Collection[State]
    ) -> list[tuple[State, bool] | None]:
        procedure = timer_procedures.DELETE_TIMER if len(keys) == 1 else timer_procedures.DELETE_TIMERS
        (results,) = await self._pipeline.call_procedure(procedure, [(topic, keys, " ".join(states))])
        return [_DELETION_BY_RESULT[result] for result in results]

    # Leases

    async def claim_timers(self, claims: Sequence[ShardClaim], lease_us: int) -> list[ClaimBatch]:
        calls = [(claim.topic, claim.limit, claim.lease_token, lease_us) for claim in claims]
        results = await self._pipeline.call_procedure(lease_procedures.CLAIM_TIMERS, calls)
        return [
            ClaimBatch(now_us, _decode_columns(columns), self.to_monotonic_ns(available_at_us))
            for now_us, available_at_us, *columns in results
        ]

    async def renew_leases(self, leases: Sequence[tuple[str, str, int]], lease_us: int) -> list[bool]:
        return await self._pipeline.call_function(partial(self._renew_leases, leases, lease_us), is_write=True)

    def _renew_leases(
        self, leases: Sequence[tuple[str, str, int]], lease_us: int, connection: apsw.Connection
    ) -> list[bool]:
        """One statement, unless a lease is no longer held or gets an earlier expiry."""
        encoded_leases = json.encode(leases).decode()
        expiry_us = self._pipeline.get_now_us() + lease_us
        connection.execute(sql.EXTEND_LEASES, (encoded_leases, expiry_us))
        if connection.changes() == len(leases):
            return [True] * len(leases)
        expiries = json.decode(connection.execute(sql.SELECT_EXPIRIES, (encoded_leases,)).get)
        shortened_topics = {
            lease[0]
            for lease, stored_us in zip(leases, expiries, strict=True)
            if stored_us is not None and stored_us > expiry_us
        }
        if shortened_topics:
            connection.execute(sql.SHORTEN_LEASES, (encoded_leases, expiry_us))
            for topic in shortened_topics:
                self._pipeline.add_notification(topic, expiry_us)
        return [stored_us is not None for stored_us in expiries]

    async def delete_completed(self, topic: str, lease_token: int, keys: Sequence[str]) -> list[str]:
        (row_ids,) = await self._pipeline.call_procedure(
            lease_procedures.DELETE_COMPLETED, [(topic, lease_token, keys)]
        )
        if None not in row_ids:
            return []
        return [key for key, row_id in zip(keys, row_ids, strict=True) if row_id is None]

    async def end_leases(self, topic: str, transitions: Sequence[LeaseTransition]) -> list[LeaseStatus]:
        updates = [
            _RowUpdate(key, lease_token, row.due_us, row.due_offset_us, row.attempt, row.attempt_metadata.hex())
            for key, lease_token, action, row, dead_letter, _ in transitions
            if action is RowAction.UPDATE and row is not None and dead_letter is None
        ]
        updated_keys = await self._update_running(topic, updates) if len(updates) > 1 else set()
        calls = [_encode_transition(topic, entry) for entry in transitions if entry.key not in updated_keys]
        statuses = map(LeaseStatus, await self._pipeline.call_procedure(lease_procedures.END_LEASE, calls))
        return [LeaseStatus.ENDED if entry.key in updated_keys else next(statuses) for entry in transitions]

    async def _update_running(self, topic: str, updates: list[_RowUpdate]) -> set[str]:
        call = (topic, min([update.due_us for update in updates]), updates)
        (row_ids,) = await self._pipeline.call_procedure(lease_procedures.UPDATE_RUNNING, [call])
        return {update.key for update, row_id in zip(updates, row_ids, strict=True) if row_id is not None}

    # Dead letters

    async def insert_dead_letters(self, topic: str, rows: Sequence[Row]) -> list[bool]:
        calls = [(topic, _encode_row(row, row.due_us)) for row in rows]
        return list(map(bool, await self._pipeline.call_procedure(dead_letter_procedures.INSERT_DEAD_LETTER, calls)))

    async def replay_dead_letters(self, topic: str, keys: Sequence[str]) -> int:
        return sum(
            await self._pipeline.call_procedure(
                dead_letter_procedures.REPLAY_DEAD_LETTER, [(topic, key) for key in keys]
            )
        )

    # Reads

    async def get_rows(self, topic: str, keys: Sequence[str]) -> list[Row | None]:
        def fetch_records(connection: apsw.Connection) -> list[Any]:
            return [connection.execute(sql.SELECT_ROW, (topic, key)).get for key in keys]

        records = await self._pipeline.call_function(fetch_records)
        return [None if record is None else Row(*record) for record in records]

    async def scan_rows(
        self, topic: str, scope: ScanScope, prefix: str, cursor: str, limit: int
    ) -> tuple[list[Row], str | None]:
        """The cursor is the first key of the next page, so a key's live row and dead letter are in the same page."""

        def fetch_page(connection: Any) -> tuple[list[Row], str | None]:
            rows: list[Row] = []
            total_bytes = 0
            with closing(connection.execute(sql.SCAN_BY_SCOPE[scope], (topic, max(prefix, cursor), prefix))) as records:
                for record in records:
                    row = Row(*record)
                    if (len(rows) >= limit or total_bytes > MAX_RESULT_BYTES) and row.key != rows[-1].key:
                        return rows, row.key
                    rows.append(row)
                    total_bytes += len(row.body)
            return rows, None

        return await self._pipeline.call_function(fetch_page)

    async def get_upcoming_rows(self, topic: str, limit: int) -> list[Row]:
        return [Row(*record) for record in await self._fetch_all(sql.SELECT_UPCOMING, topic, limit)]

    # Topics

    async def set_paused(self, topic: str, paused: bool) -> None:
        await self._pipeline.call_procedure(topic_procedures.SET_PAUSED, [(topic, paused)])

    async def delete_empty_topic(self, topic: str) -> None:
        await self._pipeline.call_procedure(topic_procedures.DELETE_EMPTY_TOPIC, [(topic,)])

    async def get_stats(self) -> dict[str, TopicStats]:
        records = await self._fetch_all(sql.SELECT_STATS, self._pipeline.get_now_us())
        return {
            topic: TopicStats(
                live_count - running_count, running_count, dead_count, bool(is_paused), overdue_us / 1e6, *claim_totals
            )
            for topic, live_count, running_count, dead_count, is_paused, overdue_us, *claim_totals in records
        }

    async def get_next_due_times(self, topics: Sequence[str]) -> list[DueTimes]:
        ((encoded_times,),) = await self._fetch_all(sql.SELECT_NEXT_AVAILABLE, json.encode(topics).decode())
        return [
            {} if time_us == NEVER else {0: self.to_monotonic_ns(time_us)} for time_us in json.decode(encoded_times)
        ]
