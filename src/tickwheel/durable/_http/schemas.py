"""HTTP request and response schemas, other than those in `_models`. The client and the service share them.

Class names and docstrings appear in the OpenAPI document.
"""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from tickwheel._errors import ArgumentError, ArgumentValueError
from tickwheel.durable._models import (
    BackupRecord,
    CancelResult,
    Delivery,
    Failure,
    Record,
    ScheduleRequest,
    StrictStruct,
    TopicStats,
)
from tickwheel.durable._validation import MAX_BATCH_SIZE, MAX_UPCOMING_LIMIT

_Limit = Annotated[int, Meta(ge=1, le=MAX_BATCH_SIZE)]
_Strings = Annotated[list[str], Meta(max_length=MAX_BATCH_SIZE)]
_Topics = Annotated[list[str], Meta(min_length=1)]
_ReceiptsByTopic = Annotated[dict[str, _Strings], Meta(description="The receipts of each topic.")]
_StateFilter = Annotated[str, Meta(description="pending, running, dead or all", examples=["dead"])]
ScheduleRequests = Annotated[list[ScheduleRequest], Meta(max_length=MAX_BATCH_SIZE)]


class EmptyRequest(StrictStruct):
    pass


class CancelManyRequest(StrictStruct):
    keys: _Strings


class WaitRequest(StrictStruct):
    wait: float | str = 0


class ClaimRequest(WaitRequest):
    """`suspects` is the maximum number of suspect deliveries to return. By default there is no limit."""

    limit: _Limit = 100
    lease: float | str = "30s"
    suspects: Annotated[int, Meta(ge=0, le=MAX_BATCH_SIZE)] | None = None


class ReceiptsRequest(StrictStruct):
    receipts: _Strings


class RenewRequest(ReceiptsRequest):
    lease: float | str = "30s"


class FailRequest(Failure, kw_only=True, frozen=True):
    receipts: _Strings


class RequestId(StrictStruct):
    """Makes a request safe to resend: within 10 s, the same service instance returns the same result.

    `slot` is a random string that has one request in flight at a time. `sequence` increases with each new request.
    """

    slot: Annotated[str, Meta(min_length=1, max_length=64)]
    sequence: Annotated[int, Meta(ge=0)]


class MultiTopicWaitRequest(WaitRequest, kw_only=True):
    topics: _Topics


class MultiTopicClaimRequest(ClaimRequest, kw_only=True):
    """`limit` is the total, which is divided evenly among the due topics. `topic_limits` caps some of `topics`.

    `suspects` is the maximum number of suspect deliveries. `was_notified` means that /v1/wait has just returned
    `topics`, so that only the shards known to be due are queried.
    """

    topics: _Topics
    topic_limits: dict[str, _Limit] = field(default_factory=dict)
    was_notified: bool = False
    request_id: RequestId | None = None


class MultiTopicRenewRequest(StrictStruct):
    receipts: _ReceiptsByTopic
    lease: float | str = "30s"


class MultiTopicAckRequest(StrictStruct):
    receipts: _ReceiptsByTopic
    request_id: RequestId | None = None


class MultiTopicReleaseRequest(MultiTopicAckRequest):
    """`keep_superseded` keeps the lease of each one-shot that was cancelled or replaced. The client must run those."""

    keep_superseded: bool = False


class MultiTopicFailRequest(Failure, kw_only=True, frozen=True):
    receipts: _ReceiptsByTopic
    request_id: RequestId | None = None


class ReplayRequest(StrictStruct):
    key: str | None = None


class PurgeRequest(StrictStruct):
    state: _StateFilter


class ImportRequest(StrictStruct):
    timers: Annotated[list[BackupRecord], Meta(max_length=MAX_BATCH_SIZE)]


class ExportQuery(StrictStruct):
    cursor: str = ""


class ListQuery(ExportQuery):
    state: _StateFilter = "all"
    prefix: str = ""
    limit: _Limit = 100


class UpcomingQuery(StrictStruct):
    limit: Annotated[int, Meta(ge=1, le=MAX_UPCOMING_LIMIT)] = 20


class CountResponse(Struct):
    count: int


class ResetResponse(Struct):
    reset: bool


class CancelResponse(Struct, omit_defaults=True):
    cancelled: bool
    reason: Literal["not_found", "running", "dead"] | None = None


class CancelManyResponse(Struct):
    count: int
    results: list[CancelResult]


class UpcomingResponse(Struct):
    timers: list[Record]


class WaitResponse(Struct):
    due: bool


class DueTopicsResponse(Struct):
    topics: list[str]


class ClaimResponse(Struct):
    deliveries: list[Delivery]


class StaleReceiptsResponse(Struct):
    stale: list[str]


class KeptReceiptsResponse(Struct):
    kept: list[str]


class PauseResponse(Struct):
    paused: bool


class StatsResponse(Struct):
    topics: dict[str, TopicStats]


class HealthResponse(Struct):
    healthy: bool


class Problem(Struct, omit_defaults=True):
    """An error, as in RFC 9457. `field` is the path of the invalid part of the request."""

    type: str
    title: str
    status: int
    detail: str
    field: str | None = None

    def to_error(self) -> ArgumentValueError:
        """The equivalent argument error. This is the inverse of `format_field_path`."""
        path = self.field or "body"
        match = re.fullmatch(r"\[(?P<item_index>\d+)\]\.(?P<field>.*)", path)
        if match is None:
            return ArgumentValueError(path, self.detail)
        return ArgumentValueError(match["field"], self.detail, int(match["item_index"]))


def format_field_path(error: ArgumentError) -> str:
    """A problem's `field`: "delay", or "[3].delay" for an item of a batch."""
    return error.field if error.item_index is None else f"[{error.item_index}].{error.field}"
