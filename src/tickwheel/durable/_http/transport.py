"""The `Transport` protocol: one HTTP exchange, with no retry and no interpretation of the response."""

import select
import socket
import sys
import threading
import time
from asyncio import AbstractEventLoop
from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from tickwheel.durable._backend import protocol

KEEPALIVE_TIMEOUT_SECONDS = 15  # below the idle timeouts of the service, proxies and NAT gateways
RESPONSE_MARGIN_SECONDS = 3.0  # lets the service report its own store timeout first


class HttpRequest(Struct, gc=False):
    method: str
    path: str  # percent-encoded, with any query string
    body: bytes | None = None
    is_idempotent: bool = False  # if so, it is resent when its connection is lost
    wait_seconds: float = 0  # how long the service may delay its response; if nonzero, `close` aborts the request
    timeout_seconds: float | None = None  # limits the whole call, in place of the default timeouts
    first_timeout_seconds: float | None = None  # limits the first attempt, so that there is time to resend the request


class Call:
    """A request in flight, through all of its attempts. Times are on the monotonic clock."""

    __slots__ = ("abort", "deadline_seconds", "loop", "request", "retry_deadline_seconds", "thread_id")

    def __init__(self, request: HttpRequest, loop: AbstractEventLoop | None) -> None:
        self.request = request
        self.loop = loop  # None in blocking mode
        self.thread_id = threading.get_ident()
        self.abort: Callable[[], object] | None = None  # makes the current attempt fail; thread-safe
        self.retry_deadline_seconds = time.monotonic() + (request.timeout_seconds or protocol.STORE_TIMEOUT_SECONDS)
        self.deadline_seconds = self.retry_deadline_seconds
        if request.timeout_seconds is None:
            self.deadline_seconds += request.wait_seconds + RESPONSE_MARGIN_SECONDS


class ConnectError(Exception):
    """No connection was established, so the request was not sent."""


class HandshakeError(Exception):
    """The TLS handshake was rejected, so the request was not sent."""


class ExchangeError(Exception):
    """No complete response arrived. The service may have received the request."""


class Transport(Protocol):
    """A connection pool has no size limit, so that no request, such as a lease renewal, waits for another."""

    async def send(self, call: Call) -> tuple[int, bytes]:
        """Send the request at most once, and return the status and body of the response. Sets `call.abort`."""

    async def sleep(self, delay_seconds: float) -> None: ...

    async def close(self) -> None: ...


def is_readable(connection: socket.socket) -> bool:
    """An idle connection is readable only if the server has closed it."""
    if sys.platform == "win32":
        return bool(select.select([connection], [], [], 0)[0])
    poller = select.poll()  # `select` rejects descriptors above 1023
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))
