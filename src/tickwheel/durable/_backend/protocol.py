"""The `Backend` protocol: the operations that the clients, the worker and the service call.

`LocalBackend` runs them on a store, and `HttpBackend` forwards them to the service.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Protocol, TypeAlias

from tickwheel._time.durations import Duration
from tickwheel.durable._models import (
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

STORE_TIMEOUT_SECONDS = 8.0  # how long a call waits for an unavailable store

ReceiptsByTopic: TypeAlias = Mapping[str, Sequence[str]]  # a receipt is unique across topics


def get_renewal_timeout_seconds(lease_us: int) -> float:
    """A third of the lease, so that a renewal that waits for an unavailable server ends before the next is due."""
    return min(max(lease_us / 3e6, 1.0), STORE_TIMEOUT_SECONDS)


class Backend(Protocol):
    """Each method validates its arguments. Those that take receipts return the stale ones.

    `AsyncTimers` documents the methods that it exposes.
    """

    def with_blocking_mode(self, blocking: bool) -> "Backend":
        """A backend for the same store, closed with this one. If `blocking`, its coroutines never suspend.

        Otherwise they do network I/O on the running event loop, which has connections of its own until it shuts down.
        """

    async def schedule(self, topic: str, request: ScheduleRequest) -> Record: ...

    async def schedule_many(self, topic: str, items: Iterable[object]) -> int: ...

    async def reset(self, topic: str, key: str, request: RescheduleRequest) -> bool: ...

    async def cancel(self, topic: str, keys: Iterable[str]) -> list[CancelResult]: ...

    async def get(self, topic: str, key: str) -> Record | None: ...

    async def page(self, topic: str, state: str | None, prefix: str | None, cursor: str | None, limit: int) -> Page: ...

    async def upcoming(self, topic: str, limit: int) -> list[Record]: ...

    async def replay(self, topic: str, key: str | None) -> int: ...

    async def purge(self, topic: str, state: str) -> int: ...

    async def set_paused(self, topic: str, paused: bool) -> None: ...

    async def stats(self) -> dict[str, TopicStats]: ...

    async def wait(self, topics: Collection[str], wait: Duration) -> list[str]:
        """Wait until some of `topics` may have a due timer, and return those, most overdue first; or [] on timeout.

        It claims nothing, so it is safe to cancel. A topic is returned again until a claim finds nothing more due.
        """

    async def claim(
        self,
        limits_by_topic: Mapping[str, int],
        limit: int,
        wait: Duration,
        lease: Duration,
        suspects: int | None = None,
        was_notified: bool = False,
    ) -> list[Delivery]:
        """Lease up to `limit` timers in total, divided evenly among the due topics within `limits_by_topic`.

        `suspects` is the maximum number of suspect deliveries. `was_notified` means that `wait` has just returned these
        topics, so that only the shards known to be due need be queried. A cancelled claim releases what it leased.
        """

    async def renew(self, receipts: ReceiptsByTopic, lease: Duration) -> list[str]:
        """Uses connections of its own, and gives up on an unavailable store after about a third of `lease`."""

    async def ack(self, receipts: ReceiptsByTopic) -> list[str]: ...

    async def fail(self, receipts: ReceiptsByTopic, failure: Failure) -> list[str]: ...

    async def release(self, receipts: ReceiptsByTopic) -> list[str]: ...

    async def release_unless_superseded(self, receipts: ReceiptsByTopic) -> list[str]:
        """Like `release`, but keeps the lease of each one-shot that was cancelled or replaced, and returns those.

        The caller must run them, because `cancel` has reported that it was too late to prevent that.
        """

    async def export(self, topic: str, cursor: str | None) -> BackupPage:
        """One page of the topic's timers and dead letters, with their complete state."""

    async def restore(self, topic: str, records: Sequence[BackupRecord]) -> int:
        """Insert the exported records whose keys do not exist, and return their count."""

    async def ping(self) -> None: ...

    async def close(self) -> None: ...
