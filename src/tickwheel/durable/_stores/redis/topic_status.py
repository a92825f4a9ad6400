"""Queries that cover many topics: their statistics, and their next due times."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from tickwheel._time.units import NEVER, NS_PER_MICROSECOND
from tickwheel.durable._models import TopicStats
from tickwheel.durable._stores.protocol import DueTimes
from tickwheel.durable._stores.redis import scripts
from tickwheel.durable._stores.redis.commands import SKIPPED
from tickwheel.durable._stores.redis.layout import Layout
from tickwheel.durable._stores.redis.schema import build_topic_key
from tickwheel.durable._stores.redis.script_runner import ScriptRunner
from tickwheel.durable._stores.redis.scripts import Script, ScriptCall

TOPIC_SCAN_COUNT = 5000

# The suffixes of the keys that each script takes for each topic.
_DUE_TIME_SUFFIXES = ("due", "leases")
_COUNT_SUFFIXES = (*_DUE_TIME_SUFFIXES, "rows", "holders", "dead")


def to_monotonic_ns(due_us: int | None, now_us: int, now_ns: int) -> int:
    """`now_us` is a time on the server's clock, and `now_ns` about the same instant on the monotonic clock."""
    return NEVER if due_us is None else now_ns + (due_us - now_us) * NS_PER_MICROSECOND


async def get_next_due_times(runner: ScriptRunner, topics: Sequence[str]) -> list[DueTimes]:
    calls = [
        call
        for shard in range(len(runner.layout.shards))
        for call in _build_calls(runner.layout, scripts.GET_NEXT_DUE_TIMES, shard, topics, _DUE_TIME_SUFFIXES)
    ]
    sent_ns = time.monotonic_ns()  # An early estimate costs one empty claim, but a late one would delay a timer.
    due_times_by_topic: dict[str, DueTimes] = {topic: {} for topic in topics}
    for call, reply in zip(calls, await runner.run_scripts(calls), strict=True):
        if reply is not SKIPPED:
            now_us, due_times_us = reply
            for topic, due_us in zip(call.args, due_times_us, strict=True):
                if due_us is not None:
                    due_times_by_topic[topic][call.shard] = to_monotonic_ns(due_us, now_us, sent_ns)
    return [due_times_by_topic[topic] for topic in topics]


async def get_stats(runner: ScriptRunner) -> dict[str, TopicStats]:
    """A topic is queried only on the shards that list it."""
    fields_by_shard = await _scan_topics(runner)
    calls: list[ScriptCall] = []
    for shard, fields in enumerate(fields_by_shard):
        topics = [field for field in fields if " " not in field]  # the other fields are counters
        calls += _build_calls(runner.layout, scripts.GET_TOPIC_COUNTS, shard, topics, _COUNT_SUFFIXES)
    parts_by_topic: dict[str, list[tuple[Any, ...]]] = {}
    for call, topic_replies in zip(calls, await runner.run_scripts(calls), strict=True):
        fields = fields_by_shard[call.shard]
        for topic, counts in zip(call.args, topic_replies, strict=True):
            counters = fields[topic], fields.get(f"{topic} claims", 0), fields.get(f"{topic} lateness", 0)
            parts_by_topic.setdefault(topic, []).append((*counts, *counters))
    return {topic: _sum_shard_stats(parts_by_topic[topic]) for topic in sorted(parts_by_topic)}


async def _scan_topics(runner: ScriptRunner) -> list[dict[str, float]]:
    """Read the `topics` hash of every shard."""
    fields_by_shard: list[dict[str, float]] = [{} for _ in runner.layout.shards]
    cursors = dict.fromkeys(range(len(fields_by_shard)), b"0")
    while cursors:
        calls = [
            ScriptCall(scripts.SCAN_TOPICS, "", shard, (cursor, TOPIC_SCAN_COUNT)) for shard, cursor in cursors.items()
        ]
        cursors = {}
        for call, (cursor, entries) in zip(calls, await runner.run_scripts(calls), strict=True):
            fields_by_shard[call.shard].update(
                zip(map(bytes.decode, entries[::2]), map(float, entries[1::2]), strict=True)
            )
            if cursor != b"0":
                cursors[call.shard] = cursor
    return fields_by_shard


def _build_calls(
    layout: Layout, script: Script, shard: int, topics: Sequence[str], suffixes: tuple[str, ...]
) -> Iterator[ScriptCall]:
    prefix = layout.config.prefix
    hash_tag = layout.shards[shard].hash_tag
    for start in range(0, len(topics), scripts.MAX_TOPICS_PER_SCRIPT):
        batch = topics[start : start + scripts.MAX_TOPICS_PER_SCRIPT]
        keys = [build_topic_key(prefix, hash_tag, topic, suffix) for topic in batch for suffix in suffixes]
        yield ScriptCall(script, "", shard, batch, keys)


def _sum_shard_stats(parts: list[tuple[Any, ...]]) -> TopicStats:
    overdue_us, row_counts, running_counts, dead_counts, paused_flags, claim_counts, lateness = zip(*parts, strict=True)
    return TopicStats(
        pending=sum(row_counts) - sum(running_counts),
        running=sum(running_counts),
        dead=sum(dead_counts),
        paused=any(paused_flags),
        overdue=max(overdue_us) / 1e6,
        claims=int(sum(claim_counts)),
        lateness=float(sum(lateness)),
    )
