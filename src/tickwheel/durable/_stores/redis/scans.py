"""Scans a topic's rows, one shard after another."""

import re

from tickwheel._errors import ArgumentValueError
from tickwheel.durable._rows import Row
from tickwheel.durable._stores.protocol import ScanScope
from tickwheel.durable._stores.redis import scripts
from tickwheel.durable._stores.redis.schema import build_replay_log_key, unpack_row_reply
from tickwheel.durable._stores.redis.script_runner import ScriptRunner
from tickwheel.durable._stores.redis.scripts import ScriptCall

# When a shard is started, the following ones are read in the same round trip if each is this small a part of a page.
LOOKAHEAD_SHARD_COUNT = 23
LOOKAHEAD_PAGE_DIVISOR = 12

# A cursor is the shard, and then the position that scan_rows.lua describes, which is absent at the shard's start.
_match_cursor = re.compile("([0-9]{1,4})(?: ([1-3] [0-9]{1,19} [0-9]{1,19}))?").fullmatch


async def scan_rows(
    runner: ScriptRunner, topic: str, scope: ScanScope, prefix: str, cursor: str, limit: int
) -> tuple[list[Row], str | None]:
    layout = runner.layout
    match = _match_cursor(cursor or "0")
    if match is None or int(match[1]) >= len(layout.shards):
        raise ArgumentValueError("cursor", "cursor is invalid; use the cursor of the previous page")
    first_shard = int(match[1])
    position = match[2] or ""
    pattern = re.sub(r"[][*?\\]", r"\\\g<0>", prefix) + "*"
    scan_count = scripts.MAX_ROWS_PER_SCRIPT if prefix else min(limit, scripts.MAX_ROWS_PER_SCRIPT)

    calls = []
    for shard in range(
        first_shard, min(first_shard + 1 + (0 if position else LOOKAHEAD_SHARD_COUNT), len(layout.shards))
    ):
        is_lookahead = shard != first_shard
        count = scan_count // LOOKAHEAD_PAGE_DIVISOR if is_lookahead else scan_count
        replay_log = build_replay_log_key(layout.config.prefix, layout.shards[shard].hash_tag, topic)
        args = [scope, position, pattern, count, int(is_lookahead)]
        calls.append(ScriptCall(scripts.SCAN_ROWS, topic, shard, args, [replay_log]))

    rows: list[Row] = []
    for shard, (next_position, row_replies) in enumerate(await runner.run_scripts(calls), first_shard):
        if len(rows) >= limit:
            return rows, str(shard)
        rows += [row for row in map(unpack_row_reply, row_replies) if row is not None and row.key.startswith(prefix)]
        if next_position is not None:
            return rows, f"{shard} {next_position.decode()}".rstrip()
    next_shard = first_shard + len(calls)
    return rows, str(next_shard) if next_shard < len(layout.shards) else None
