"""Starts real servers on free loopback ports. Set `TEST_REDIS_SERVER` to use a program other than `redis-server`."""

import itertools
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS

from tests.support.waiting import wait_until

TOKEN = "the-token"
READ_TOKEN = "only-reads"
SECRET = "whsec_MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3"

CLUSTER_PRIMARY_COUNT = 3

# Each xdist worker has its own block of ports, below the ephemeral range.
_PORT_BLOCK_SIZE = 1000
_WORKER_INDEX = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_FIRST_PORT = 10_000 + _WORKER_INDEX % 20 * _PORT_BLOCK_SIZE
_ports = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + _PORT_BLOCK_SIZE))


def find_free_port():
    for port in itertools.islice(_ports, _PORT_BLOCK_SIZE):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"no free port from {_FIRST_PORT} to {_FIRST_PORT + _PORT_BLOCK_SIZE - 1}")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class ServerProcess:
    """A context manager. A subclass defines `start`, which sets `process` and returns self."""

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info):
        self.kill()


class RedisServer(ServerProcess):
    """Each of `settings` is a line of redis.conf. After `kill`, `start` reuses the port and the data."""

    def __init__(self, parent_directory, *settings, sentinel=False):
        self.port = find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url, protocol=2)
        self._directory = Path(parent_directory, str(self.port))
        self._directory.mkdir()

        lines = ["bind 127.0.0.1", f"port {self.port}", "logfile log"]
        if not sentinel:
            # A diskless sync starts after a delay, and streams no writes until the replica's next periodic ACK.
            lines += ["appendonly yes", 'save ""', "repl-diskless-sync no"]
        config_path = self._directory / "conf"
        config_path.write_text("\n".join([*lines, *settings]) + "\n")

        program = shutil.which(os.environ.get("TEST_REDIS_SERVER", "redis-server"))
        assert program, "these tests need redis-server: run `make test`, or `apt-get install redis-server`"
        self._command = [program, config_path, "--sentinel"] if sentinel else [program, config_path]

    def start(self):
        self.process = subprocess.Popen(self._command, cwd=self._directory)
        wait_until(self._is_ready)
        return self

    def _is_ready(self):
        assert self.process.poll() is None, (self._directory / "log").read_text()
        try:
            return self.client.ping()
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False

    def execute(self, *command):
        """Run a command on a new connection, and return the reply without redis-py's per-command parsing."""
        connection = redis.Connection(port=self.port, host="127.0.0.1", protocol=2)
        try:
            connection.send_command(*command)
            return connection.read_response()
        finally:
            connection.disconnect()

    def has_replica(self):
        return b"state=online" in self.execute("INFO", "replication")

    def has_confirming_replica(self):
        self.client.publish("replicated", "")  # gives the replica an offset to report, without creating a key
        return self.client.info("replication").get("slave0", {}).get("offset", 0) > 0

    def kill(self):
        self.client.close()
        super().kill()


@contextmanager
def start_cluster(directory, replicas=False, get_announced_port=lambda node: node.port):
    """Yield the URL and the nodes: three primaries, and then with `replicas` one replica of each.

    A node tells clients to connect to `get_announced_port(node)`, which is called once.
    This takes at least two seconds, because a new primary reports cluster_state:fail for that long.
    """
    node_count = CLUSTER_PRIMARY_COUNT * (2 if replicas else 1)
    node_timeout_ms = 700 if replicas else 15_000  # short only where a failover is possible
    bus_ports = [find_free_port() for _ in range(node_count)]
    with ExitStack() as stack:
        nodes = []
        for bus_port in bus_ports:
            settings = [
                "cluster-enabled yes",
                f"cluster-port {bus_port}",
                f"cluster-node-timeout {node_timeout_ms}",
                "cluster-replica-validity-factor 0",
            ]
            nodes.append(stack.enter_context(RedisServer(directory, *settings)))
        announced_ports = [get_announced_port(node) for node in nodes]
        for node, announced_port in zip(nodes, announced_ports, strict=True):
            node.execute("CONFIG", "SET", "cluster-announce-port", announced_port)
        primaries = nodes[:CLUSTER_PRIMARY_COUNT]
        for index, primary in enumerate(primaries):
            first_slot = REDIS_CLUSTER_HASH_SLOTS * index // CLUSTER_PRIMARY_COUNT
            last_slot = REDIS_CLUSTER_HASH_SLOTS * (index + 1) // CLUSTER_PRIMARY_COUNT - 1
            primary.execute("CLUSTER", "ADDSLOTSRANGE", first_slot, last_slot)
        for index, node in enumerate(nodes):
            node.execute("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
            for peer, bus_port in zip(nodes[:index], bus_ports, strict=False):
                node.execute("CLUSTER", "MEET", "127.0.0.1", peer.port, bus_port)
        if replicas:
            _attach_cluster_replicas(primaries, nodes[CLUSTER_PRIMARY_COUNT:])
        wait_until(lambda: all(b"cluster_state:ok" in node.execute("CLUSTER", "INFO") for node in nodes))
        yield "redis+cluster://" + ",".join(f"127.0.0.1:{port}" for port in announced_ports[: len(primaries)]), nodes


def _attach_cluster_replicas(primaries, replicas):
    def list_nodes(node):
        return node.execute("CLUSTER", "NODES")

    for primary, replica in zip(primaries, replicas, strict=True):
        primary_id = primary.execute("CLUSTER", "MYID")
        wait_until(lambda replica=replica, primary_id=primary_id: primary_id in list_nodes(replica))
        replica.execute("CLUSTER", "REPLICATE", primary_id)
    wait_until(lambda: all(primary.has_replica() for primary in primaries))
    wait_until(lambda: all(list_nodes(node).count(b"slave") == len(replicas) for node in primaries + replicas))


@contextmanager
def start_sentinels(directory):
    """Yield the URL, a primary, its replica, and one Sentinel that monitors them as the service `main`."""
    with ExitStack() as stack:
        primary = stack.enter_context(RedisServer(directory))
        replica = stack.enter_context(RedisServer(directory, f"replicaof 127.0.0.1 {primary.port}"))
        wait_until(primary.has_replica)
        monitor_setting = f"sentinel monitor main 127.0.0.1 {primary.port} 1"
        sentinel = stack.enter_context(RedisServer(directory, monitor_setting, sentinel=True))
        wait_until(lambda: any(b"ok" in fields for fields in sentinel.execute("SENTINEL", "REPLICAS", "main")))
        yield f"redis+sentinel://127.0.0.1:{sentinel.port}/main", primary, replica, sentinel


class ServiceProcess(ServerProcess):
    """Runs `tickwheel serve`. `directory` holds its log and its configuration."""

    def __init__(self, directory, store, *arguments, port=0, **environment):
        self.store = store
        self.port = port
        self._log_path = Path(directory, f"service-{find_free_port()}.log")
        self._command = [sys.executable, "-m", "tickwheel", "serve", "--store", str(store), *map(str, arguments)]
        self._environment = {
            **os.environ,
            "XDG_CONFIG_HOME": str(directory),
            "TICKWHEEL_TOKEN": TOKEN,
            "TICKWHEEL_READ_TOKEN": READ_TOKEN,
            "TICKWHEEL_WEBHOOK_SECRET": SECRET,
            **environment,
        }

    @property
    def log(self):
        return self._log_path.read_text()

    def start(self):
        with self._log_path.open("w") as log_file:
            command = [*self._command, "--port", str(self.port)]
            self.process = subprocess.Popen(command, env=self._environment, stdout=log_file, stderr=log_file)
        # Once it is listening, the service prints an example curl command with its URL.
        wait_until(lambda: "curl" in self.log or self.process.poll() is not None)
        assert "curl" in self.log, self.log
        self.url, self.port = re.search(r"(http://127.0.0.1:(\d+))/", self.log).groups()
        return self
