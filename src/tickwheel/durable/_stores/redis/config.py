"""Parses a Redis URL. Errors never quote the URL, because a password that is not percent-encoded can be in any part."""

import re
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import parse_qsl, unquote

from tickwheel._errors import ArgumentValueError

Node: TypeAlias = tuple[str, int]  # host, port

DEFAULT_PORT = 6379
DEFAULT_SENTINEL_PORT = 26379
# 24 shards divide evenly among 2, 3, 4, 6, 8 or 12 primaries. A single primary gains nothing from more than one shard.
DEFAULT_CLUSTER_SHARD_COUNT = 24
MAX_SHARD_COUNT = 1024

_URL_PATTERN = re.compile(
    r"(?i:redis(?P<tls>s)?(?:\+(?P<deployment>cluster|sentinel))?)://"
    r"(?:(?P<username>[^:/?#]*)(?::(?P<password>[^/?#]*))?@)?"
    r"(?P<hosts>[^@/?#]*)(?P<path>/[^@?#]*)?(?:\?(?P<query>[^@#]*))?"
)
_NODE_PATTERN = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<host>[\w.-]*))(?::(?P<port>\d{1,5}))?")
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_OPTIONS = ("prefix", "shards", "replicas", "allow_loss", "sentinel_username", "sentinel_password", *_TLS_OPTIONS)
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Deployment(Enum):
    STANDALONE = "standalone"
    SENTINEL = "sentinel"
    CLUSTER = "cluster"


class Credentials(NamedTuple):
    username: str | None
    password: str | None


@dataclass(frozen=True)
class RedisConfig:
    deployment: Deployment
    seed_nodes: list[Node]  # the server, the Sentinels, or some of the cluster's nodes
    sentinel_service: str
    database: int
    prefix: str
    initial_shard_count: int  # applies to a new store; an existing one has its count in the format marker
    required_replica_count: int | None  # None: 1 if a replica is online, otherwise 0
    allow_loss: bool
    tls_options: dict[str, Any] | None  # None without TLS
    credentials: Credentials = field(repr=False)
    sentinel_credentials: Credentials = field(repr=False)

    def __str__(self) -> str:
        return format_nodes(*self.seed_nodes)


def format_nodes(*nodes: Node) -> str:
    return "Redis at " + ",".join(f"{host}:{port}" for host, port in nodes)


def parse_url(url: str) -> RedisConfig:
    match = _URL_PATTERN.fullmatch(url)
    if match is None:
        raise _build_url_error("expected the form redis://user:password@host:6379/0, with the password percent-encoded")
    deployment = Deployment((match["deployment"] or "standalone").lower())
    options = _parse_options(match["query"] or "")
    seed_nodes = _parse_seed_nodes(match["hosts"], deployment)
    sentinel_service, database = _parse_path(match["path"] or "", deployment)

    prefix = options.get("prefix", "tickwheel")
    if not re.fullmatch(r"[A-Za-z0-9._:-]{1,64}", prefix):
        raise _build_url_error("prefix must be 1 to 64 letters, digits and ._:-")
    allow_loss = _BOOLEANS.get(options.get("allow_loss", "false").lower())
    if allow_loss is None:
        raise _build_url_error("allow_loss must be true or false")
    tls_options = {name: options[name] for name in _TLS_OPTIONS if name in options}
    if tls_options and not match["tls"]:
        raise _build_url_error(f"the TLS options ({', '.join(tls_options)}) require a scheme that starts with rediss")
    shard_count = DEFAULT_CLUSTER_SHARD_COUNT if deployment is Deployment.CLUSTER else 1
    if "shards" in options:
        shard_count = _parse_integer(options["shards"], "shards", 1, MAX_SHARD_COUNT)
    replica_count = _parse_integer(options["replicas"], "replicas", 0, 100) if "replicas" in options else None

    return RedisConfig(
        deployment=deployment,
        seed_nodes=seed_nodes,
        sentinel_service=sentinel_service,
        database=database,
        prefix=prefix,
        initial_shard_count=shard_count,
        required_replica_count=replica_count,
        allow_loss=allow_loss,
        tls_options=tls_options if match["tls"] else None,
        credentials=Credentials(unquote(match["username"] or "") or None, unquote(match["password"] or "") or None),
        sentinel_credentials=Credentials(options.get("sentinel_username"), options.get("sentinel_password")),
    )


def _parse_options(query: str) -> dict[str, str]:
    options = {name.strip().lower(): value.strip() for name, value in parse_qsl(query, keep_blank_values=True)}
    if not options.keys() <= set(_OPTIONS):
        raise _build_url_error(f"unknown option; the options are {', '.join(_OPTIONS)}")
    return options


def _parse_seed_nodes(hosts: str, deployment: Deployment) -> list[Node]:
    default_port = DEFAULT_SENTINEL_PORT if deployment is Deployment.SENTINEL else DEFAULT_PORT
    nodes = [_parse_node(text.strip(), default_port) for text in hosts.split(",")]
    if deployment is Deployment.STANDALONE and len(nodes) > 1:
        raise _build_url_error("several hosts require redis+cluster:// or redis+sentinel://")
    return nodes


def _parse_node(text: str, default_port: int) -> Node:
    match = _NODE_PATTERN.fullmatch(text)
    if match is None:
        raise _build_url_error("each host must be name, name:port or [address]:port")
    port = _parse_integer(match["port"], "the port", 1, 65535) if match["port"] else default_port
    return match["ipv6"] or match["host"] or "localhost", port


def _parse_path(path: str, deployment: Deployment) -> tuple[str, int]:
    """Return the Sentinel service name (empty without Sentinel) and the database index."""
    segments = [unquote(segment) for segment in path.split("/") if segment]
    service = ""
    if deployment is Deployment.SENTINEL:
        if not segments:
            raise _build_url_error("the path must name the service, as in redis+sentinel://host:26379/mymaster")
        service = segments.pop(0)
    max_database = 0 if deployment is Deployment.CLUSTER else 2**31
    return service, _parse_integer("/".join(segments) or "0", "the database", 0, max_database)


def _parse_integer(text: str, name: str, minimum: int, maximum: int) -> int:
    if not (re.fullmatch("[0-9]{1,10}", text) and minimum <= int(text) <= maximum):
        raise _build_url_error(f"{name} must be an integer from {minimum} to {maximum}")
    return int(text)


def _build_url_error(reason: str) -> ArgumentValueError:
    return ArgumentValueError("store", f"store is not a valid Redis URL: {reason}")
