"""The operations of the HTTP API. Their type annotations validate requests and generate the OpenAPI document."""

import reprlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, get_type_hints

from starlette.requests import Request

from tickwheel._errors import ArgumentValueError
from tickwheel.durable import Page, Record
from tickwheel.durable._internal import (
    STATES,
    Backend,
    BackupPage,
    Failure,
    RescheduleRequest,
    ScheduleRequest,
    parse_state,
    schemas,
)
from tickwheel.service._leases import LeaseManager
from tickwheel.service._long_polls import LongPollRunner
from tickwheel.service._problems import HttpError

F = TypeVar("F", bound=Callable[..., Awaitable[Any]])

TOPIC_PATH = "/v1/topics/{topic}"
TIMER_PATH = TOPIC_PATH + "/timers/{key}"


@dataclass(frozen=True)
class Operation:
    """`request_type` describes the query string of a GET request, and the JSON body of any other."""

    method: str
    path: str
    operation_id: str
    handler: Callable[..., Awaitable[Any]]
    request_type: Any
    response_type: Any


OPERATIONS: list[Operation] = []


def route(method: str, path: str, *, operation_id: str) -> Callable[[F], F]:
    """Register an `Api` method in OPERATIONS.

    The annotation of its parameter `params` is the request type, its return annotation is the response type, and its
    docstring is the OpenAPI summary. Generated clients name their methods after `operation_id`, so it must not change.
    """

    def register_handler(handler: F) -> F:
        type_hints = get_type_hints(handler, include_extras=True)
        OPERATIONS.append(Operation(method, path, operation_id, handler, type_hints["params"], type_hints["return"]))
        return handler

    return register_handler


class Api:
    def __init__(self, backend: Backend, long_polls: LongPollRunner, leases: LeaseManager) -> None:
        self._backend = backend
        self._long_polls = long_polls
        self._leases = leases

    @route("PUT", TIMER_PATH, operation_id="schedule")
    async def schedule_timer(self, request: Request, params: ScheduleRequest, topic: str, key: str) -> Record:
        """Schedule a timer, replacing any timer that has this key."""
        if params.key not in (None, key):
            raise ArgumentValueError(
                "key", f"key is {reprlib.repr(params.key)} in the body but {reprlib.repr(key)} in the path"
            )
        params.key = key
        return await self._backend.schedule(topic, params)

    @route("GET", TIMER_PATH, operation_id="get")
    async def get_timer(self, request: Request, params: schemas.EmptyRequest, topic: str, key: str) -> Record:
        """Get the timer that has this key or, if there is none, the dead letter."""
        record = await self._backend.get(topic, key)
        if record is None:
            raise HttpError(404, f"no timer has the key {reprlib.repr(key)}", "key")
        return record

    @route("PATCH", TIMER_PATH, operation_id="reset")
    async def reset_timer(
        self, request: Request, params: RescheduleRequest, topic: str, key: str
    ) -> schemas.ResetResponse:
        """Change the due time of a pending timer. This never creates a timer."""
        return schemas.ResetResponse(await self._backend.reset(topic, key, params))

    @route("DELETE", TIMER_PATH, operation_id="cancel")
    async def cancel_timer(
        self, request: Request, params: schemas.EmptyRequest, topic: str, key: str
    ) -> schemas.CancelResponse:
        """Delete a timer. `cancelled` is true if this prevented a run."""
        (result,) = await self._backend.cancel(topic, [key])
        return schemas.CancelResponse(True) if result == "cancelled" else schemas.CancelResponse(False, result)

    @route("POST", TOPIC_PATH + "/timers", operation_id="schedule_many")
    async def schedule_timers(
        self, request: Request, params: ScheduleRequest | schemas.ScheduleRequests, topic: str
    ) -> Record | schemas.CountResponse:
        """Schedule one timer and return its record, or schedule an array of timers and return their count."""
        if isinstance(params, ScheduleRequest):
            return await self._backend.schedule(topic, params)
        return schemas.CountResponse(await self._backend.schedule_many(topic, params))

    @route("GET", TOPIC_PATH + "/timers", operation_id="page")
    async def list_timers(self, request: Request, params: schemas.ListQuery, topic: str) -> Page:
        """List one page of about `limit` timers, in unspecified order."""
        state = parse_state(params.state, (*STATES, "all"))
        state_filter = None if state == "all" else state
        return await self._backend.page(topic, state_filter, params.prefix, params.cursor, params.limit)

    @route("POST", "/v1/claim", operation_id="claim_topics")
    async def claim_from_topics(
        self, request: Request, params: schemas.MultiTopicClaimRequest
    ) -> schemas.ClaimResponse:
        """Lease the due timers of several topics. If none is due, wait up to `wait` (at most 300 s) for the first."""
        limits_by_topic = dict.fromkeys(params.topics, params.limit)
        if unknown_topics := params.topic_limits.keys() - limits_by_topic.keys():
            raise ArgumentValueError(
                "topic_limits", f"topic_limits has {reprlib.repr(min(unknown_topics))}, which is not in topics"
            )
        limits_by_topic |= params.topic_limits
        return schemas.ClaimResponse(
            await self._leases.claim_timers(request, params, limits_by_topic, params.was_notified, params.request_id)
        )

    @route("POST", "/v1/ack", operation_id="ack_topics")
    async def ack_by_topic(
        self, request: Request, params: schemas.MultiTopicAckRequest
    ) -> schemas.StaleReceiptsResponse:
        """Acknowledge deliveries of several topics that succeeded."""
        ack = partial(self._backend.ack, params.receipts)
        return schemas.StaleReceiptsResponse(await self._leases.end_leases(params.request_id, ack))

    @route("POST", "/v1/wait", operation_id="wait_topics")
    async def wait_for_topics(
        self, request: Request, params: schemas.MultiTopicWaitRequest
    ) -> schemas.DueTopicsResponse:
        """Wait until some of `topics` may have a due timer, and return those, most overdue first."""
        wait = partial(self._backend.wait, params.topics, params.wait)
        return schemas.DueTopicsResponse(await self._long_polls.run_poll(request, params.wait, wait) or [])

    @route("POST", "/v1/renew", operation_id="renew_topics")
    async def renew_by_topic(
        self, request: Request, params: schemas.MultiTopicRenewRequest
    ) -> schemas.StaleReceiptsResponse:
        """Renew leases of several topics, so that they expire `lease` from now."""
        return schemas.StaleReceiptsResponse(await self._backend.renew(params.receipts, params.lease))

    @route("POST", "/v1/fail", operation_id="fail_topics")
    async def fail_by_topic(
        self, request: Request, params: schemas.MultiTopicFailRequest
    ) -> schemas.StaleReceiptsResponse:
        """Report failed attempts of several topics. Each timer is retried or becomes a dead letter."""
        fail = partial(self._backend.fail, params.receipts, Failure(params.error, params.give_up, params.retry_after))
        return schemas.StaleReceiptsResponse(await self._leases.end_leases(params.request_id, fail))

    @route("POST", "/v1/release", operation_id="release_topics")
    async def release_by_topic(
        self, request: Request, params: schemas.MultiTopicReleaseRequest
    ) -> schemas.StaleReceiptsResponse | schemas.KeptReceiptsResponse:
        """Release unstarted deliveries of several topics. With `keep_superseded`, return the kept receipts."""
        if params.keep_superseded:
            return schemas.KeptReceiptsResponse(await self._backend.release_unless_superseded(params.receipts))
        release = partial(self._backend.release, params.receipts)
        return schemas.StaleReceiptsResponse(await self._leases.end_leases(params.request_id, release))

    @route("POST", TOPIC_PATH + "/claim", operation_id="claim")
    async def claim_timers(self, request: Request, params: schemas.ClaimRequest, topic: str) -> schemas.ClaimResponse:
        """Lease the timers that are due. If none is due, wait up to `wait` (at most 300 s) for the first."""
        return schemas.ClaimResponse(await self._leases.claim_timers(request, params, {topic: params.limit}))

    @route("POST", TOPIC_PATH + "/ack", operation_id="ack")
    async def ack_deliveries(
        self, request: Request, params: schemas.ReceiptsRequest, topic: str
    ) -> schemas.StaleReceiptsResponse:
        """Acknowledge deliveries that succeeded."""
        return schemas.StaleReceiptsResponse(await self._backend.ack({topic: params.receipts}))

    @route("POST", TOPIC_PATH + "/wait", operation_id="wait")
    async def wait_until_due(self, request: Request, params: schemas.WaitRequest, topic: str) -> schemas.WaitResponse:
        """Wait until a timer may be due, without claiming it."""
        wait = partial(self._backend.wait, [topic], params.wait)
        may_be_due = await self._long_polls.run_poll(request, params.wait, wait)
        return schemas.WaitResponse(bool(may_be_due))

    @route("POST", TOPIC_PATH + "/renew", operation_id="renew")
    async def renew_leases(
        self, request: Request, params: schemas.RenewRequest, topic: str
    ) -> schemas.StaleReceiptsResponse:
        """Renew leases, so that they expire `lease` from now."""
        return schemas.StaleReceiptsResponse(await self._backend.renew({topic: params.receipts}, params.lease))

    @route("POST", TOPIC_PATH + "/fail", operation_id="fail")
    async def fail_deliveries(
        self, request: Request, params: schemas.FailRequest, topic: str
    ) -> schemas.StaleReceiptsResponse:
        """Report failed attempts. Each timer is retried or becomes a dead letter."""
        failure = Failure(params.error, params.give_up, params.retry_after)
        return schemas.StaleReceiptsResponse(await self._backend.fail({topic: params.receipts}, failure))

    @route("POST", TOPIC_PATH + "/release", operation_id="release")
    async def release_leases(
        self, request: Request, params: schemas.ReceiptsRequest, topic: str
    ) -> schemas.StaleReceiptsResponse:
        """Release the leases of deliveries that were not started. This does not count as an attempt."""
        return schemas.StaleReceiptsResponse(await self._backend.release({topic: params.receipts}))

    @route("POST", TOPIC_PATH + "/cancel", operation_id="cancel_many")
    async def cancel_timers(
        self, request: Request, params: schemas.CancelManyRequest, topic: str
    ) -> schemas.CancelManyResponse:
        """Cancel several timers. `count` is the number of runs that this prevented."""
        results = await self._backend.cancel(topic, params.keys)
        return schemas.CancelManyResponse(results.count("cancelled"), results)

    @route("GET", TOPIC_PATH + "/upcoming", operation_id="upcoming")
    async def list_upcoming_timers(
        self, request: Request, params: schemas.UpcomingQuery, topic: str
    ) -> schemas.UpcomingResponse:
        """List the timers that will run next."""
        return schemas.UpcomingResponse(await self._backend.upcoming(topic, params.limit))

    @route("POST", TOPIC_PATH + "/replay", operation_id="replay")
    async def replay_dead_letters(
        self, request: Request, params: schemas.ReplayRequest, topic: str
    ) -> schemas.CountResponse:
        """Reschedule all dead letters, or the one that has `key`. Those whose key has a live timer are skipped."""
        return schemas.CountResponse(await self._backend.replay(topic, params.key))

    @route("POST", TOPIC_PATH + "/purge", operation_id="purge")
    async def purge_timers(self, request: Request, params: schemas.PurgeRequest, topic: str) -> schemas.CountResponse:
        """Delete the timers that are in `state`."""
        return schemas.CountResponse(await self._backend.purge(topic, params.state))

    @route("POST", TOPIC_PATH + "/pause", operation_id="pause")
    async def pause_topic(self, request: Request, params: schemas.EmptyRequest, topic: str) -> schemas.PauseResponse:
        """Pause the topic's claims and webhooks. Timers can still be scheduled."""
        await self._backend.set_paused(topic, True)
        return schemas.PauseResponse(True)

    @route("POST", TOPIC_PATH + "/resume", operation_id="resume")
    async def resume_topic(self, request: Request, params: schemas.EmptyRequest, topic: str) -> schemas.PauseResponse:
        """Resume a paused topic."""
        await self._backend.set_paused(topic, False)
        return schemas.PauseResponse(False)

    @route("GET", TOPIC_PATH + "/export", operation_id="export")
    async def export_timers(self, request: Request, params: schemas.ExportQuery, topic: str) -> BackupPage:
        """Export one page of timers as backup records."""
        return await self._backend.export(topic, params.cursor)

    @route("POST", TOPIC_PATH + "/import", operation_id="restore")
    async def import_timers(self, request: Request, params: schemas.ImportRequest, topic: str) -> schemas.CountResponse:
        """Import backup records. A timer whose key already exists is neither overwritten nor counted."""
        return schemas.CountResponse(await self._backend.restore(topic, params.timers))

    @route("GET", "/v1/stats", operation_id="stats")
    async def get_stats(self, request: Request, params: schemas.EmptyRequest) -> schemas.StatsResponse:
        """Get the statistics of each topic."""
        return schemas.StatsResponse(await self._backend.stats())

    @route("GET", "/v1/ping", operation_id="ping")
    async def ping_store(self, request: Request, params: schemas.EmptyRequest) -> schemas.HealthResponse:
        """Check that the token is valid and the store is available."""
        await self._backend.ping()
        return schemas.HealthResponse(True)
