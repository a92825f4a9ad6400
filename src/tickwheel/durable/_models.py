"""The arguments and results of durable operations. They are also the JSON schemas of the HTTP service.

Class names and docstrings appear in the OpenAPI document. The field names and defaults of `RetryFields`, `Schedule` and
`BackupRecord` are also part of the stored and backup formats, and must not change.
"""

from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from msgspec import Struct

from tickwheel._time.recurrence import OnMissed

State: TypeAlias = Literal["pending", "running", "dead"]
STATES: tuple[State, ...] = ("pending", "running", "dead")
STATES_AND_ALL: tuple[State | Literal["all"], ...] = (*STATES, "all")
CancelResult: TypeAlias = Literal["cancelled", "not_found", "running", "dead"]


class StrictStruct(Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class FrozenStrictStruct(Struct, forbid_unknown_fields=True, omit_defaults=True, frozen=True):
    pass


class RetryFields(FrozenStrictStruct, frozen=True):
    """A retry policy: exponential backoff between attempts."""

    max_attempts: int = 20
    delay: float | str = 1.0
    factor: float = 2.0
    max_delay: float | str = 10_800.0
    jitter: float | str | None = None


# A request decoded from JSON holds only the runtime types, which msgspec enforces and the OpenAPI document shows.
# One built by a Python client holds the caller's arguments, such as a timedelta, and msgspec does not check it.
if TYPE_CHECKING:
    from tickwheel._time.durations import Duration
    from tickwheel._time.instants import Instant
    from tickwheel._time.retry import Retry
    from tickwheel._time.timezones import Zone

    RetryOption: TypeAlias = RetryFields | Retry
else:
    Duration = float | str
    Instant = str
    Zone = str
    RetryOption = RetryFields


class ScheduleRequest(StrictStruct):
    """A timer to schedule. Exactly one of `delay`, `at`, `every` and `cron` is required.

    A duration is a number of seconds, or a string such as "30m".
    """

    key: str | None = None
    payload: Any = None
    delay: Duration | None = None
    at: Instant | None = None
    every: Duration | None = None
    cron: str | None = None
    tz: Zone | None = None
    first: Duration | None = None
    align: bool = False
    fixed_delay: bool = False
    jitter: Duration = 0
    on_missed: str = "once"
    retry: RetryOption | None = None
    replace: bool = True


class RescheduleRequest(StrictStruct):
    """A new due time. Exactly one of `delay` and `at` is required."""

    delay: Duration | None = None
    at: Instant | None = None
    tz: Zone | None = None


class Failure(FrozenStrictStruct, frozen=True):
    """A failed attempt. `give_up` prevents further attempts, and `retry_after` replaces the backoff delay."""

    error: str = "failed"
    give_up: bool = False
    retry_after: float | str | None = None


class Schedule(FrozenStrictStruct, frozen=True):
    """The recurrence rule of a repeat. Durations are in seconds."""

    every: float | None = None
    cron: str | None = None
    tz: str = "UTC"
    align: bool = False
    fixed_delay: bool = False
    jitter: float = 0.0
    on_missed: OnMissed = "once"


class Record(Struct, frozen=True):
    """A stored timer. `due` is the time of its next run, and `attempt` is the number of attempts started."""

    topic: str
    key: str
    payload: Any
    due: datetime
    schedule: Schedule | None
    state: State
    attempt: int
    error: str | None


class Page(Struct, frozen=True):
    """One page of timers. Pass `cursor` to get the next page, until it is null. Any page may be empty."""

    timers: list[Record]
    cursor: str | None


class Delivery(Struct, frozen=True, gc=False):
    """One attempt at one occurrence. `id` and `due` are the same in each attempt.

    `suspect` is true if earlier leases expired, so that this timer may be the cause of worker crashes.
    """

    id: str
    topic: str
    key: str
    payload: Any
    due: datetime
    attempt: int = 1
    missed: int = 0
    receipt: str = ""
    max_attempts: int = 20
    suspect: bool = False


class TopicStats(Struct, frozen=True):
    """A topic's counters. `overdue` is the number of seconds that the oldest unclaimed timer has been due, or 0.

    `claims` is the total number of timers claimed, by any process, and `lateness` is their total lateness in seconds.
    """

    pending: int = 0
    running: int = 0
    dead: int = 0
    paused: bool = False
    overdue: float = 0.0
    claims: int = 0
    lateness: float = 0.0


class BackupRecord(StrictStruct):
    """The complete state of a timer, as it appears in a backup.

    `stamp` is its generation id in hexadecimal, `failed` is the last attempt that reported a failure, and `unreadable`
    is the raw body of a corrupt record.
    """

    key: str
    due: datetime
    payload: Any = None
    state: Literal["pending", "dead"] = "pending"
    occurrence: datetime | None = None
    stamp: str | None = None
    schedule: Schedule | None = None
    retry: RetryFields | None = None
    attempt: int = 0
    failed: int = 0
    missed: int = 0
    error: str | None = None
    unreadable: bytes | None = None


class BackupPage(Struct):
    """One page of an export. Pass `cursor` to get the next page, until it is null."""

    timers: list[BackupRecord]
    cursor: str | None
