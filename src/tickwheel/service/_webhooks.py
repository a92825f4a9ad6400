"""Delivers timers to HTTP receivers, following the Standard Webhooks specification."""

import hmac
import time
from base64 import b64encode
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime

import aiohttp
from yarl import URL

from tickwheel import GiveUp, RetryAfter, __version__, aio
from tickwheel._logging import logger
from tickwheel.durable import AsyncTimers, Delivery, Worker
from tickwheel.durable._internal import encode_delivery
from tickwheel.service._config import WebhookConfig
from tickwheel.service._secrets import decode_webhook_secret

KEEPALIVE_TIMEOUT_SECONDS = 4  # many servers close an idle connection after 5 s
MAX_DRAINED_BYTES = 64 * 1024
DRAIN_TIMEOUT_SECONDS = 0.25
MIN_RETRY_AFTER_SECONDS = 1
MAX_RETRY_AFTER_SECONDS = 86_400
WARNING_INTERVAL_SECONDS = 10


class WebhookFailed(Exception):
    """The request failed, or the response had an error status. The timer's retry policy applies."""


class WebhookRetryAfter(RetryAfter):
    """The response had an error status and a Retry-After header."""

    def __init__(self, delay_seconds: float, status: int) -> None:
        super().__init__(delay_seconds)
        self.args = (f"the receiver returned status {status}; retry after {delay_seconds:.0f} s",)


class WebhookSender:
    """Delivers one topic. Each sender has its own worker and connection pool, so a slow receiver delays no other."""

    def __init__(self, timers: AsyncTimers, config: WebhookConfig) -> None:
        self.topic = config.topic
        self.delivered_count = 0
        self.failed_count = 0
        self.worker = Worker(timers, config.concurrency, on_error=self._record_failure)
        self.worker.handler(config.topic, timeout=config.timeout)(self._send_delivery)
        self._url = URL(config.url)
        self._keyed_hmacs = [hmac.new(decode_webhook_secret(secret), digestmod="sha256") for secret in config.secrets]
        self._next_warning_time_seconds = 0.0

    @asynccontextmanager
    async def run_worker(self) -> AsyncIterator[None]:
        """Deliver webhooks until the context exits."""
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_TIMEOUT_SECONDS),
            headers={"Content-Type": "application/json", "User-Agent": f"tickwheel/{__version__}"},
            timeout=aiohttp.ClientTimeout(),  # the worker enforces config.timeout
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )
        async with self._session, self.worker:
            yield

    async def _send_delivery(self, delivery: Delivery) -> None:
        body = encode_delivery(delivery)
        headers = self._build_signed_headers(delivery.id, body)
        try:
            async with self._session.post(self._url, data=body, headers=headers, allow_redirects=False) as response:
                if not response.content.is_eof():
                    await _drain_body(response)
        except aiohttp.ClientError as error:  # str(error) may include the URL, which may contain a secret
            raise WebhookFailed(f"{type(error).__name__} {getattr(error, 'strerror', None) or ''}".strip()) from None
        if not 200 <= response.status < 300:
            raise _build_status_error(response)
        self.delivered_count += 1

    def _build_signed_headers(self, delivery_id: str, body: bytes) -> dict[str, str]:
        timestamp = str(int(time.time()))
        signed_content = f"{delivery_id}.{timestamp}.".encode() + body
        signatures = [_compute_signature(keyed_hmac, signed_content) for keyed_hmac in self._keyed_hmacs]
        return {"webhook-id": delivery_id, "webhook-timestamp": timestamp, "webhook-signature": " ".join(signatures)}

    def _record_failure(self, delivery: Delivery, error: BaseException) -> None:
        self.failed_count += 1
        now_seconds = time.monotonic()
        if now_seconds >= self._next_warning_time_seconds:
            self._next_warning_time_seconds = now_seconds + WARNING_INTERVAL_SECONDS
            logger.warning("webhook for topic %s failed (total failures: %d): %s", self.topic, self.failed_count, error)


def _compute_signature(keyed_hmac: hmac.HMAC, content: bytes) -> str:
    content_hmac = keyed_hmac.copy()
    content_hmac.update(content)
    return f"v1,{b64encode(content_hmac.digest()).decode()}"


async def _drain_body(response: aiohttp.ClientResponse) -> None:
    """Discard a short body so that the connection can be reused. Only the status determines the outcome."""
    with suppress(aiohttp.ClientError, EOFError, TimeoutError):
        async with aio.timeout(DRAIN_TIMEOUT_SECONDS):
            await response.content.readexactly(MAX_DRAINED_BYTES)


def _build_status_error(response: aiohttp.ClientResponse) -> Exception:
    """Return the exception that tells the worker to dead-letter the timer or when to retry it."""
    message = f"the receiver returned status {response.status}"
    if response.status == 410:
        return GiveUp(message)
    delay_seconds = _parse_retry_after_seconds(response.headers.get("Retry-After", ""))
    return WebhookFailed(message) if delay_seconds is None else WebhookRetryAfter(delay_seconds, response.status)


def _parse_retry_after_seconds(header_value: str) -> float | None:
    """Parse a number of seconds or an HTTP date, and clamp the delay. Return None if `header_value` is neither."""
    text = header_value.strip()
    try:
        delay_seconds = int(text) if text.isdecimal() else parsedate_to_datetime(text).timestamp() - time.time()
    except (ValueError, OverflowError):
        return None
    return min(max(delay_seconds, MIN_RETRY_AFTER_SECONDS), MAX_RETRY_AFTER_SECONDS)
