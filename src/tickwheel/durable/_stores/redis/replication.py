"""Decides whether a write waits for replicas, and for how many."""

from enum import IntEnum

from tickwheel.durable._stores.redis.config import Node, RedisConfig


class ReplicaWait(IntEnum):
    """Whether a pipeline ends with WAIT. The value is the timeout of one WAIT, in milliseconds."""

    NONE = 0
    # After a timeout, refresh the topology to rule out a failover, and then resend without WAIT.
    BEST_EFFORT = 100
    # After a timeout, resend with WAIT until the call's deadline.
    REQUIRED = 1000


class ReplicaTracker:
    """Shared by all of a store's connections.

    A replica is online before it has loaded its data, and reports offset 0 until it first acknowledges a write. One
    that is ready but new reports the same, so such a replica is waited for until a WAIT times out.
    """

    def __init__(self, config: RedisConfig) -> None:
        self._config = config
        self._primaries_with_timeouts: set[Node] = set()

    def record_timeout(self, primary: Node) -> None:
        self._primaries_with_timeouts.add(primary)

    def get_required_count(self, primary: Node, server_info: dict[str, str]) -> int:
        """Return how many replicas must acknowledge a write to `primary`, whose INFO fields are `server_info`."""
        if self._config.required_replica_count is not None:
            return self._config.required_replica_count
        replicas = [
            value for name, value in server_info.items() if name.startswith("slave") and "state=online" in value
        ]
        if replicas and all(",offset=0," in replica for replica in replicas):
            return 0 if primary in self._primaries_with_timeouts else 1
        self._primaries_with_timeouts.discard(primary)
        return 1 if replicas else 0
