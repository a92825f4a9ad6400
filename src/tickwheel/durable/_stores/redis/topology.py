"""What all of a store's connections know about its servers: the slot map, and which primaries are unreachable."""

import time
from bisect import bisect_right

from tickwheel.durable._stores.redis.config import Node, RedisConfig
from tickwheel.durable._stores.redis.connector import Connector
from tickwheel.durable._stores.redis.discovery import Discovery, SlotMap
from tickwheel.durable._stores.redis.replication import ReplicaTracker

PROBE_INTERVAL_SECONDS = 1.0


class Topology:
    """Thread-safe, because each change is one assignment."""

    def __init__(self, config: RedisConfig) -> None:
        self.config = config
        self.connector = Connector(config)
        self.replicas = ReplicaTracker(config)
        self.slot_map = SlotMap([], [])  # empty until the first refresh
        self.failure_times_seconds: dict[Node, float] = {}  # for each node that has not replied since it last failed
        self._discovery = Discovery(config, self.connector)

    async def refresh(self, blocking: bool) -> None:
        slot_map = await self._discovery.discover_slot_map(self.failure_times_seconds, blocking)
        if slot_map != self.slot_map:
            self.slot_map = slot_map

    def is_isolated_failure(self, node: Node) -> bool:
        """True if `node` has failed, while another primary has not."""
        failed_nodes = self.failure_times_seconds
        return node in failed_nodes and any(primary not in failed_nodes for primary in self.slot_map.range_primaries)

    def is_probe_due(self, node: Node) -> bool:
        return time.monotonic() > self.failure_times_seconds.get(node, 0) + PROBE_INTERVAL_SECONDS


def get_primary(slot_map: SlotMap, slot: int) -> Node:
    return slot_map.range_primaries[bisect_right(slot_map.range_starts, slot) - 1]
