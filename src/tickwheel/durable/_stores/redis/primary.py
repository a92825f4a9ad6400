"""A connection to one primary: checks the server, and exchanges a pipeline with it."""

import time
from typing import Any

from hiredis import pack_command
from redis.exceptions import NoScriptError, ResponseError

from tickwheel.durable._errors import StoreRefused
from tickwheel.durable._stores.redis.commands import SKIPPED
from tickwheel.durable._stores.redis.config import Deployment, Node, format_nodes
from tickwheel.durable._stores.redis.connector import run_commands
from tickwheel.durable._stores.redis.errors import (
    ReplicationTimeoutError,
    TopologyChangeError,
    is_retryable,
    is_slot_migrating,
    translate_error,
)
from tickwheel.durable._stores.redis.replication import ReplicaWait
from tickwheel.durable._stores.redis.scripts import ALL_SCRIPTS
from tickwheel.durable._stores.redis.server_checks import check_server, parse_server_info
from tickwheel.durable._stores.redis.topology import Topology
from tickwheel.durable._stores.redis.transports import Transport

REPLY_TIMEOUT_SECONDS = 2.0
RECHECK_INTERVAL_SECONDS = 1.0


class PrimaryConnection:
    def __init__(self, node: Node, transport: Transport, topology: Topology, blocking: bool) -> None:
        self.transport = transport
        self.next_check_seconds = 0.0  # a value of time.monotonic()
        self.replication_error: ReplicationTimeoutError | None = None  # once set, the connection must be closed
        self._node = node
        self._topology = topology
        self._blocking = blocking
        self.required_replica_count: int | None = None
        self.ends_with_wait = False

    async def check_server(self, timeout_seconds: float) -> None:
        """Raise unless the node is a usable primary, and update how many replicas must acknowledge a write."""
        config = self._topology.config
        (info_reply,) = await run_commands(self.transport, [("INFO",)], timeout_seconds)
        server_info = parse_server_info(info_reply)
        check_server(self._node, server_info, config)
        replica_count = self._topology.replicas.get_required_count(self._node, server_info)
        if replica_count != self.required_replica_count:
            if replica_count:
                await self._check_wait_command(timeout_seconds)
            elif config.deployment is Deployment.SENTINEL:
                # It may have lost its replica to a promotion since discovery. It would then accept writes without
                # WAIT, and discard them when it is demoted.
                await self._topology.refresh(self._blocking)
                if self._node not in self._topology.slot_map.range_primaries:
                    raise TopologyChangeError("a failover is in progress")
        self.required_replica_count = replica_count
        self.next_check_seconds = time.monotonic() + RECHECK_INTERVAL_SECONDS

    async def _check_wait_command(self, timeout_seconds: float) -> None:
        try:
            await run_commands(self.transport, [("WAIT", 0, 1)], timeout_seconds)
        except ResponseError as error:
            if is_retryable(error):
                raise
            raise StoreRefused(
                f"{format_nodes(self._node)} does not allow WAIT, so a write cannot be confirmed by a replica; "
                "accept that a failover may lose the latest writes with ?replicas=0 in the URL"
            ) from None

    def send_pipeline(self, payloads: list[bytes], replica_wait: ReplicaWait) -> None:
        """WAIT covers only the writes of its own connection, so it is appended to `payloads`."""
        self.ends_with_wait = bool(replica_wait and self.required_replica_count)
        if self.ends_with_wait:
            payloads.append(pack_command(("WAIT", self.required_replica_count or 0, replica_wait.value)))
        self.transport.send(b"".join(payloads), REPLY_TIMEOUT_SECONDS)

    async def process_replies(
        self, payloads: list[bytes], replies: list[Any], skippable_flags: list[bool]
    ) -> list[Any]:
        """Handle error replies and that of WAIT. Raises an error if a resend may succeed, and translates any other."""
        for reply in replies:
            if isinstance(reply, NoScriptError):
                # Loading every script at once means that a pipeline does not later run only in part, out of order.
                commands = [("SCRIPT", "LOAD", script.source) for script in ALL_SCRIPTS]
                await run_commands(self.transport, commands, REPLY_TIMEOUT_SECONDS)
                self.transport.send(b"".join(payloads), REPLY_TIMEOUT_SECONDS)
                replies = await self.transport.receive(len(payloads), REPLY_TIMEOUT_SECONDS)
                break
        for index, is_skippable in enumerate(skippable_flags):
            if is_skippable and is_slot_migrating(replies[index]):
                replies[index] = SKIPPED
        for reply in replies:
            if isinstance(reply, Exception) and is_retryable(reply):
                raise reply
        if self.ends_with_wait:
            ack_count = replies.pop()
            if isinstance(ack_count, Exception):
                raise ack_count
            if ack_count < self.required_replica_count:
                self._topology.replicas.record_timeout(self._node)
                self.replication_error = ReplicationTimeoutError(
                    f"{ack_count} of {self.required_replica_count} replicas acknowledged the write"
                )
        config = self._topology.config
        return [translate_error(reply, config) if isinstance(reply, Exception) else reply for reply in replies]
