"""Discovers which primary owns each hash slot: from the URL, from the Sentinels, or from the cluster's nodes."""

import random
from collections.abc import Container
from typing import Any, NamedTuple

from redis import exceptions

from tickwheel.durable._errors import StoreRefused
from tickwheel.durable._stores.redis.config import Deployment, Node, RedisConfig
from tickwheel.durable._stores.redis.connector import Connector
from tickwheel.durable._stores.redis.errors import CONNECTION_ERRORS, TopologyChangeError, is_retryable

CLUSTER_TIMEOUT_SECONDS = 1.0
SENTINEL_TIMEOUT_SECONDS = 0.5


class SlotMap(NamedTuple):
    """Without a cluster it has one range, which covers every slot."""

    range_starts: list[int]  # the first slot of each range, sorted
    range_primaries: list[Node]


class _SentinelReport(NamedTuple):
    config_epoch: int
    is_awaiting_promotion: bool
    primary: Node


class Discovery:
    def __init__(self, config: RedisConfig, connector: Connector) -> None:
        self._config = config
        self._connector = connector
        self._discovered_nodes: list[Node] = []  # the cluster's nodes, or the Sentinels

    async def discover_slot_map(self, failed_nodes: Container[Node], blocking: bool) -> SlotMap:
        if self._config.deployment is Deployment.CLUSTER:
            return await self._query_cluster(failed_nodes, blocking)
        if self._config.deployment is Deployment.SENTINEL:
            return SlotMap([0], [await self._query_sentinels(blocking)])
        return SlotMap([0], self._config.seed_nodes)

    async def _query_cluster(self, failed_nodes: Container[Node], blocking: bool) -> SlotMap:
        last_error: Exception = TopologyChangeError("the cluster has no slots assigned")
        nodes = list({*self._discovered_nodes, *self._config.seed_nodes})
        random.shuffle(nodes)  # so that retries do not keep querying one node whose slot map is stale
        for node in sorted(nodes, key=lambda node: node in failed_nodes):
            try:
                (reply,) = await self._connector.query_node(
                    node, [("CLUSTER", "SLOTS")], CLUSTER_TIMEOUT_SECONDS, blocking, is_sentinel=False
                )
            except CONNECTION_ERRORS as error:
                if not is_retryable(error):
                    raise
                last_error = error
                continue
            if reply:
                # Each range lists its primary first. An empty or null host means that of the queried node.
                ranges = [
                    (first_slot, [(host.decode() if host else node[0], port) for host, port, *_ in members])
                    for first_slot, _last_slot, *members in sorted(reply, key=lambda entry: entry[0])
                ]
                self._discovered_nodes = [member for _, members in ranges for member in members]
                return SlotMap([first_slot for first_slot, _ in ranges], [members[0] for _, members in ranges])
        raise last_error

    async def _query_sentinels(self, blocking: bool) -> Node:
        """Query every configured Sentinel, because one may not have learnt of a failover yet.

        The Sentinels that those have announced are queried only if none of them reports.
        """
        reports: list[_SentinelReport] = []
        errors: list[Exception] = []
        seed_nodes = self._config.seed_nodes
        for node in dict.fromkeys([*seed_nodes, *self._discovered_nodes]):
            if reports and node not in seed_nodes:
                break
            try:
                reports.append(await self._query_sentinel(node, blocking))
            except CONNECTION_ERRORS as error:
                errors.append(error)
        if not reports:
            raise self._choose_sentinel_error(errors)
        # Until a replica is promoted, the old primary would accept writes and then discard them.
        latest_report = max(reports)
        if latest_report.is_awaiting_promotion:
            raise TopologyChangeError("a failover is in progress")
        return latest_report.primary

    async def _query_sentinel(self, node: Node, blocking: bool) -> _SentinelReport:
        subcommands = ("MASTER", "GET-MASTER-ADDR-BY-NAME", "SENTINELS")
        commands = [("SENTINEL", subcommand, self._config.sentinel_service) for subcommand in subcommands]
        state_reply, (host, port), sentinel_replies = await self._connector.query_node(
            node, commands, SENTINEL_TIMEOUT_SECONDS, blocking, is_sentinel=True
        )
        self._discovered_nodes = [node, *[_get_address(_to_dict(reply)) for reply in sentinel_replies]]
        # The address by name changes at the promotion. The state's changes only when every replica has resynchronised.
        state = _to_dict(state_reply)
        primary = host.decode(), int(port)
        is_awaiting_promotion = b"failover_in_progress" in state[b"flags"] and primary == _get_address(state)
        return _SentinelReport(int(state[b"config-epoch"]), is_awaiting_promotion, primary)

    def _choose_sentinel_error(self, errors: list[Exception]) -> Exception:
        for error in errors:
            if isinstance(error, exceptions.ResponseError) and "No such master" in str(error):
                return StoreRefused(
                    f"{self._config}: no reachable Sentinel knows the service {self._config.sentinel_service!r}; "
                    "correct the URL's path"
                )
            if not is_retryable(error):
                return error
        return TopologyChangeError(f"no Sentinel is reachable ({errors[-1]})")


def _to_dict(reply: list[Any]) -> dict[bytes, bytes]:
    return dict(zip(reply[::2], reply[1::2], strict=True))


def _get_address(state: dict[bytes, bytes]) -> Node:
    return state[b"ip"].decode(), int(state[b"port"])
