"""Implements `Session`: partitions each call by shard, runs the script of the same name, and decodes the replies."""

import time
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

from tickwheel._time.units import NEVER
from tickwheel.durable._errors import raise_first_error
from tickwheel.durable._models import State, TopicStats
from tickwheel.durable._rows import LeaseStatus, LeaseTransition, Row, UpsertRequest
from tickwheel.durable._stores.protocol import (
    MAX_RESULT_BYTES,
    ClaimBatch,
    DueTimes,
    Operation,
    ScanScope,
    ShardClaim,
)
from tickwheel.durable._stores.redis import scans, scripts, topic_status
from tickwheel.durable._stores.redis.schema import (
    build_replay_log_key,
    get_shard_indexes,
    pack_attempt_state,
    pack_record,
    pack_upserts,
    unpack_record,
    unpack_row_reply,
    unpack_upsert_reply,
)
from tickwheel.durable._stores.redis.script_runner import ScriptRunner
from tickwheel.durable._stores.redis.scripts import Script, ScriptCall
from tickwheel.durable._stores.redis.topic_status import to_monotonic_ns

_REPEAT_SUFFIX = b"+"  # in the replies of delete_timers.lua


class RedisSession:
    """Each primitive makes one round trip, unless it says otherwise."""

    def __init__(self, runner: ScriptRunner) -> None:
        self._runner = runner

    @property
    def shard_count(self) -> int:
        return len(self._runner.layout.shards)

    async def run_concurrently(self, operations: Sequence[Operation]) -> list[Any]:
        return raise_first_error(await self._runner.run_operations(operations, self))

    async def now_us(self, key: str) -> int:
        return await self._runner.get_time_us(get_shard_indexes([key], self.shard_count)[0])

    async def ping(self) -> None:
        await self._run_on_all_shards(scripts.PING, "", [])

    # Scheduling

    async def upsert_timers(self, topic: str, requests: Sequence[UpsertRequest]) -> list[int | Row]:
        if len(requests) == len(self._runner.layout.shards) == 1:  # the most frequent call needs no partitioning
            call = ScriptCall(scripts.UPSERT_TIMERS, topic, 0, pack_upserts(requests))
            return unpack_upsert_reply(requests, (await self._runner.run_scripts([call]))[0])
        partitions = self._partition_by_shard(
            [request.key for request in requests], max([len(request.body) for request in requests])
        )
        batches = [[requests[index] for index in indexes] for _, indexes in partitions]
        calls = [
            ScriptCall(scripts.UPSERT_TIMERS, topic, shard, pack_upserts(batch))
            for (shard, _), batch in zip(partitions, batches, strict=True)
        ]
        replies = await self._runner.run_scripts(calls)
        return _merge_partitions(partitions, map(unpack_upsert_reply, batches, replies), len(requests))

    async def reschedule_timers(self, topic: str, changes: Sequence[tuple[str, int, bool]]) -> list[bool]:
        items = [(key, due_us, int(is_relative)) for key, due_us, is_relative in changes]
        return list(map(bool, await self._run_per_item(scripts.RESCHEDULE_TIMERS, topic, [], items)))

    async def delete_timers(
        self, topic: str, keys: Sequence[str], states: Collection[State]
    ) -> list[tuple[State, bool] | None]:
        replies = await self._run_per_item(scripts.DELETE_TIMERS, topic, [" ".join(states)], [(key,) for key in keys])
        return [
            (reply.rstrip(_REPEAT_SUFFIX).decode(), reply.endswith(_REPEAT_SUFFIX)) if reply else None
            for reply in replies
        ]

    async def set_paused(self, topic: str, paused: bool) -> None:
        await self._run_on_all_shards(scripts.SET_PAUSED, topic, [int(paused)])

    async def delete_empty_topic(self, topic: str) -> None:
        await self._run_on_all_shards(scripts.DELETE_EMPTY_TOPIC, topic, [])

    # Leases

    async def claim_timers(self, claims: Sequence[ShardClaim], lease_us: int) -> list[ClaimBatch]:
        row_limit = scripts.MAX_ROWS_PER_SCRIPT
        script_limits = [
            (index, min(claim.limit - start, row_limit))
            for index, claim in enumerate(claims)
            for start in range(0, claim.limit, row_limit)
        ]
        max_bytes = min(MAX_RESULT_BYTES // len(script_limits), scripts.MAX_BYTES_PER_SCRIPT)
        calls = []
        for index, limit in script_limits:
            topic, shard, _, lease_token = claims[index]
            calls.append(ScriptCall(scripts.CLAIM_TIMERS, topic, shard, (limit, lease_us, lease_token, max_bytes)))
        replies = await self._runner.run_scripts(calls, raises_errors=False)
        received_ns = time.monotonic_ns()
        batches = [ClaimBatch(0, [], NEVER) for _ in claims]
        for (index, _), reply in zip(script_limits, replies, strict=True):
            if isinstance(reply, list):
                now_us, next_due_us, keys, records = reply
                rows = batches[index].rows
                rows += [unpack_record(key, "running", record) for key, record in zip(keys, records, strict=True)]
                batches[index] = ClaimBatch(now_us, rows, to_monotonic_ns(next_due_us, now_us, received_ns))
        if not any(batch.rows for batch in batches):  # rows that were leased must be delivered, whatever else failed
            raise_first_error(replies)
        return batches

    async def renew_leases(self, leases: Sequence[tuple[str, str, int]], lease_us: int) -> list[bool]:
        items_by_topic: dict[str, list[tuple[str, int]]] = {}
        for topic, key, lease_token in leases:
            items_by_topic.setdefault(topic, []).append((key, lease_token))
        renewals = [partial(_renew_topic_leases, topic, items, lease_us) for topic, items in items_by_topic.items()]
        replies_by_topic = dict(zip(items_by_topic, map(iter, await self.run_concurrently(renewals)), strict=True))
        return [bool(next(replies_by_topic[topic])) for topic, _, _ in leases]

    async def delete_completed(self, topic: str, lease_token: int, keys: Sequence[str]) -> list[str]:
        calls = [
            ScriptCall(scripts.DELETE_COMPLETED, topic, shard, [lease_token, *[keys[index] for index in indexes]])
            for shard, indexes in self._partition_by_shard(keys, 0)
        ]
        return [key.decode() for other_keys in await self._runner.run_scripts(calls) for key in other_keys]

    async def end_leases(self, topic: str, transitions: Sequence[LeaseTransition]) -> list[LeaseStatus]:
        items = [_encode_transition(transition) for transition in transitions]
        max_item_bytes = max([len(item[-1]) for item in items])
        return list(map(LeaseStatus, await self._run_per_item(scripts.END_LEASES, topic, [], items, max_item_bytes)))

    # Dead letters

    async def insert_dead_letters(self, topic: str, rows: Sequence[Row]) -> list[bool]:
        items = [(row.key, pack_record(row)) for row in rows]
        max_item_bytes = max([len(record) for _, record in items])
        return list(map(bool, await self._run_per_item(scripts.INSERT_DEAD_LETTERS, topic, [], items, max_item_bytes)))

    async def replay_dead_letters(self, topic: str, keys: Sequence[str]) -> int:
        layout = self._runner.layout
        calls = []
        for shard, indexes in self._partition_by_shard(keys, 0):
            replay_log = build_replay_log_key(layout.config.prefix, layout.shards[shard].hash_tag, topic)
            shard_keys = [keys[index] for index in indexes]
            calls.append(ScriptCall(scripts.REPLAY_DEAD_LETTERS, topic, shard, shard_keys, [replay_log]))
        return sum(await self._runner.run_scripts(calls))

    # Queries

    async def get_rows(self, topic: str, keys: Sequence[str]) -> list[Row | None]:
        partitions = self._partition_by_shard(keys, 0)
        calls = [
            ScriptCall(scripts.GET_ROWS, topic, shard, [keys[index] for index in indexes])
            for shard, indexes in partitions
        ]
        replies = await self._runner.run_scripts(calls)
        for now_us, _ in replies:
            self._runner.now_us = now_us
        return _merge_partitions(partitions, [map(unpack_row_reply, rows) for _, rows in replies], len(keys))

    async def scan_rows(
        self, topic: str, scope: ScanScope, prefix: str, cursor: str, limit: int
    ) -> tuple[list[Row], str | None]:
        return await scans.scan_rows(self._runner, topic, scope, prefix, cursor, limit)

    async def get_upcoming_rows(self, topic: str, limit: int) -> list[Row]:
        """Two round trips."""
        replies = await self._run_on_all_shards(scripts.GET_UPCOMING_KEYS, topic, [limit])
        entries = sorted(
            [entry for reply in replies for entry in zip(map(float, reply[1::2]), reply[::2], strict=True)]
        )
        rows = await self.get_rows(topic, [key.decode() for _, key in entries[:limit]])
        return [row for row in rows if row is not None and row.state == "pending"]

    async def get_stats(self) -> dict[str, TopicStats]:
        return await topic_status.get_stats(self._runner)

    async def get_next_due_times(self, topics: Sequence[str]) -> list[DueTimes]:
        return await topic_status.get_next_due_times(self._runner, topics)

    async def _run_per_item(
        self,
        script: Script,
        topic: str,
        leading_args: list[Any],
        items: Sequence[tuple[Any, ...]],
        max_item_bytes: int = 0,
    ) -> list[Any]:
        """Run a script that replies to each item, and return the replies in order. An item starts with its key."""
        partitions = self._partition_by_shard([item[0] for item in items], max_item_bytes)
        calls = [
            ScriptCall(script, topic, shard, [*leading_args, *[arg for index in indexes for arg in items[index]]])
            for shard, indexes in partitions
        ]
        return _merge_partitions(partitions, await self._runner.run_scripts(calls), len(items))

    async def _run_on_all_shards(self, script: Script, topic: str, args: list[Any]) -> list[Any]:
        calls = [ScriptCall(script, topic, shard, args) for shard in range(self.shard_count)]
        return await self._runner.run_scripts(calls)

    def _partition_by_shard(self, keys: Sequence[str], max_item_bytes: int) -> list[tuple[int, Sequence[int]]]:
        """Return (shard, indexes into `keys`) for each script call, within the row and byte limits."""
        indexes_by_shard: dict[int, Any] = {}
        if self.shard_count == 1:
            indexes_by_shard[0] = range(len(keys))
        else:
            for index, shard in enumerate(get_shard_indexes(keys, self.shard_count)):
                indexes_by_shard.setdefault(shard, []).append(index)
        batch_size = scripts.MAX_ROWS_PER_SCRIPT
        if max_item_bytes * batch_size > scripts.MAX_BYTES_PER_SCRIPT:
            batch_size = max(scripts.MAX_BYTES_PER_SCRIPT // max_item_bytes, 1)
        return [
            (shard, indexes[start : start + batch_size])
            for shard, indexes in indexes_by_shard.items()
            for start in range(0, len(indexes), batch_size)
        ]


def _merge_partitions(
    partitions: list[tuple[int, Sequence[int]]], results_by_partition: Iterable[Iterable[Any]], item_count: int
) -> list[Any]:
    if not partitions or partitions[0][0] == partitions[-1][0]:  # one shard, whose partitions are in order
        return list(chain.from_iterable(results_by_partition))
    results: list[Any] = [None] * item_count
    for (_, indexes), partition_results in zip(partitions, results_by_partition, strict=True):
        for index, result in zip(indexes, partition_results, strict=True):
            results[index] = result
    return results


async def _renew_topic_leases(topic: str, items: list[tuple[str, int]], lease_us: int, session: Any) -> Any:
    return await session._run_per_item(scripts.RENEW_LEASES, topic, [lease_us], items)


def _encode_transition(transition: LeaseTransition) -> tuple[str, int, int, int, bytes, bytes]:
    key, lease_token, action, next_row, dead_letter, keep_superseded = transition
    attempt_state = b"" if next_row is None else pack_attempt_state(next_row)
    dead_record = b"" if dead_letter is None else pack_record(dead_letter)
    return key, lease_token, action.value, int(keep_superseded), attempt_state, dead_record
