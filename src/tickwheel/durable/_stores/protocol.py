"""What a store implements: connections that run sessions, and atomic, batched primitives. A store makes no decisions.

A `*_us` time is microseconds since the Unix epoch on the store's clock. A `next_due_ns` is a value of this process's
`time.monotonic_ns()`, or NEVER. A topic's timers are partitioned by key into shards, which are numbered from 0.

A key has at most one live row (pending or running), one dead letter and one lease. If a running row is replaced or
deleted, its lease is *superseded*: it still blocks claims of the key until it ends or expires.

    Primitive            From                          To
    upsert_timers        no row, pending               pending
                         running                       pending, with a superseded lease
    reschedule_timers    pending                       pending
    delete_timers        pending, dead                 no row
                         running                       no row, with a superseded lease
    claim_timers         pending and due               running
                         running, lease expired        running, with a new lease token
    renew_leases         running, or superseded        unchanged, with a later expiry
    delete_completed     running                       no row
    end_leases           running                       as its `RowAction` says, and optionally a dead letter
                         superseded                    no lease, unless the transition has `keep_superseded`
    replay_dead_letters  dead, and no live row         pending
"""

from collections.abc import Callable, Collection, Coroutine, Hashable, Sequence
from enum import IntEnum
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from tickwheel.durable._models import State, TopicStats
from tickwheel.durable._rows import LeaseStatus, LeaseTransition, Row, UpsertRequest

FORMAT_VERSION = 1
MAX_RESULT_BYTES = 8 * 2**20  # a claim or a scan stops reading once its rows' bodies exceed about this

ScanScope: TypeAlias = Literal["all", "live", "running", "dead"]
DueTimes: TypeAlias = dict[int, int]  # a topic's `next_due_ns` by shard; a shard that is absent has NEVER
OnDue: TypeAlias = Callable[[str, int, int], None]  # topic, shard, next_due_ns
Operation: TypeAlias = Callable[["Session"], Coroutine[Any, Any, Any]]


class TransactionMode(IntEnum):
    READ = 0
    AUTOCOMMIT = 1  # like WRITE, for primitives that need no transaction around them
    WRITE = 2  # not synced: a power failure may undo it, which at worst repeats a run
    DURABLE_WRITE = 3


class Purpose(IntEnum):
    """The types of request that a store may give separate connections, so that they do not wait for each other."""

    GENERAL = 0
    CLAIM = 1
    COMPLETION = 2
    RENEWAL = 3


class ShardClaim(NamedTuple):
    topic: str
    shard: int
    limit: int
    lease_token: int


class ClaimBatch(NamedTuple):
    now_us: int
    rows: list[Row]
    next_due_ns: int  # when more rows of the shard may be claimable


class Store(Protocol):
    """A store's location. It is thread-safe, and does no I/O until a connection or `listen` is used."""

    supports_asyncio: bool  # if not, asyncio callers pass their requests to a thread
    prefers_sorted_keys: bool  # bulk writes are faster in key order

    def select_connection(self, purpose: Purpose, /) -> Hashable:
        """Requests for which this returns equal values share a connection."""

    def locate_keys(self, keys: Sequence[str], /) -> Sequence[Hashable] | None:
        """The server that holds each key, or None if there is only one. Each server gets its own connections."""

    def create_connection(self, blocking: bool, /) -> "Connection":
        """If `blocking`, its coroutines never suspend. Otherwise it belongs to the running event loop."""

    async def listen(self, on_due: OnDue, request_poll: Callable[[], None], /) -> None:
        """Until cancelled, report each shard whose next due time moves earlier. Both callbacks are thread-safe.

        Call `request_poll` whenever notifications may have been missed, which includes just after subscribing.
        """


class Connection(Protocol):
    """Connects on first use, and runs one session at a time."""

    async def run_in_session(
        self, mode: TransactionMode, deadline_seconds: float, operations: Sequence[Operation], /
    ) -> list[Any]:
        """Run `operations` with shared commits or round trips, and return the result or the Exception of each.

        Raises an error that affects them all. Their first primitives, other than `now_us`, take effect in order. An
        operation may be run again after a failure. An unavailable store is retried until `deadline_seconds`, which is
        on the monotonic clock.
        """

    def close(self) -> None: ...


class Session(Protocol):
    """No primitive modifies its arguments. The keys within a call are distinct, except in `renew_leases`."""

    @property
    def shard_count(self) -> int: ...

    async def run_concurrently(self, operations: Sequence[Operation], /) -> list[Any]:
        """Run independent operations with shared round trips, and return their results."""

    async def now_us(self, key: str, /) -> int:
        """A time that the store's clock showed during this session. If necessary, `key`'s server is queried."""

    async def ping(self) -> None:
        """Raise a `StoreError` unless every part of the store can accept a new timer."""

    async def upsert_timers(self, topic: str, requests: Sequence[UpsertRequest], /) -> list[int | Row]:
        """Insert or replace live rows. A row with the request's nonzero `schedule_hash` has only its body replaced.

        Returns for each request the due_us that was written, or else the existing row that was kept.
        """

    async def reschedule_timers(self, topic: str, changes: Sequence[tuple[str, int, bool]], /) -> list[bool]:
        """Apply (key, due_us, is_relative) to pending rows, and clear due_offset_us, attempt and attempt_metadata."""

    async def delete_timers(
        self, topic: str, keys: Sequence[str], states: Collection[State], /
    ) -> list[tuple[State, bool] | None]:
        """Delete each key's live row, or else its dead letter, if in `states`. Returns (state, is_repeat) for each."""

    async def claim_timers(self, claims: Sequence[ShardClaim], lease_us: int, /) -> list[ClaimBatch]:
        """For each claim, lease rows whose lease has expired, then the oldest due rows, and increment their `attempt`.

        A shard that is unavailable while others are available gives no rows, and NEVER.
        """

    async def renew_leases(self, leases: Sequence[tuple[str, str, int]], lease_us: int, /) -> list[bool]:
        """Make each (topic, key, lease_token) expire `lease_us` from now. False for each that is no longer held."""

    async def delete_completed(self, topic: str, lease_token: int, keys: Sequence[str], /) -> list[str]:
        """Delete the rows that are running under `lease_token`, and return the other keys."""

    async def end_leases(self, topic: str, transitions: Sequence[LeaseTransition], /) -> list[LeaseStatus]:
        """End each lease, and apply its transition unless the lease is superseded."""

    async def insert_dead_letters(self, topic: str, rows: Sequence[Row], /) -> list[bool]:
        """Insert each dead letter. False for each whose key already has one."""

    async def replay_dead_letters(self, topic: str, keys: Sequence[str], /) -> int:
        """Turn dead letters with no live row into one-shots that are due now, keeping generation_id and occurrence."""

    async def get_rows(self, topic: str, keys: Sequence[str], /) -> list[Row | None]:
        """Each key's live row, or else its dead letter."""

    async def scan_rows(
        self, topic: str, scope: ScanScope, prefix: str, cursor: str, limit: int, /
    ) -> tuple[list[Row], str | None]:
        """Up to about `limit` rows, and the next cursor or None. The first cursor is the empty string.

        A scan of "all" returns each key that has a row throughout, however it moves between live and dead.
        """

    async def get_upcoming_rows(self, topic: str, limit: int, /) -> list[Row]:
        """The rows that will be claimed next."""

    async def set_paused(self, topic: str, paused: bool, /) -> None: ...

    async def delete_empty_topic(self, topic: str, /) -> None:
        """Remove a topic from `get_stats` if it is empty and not paused."""

    async def get_stats(self) -> dict[str, TopicStats]: ...

    async def get_next_due_times(self, topics: Sequence[str], /) -> list[DueTimes]:
        """Leaves out a shard that is unavailable while others are available."""
