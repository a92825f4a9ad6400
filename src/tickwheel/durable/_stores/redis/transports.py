"""Blocking and asyncio sockets that exchange RESP, parsed by hiredis into redis-py's error types.

redis-py's own connections do not fit: they can verify a certificate only against the address that they connect to, and
its asyncio connection is slower than an `asyncio.Protocol`.
"""

import asyncio
import socket
import ssl
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import hiredis
from redis.connection import DefaultParser
from redis.exceptions import InvalidResponse

from tickwheel.durable._stores.redis.config import Node

READ_BUFFER_BYTES = 2**16


class Tls(NamedTuple):
    context: ssl.SSLContext
    server_name: str


class Transport(Protocol):
    """A timeout limits the time without progress, and must be the same for a request and its replies.

    After any exception, the transport must be closed.
    """

    def send(self, payload: bytes, timeout_seconds: float, /) -> None: ...

    async def receive(self, reply_count: int, timeout_seconds: float, /) -> list[Any]:
        """An error reply is returned as an exception object."""

    def close(self) -> None: ...


async def open_transport(node: Node, tls: Tls | None, timeout_seconds: float, blocking: bool) -> Transport:
    if blocking:
        return BlockingTransport(node, tls, timeout_seconds)
    # The timeout cancels its task, and the caller's task may defer a cancellation.
    task = asyncio.create_task(_open_asyncio_transport(node, tls, timeout_seconds))
    try:
        return await task
    except asyncio.CancelledError:
        if task.done() and not task.cancelled() and task.exception() is None:  # it finished just before
            task.result().close()
        raise


async def _open_asyncio_transport(node: Node, tls: Tls | None, timeout_seconds: float) -> Transport:
    context, server_name = tls or (None, None)
    async with asyncio.timeout(timeout_seconds):
        stream, protocol = await asyncio.get_running_loop().create_connection(
            AsyncioTransport, *node, ssl=context, server_hostname=server_name
        )
    stream.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return protocol


def _create_parser() -> hiredis.Reader:
    return hiredis.Reader(protocolError=InvalidResponse, replyError=DefaultParser.parse_error)


class BlockingTransport:
    def __init__(self, node: Node, tls: Tls | None, timeout_seconds: float) -> None:
        self._parser = _create_parser()
        self._buffer = bytearray(READ_BUFFER_BYTES)
        self._socket = socket.create_connection(node, timeout_seconds)
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if tls is not None:
                self._socket = tls.context.wrap_socket(self._socket, server_hostname=tls.server_name)
        except BaseException:
            self._socket.close()
            raise

    def send(self, payload: bytes, timeout_seconds: float) -> None:
        if self._socket.timeout != timeout_seconds:
            self._socket.settimeout(timeout_seconds)
        sent_count = self._socket.send(payload)
        while sent_count < len(payload):  # not `sendall`, whose timeout is for the whole payload
            sent_count += self._socket.send(memoryview(payload)[sent_count:])

    async def receive(self, reply_count: int, timeout_seconds: float) -> list[Any]:
        replies: list[Any] = []
        while reply_count:  # The parser starts empty, because each earlier reply has been received.
            byte_count = self._socket.recv_into(self._buffer)
            if not byte_count:
                raise ConnectionError("the server closed the connection")
            self._parser.feed(self._buffer, 0, byte_count)
            while reply_count and (reply := self._parser.gets()) is not False:
                replies.append(reply)
                reply_count -= 1
        return replies

    def close(self) -> None:
        self._socket.close()


class AsyncioTransport(asyncio.BufferedProtocol):
    _stream: asyncio.Transport

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._parser = _create_parser()
        self._buffer = bytearray(READ_BUFFER_BYTES)
        self._replies: deque[Any] = deque()
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None  # set while `receive` waits for _expected_count replies
        self._expected_count = 0
        # Instead of a timer for each round trip, one timer re-arms itself until _progress_at_seconds is too old.
        self._watchdog: asyncio.TimerHandle | None = None
        self._timeout_seconds = 0.0
        self._progress_at_seconds = 0.0

    def send(self, payload: bytes, timeout_seconds: float) -> None:
        if self._error is not None:
            raise self._error
        if self._stream.is_closing():
            raise ConnectionError("the connection was lost")
        self._stream.write(payload)

    async def receive(self, reply_count: int, timeout_seconds: float) -> list[Any]:
        if len(self._replies) < reply_count and self._error is None:
            self._expected_count = reply_count
            self._progress_at_seconds = self._loop.time()
            if self._watchdog is None or timeout_seconds != self._timeout_seconds:
                self._timeout_seconds = timeout_seconds
                self._arm_watchdog()
            self._waiter = self._loop.create_future()
            try:
                await self._waiter
            finally:
                self._waiter = None
        if self._error is not None and len(self._replies) < reply_count:
            raise self._error
        return [self._replies.popleft() for _ in range(reply_count)]

    def close(self) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self._stream.abort()

    def connection_made(self, transport: Any) -> None:
        self._stream = transport

    def get_buffer(self, sizehint: int) -> bytearray:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._progress_at_seconds = self._loop.time()
        self._parser.feed(self._buffer, 0, nbytes)
        try:
            while (reply := self._parser.gets()) is not False:
                self._replies.append(reply)
        except InvalidResponse as error:
            self._fail(error)
        if len(self._replies) >= self._expected_count:
            self._wake_waiter()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()
        self._fail(exc or ConnectionError("the server closed the connection"))

    def _arm_watchdog(self) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()
        deadline_seconds = self._progress_at_seconds + self._timeout_seconds
        self._watchdog = self._loop.call_at(deadline_seconds, self._check_progress, self._progress_at_seconds)

    def _check_progress(self, progress_at_seconds: float, was_polled: bool = False) -> None:
        self._watchdog = None
        if self._waiter is None or self._waiter.done():
            return
        if self._progress_at_seconds != progress_at_seconds:
            self._arm_watchdog()
        elif was_polled:
            self._fail(TimeoutError("timed out"))
        else:
            # If a callback blocked the loop, the reply may be waiting in the socket. Some loops run timers before I/O.
            self._watchdog = self._loop.call_later(0.01, self._check_progress, progress_at_seconds, True)

    def _fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._wake_waiter()

    def _wake_waiter(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
