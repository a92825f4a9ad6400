"""The transport that runs on the caller's event loop, with an aiohttp session for each loop."""

import asyncio
import io
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any
from weakref import WeakSet, finalize

import aiohttp
from aiohttp.connector import Connection
from yarl import URL

from tickwheel.durable._http.transport import (
    KEEPALIVE_TIMEOUT_SECONDS,
    Call,
    ConnectError,
    ExchangeError,
    HandshakeError,
    is_readable,
)
from tickwheel.durable._loop_local import LoopLocal

MAX_UNSTREAMED_BODY_BYTES = 2**19  # aiohttp warns about a large body that is passed as bytes


class AsyncioTransport:
    """Implements `Transport` on aiohttp."""

    def __init__(self, url: URL, headers: dict[str, str]) -> None:
        self._base_url = str(url).rstrip("/")
        self.sessions = LoopLocal(partial(_SessionOwner, headers), lambda owner: owner.session.close())

    async def send(self, call: Call) -> tuple[int, bytes]:
        request = call.request
        session = self.sessions.get_value().session
        url = URL(self._base_url + request.path, encoded=True)
        body = request.body
        data = io.BytesIO(body) if body and len(body) > MAX_UNSTREAMED_BODY_BYTES else body
        try:
            async with asyncio.timeout(call.deadline_seconds - monotonic()) as timeout:
                call.abort = partial(_expire_threadsafe, asyncio.get_running_loop(), timeout)
                async with session.request(request.method, url, data=data, allow_redirects=False) as response:
                    return response.status, await response.read()
        except aiohttp.ClientSSLError as error:
            raise HandshakeError(error) from None
        except aiohttp.ClientConnectorError as error:
            raise ConnectError(error) from None
        except (aiohttp.ClientError, OSError) as error:
            raise ExchangeError(str(error) or "timed out") from None
        finally:
            call.abort = None

    async def sleep(self, delay_seconds: float) -> None:
        await asyncio.sleep(delay_seconds)

    async def close(self) -> None:
        await self.sessions.close_current()


class _CheckingConnector(aiohttp.TCPConnector):
    """Discards a pooled connection that the server closed while the loop was blocked or stopped."""

    def __init__(self) -> None:
        super().__init__(limit=0, keepalive_timeout=KEEPALIVE_TIMEOUT_SECONDS)
        self._used_protocols: WeakSet[object] = WeakSet()

    def __del__(self, _warnings: object = None) -> None:
        """Logs no error, like `_SessionOwner`. Each transport closes its own socket when it is collected."""

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        while True:
            connection = await super().connect(*args, **kwargs)
            if connection.protocol not in self._used_protocols:
                self._used_protocols.add(connection.protocol)
                return connection
            transport = connection.transport
            if transport and not transport.is_closing() and not is_readable(transport.get_extra_info("socket")):
                return connection
            connection.close()


class _SessionOwner:
    def __init__(self, headers: dict[str, str]) -> None:
        self.session = aiohttp.ClientSession(
            connector=_CheckingConnector(),
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )
        # If the loop is never shut down, aiohttp would log an error about a session that the program did not create.
        finalize(self, self.session.detach)


def _expire_threadsafe(loop: asyncio.AbstractEventLoop, timeout: asyncio.Timeout) -> None:
    def expire_timeout() -> None:
        with suppress(RuntimeError):  # the request has ended
            timeout.reschedule(0)

    with suppress(RuntimeError):  # the loop is closed
        loop.call_soon_threadsafe(expire_timeout)
