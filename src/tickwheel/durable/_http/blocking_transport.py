"""The transport that runs on the caller's thread. Its coroutines never suspend.

It uses httptools' parser directly. With urllib3, a call took over twice the CPU time, and the connection pool hides
the socket that `Call.abort` needs.
"""

import socket
import ssl
import time
from collections import deque
from contextlib import suppress
from functools import cached_property, partial
from http import HTTPStatus

from httptools import HttpParserCallbackError, HttpParserError, HttpParserUpgrade, HttpResponseParser
from yarl import URL

from tickwheel.durable._http.transport import (
    KEEPALIVE_TIMEOUT_SECONDS,
    Call,
    ConnectError,
    ExchangeError,
    HandshakeError,
    HttpRequest,
    is_readable,
)

RECEIVE_BUFFER_BYTES = 2**16
TIMEOUT_TOLERANCE_SECONDS = 0.02  # a socket timeout can expire one tick of the system's timer early


class BlockingTransport:
    """Implements `Transport` on a lock-free pool of sockets."""

    def __init__(self, url: URL, headers: dict[str, str]) -> None:
        self._url = url
        self._path_prefix = url.raw_path.rstrip("/")
        self._header_lines = "".join(
            f"{name}: {value}\r\n" for name, value in {"Host": url.host_port_subcomponent, **headers}.items()
        )
        self._idle_connections: deque[tuple[socket.socket, float]] = deque()  # each with its expiry time
        self._is_closed = False

    async def send(self, call: Call) -> tuple[int, bytes]:
        connection = self._pop_idle_connection() or self._connect(call.retry_deadline_seconds)
        try:
            call.abort = partial(_shut_down_connection, connection)
            _set_deadline(connection, call.deadline_seconds)
            with suppress(BrokenPipeError, ConnectionResetError):  # a server can respond before it has read the body
                connection.sendall(self._encode_request(call.request))
            response = _Response(connection, call.deadline_seconds)
        except BaseException as error:
            connection.close()
            if _is_network_error(error, call.deadline_seconds):
                raise ExchangeError(error) from None
            raise
        finally:
            call.abort = None
        if response.should_keep_alive:
            self._idle_connections.append((connection, time.monotonic() + KEEPALIVE_TIMEOUT_SECONDS))
        else:
            connection.close()
        if self._is_closed:
            self.close_idle_connections()
        return response.status, b"".join(response.body_chunks)

    async def sleep(self, delay_seconds: float) -> None:
        time.sleep(delay_seconds)

    async def close(self) -> None:
        self._is_closed = True
        self.close_idle_connections()

    def close_idle_connections(self) -> None:
        """This sends nothing, so a forked child can call it without disturbing its parent's connections."""
        with suppress(IndexError):
            while True:
                self._idle_connections.pop()[0].close()

    def _pop_idle_connection(self) -> socket.socket | None:
        with suppress(IndexError):
            while True:
                connection, expiry_seconds = self._idle_connections.pop()
                if time.monotonic() < expiry_seconds and not is_readable(connection):
                    return connection
                connection.close()
        return None

    def _connect(self, deadline_seconds: float) -> socket.socket:
        host = self._url.raw_host
        try:
            connection = socket.create_connection((host, self._url.port or 0), _get_timeout_seconds(deadline_seconds))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            if self._url.scheme == "https":
                return self._ssl_context.wrap_socket(connection, server_hostname=host)
        except OSError as error:
            if not _is_network_error(error, deadline_seconds):
                raise
            is_rejection = isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError)
            raise (HandshakeError if is_rejection else ConnectError)(error) from None
        return connection

    @cached_property
    def _ssl_context(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    def _encode_request(self, request: HttpRequest) -> bytes:
        body = request.body or b""
        request_line = f"{request.method} {self._path_prefix}{request.path} HTTP/1.1\r\n"
        return f"{request_line}{self._header_lines}Content-Length: {len(body)}\r\n\r\n".encode() + body


class _Response:
    """Reads one response from `connection`. The parser calls the `on_` methods."""

    def __init__(self, connection: socket.socket, deadline_seconds: float) -> None:
        self.status = 0
        self.body_chunks: list[bytes] = []
        self.should_keep_alive = False
        self.on_body = self.body_chunks.append
        self._is_complete = False
        self._ends_at_eof = True
        self._parser = HttpResponseParser(self)
        try:
            while data := connection.recv(RECEIVE_BUFFER_BYTES):
                self._parser.feed_data(data)
                if self._is_complete:
                    return
                _set_deadline(connection, deadline_seconds)
        except HttpParserCallbackError as error:  # wraps the exception of a signal handler
            raise error.__context__ or error from None
        finally:
            del self._parser  # breaks a reference cycle
        if not (self.status and self._ends_at_eof):
            raise ConnectionError("the connection was closed before the response was complete")

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() in (b"content-length", b"transfer-encoding"):
            self._ends_at_eof = False

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= HTTPStatus.OK:  # not an interim response
            self.status = status

    def on_message_complete(self) -> None:
        self._is_complete = self.status != 0
        self.should_keep_alive = self._is_complete and self._parser.should_keep_alive()


def _is_network_error(error: BaseException, deadline_seconds: float) -> bool:
    if isinstance(error, TimeoutError) and error.errno is None:
        # An earlier one is the caller's own, raised by a signal handler or by a worker's `timeout`.
        return time.monotonic() >= deadline_seconds - TIMEOUT_TOLERANCE_SECONDS
    return isinstance(error, OSError | HttpParserError | HttpParserUpgrade)


def _get_timeout_seconds(deadline_seconds: float) -> float:
    timeout_seconds = deadline_seconds - time.monotonic()
    if timeout_seconds <= 0:
        raise TimeoutError("timed out")
    return timeout_seconds


def _set_deadline(connection: socket.socket, deadline_seconds: float) -> None:
    connection.settimeout(_get_timeout_seconds(deadline_seconds))


def _shut_down_connection(connection: socket.socket) -> None:
    """Unlike `close`, this wakes a thread that is reading from the socket."""
    with suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # SSLSocket's override is not thread-safe
