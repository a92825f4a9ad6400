"""The stored format: shards, key names, the notification channel and packed records.

Stored names are fixed by FORMAT_VERSION. Where the code uses a different name, the tables give both.

A timer belongs to shard `crc32(key) % shard_count`. All Redis keys of a shard contain its hash tag, such as `{1}`, so
they are in one cluster slot. For each shard of each topic, there are these keys named `PREFIX:TAG:TOPIC:SUFFIX`:

    Suffix    Name in code       Type        Content
    rows      rows               hash        key -> record, for each pending or running row
    due       due_index          sorted set  keys that have a row and no lease, scored by due_us
    leases    lease_index        sorted set  keys that have a lease, scored by its expiry in microseconds
    holders   lease_tokens       hash        key -> lease token, while the row is running
    outdated  superseded_tokens  hash        key -> lease token, after the running row was replaced or deleted
    dead      dead_letters       hash        key -> record
    replayed  replay_log         sorted set  keys replayed in the last hour, scored by that time, for scans in progress

The topics share these:

    PREFIX:format                 The format marker: the string "FORMAT_VERSION SHARD_COUNT".
    PREFIX:TAGtopics              `topics`, a hash: "TOPIC" -> 1 if paused, else 0; "TOPIC claims" -> rows claimed;
                                  "TOPIC lateness" -> their total lateness in seconds.
    PREFIX:TAGstate               `shard_state`, a hash that clients rebuild if it is missing: "format" -> a copy of the
                                  format marker, which a migration must change too; and entries for resent calls, kept
                                  for at least 60 s: "CLIENT:POSITION" -> the client's last call_id and its reply in
                                  MessagePack; "LEASE_TOKEN KEY" -> the record of a superseded lease.
    PREFIX:TAGwake:DATABASE       The notification channel. A message is "TOPIC SHARD DELAY_US".

A record is big-endian, and holds these fields of a `Row`:

    Offset  Type    Field
    0       double  due_us
    8       double  due_offset_us
    16      int64   generation_id
    24      int64   schedule_hash
    32      uint32  attempt, counting only attempts that have ended, so that a claim need not rewrite the record
    36      uint16  length of attempt_metadata
    38      bytes   attempt_metadata, and then body
"""

import struct
from collections.abc import Sequence
from functools import cache
from itertools import count
from typing import Any, NamedTuple
from zlib import crc32

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from tickwheel.durable._rows import Row, UpsertRequest
from tickwheel.durable._stores.redis.config import RedisConfig

_HEADER = struct.Struct(">ddqqIH")
_HEADER_SIZE = _HEADER.size
_unpack_header = _HEADER.unpack_from
_pack_header_tail = struct.Struct(">dqqIH").pack
_pack_attempt_state_header = struct.Struct(">ddIH").pack
_pack_upsert_header = struct.Struct(">Bd").pack

# The options byte of upsert_timers.lua: one conflict policy, optionally with _RELATIVE_DUE.
_REPLACE = 0
_KEEP_SAME_SCHEDULE = 1
_KEEP_EXISTING = 2
_RELATIVE_DUE = 4


class Shard(NamedTuple):
    hash_tag: str
    slot: int


@cache
def compute_shards(shard_count: int) -> list[Shard]:
    """Divide the slots into equal ranges. A shard's tag is the least integer that hashes to its range's middle half."""
    shards: dict[int, Shard] = {}
    for candidate in count():
        slot = key_slot(b"%d" % candidate)
        shard_index, quarter = divmod(slot * shard_count * 4 // REDIS_CLUSTER_HASH_SLOTS, 4)
        if quarter in (1, 2) and shard_index not in shards:
            shards[shard_index] = Shard(f"{{{candidate}}}", slot)
        if len(shards) == shard_count:
            break
    return [shards[shard_index] for shard_index in range(shard_count)]


def get_shard_indexes(keys: Sequence[str], shard_count: int) -> list[int]:
    return [crc32(key.encode()) % shard_count for key in keys]


def build_topic_key(prefix: str, hash_tag: str, topic: str, suffix: str) -> str:
    return f"{prefix}:{hash_tag}:{topic}:{suffix}"


def build_common_keys(prefix: str, hash_tag: str, topic: str) -> list[str]:
    """The keys that every script takes, in the order of KEYS in `lua/common.lua`."""
    suffixes = ("rows", "due", "leases", "holders", "outdated", "dead")
    topic_keys = [build_topic_key(prefix, hash_tag, topic, suffix) for suffix in suffixes]
    return [*topic_keys, f"{prefix}:{hash_tag}topics", f"{prefix}:{hash_tag}state"]


def build_replay_log_key(prefix: str, hash_tag: str, topic: str) -> str:
    return build_topic_key(prefix, hash_tag, topic, "replayed")


def build_format_key(prefix: str) -> str:
    return f"{prefix}:format"


def build_channel_name(config: RedisConfig, hash_tag: str) -> str:
    """Channels are shared by all databases of a server, so the name includes the database."""
    return f"{config.prefix}:{hash_tag}wake:{config.database}"


def pack_record(row: Row) -> bytes:
    return struct.pack(">d", row.due_us) + pack_record_tail(row)


def pack_record_tail(row: Row) -> bytes:
    """Pack a record without due_us, which a script prepends once it has resolved a relative time."""
    metadata = row.attempt_metadata
    header = _pack_header_tail(row.due_offset_us, row.generation_id, row.schedule_hash, row.attempt, len(metadata))
    return header + metadata + row.body


def pack_upserts(requests: Sequence[UpsertRequest]) -> list[Any]:
    """The arguments of upsert_timers.lua."""
    headers = []
    keys = []
    tails = []
    for request in requests:
        if request.if_absent:
            options = _KEEP_EXISTING
        elif request.schedule_hash:
            options = _KEEP_SAME_SCHEDULE
        else:
            options = _REPLACE
        headers.append(_pack_upsert_header(options + _RELATIVE_DUE if request.is_relative else options, request.due_us))
        keys.append(request.key)
        tails.append(pack_record_tail(request))
    return [b"".join(headers), *keys, *tails]


def pack_attempt_state(row: Row) -> bytes:
    """Pack the fields that change between attempts: a record without generation_id, schedule_hash and body."""
    metadata = row.attempt_metadata
    return _pack_attempt_state_header(row.due_us, row.due_offset_us, row.attempt, len(metadata)) + metadata


def unpack_upsert_reply(requests: Sequence[UpsertRequest], reply: Any) -> list[int | Row]:
    if not isinstance(reply, int):
        now_us, row_replies = reply
        kept_rows = {row.key: row for row in map(unpack_row_reply, row_replies) if row is not None}
        due_times_us = unpack_upsert_reply(requests, now_us)
        return [kept_rows.get(request.key, due_us) for request, due_us in zip(requests, due_times_us, strict=True)]
    return [request.due_us + reply if request.is_relative else request.due_us for request in requests]


def unpack_row_reply(reply: list[Any]) -> Row | None:
    """Decode a script's {key, state, record or false}."""
    key, state, record = reply
    return None if record is None else unpack_record(key, state.decode(), record)


def unpack_record(key: bytes, state: Any, record: bytes) -> Row:
    """A corrupt record becomes the `body` of an otherwise empty row, so that its bytes are preserved."""
    is_running = state == "running"
    if len(record) >= _HEADER_SIZE:
        due_us, due_offset_us, generation_id, schedule_hash, ended_attempts, metadata_length = _unpack_header(record)
        body_offset = _HEADER_SIZE + metadata_length
        if -9e15 < due_us < 9e15 and -2e16 < due_offset_us < 2e16 and body_offset < len(record):
            return Row(
                key.decode(),
                int(due_us),
                int(due_offset_us),
                generation_id,
                schedule_hash,
                ended_attempts + is_running,
                record[_HEADER_SIZE:body_offset],
                record[body_offset:],
                state,
            )
    return Row(key.decode(), 0, 0, 0, 0, int(is_running), b"", record, state)
