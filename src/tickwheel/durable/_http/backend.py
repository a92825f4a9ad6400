"""The backend that forwards each operation to the HTTP service.

Every write is a POST or a PATCH, because HTTP clients and proxies may automatically retry a PUT or a DELETE.
"""

import copy
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar
from urllib.parse import quote, urlencode

from msgspec import structs

from tickwheel._time.durations import Duration
from tickwheel.durable._backend.protocol import ReceiptsByTopic, get_renewal_timeout_seconds
from tickwheel.durable._http import schemas
from tickwheel.durable._http.claims import send_claim
from tickwheel.durable._http.client import ServiceClient
from tickwheel.durable._http.receipts import split_receipts
from tickwheel.durable._http.transport import HttpRequest
from tickwheel.durable._models import (
    STATES,
    STATES_AND_ALL,
    BackupPage,
    BackupRecord,
    CancelResult,
    Delivery,
    Failure,
    Page,
    Record,
    RescheduleRequest,
    ScheduleRequest,
    TopicStats,
)
from tickwheel.durable._requests import (
    convert_items,
    get_timezone_name,
    parse_due_time,
    to_retry_fields,
    to_schedule_request,
    to_upsert_request,
)
from tickwheel.durable._resources import ResourceOwner
from tickwheel.durable._serialization import encode_json, to_datetime
from tickwheel.durable._topics import check_topic_limits, check_topics
from tickwheel.durable._validation import (
    MAX_BATCH_SIZE,
    MAX_REQUEST_BYTES,
    check_count,
    check_key,
    check_prefix,
    check_topic,
    parse_lease_us,
    parse_state,
    parse_wait_seconds,
)

RequestT = TypeVar("RequestT", ScheduleRequest, RescheduleRequest)
ResponseT = TypeVar("ResponseT")

TOPIC_SCAN_TIMEOUT_SECONDS = 3600.0  # for a purge or a replay of a whole topic
CLAIM_RESEND_SECONDS = 4.0  # a claim whose response is lost silently would otherwise keep its timers leased
LONG_POLL_SECONDS = 25.0  # below the idle timeouts of common proxies


class HttpBackend:
    """Implements `Backend` as a client of the service."""

    def __init__(self, url: str, token: str | None, blocking: bool) -> None:
        if token is None:
            token = os.environ.get("TICKWHEEL_TOKEN", "")
        self._client = ServiceClient(url, token.strip())
        self._resource_owner = ResourceOwner(self._client)
        self._blocking = blocking

    def with_blocking_mode(self, blocking: bool) -> Self:
        backend = copy.copy(self)
        backend._blocking = blocking
        return backend

    async def close(self) -> None:
        await self._client.drain_and_close(self._blocking)
        self._resource_owner.close()

    async def schedule(self, topic: str, request: ScheduleRequest) -> Record:
        return await self._post(topic, "timers", _encode_schedule_request(request, time.time_ns), Record)

    async def schedule_many(self, topic: str, items: Iterable[object]) -> int:
        topic = check_topic(topic)
        encoded_requests = convert_items(items, _encode_schedule_request, time.time_ns)
        scheduled_count = 0
        for array in _split_into_json_arrays(encoded_requests):
            scheduled_count += (await self._post(topic, "timers", array, schemas.CountResponse)).count
        return scheduled_count

    async def reset(self, topic: str, key: str, request: RescheduleRequest) -> bool:
        parse_due_time(request, time.time_ns)  # for validation only
        path = _format_timer_path(topic, key)
        return (await self._send("PATCH", path, _normalize_for_json(request), schemas.ResetResponse)).reset

    async def cancel(self, topic: str, keys: Iterable[str]) -> list[CancelResult]:
        topic = check_topic(topic)
        results: list[CancelResult] = []
        for array in _split_into_json_arrays([encode_json(check_key(key)) for key in keys]):
            results += (await self._post(topic, "cancel", b'{"keys":%b}' % array, schemas.CancelManyResponse)).results
        return results

    async def get(self, topic: str, key: str) -> Record | None:
        response_type: Any = Record | None  # mypy does not accept a union as a `type[...]`
        record: Record | None = await self._send("GET", _format_timer_path(topic, key), None, response_type)
        return record

    async def page(self, topic: str, state: str | None, prefix: str | None, cursor: str | None, limit: int) -> Page:
        state = None if state is None else parse_state(state, STATES)
        prefix = check_prefix(prefix or "") or None
        return await self._query(topic, "timers", Page, state=state, prefix=prefix, cursor=cursor, limit=limit)

    async def upcoming(self, topic: str, limit: int) -> list[Record]:
        return (await self._query(topic, "upcoming", schemas.UpcomingResponse, limit=limit)).timers

    async def replay(self, topic: str, key: str | None) -> int:
        body = schemas.ReplayRequest(None if key is None else check_key(key))
        wait_seconds = TOPIC_SCAN_TIMEOUT_SECONDS if key is None else 0
        return (await self._post(topic, "replay", body, schemas.CountResponse, wait_seconds)).count

    async def purge(self, topic: str, state: str) -> int:
        body = schemas.PurgeRequest(parse_state(state, STATES_AND_ALL))
        return (await self._post(topic, "purge", body, schemas.CountResponse, TOPIC_SCAN_TIMEOUT_SECONDS)).count

    async def set_paused(self, topic: str, paused: bool) -> None:
        await self._post(topic, "pause" if paused else "resume", None, schemas.PauseResponse)

    async def stats(self) -> dict[str, TopicStats]:
        return (await self._send("GET", "/v1/stats", None, schemas.StatsResponse)).topics

    async def wait(self, topics: Collection[str], wait: Duration) -> list[str]:
        return await self._wait_until_due(check_topics(topics), time.monotonic() + parse_wait_seconds(wait))

    async def claim(
        self,
        limits_by_topic: Mapping[str, int],
        limit: int,
        wait: Duration,
        lease: Duration,
        suspects: int | None = None,
        was_notified: bool = False,
    ) -> list[Delivery]:
        """Waits in requests of their own, which are safe to abort because they lease nothing."""
        limits_by_topic = check_topic_limits(limits_by_topic)
        limit = check_count(limit, "limit")
        lease_seconds = parse_lease_us(lease) / 1e6
        deadline_seconds = time.monotonic() + parse_wait_seconds(wait)
        due_topics = topics = list(limits_by_topic)
        while due_topics:
            with self._client.reserve_request_id() as request_id:
                body = schemas.MultiTopicClaimRequest(
                    topics=due_topics,
                    topic_limits={
                        topic: limits_by_topic[topic] for topic in due_topics if limits_by_topic[topic] < limit
                    },
                    limit=limit,
                    lease=lease_seconds,
                    suspects=suspects,
                    was_notified=was_notified,
                    request_id=request_id,
                )
                request = HttpRequest("POST", "/v1/claim", encode_json(body), is_idempotent=True)
                request.first_timeout_seconds = CLAIM_RESEND_SECONDS
                deliveries = await send_claim(self._client, request, self._blocking)
            if deliveries or time.monotonic() >= deadline_seconds:
                return deliveries
            due_topics = await self._wait_until_due(topics, deadline_seconds)
            was_notified = True
        return []

    async def renew(self, receipts: ReceiptsByTopic, lease: Duration) -> list[str]:
        lease_us = parse_lease_us(lease)
        timeout_seconds = get_renewal_timeout_seconds(lease_us)
        stale_receipts = []
        for batch in split_receipts(receipts):
            body = encode_json({"receipts": batch, "lease": lease_us / 1e6})
            request = HttpRequest("POST", "/v1/renew", body, is_idempotent=True, timeout_seconds=timeout_seconds)
            stale_receipts += (await self._client.send(request, schemas.StaleReceiptsResponse, self._blocking)).stale
        return stale_receipts

    async def ack(self, receipts: ReceiptsByTopic) -> list[str]:
        return await self._end_leases_and_get_stale("/v1/ack", receipts)

    async def fail(self, receipts: ReceiptsByTopic, failure: Failure) -> list[str]:
        return await self._end_leases_and_get_stale("/v1/fail", receipts, **structs.asdict(failure))

    async def release(self, receipts: ReceiptsByTopic) -> list[str]:
        return await self._end_leases_and_get_stale("/v1/release", receipts)

    async def release_unless_superseded(self, receipts: ReceiptsByTopic) -> list[str]:
        responses = await self._end_leases("/v1/release", receipts, schemas.KeptReceiptsResponse, keep_superseded=True)
        return [receipt for response in responses for receipt in response.kept]

    async def export(self, topic: str, cursor: str | None) -> BackupPage:
        return await self._query(topic, "export", BackupPage, cursor=cursor)

    async def restore(self, topic: str, records: Sequence[BackupRecord]) -> int:
        inserted_count = 0
        for array in _split_into_json_arrays([encode_json(record) for record in records]):
            inserted_count += (await self._post(topic, "import", b'{"timers":%b}' % array, schemas.CountResponse)).count
        return inserted_count

    async def ping(self) -> None:
        await self._send("GET", "/v1/ping", None, schemas.HealthResponse)

    async def _send(
        self, method: str, path: str, body: object, response_type: type[ResponseT], wait_seconds: float = 0
    ) -> ResponseT:
        """`body` is None, encoded JSON, or a value to encode."""
        encoded_body = body if body is None or isinstance(body, bytes) else encode_json(body)
        request = HttpRequest(method, path, encoded_body, is_idempotent=method == "GET", wait_seconds=wait_seconds)
        return await self._client.send(request, response_type, self._blocking)

    async def _post(
        self, topic: str, endpoint: str, body: object, response_type: type[ResponseT], wait_seconds: float = 0
    ) -> ResponseT:
        path = f"/v1/topics/{check_topic(topic)}/{endpoint}"
        return await self._send("POST", path, body, response_type, wait_seconds)

    async def _query(
        self, topic: str, endpoint: str, response_type: type[ResponseT], **parameters: object
    ) -> ResponseT:
        query_string = urlencode({name: value for name, value in parameters.items() if value is not None})
        path = f"/v1/topics/{check_topic(topic)}/{endpoint}?{query_string}"
        return await self._send("GET", path, None, response_type)

    async def _wait_until_due(self, topics: list[str], deadline_seconds: float) -> list[str]:
        while True:
            wait_seconds = min(max(deadline_seconds - time.monotonic(), 0), LONG_POLL_SECONDS)
            body = schemas.MultiTopicWaitRequest(topics=topics, wait=wait_seconds)
            response = await self._send("POST", "/v1/wait", body, schemas.DueTopicsResponse, wait_seconds)
            if response.topics or time.monotonic() >= deadline_seconds:
                return response.topics

    async def _end_leases(
        self, path: str, receipts: ReceiptsByTopic, response_type: type[ResponseT], **fields: object
    ) -> list[ResponseT]:
        """Returns the response to each batch of `receipts`."""
        responses = []
        for batch in split_receipts(receipts):
            with self._client.reserve_request_id() as request_id:
                body = encode_json({"receipts": batch, "request_id": request_id, **fields})
                request = HttpRequest("POST", path, body, is_idempotent=True)
                responses.append(await self._client.send(request, response_type, self._blocking))
        return responses

    async def _end_leases_and_get_stale(self, path: str, receipts: ReceiptsByTopic, **fields: object) -> list[str]:
        responses = await self._end_leases(path, receipts, schemas.StaleReceiptsResponse, **fields)
        return [receipt for response in responses for receipt in response.stale]


def _format_timer_path(topic: str, key: str) -> str:
    return f"/v1/topics/{check_topic(topic)}/timers/{quote(check_key(key), safe='')}"


def _normalize_for_json(request: RequestT) -> RequestT:
    """Replace `at` with a UTC datetime, and `tz` with its name, since JSON cannot represent a `tzinfo`."""
    if request.at is not None:
        due_us, _ = parse_due_time(request, time.time_ns)
        return structs.replace(request, at=to_datetime(due_us), tz=None)
    if request.tz is not None:
        return structs.replace(request, tz=get_timezone_name(request.tz))
    return request


def _encode_schedule_request(item: object, wall_ns: Callable[[], int]) -> bytes:
    request = to_schedule_request(item)
    to_upsert_request(request, wall_ns)  # validates locally, so that no part of an invalid batch is sent
    if request.retry is not None:
        request = structs.replace(request, retry=to_retry_fields(request.retry))
    return encode_json(_normalize_for_json(request))


def _split_into_json_arrays(encoded_items: list[bytes]) -> Iterator[bytes]:
    """Join `encoded_items` into JSON arrays, each of which fits in one request."""
    start = 0
    byte_count = 0
    for index, item in enumerate(encoded_items):
        byte_count += len(item) + 1
        if index - start == MAX_BATCH_SIZE or byte_count > MAX_REQUEST_BYTES // 2:
            yield b"[%b]" % b",".join(encoded_items[start:index])
            start = index
            byte_count = len(item)
    if encoded_items:
        yield b"[%b]" % b",".join(encoded_items[start:])
