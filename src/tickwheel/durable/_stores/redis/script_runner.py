"""Runs a session's operations so that their script calls share round trips, in blocking and asyncio mode alike."""

import copy
import secrets
from collections.abc import Sequence
from typing import Any

from tickwheel.durable._errors import StoreError, raise_first_error
from tickwheel.durable._stores.interleaving import run_interleaved, wait_for_round
from tickwheel.durable._stores.protocol import Operation, Session
from tickwheel.durable._stores.redis import scripts
from tickwheel.durable._stores.redis.commands import Command
from tickwheel.durable._stores.redis.errors import LayoutChangedError
from tickwheel.durable._stores.redis.layout import LayoutLoader
from tickwheel.durable._stores.redis.pipeline import PipelineExecutor
from tickwheel.durable._stores.redis.scripts import ScriptCall

MAX_COMMANDS_PER_PIPELINE = 2000
MAX_BYTES_PER_PIPELINE = 8 * 2**20


class ScriptRunner:
    def __init__(self, executor: PipelineExecutor, layout_loader: LayoutLoader) -> None:
        self.layout = layout_loader.layout  # fixed while operations run
        self.deadline_seconds = 0.0
        self._executor = executor
        self._layout_loader = layout_loader
        self._client_id = secrets.token_hex(8).encode()
        self._first_memo_field = self._client_id + b":1"
        self._call_id = 0
        self.now_us = 0  # 0 until the current session has read the time
        self._time_error: StoreError | None = None
        self._queued_calls: list[ScriptCall] | None = None  # those of the next round; None if calls are sent at once
        self._round_replies: list[Any] = []  # of the last round
        self._is_time_queued = False

    def begin_session(self, deadline_seconds: float) -> None:
        self.layout = self._layout_loader.layout
        self.deadline_seconds = deadline_seconds
        self.now_us = 0
        self._time_error = None
        self._queued_calls = None  # a KeyboardInterrupt may have left these set
        self._is_time_queued = False

    async def run_scripts(self, calls: list[ScriptCall], raises_errors: bool = True) -> list[Any]:
        """Return the reply to each call. Without `raises_errors`, a call that fails has its `StoreError` instead."""
        if self._queued_calls is not None:
            while self._is_time_queued:  # so that this does not overtake the write of the operation that needs the time
                await wait_for_round()
            start = len(self._queued_calls)
            self._queued_calls += calls
            self._is_time_queued = bool(calls) and calls[0].script is scripts.GET_TIME
            await wait_for_round()
            replies = self._round_replies[start : start + len(calls)]
        elif len(calls) == 1:
            self._call_id += 1
            commands = [self.layout.build_command(calls[0], self._call_id, self._first_memo_field)]
            replies = await self._executor.execute(commands, self.deadline_seconds)
            if not isinstance(replies[0], Exception):
                return replies
            await self._repair_layout_errors(commands, replies)
        else:
            replies = []
            while len(replies) < len(calls):
                commands = self._build_pipeline(calls, len(replies))
                pipeline_replies = await self._executor.execute(commands, self.deadline_seconds)
                await self._repair_layout_errors(commands, pipeline_replies)
                replies += pipeline_replies
        return raise_first_error(replies) if raises_errors else replies

    async def get_time_us(self, shard: int) -> int:
        """A session reads the time only once, even if that fails: each further read would wait for its own timeout."""
        while self._is_time_queued and not self.now_us:
            await wait_for_round()
        if not (self.now_us or self._time_error):
            (reply,) = await self.run_scripts([ScriptCall(scripts.GET_TIME, "", shard, ())], raises_errors=False)
            if isinstance(reply, StoreError):
                self._time_error = reply
            else:
                self.now_us = reply
        if not self.now_us and self._time_error:
            raise copy.copy(self._time_error)
        return self.now_us

    async def run_operations(self, operations: Sequence[Operation], session: Session) -> list[Any]:
        """Return the result or the exception of each operation. This can be nested."""
        if len(operations) == 1:
            try:
                return [await operations[0](session)]
            except Exception as error:
                return [error]
        rounds = run_interleaved(operations, session)
        if self._queued_calls is not None:
            return await rounds
        while True:
            calls = self._queued_calls = []
            try:
                rounds.send(None)
            except StopIteration as stop:
                results: list[Any] = stop.value
                return results
            finally:
                self._queued_calls = None
                self._round_replies = []
                self._is_time_queued = False
            self._round_replies = await self.run_scripts(calls, raises_errors=False)

    def _build_pipeline(self, calls: list[ScriptCall], start: int) -> list[Command]:
        """The nth command of a pipeline for each shard has its own memo there, which the next pipeline overwrites."""
        self._call_id += 1
        command_counts: dict[int, int] = {}  # by shard
        commands = []
        byte_count = 0
        for call in calls[start : start + MAX_COMMANDS_PER_PIPELINE]:
            position = command_counts[call.shard] = command_counts.get(call.shard, 0) + 1
            command = self.layout.build_command(call, self._call_id, b"%b:%d" % (self._client_id, position))
            commands.append(command)
            byte_count += len(command.payload)
            if byte_count > MAX_BYTES_PER_PIPELINE:
                break
        return commands

    async def _repair_layout_errors(self, commands: list[Command], replies: list[Any]) -> None:
        """If the shard count has changed, the errors remain, and `RedisConnection` runs their operations again."""
        indexes = [index for index, reply in enumerate(replies) if isinstance(reply, LayoutChangedError)]
        if not indexes:
            return
        await self._layout_loader.repair(self._executor, self.deadline_seconds)
        if self._layout_loader.layout.marker == self.layout.marker:
            new_replies = await self._executor.execute([commands[index] for index in indexes], self.deadline_seconds)
            for index, reply in zip(indexes, new_replies, strict=True):
                replies[index] = reply
