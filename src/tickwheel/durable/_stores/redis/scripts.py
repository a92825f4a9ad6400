"""Loads the Lua scripts in `lua/`. Each file documents its arguments and its reply."""

import re
from collections.abc import Sequence
from hashlib import sha1
from importlib.resources import files
from typing import Any

from msgspec import Struct

from tickwheel.durable._stores.redis.replication import ReplicaWait

# A script blocks the whole server, so these limits keep each call to a few milliseconds.
MAX_ROWS_PER_SCRIPT = 500
MAX_BYTES_PER_SCRIPT = 2**20
MAX_TOPICS_PER_SCRIPT = 200

_LUA_DIRECTORY = files(__package__) / "lua"
_COMMON_PARAGRAPHS = (_LUA_DIRECTORY / "common.lua").read_bytes().split(b"\n\n")
_END_OF_FAST_PATH = b"-- End of the fast path.\n"


class Script(Struct, frozen=True):
    digest: bytes  # for EVALSHA
    source: bytes
    replica_wait: ReplicaWait
    is_skippable: bool  # on a shard that is unavailable while others are not


class ScriptCall(Struct, gc=False):
    script: Script
    topic: str
    shard: int
    args: Sequence[Any]
    extra_keys: Sequence[str] = ()


ALL_SCRIPTS: list[Script] = []


def _load_script(file_name: str, replica_wait: ReplicaWait = ReplicaWait.NONE, is_skippable: bool = False) -> Script:
    shebang, _, body = (_LUA_DIRECTORY / file_name).read_bytes().partition(b"\n")
    # Lua creates each function at each call, so a script gets only those that it uses, and only after its fast path.
    fast_path, _, body = body.rpartition(_END_OF_FAST_PATH)
    declarations = b""
    for paragraph in reversed(_COMMON_PARAGRAPHS):
        definition = re.search(rb"^local function (\w+\()", paragraph, re.MULTILINE)
        if definition is None:
            declarations = paragraph + b"\n" + declarations
        elif definition[1] in body:
            body = paragraph + b"\n" + body
    source = b"\n".join([shebang, declarations, fast_path, body])
    script = Script(sha1(source, usedforsecurity=False).hexdigest().encode(), source, replica_wait, is_skippable)
    ALL_SCRIPTS.append(script)
    return script


# A claim waits for a replica: if a failover undid it, `cancel` could return True for a timer that has run.
CLAIM_TIMERS = _load_script("claim_timers.lua", ReplicaWait.BEST_EFFORT, is_skippable=True)
DELETE_COMPLETED = _load_script("delete_completed.lua")
DELETE_EMPTY_TOPIC = _load_script("delete_empty_topic.lua", ReplicaWait.REQUIRED)
DELETE_TIMERS = _load_script("delete_timers.lua", ReplicaWait.REQUIRED)
END_LEASES = _load_script("end_leases.lua")
GET_NEXT_DUE_TIMES = _load_script("get_next_due_times.lua", is_skippable=True)
GET_ROWS = _load_script("get_rows.lua")
GET_TIME = _load_script("get_time.lua")
GET_TOPIC_COUNTS = _load_script("get_topic_counts.lua")
GET_UPCOMING_KEYS = _load_script("get_upcoming_keys.lua")
INSERT_DEAD_LETTERS = _load_script("insert_dead_letters.lua", ReplicaWait.REQUIRED)
PING = _load_script("ping.lua")
RENEW_LEASES = _load_script("renew_leases.lua")
REPLAY_DEAD_LETTERS = _load_script("replay_dead_letters.lua", ReplicaWait.REQUIRED)
RESCHEDULE_TIMERS = _load_script("reschedule_timers.lua", ReplicaWait.REQUIRED)
SCAN_ROWS = _load_script("scan_rows.lua")
SCAN_TOPICS = _load_script("scan_topics.lua")
SET_PAUSED = _load_script("set_paused.lua", ReplicaWait.REQUIRED)
SET_SHARD_MARKER = _load_script("set_shard_marker.lua", is_skippable=True)
UPSERT_TIMERS = _load_script("upsert_timers.lua", ReplicaWait.REQUIRED)
