"""Routes commands to primaries, and retries them through restarts, failovers and slot migrations.

A retry resends the identical command, so every command must be idempotent.
"""

import asyncio
import time
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from tickwheel.durable._errors import StoreError, StoreRefused
from tickwheel.durable._stores.redis import primary
from tickwheel.durable._stores.redis.commands import SKIPPED, Command
from tickwheel.durable._stores.redis.config import Deployment, Node
from tickwheel.durable._stores.redis.errors import CONNECTION_ERRORS, is_node_failure, is_retryable, translate_error
from tickwheel.durable._stores.redis.primary import PrimaryConnection
from tickwheel.durable._stores.redis.replication import ReplicaWait
from tickwheel.durable._stores.redis.topology import Topology, get_primary

CONNECT_TIMEOUT_SECONDS = 2.0
PROBE_TIMEOUT_SECONDS = 0.25  # for a node that has already failed, if its commands can be skipped
MIN_BACKOFF_SECONDS = 0.01  # before the second retry; the first is immediate
MAX_BACKOFF_SECONDS = 0.2

_ATTEMPT_ERRORS = (*CONNECTION_ERRORS, StoreRefused)
_NO_WAIT = ReplicaWait.NONE  # looking up an enum member is slow

CommandFailure: TypeAlias = tuple[Sequence[int], Exception]  # the indexes of the commands, and their error


class PipelineExecutor:
    def __init__(self, topology: Topology, blocking: bool) -> None:
        self._topology = topology
        self._blocking = blocking
        self._connections: dict[Node, PrimaryConnection] = {}
        self._slot_map = topology.slot_map
        self._needs_refresh = False
        self._was_interrupted = False  # so a connection may have unread replies

    async def execute(self, commands: Sequence[Command], deadline_seconds: float) -> list[Any]:
        """Return the reply to each command, or its `StoreError`. Retryable errors are retried until the deadline."""
        if self._was_interrupted:
            self.close()
        self._was_interrupted = True
        primaries = self._topology.slot_map.range_primaries
        connection = self._connections.get(primaries[0]) if len(commands) == len(primaries) == 1 else None
        if connection and connection.required_replica_count == 0 and time.monotonic() < connection.next_check_seconds:
            # The most frequent case needs no routing and no WAIT. After an error, the command is sent again below.
            try:
                connection.transport.send(commands[0].payload, primary.REPLY_TIMEOUT_SECONDS)
                replies = await connection.transport.receive(1, primary.REPLY_TIMEOUT_SECONDS)
                if not isinstance(replies[0], Exception):
                    self._was_interrupted = False
                    return replies
            except CONNECTION_ERRORS as error:
                self.close()
                self._needs_refresh = True
                if time.monotonic() > deadline_seconds:
                    return [translate_error(error, self._topology.config)]
        replies = [None] * len(commands)
        indexes: Sequence[int] = range(len(commands))
        backoff_seconds = 0.0
        while failures := await self._run_attempt(commands, indexes, replies):
            self._needs_refresh = True
            indexes = self._select_retries(failures, replies, time.monotonic() + backoff_seconds < deadline_seconds)
            if not indexes:
                break
            if self._blocking:
                time.sleep(backoff_seconds)
            else:
                await asyncio.sleep(backoff_seconds)
            backoff_seconds = min(backoff_seconds * 2 + MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS)
        self._was_interrupted = False
        return replies

    def close(self) -> None:
        self._disconnect(list(self._connections))

    def _select_retries(self, failures: list[CommandFailure], replies: list[Any], has_time: bool) -> list[int]:
        """Return the indexes of the commands to resend, and set the reply of each other failed command."""
        retry_indexes: list[int] = []
        for indexes, error in failures:
            if has_time and is_retryable(error):
                retry_indexes += indexes
            else:
                for index in indexes:
                    replies[index] = translate_error(error, self._topology.config)
        return sorted(retry_indexes)

    async def _run_attempt(
        self, commands: Sequence[Command], indexes: Sequence[int], replies: list[Any]
    ) -> list[CommandFailure]:
        """Send to every primary before reading from any, so that they work in parallel."""
        topology = self._topology
        if self._needs_refresh or not self._connections or self._slot_map is not topology.slot_map:
            try:
                await self._update_slot_map()
            except _ATTEMPT_ERRORS as error:
                return [(indexes, error)]
        failures: list[CommandFailure] = []
        in_flight = []
        for node, node_indexes in self._route_commands(commands, indexes):
            payloads = []
            replica_wait = _NO_WAIT
            for index in node_indexes:
                command = commands[index]
                payloads.append(command.payload)
                if command.replica_wait > replica_wait:
                    replica_wait = command.replica_wait
            timeout_seconds = CONNECT_TIMEOUT_SECONDS
            if topology.failure_times_seconds and self._can_skip(node, commands, node_indexes):
                if not topology.is_probe_due(node):
                    for index in node_indexes:
                        replies[index] = SKIPPED
                    continue
                timeout_seconds = PROBE_TIMEOUT_SECONDS
                self._disconnect([node])  # so that the probe is a handshake, not a claim whose reply may be lost
            try:
                connection = self._connections.get(node) or await self._connect(node, timeout_seconds)
                if replica_wait and time.monotonic() > connection.next_check_seconds:
                    await connection.check_server(timeout_seconds)
                connection.send_pipeline(payloads, replica_wait)
                in_flight.append((node, node_indexes, connection, payloads))
            except _ATTEMPT_ERRORS as error:
                failures.append(self._record_failure(node, node_indexes, error))

        for node, node_indexes, connection, payloads in in_flight:
            try:
                node_replies = await connection.transport.receive(len(payloads), primary.REPLY_TIMEOUT_SECONDS)
                for reply in node_replies:
                    if connection.ends_with_wait or isinstance(reply, Exception):
                        skippable_flags = [commands[index].is_skippable for index in node_indexes]
                        node_replies = await connection.process_replies(payloads, node_replies, skippable_flags)
                        break
            except CONNECTION_ERRORS as error:
                failures.append(self._record_failure(node, node_indexes, error))
                continue
            if topology.failure_times_seconds:
                topology.failure_times_seconds.pop(node, None)
            if len(node_replies) == len(replies):
                replies[:] = node_replies
            else:
                for index, reply in zip(node_indexes, node_replies, strict=True):
                    replies[index] = reply
            if connection.replication_error is not None:
                unconfirmed_indexes = _select_unconfirmed(commands, node_indexes, replies)
                failures.append(self._record_failure(node, unconfirmed_indexes, connection.replication_error))
        return failures

    def _can_skip(self, node: Node, commands: Sequence[Command], indexes: Sequence[int]) -> bool:
        return self._topology.is_isolated_failure(node) and all(commands[index].is_skippable for index in indexes)

    async def _update_slot_map(self) -> None:
        topology = self._topology
        # The Sentinel client specification requires a new discovery before each new connection.
        must_ask_sentinels = topology.config.deployment is Deployment.SENTINEL and not self._connections
        if self._needs_refresh or must_ask_sentinels or not topology.slot_map.range_starts:
            await topology.refresh(self._blocking)
            self._needs_refresh = False
        self._slot_map = topology.slot_map
        self._disconnect([node for node in self._connections if node not in self._slot_map.range_primaries])

    def _route_commands(self, commands: Sequence[Command], indexes: Sequence[int]) -> list[tuple[Node, Sequence[int]]]:
        """Return each primary's command indexes. A primary that may be slow to connect to comes last."""
        slot_map = self._slot_map
        if len(slot_map.range_primaries) == 1:
            return [(slot_map.range_primaries[0], indexes)]
        indexes_by_node: dict[Node, list[int]] = {}
        for index in indexes:
            indexes_by_node.setdefault(get_primary(slot_map, commands[index].slot), []).append(index)
        failed_nodes = self._topology.failure_times_seconds
        return sorted(indexes_by_node.items(), key=lambda route: route[0] in failed_nodes)

    async def _connect(self, node: Node, timeout_seconds: float) -> PrimaryConnection:
        try:
            transport = await self._topology.connector.connect(node, timeout_seconds, self._blocking)
        except OSError as error:
            if not isinstance(error, ConnectionError):  # such as an unknown name, or no route
                self._topology.failure_times_seconds[node] = time.monotonic()
            raise
        connection = self._connections[node] = PrimaryConnection(node, transport, self._topology, self._blocking)
        await connection.check_server(timeout_seconds)
        return connection

    def _record_failure(self, node: Node, indexes: Sequence[int], error: Exception) -> CommandFailure:
        self._disconnect([node])
        if is_node_failure(error):
            self._topology.failure_times_seconds[node] = time.monotonic()
        return indexes, error

    def _disconnect(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if connection := self._connections.pop(node, None):
                connection.transport.close()


def _select_unconfirmed(commands: Sequence[Command], indexes: Sequence[int], replies: list[Any]) -> list[int]:
    """Return the commands to resend after WAIT timed out. Those that wait with BEST_EFFORT will not wait again."""
    unconfirmed_indexes = []
    for index in indexes:
        command = commands[index]
        if command.replica_wait and not isinstance(replies[index], StoreError):
            unconfirmed_indexes.append(index)
            if command.replica_wait is ReplicaWait.BEST_EFFORT:
                command.replica_wait = ReplicaWait.NONE
    return unconfirmed_indexes
