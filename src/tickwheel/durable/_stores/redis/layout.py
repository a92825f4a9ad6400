"""The format marker, which holds a store's format version and shard count, and the layout of keys that follows from it.

Each shard has a copy of the marker, which every script compares with the client's. A client therefore notices at once
if the server has lost its data, and never writes where other clients would not look.
"""

import re
from functools import lru_cache, partial
from typing import Any

from hiredis import pack_command
from redis.crc import key_slot

from tickwheel._logging import logger
from tickwheel.durable._errors import StoreRefused, raise_first_error
from tickwheel.durable._stores.protocol import FORMAT_VERSION
from tickwheel.durable._stores.redis import scripts
from tickwheel.durable._stores.redis.commands import SKIPPED, Command, Template, pack_elements, pack_script_call
from tickwheel.durable._stores.redis.config import RedisConfig
from tickwheel.durable._stores.redis.pipeline import PipelineExecutor
from tickwheel.durable._stores.redis.schema import (
    Shard,
    build_channel_name,
    build_common_keys,
    build_format_key,
    compute_shards,
)
from tickwheel.durable._stores.redis.scripts import ScriptCall

_MARKER_PATTERN = re.compile(rb"(?P<version>\d+) (?P<shard_count>[1-9]\d{0,3})\b")


def _format_marker(shard_count: int) -> str:
    return f"{FORMAT_VERSION} {shard_count}"


class Layout:
    def __init__(self, config: RedisConfig, shard_count: int, is_stored: bool) -> None:
        self.config = config
        self.shards = compute_shards(shard_count)
        self.marker = _format_marker(shard_count) if is_stored else ""  # if empty, scripts do not compare it
        self._get_template = lru_cache(maxsize=4096)(partial(_pack_template, config, self.shards, self.marker))

    def build_command(self, call: ScriptCall, call_id: int, memo_field: bytes) -> Command:
        """Put the keys and arguments that `lua/common.lua` expects before those of `call`."""
        script = call.script
        template = self._get_template(script.digest, call.shard, len(call.topic), len(call.extra_keys))
        payload = pack_script_call(template, call.topic, call.extra_keys, call_id, memo_field, call.args)
        return Command(self.shards[call.shard].slot, payload, script.replica_wait, script.is_skippable)


def _pack_template(
    config: RedisConfig,
    shards: list[Shard],
    marker: str,
    digest: bytes,
    shard: int,
    topic_length: int,
    extra_key_count: int,
) -> Template:
    hash_tag = shards[shard].hash_tag
    placeholder = "\0" * topic_length
    keys = build_common_keys(config.prefix, hash_tag, placeholder)
    head = ("EVALSHA", digest, len(keys) + extra_key_count, *keys)
    args = (placeholder, shard, build_channel_name(config, hash_tag), marker)
    return Template(
        len(head) + extra_key_count + len(args), placeholder.encode(), pack_elements(head), pack_elements(args)
    )


class LayoutLoader:
    """Shared by all of a store's connections."""

    def __init__(self, config: RedisConfig, create: bool) -> None:
        self._config = config
        self._create = create
        self._format_key = build_format_key(config.prefix)
        self._slot = key_slot(self._format_key.encode())
        # It has no marker until the store is found. Another process may yet create it, with a different shard count.
        self.layout = Layout(config, config.initial_shard_count, is_stored=False)
        self._was_found = False

    async def load(self, executor: PipelineExecutor, deadline_seconds: float) -> None:
        """If only the marker's node is unreachable, assume the configured shard count. Scripts will verify it."""
        get_marker = Command(self._slot, pack_command(("GET", self._format_key)), is_skippable=True)
        (marker,) = await _execute(executor, [get_marker], deadline_seconds)
        if marker is None and self._create:
            await self.repair(executor, deadline_seconds)
        elif marker is not None:
            shard_count = self._config.initial_shard_count if marker is SKIPPED else self._parse_shard_count(marker)
            self._was_found = marker is not SKIPPED
            self.layout = Layout(self._config, shard_count, is_stored=True)

    async def repair(self, executor: PipelineExecutor, deadline_seconds: float) -> None:
        """Read the marker, creating it if it is missing, and copy it to the shards."""
        previous = self.layout
        get_marker = Command(self._slot, pack_command(("GET", self._format_key)))
        (marker,) = await _execute(executor, [get_marker], deadline_seconds)
        was_missing = marker is None
        if was_missing and self._create:
            set_marker = pack_command(("SET", self._format_key, _format_marker(len(previous.shards)), "NX"))
            _, marker = await _execute(executor, [Command(self._slot, set_marker), get_marker], deadline_seconds)
        shard_count = len(previous.shards) if marker is None else self._parse_shard_count(marker)
        layout = Layout(self._config, shard_count, is_stored=marker is not None)
        if self._was_found and (was_missing or shard_count != len(previous.shards)):
            logger.error("%s has lost its data, including any timers, as after FLUSHALL", self._config)
        if marker is not None:
            unchecked_layout = Layout(self._config, shard_count, is_stored=False)
            calls = [ScriptCall(scripts.SET_SHARD_MARKER, "", shard, [layout.marker]) for shard in range(shard_count)]
            try:
                commands = [unchecked_layout.build_command(call, 0, b"") for call in calls]
                await _execute(executor, commands, deadline_seconds)
            except StoreRefused:  # a read-only user
                layout = unchecked_layout
        self._was_found = marker is not None
        self.layout = layout

    def _parse_shard_count(self, marker: bytes) -> int:
        match = _MARKER_PATTERN.match(marker)
        if match is None:
            raise StoreRefused(
                f"{self._config}: key {self._format_key!r} is not a tickwheel format marker; "
                "set a different ?prefix= in the URL"
            )
        version = int(match["version"])
        if version != FORMAT_VERSION:
            raise StoreRefused(
                f"{self._config} has format {version}, but this tickwheel reads format {FORMAT_VERSION}; "
                "upgrade tickwheel"
            )
        return int(match["shard_count"])


async def _execute(executor: PipelineExecutor, commands: list[Command], deadline_seconds: float) -> list[Any]:
    return raise_first_error(await executor.execute(commands, deadline_seconds))
