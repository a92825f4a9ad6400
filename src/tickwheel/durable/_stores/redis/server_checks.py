"""Rejects a server that is unsupported, does not match the URL's scheme, or can lose timers."""

from tickwheel.durable._errors import StoreRefused
from tickwheel.durable._stores.redis.config import Deployment, Node, RedisConfig, format_nodes
from tickwheel.durable._stores.redis.errors import TopologyChangeError

MIN_MAJOR_VERSION = 7


def parse_server_info(reply: bytes) -> dict[str, str]:
    """Parse the reply to INFO."""
    lines = reply.decode(errors="replace").splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)


def check_server(node: Node, server_info: dict[str, str], config: RedisConfig) -> None:
    """Raise `StoreRefused` if `node` cannot be used as a primary, or `TopologyChangeError` if it cannot yet."""
    server = format_nodes(node)
    if "role" not in server_info:
        raise StoreRefused(f"{server} is a Sentinel; use redis+sentinel://host:port/service")
    version = server_info["redis_version"]
    if int(version.split(".")[0]) < MIN_MAJOR_VERSION:
        raise StoreRefused(f"{server} is version {version}; Redis or Valkey {MIN_MAJOR_VERSION} or later is required")
    if server_info.get("cluster_enabled") == "1" and config.deployment is not Deployment.CLUSTER:
        raise StoreRefused(f"{server} is part of a cluster; use redis+cluster://")
    if server_info["role"] != "master":
        raise TopologyChangeError(f"{server} is a replica, not a primary")
    # While loading, INFO reports aof_enabled:0, so check loading before the AOF setting.
    if server_info.get("loading") == "1":
        raise TopologyChangeError(f"{server} is loading its data")
    if not config.allow_loss:
        _check_durability(server, server_info)


def _check_durability(server: str, server_info: dict[str, str]) -> None:
    alternative = "or accept the risk with ?allow_loss=true in the URL"
    policy = server_info.get("maxmemory_policy", "")
    if policy.startswith("allkeys"):
        raise StoreRefused(f"{server} may evict timers ({policy}); set 'maxmemory-policy noeviction', {alternative}")
    if server_info.get("aof_enabled") != "1":
        raise StoreRefused(
            f"{server} would lose timers on a restart; set 'appendonly yes', {alternative}, "
            "as on a managed service that has no such setting and relies on replicas"
        )
