"""The request logic that both transports share: retries, error mapping and closing.

It takes no lock, so that neither a signal handler, a KeyboardInterrupt nor a fork can leave one held.
"""

import asyncio
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import TypeVar

import msgspec
from yarl import URL

from tickwheel._errors import ArgumentValueError
from tickwheel.durable._concurrency import run_sync
from tickwheel.durable._errors import CLIENT_CLOSED_MESSAGE, StoreRefused, StoreUnavailable
from tickwheel.durable._http.asyncio_transport import AsyncioTransport
from tickwheel.durable._http.blocking_transport import BlockingTransport
from tickwheel.durable._http.schemas import Problem, RequestId
from tickwheel.durable._http.transport import Call, ConnectError, ExchangeError, HandshakeError, HttpRequest, Transport

ResponseT = TypeVar("ResponseT")

MIN_RETRY_DELAY_SECONDS = 0.005
MAX_RETRY_DELAY_SECONDS = 0.1
CLOSE_POLL_INTERVAL_SECONDS = 0.002


class ServiceClient:
    """Sends requests to the service from any thread or event loop."""

    def __init__(self, url: str, token: str) -> None:
        parsed_url = _parse_service_url(url)
        if not (token.isascii() and token.isprintable()):
            raise ArgumentValueError("token", "token must be printable ASCII")
        headers = {"Authorization": f"Bearer {token}".strip(), "Content-Type": "application/json"}
        self._base_url = str(parsed_url).rstrip("/")
        self._blocking_transport = BlockingTransport(parsed_url, headers)
        self._asyncio_transport = AsyncioTransport(parsed_url, headers)
        self._next_request_ids: deque[RequestId] = deque()  # one for each slot that is not in use
        self._is_closed = False
        self.calls_in_flight: set[Call] = set()  # closing waits for these

    def reset_after_fork(self) -> None:
        self.calls_in_flight.clear()
        self._next_request_ids.clear()
        self.close_idle_blocking_connections()
        self._asyncio_transport.sessions.reset_after_fork()

    def close_idle_blocking_connections(self) -> None:
        self._blocking_transport.close_idle_connections()

    @contextmanager
    def reserve_request_id(self) -> Iterator[RequestId]:
        """The slot is reused only after a success, because a request that failed may still be in flight."""
        try:
            request_id = self._next_request_ids.pop()
        except IndexError:
            request_id = RequestId(secrets.token_urlsafe(), 0)
        yield request_id
        self._next_request_ids.append(RequestId(request_id.slot, request_id.sequence + 1))

    async def send(self, request: HttpRequest, response_type: type[ResponseT], blocking: bool) -> ResponseT:
        call = Call(request, None if blocking else asyncio.get_running_loop())
        try:
            self.calls_in_flight.add(call)  # before the check, so that a concurrent `close` cannot miss the call
            if self._is_closed:
                raise RuntimeError(CLIENT_CLOSED_MESSAGE)
            return await self.run_call(call, response_type)
        finally:
            self.calls_in_flight.discard(call)

    async def run_call(self, call: Call, response_type: type[ResponseT]) -> ResponseT:
        """Retry until the deadline, provided that the request was not sent or is idempotent."""
        transport = self._get_transport(blocking=call.loop is None)
        delay_seconds = MIN_RETRY_DELAY_SECONDS
        final_deadline_seconds = call.deadline_seconds
        if call.request.first_timeout_seconds is not None:
            call.deadline_seconds = min(final_deadline_seconds, time.monotonic() + call.request.first_timeout_seconds)
        while True:
            try:
                status, body = await transport.send(call)
                if status == HTTPStatus.BAD_GATEWAY:
                    raise ExchangeError("HTTP status 502: a proxy lost its connection to the service")
            except HandshakeError as error:
                raise StoreRefused(f"the TLS handshake with the service at {self._base_url} failed: {error}") from None
            except (ConnectError, ExchangeError) as error:
                call.deadline_seconds = final_deadline_seconds
                if self._is_closed and call.request.wait_seconds:
                    raise RuntimeError(CLIENT_CLOSED_MESSAGE) from None
                can_resend = call.request.is_idempotent or isinstance(error, ConnectError)
                if not can_resend or time.monotonic() + delay_seconds >= call.retry_deadline_seconds:
                    raise self._create_unavailable_error(str(error)) from None
            else:
                return self._decode_response(status, body, response_type)
            await transport.sleep(delay_seconds)
            delay_seconds = min(2 * delay_seconds, MAX_RETRY_DELAY_SECONDS)

    def close(self) -> None:
        run_sync(self.drain_and_close(blocking=True))

    async def drain_and_close(self, blocking: bool) -> None:
        """Abort the requests that have `wait_seconds`, wait for the others, and close the connections.

        If this is cancelled, the calls in flight keep their connections, and it can be repeated.
        """
        self._is_closed = True
        transport = self._get_transport(blocking)
        while True:
            calls = self.calls_in_flight.copy()
            for call in calls:
                if call.request.wait_seconds and (abort := call.abort):
                    abort()
            if not any(_can_wait_for(call, blocking) for call in calls):
                break
            await transport.sleep(CLOSE_POLL_INTERVAL_SECONDS)
        await transport.close()
        await self._blocking_transport.close()
        self._asyncio_transport.sessions.close()

    def _get_transport(self, blocking: bool) -> Transport:
        return self._blocking_transport if blocking else self._asyncio_transport

    def _decode_response(self, status: int, body: bytes, response_type: type[ResponseT]) -> ResponseT:
        if status != HTTPStatus.OK:
            self._raise_unless_key_is_missing(status, body)
            body = b"null"
        try:
            return msgspec.json.decode(body, type=response_type)
        except msgspec.DecodeError as error:
            raise StoreRefused(f"the service's response is not a valid tickwheel response: {error}") from None

    def _raise_unless_key_is_missing(self, status: int, body: bytes) -> None:
        try:
            problem = msgspec.json.decode(body, type=Problem)
        except msgspec.DecodeError:
            problem = Problem(type="", title="", status=0, detail=f"HTTP status {status}, not a tickwheel response")
        if status == HTTPStatus.NOT_FOUND and problem.field == "key":
            return
        if problem.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE):
            raise problem.to_error()
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS:
            raise self._create_unavailable_error(problem.detail)
        raise StoreRefused(f"the service at {self._base_url} refused the request: {problem.detail}")

    def _create_unavailable_error(self, reason: str) -> StoreUnavailable:
        return StoreUnavailable(f"the service at {self._base_url} is unavailable: {reason}")


def _can_wait_for(call: Call, blocking: bool) -> bool:
    """False if the call cannot progress while the current thread waits for it, or is past its deadline."""
    if call.thread_id == threading.get_ident() and (blocking or call.loop is None):
        return False
    return (call.loop is None or call.loop.is_running()) and time.monotonic() < call.deadline_seconds


def _parse_service_url(url: str) -> URL:
    try:
        parsed_url = URL(url)
    except ValueError:
        parsed_url = URL()
    if not parsed_url.host or "@" in url or parsed_url.query_string or parsed_url.fragment:
        raise ArgumentValueError(  # the message omits the value, which may contain a credential
            "store",
            "store must be a URL such as http://host:8474, with no credentials, query or fragment; "
            "pass the token as token= or TICKWHEEL_TOKEN",
        )
    return parsed_url
