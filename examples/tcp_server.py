"""A TCP server with an idle timeout and a jittered heartbeat on every connection.

The program also runs the clients. Half of them reply to heartbeats and then disconnect. The others send nothing, so
the server drops them.

Usage: python tcp_server.py [CLIENT_COUNT]
"""

import asyncio
import resource
import sys
from collections import Counter

from tickwheel import aio

IDLE_TIMEOUT_SECONDS = 2.0
HEARTBEAT_INTERVAL_SECONDS = 0.4
HEARTBEAT_JITTER_SECONDS = 0.2  # keeps connections that opened together from sending their heartbeats together
REPLY_COUNT = 7  # enough for an active client to outlast the idle timeout

outcomes = Counter()


async def handle_connection(reader, writer):
    heartbeat = aio.call_every(HEARTBEAT_INTERVAL_SECONDS, writer.write, b"ping\n", jitter=HEARTBEAT_JITTER_SECONDS)
    try:
        async with aio.timeout(IDLE_TIMEOUT_SECONDS) as idle_timeout:
            while await reader.readline():
                idle_timeout.reset(IDLE_TIMEOUT_SECONDS)
        outcomes["disconnected"] += 1
    except TimeoutError:
        outcomes["timed_out"] += 1
    finally:
        heartbeat.cancel()
        writer.close()


async def run_client(reader, writer, is_active):
    if is_active:
        for _ in range(REPLY_COUNT):
            await reader.readline()
            writer.write(b"pong\n")
        writer.write_eof()
    await reader.read()  # returns when the server closes the connection
    writer.close()


def raise_open_file_limit():
    """Each client needs two descriptors, and the default soft limit is often 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 10_000), hard_limit))


async def main(client_count):
    async with await asyncio.start_server(handle_connection, "127.0.0.1", 0) as server, asyncio.TaskGroup() as clients:
        host, port = server.sockets[0].getsockname()
        for index in range(client_count):
            reader, writer = await asyncio.open_connection(host, port)
            clients.create_task(run_client(reader, writer, is_active=index % 2 == 1))
    print(f"{outcomes['disconnected']} clients left, {outcomes['timed_out']} were dropped as idle")


if __name__ == "__main__":
    raise_open_file_limit()
    aio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 2000))
