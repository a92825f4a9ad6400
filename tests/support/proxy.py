"""A loopback TCP proxy that delays, stalls and cuts connections, and counts round trips.

It knows no protocol. A request is data from the client, and a reply is data from the server.
"""

import asyncio
import random
import selectors
import socket
import subprocess
import sys
import threading
from collections import deque
from contextlib import contextmanager
from urllib.parse import urlsplit

HOST = "127.0.0.1"


class Proxy:
    """A context manager that forwards connections from `self.url` to `server_url`, on a thread of its own.

    Each round trip is cut with `cut_probability`: half before the request reaches the server, and half after the
    server has replied. That attribute and `round_trip_seconds` may be assigned at any time, and the counts read.
    """

    def __init__(self, server_url, round_trip_seconds=0, cut_probability=0, seed=0):
        self.round_trip_seconds = round_trip_seconds
        self.cut_probability = cut_probability
        self.connection_count = 0
        self.round_trip_count = 0  # over all connections: the first request, and each one that follows a reply
        self.dropped_request_count = 0
        self.dropped_reply_count = 0
        self.held_reply_count = 0  # replies that arrived during the latest `hold_replies` or `stall`

        self._listener = socket.create_server((HOST, 0))
        self._server_port = urlsplit(server_url).port
        self.port = self._listener.getsockname()[1]
        self.url = server_url.replace(f":{self._server_port}", f":{self.port}", 1)

        self.random = random.Random(seed)
        self._connections = set()
        self._drop_marker = None
        self._hold_marker = None
        self._is_stalled = False

    def __enter__(self):
        # select() has microsecond timeouts. epoll rounds up to a millisecond, which would distort a short delay.
        self._loop = asyncio.SelectorEventLoop(selectors.SelectSelector())
        self._stopped = self._loop.create_future()
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._serve()], name="proxy")
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._loop.call_soon_threadsafe(self._stopped.set_result, None)
        self._thread.join()
        self._loop.close()

    def drop_next_reply(self, request_marker=b""):
        """Let the next request that contains `request_marker` run, and cut its connection instead of replying."""
        self._drop_marker = request_marker

    def cut_connections(self):
        """Cut every open connection, and discard its data in flight."""
        self._apply_to_connections(_Connection.cut)

    @contextmanager
    def hold_replies(self, request_marker=b""):
        """Until exit, forward no reply on a connection once it has sent a request that contains `request_marker`."""
        self.held_reply_count = 0
        self._hold_marker = request_marker
        try:
            yield
        finally:
            self._hold_marker = None
            self._apply_to_connections(_Connection.resume)

    @contextmanager
    def stall(self):
        """Until exit, accept connections, but forward nothing in either direction."""
        self.held_reply_count = 0
        self._is_stalled = True
        try:
            yield
        finally:
            self._is_stalled = False
            self._apply_to_connections(_Connection.resume)

    def _apply_to_connections(self, method):
        async def apply():
            for connection in list(self._connections):
                method(connection)

        asyncio.run_coroutine_threadsafe(apply(), self._loop).result()

    async def _serve(self):
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener, self._accept)
        await self._stopped
        self._loop.remove_reader(self._listener)
        self._listener.close()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        for connection in list(self._connections):
            connection.cut()
        await asyncio.sleep(0)  # a transport closes its socket in the next iteration

    def _accept(self):
        client_socket, _ = self._listener.accept()
        self.connection_count += 1
        connection = _Connection(self)
        connection.opening_task = self._loop.create_task(connection.open(client_socket))


class _Connection:
    """A client's connection and the matching one to the server. It decides which data is dropped or held."""

    def __init__(self, proxy):
        self.proxy = proxy
        self.client = _Endpoint(self, self.on_request)
        self.server = _Endpoint(self, self.on_reply)
        self.is_awaiting_reply = False
        self.drops_reply = False
        proxy._connections.add(self)

    async def open(self, client_socket):
        loop = asyncio.get_running_loop()
        client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        try:
            await loop.create_connection(lambda: self.server, HOST, self.proxy._server_port)
        except OSError:
            client_socket.close()
            self.cut()
        else:
            await loop.connect_accepted_socket(lambda: self.client, client_socket)

    def on_request(self, data):
        proxy = self.proxy
        if data and not self.is_awaiting_reply:
            self.is_awaiting_reply = True
            proxy.round_trip_count += 1
            sample = proxy.random.random()
            if sample < proxy.cut_probability / 2:
                proxy.dropped_request_count += 1
                self.cut()
                return
            self.drops_reply |= sample < proxy.cut_probability
        if data and proxy._drop_marker is not None and proxy._drop_marker in data:
            proxy._drop_marker = None
            self.drops_reply = True
        if proxy._hold_marker is not None and proxy._hold_marker in data:
            self.client.is_held = True
        self.server.send(data)

    def on_reply(self, data):
        if data and self.drops_reply:
            self.proxy.dropped_reply_count += 1
            self.cut()
            return
        if data and (self.client.is_held or self.proxy._is_stalled):
            self.proxy.held_reply_count += 1
        self.client.send(data)

    def resume(self):
        self.client.is_held &= self.proxy._hold_marker is not None
        self.client.flush()
        self.server.flush()

    def cut(self):
        self.proxy._connections.discard(self)
        for endpoint in (self.client, self.server):
            endpoint.queue.clear()
            if endpoint.transport:
                endpoint.transport.abort()


class _Endpoint(asyncio.Protocol):
    """One socket, and the data on its way to it. Empty data stands for the end of the stream."""

    def __init__(self, connection, on_data):
        self.connection = connection
        self.data_received = on_data
        self.transport = None
        self.queue = deque()
        self.is_held = False
        self._loop = asyncio.get_running_loop()
        self._flush_handle = None

    def connection_made(self, transport):
        self.transport = transport
        if self.connection in self.connection.proxy._connections:
            self.flush()
        else:
            transport.abort()  # it was cut while it was opening

    def connection_lost(self, error):
        connection = self.connection
        self.transport = None
        if connection.client.transport or connection.server.transport:
            self.data_received(b"")
        else:
            connection.cut()

    def send(self, data):
        self.queue.append((self._loop.time() + self.connection.proxy.round_trip_seconds / 2, data))
        if len(self.queue) == 1:
            self.flush()

    def flush(self):
        if self._flush_handle:
            self._flush_handle.cancel()
        if self.is_held or self.connection.proxy._is_stalled:
            return
        while self.queue and self.transport and not self.transport.is_closing():
            arrival_seconds, data = self.queue[0]
            if arrival_seconds > self._loop.time():
                self._flush_handle = self._loop.call_at(arrival_seconds, self.flush)
                return
            self.queue.popleft()
            if not data:
                self.transport.close()
                return
            self.transport.write(data)
            if self is self.connection.client:
                self.connection.is_awaiting_reply = False


@contextmanager
def start_proxy_process(server_url, round_trip_seconds):
    """Yield the URL of a `Proxy` in a process of its own, where it does not compete for the caller's GIL."""
    command = [sys.executable, "-P", __file__, server_url, str(round_trip_seconds)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


if __name__ == "__main__":
    with Proxy(sys.argv[1], float(sys.argv[2])) as process_proxy:
        print(process_proxy.url, flush=True)
        sys.stdin.read()  # returns if the parent dies
