"""The public clients. Each method is written once, on `AsyncTimers`; `Timers` runs the same coroutines blocking."""

from __future__ import annotations

import builtins
import os
import reprlib
import sys
import time
import traceback
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from tickwheel._drivers.manual_clock import ManualClock, check_clock
from tickwheel._errors import ArgumentTypeError, ArgumentValueError
from tickwheel._extras import needs_extra
from tickwheel._time.retry import GiveUp, Retry, RetryAfter
from tickwheel._time.units import NS_PER_SECOND
from tickwheel.durable._backend.local import LocalBackend
from tickwheel.durable._concurrency import run_sync
from tickwheel.durable._interruptions import HandlerTimeoutError, thread_state
from tickwheel.durable._models import (
    Delivery,
    Failure,
    Page,
    Record,
    RescheduleRequest,
    ScheduleRequest,
    State,
    TopicStats,
)
from tickwheel.durable._receipt import group_receipts
from tickwheel.durable._resources import close_in_background
from tickwheel.durable._stores.factory import get_url_scheme, open_store
from tickwheel.durable._topics import check_topics
from tickwheel.durable._validation import MAX_HORIZON_NS, truncate_error_text

if TYPE_CHECKING:
    from typing import Literal

    from tickwheel._time.durations import Duration
    from tickwheel._time.instants import Instant
    from tickwheel._time.recurrence import OnMissed
    from tickwheel._time.timezones import Zone
    from tickwheel.durable._backend.protocol import Backend

P = ParamSpec("P")
T = TypeVar("T")

_LIST_PAGE_SIZE = 1000


class StatsByTopic(dict[str, TopicStats]):
    """Statistics by topic. An unknown topic gives zeros instead of a KeyError."""

    def __missing__(self, topic: str) -> TopicStats:
        return TopicStats()


def to_failure(error: BaseException | str) -> Failure:
    """Describe a failed attempt. `GiveUp` and `RetryAfter` also determine whether and when it is retried."""
    if not isinstance(error, BaseException):
        return Failure(truncate_error_text(str(error)))
    try:
        message = f"{type(error).__name__}: {error}".removesuffix(": ")
    except Exception:  # its __str__ raised
        message = type(error).__name__
    retry_after_seconds = None
    if isinstance(error, RetryAfter):
        retry_after_seconds = min(error.delay_ns, MAX_HORIZON_NS // 2) / NS_PER_SECOND
    return Failure(truncate_error_text(message), give_up=isinstance(error, GiveUp), retry_after=retry_after_seconds)


class _BaseClient:
    _is_blocking: bool

    def __init__(
        self,
        store: str | os.PathLike[str],
        *,
        clock: ManualClock | None = None,
        token: str | None = None,
        create: bool = True,
    ) -> None:
        """The store is opened by the first call. With `create=False`, a store that does not exist is an error."""
        check_clock(clock)
        if not isinstance(store, str | os.PathLike):
            raise ArgumentTypeError("store", f"store must be a path or a URL, not {type(store).__name__}")
        location = store.strip() if isinstance(store, str) else os.fspath(store)
        self._wall_ns = time.time_ns if clock is None else clock.wall_ns
        self._create_backend: Callable[[], Backend]
        if get_url_scheme(location) in ("http", "https"):
            if clock is not None:
                raise ArgumentValueError(
                    "clock", "clock works only with SQLite; the HTTP service uses its store's clock"
                )
            with needs_extra("service"):
                from tickwheel.durable._http.backend import HttpBackend
            self._create_backend = partial(HttpBackend, location, token, self._is_blocking)
        else:
            opened_store = open_store(location, clock, create)
            self._create_backend = partial(LocalBackend, opened_store, self._wall_ns, self._is_blocking)
        self._backend: Backend = self._create_backend()
        self._is_closed = False

    def _reopen_if_closed(self) -> None:
        """For an application that starts several times in one process, as under a test client."""
        if self._is_closed:
            self._backend = self._create_backend()
            self._is_closed = False


def get_backend(timers: _BaseClient) -> Backend:
    """A client's backend, which also has operations that the client does not expose."""
    return timers._backend


class AsyncTimers(_BaseClient):
    """Durable timers for asyncio. Concurrent calls share one transaction or round trip."""

    _is_blocking = False

    async def schedule(
        self,
        topic: str,
        payload: object = None,
        *,
        key: str | None = None,
        delay: Duration | None = None,
        at: Instant | None = None,
        every: Duration | None = None,
        cron: str | None = None,
        tz: Zone | None = None,
        first: Duration | None = None,
        align: bool = False,
        fixed_delay: bool = False,
        jitter: Duration = 0,
        on_missed: OnMissed = "once",
        retry: Retry | None = None,
        replace: bool = True,
    ) -> Record:
        """Schedule a timer with exactly one of `delay`, `at`, `every` and `cron`.

        An existing timer with the same `key` is replaced, unless `replace` is False.
        """
        request = ScheduleRequest(
            key, payload, delay, at, every, cron, tz, first, align, fixed_delay, jitter, on_missed, retry, replace
        )
        return await self._backend.schedule(topic, request)

    async def schedule_many(self, topic: str, timers: Iterable[Mapping[str, Any]]) -> int:
        """Schedule a timer for each dict of `schedule`'s arguments, and return the count. All are validated first."""
        return await self._backend.schedule_many(topic, timers)

    async def reset(
        self, topic: str, key: str, *, delay: Duration | None = None, at: Instant | None = None, tz: Zone | None = None
    ) -> bool:
        """Change a pending timer's due time, and reset its attempt count. False if `key` has no pending timer."""
        return await self._backend.reset(topic, key, RescheduleRequest(delay, at, tz))

    async def cancel(self, topic: str, key: str) -> bool:
        """Delete the key's timer, or else its dead letter. True if that prevented a run."""
        return await self._backend.cancel(topic, [key]) == ["cancelled"]

    async def cancel_many(self, topic: str, keys: Iterable[str]) -> int:
        """Cancel each key, and return the number of runs prevented."""
        if isinstance(keys, str):
            raise ArgumentTypeError(
                "keys", f"keys must be an iterable of keys, not the string {reprlib.repr(keys)}; for one, use cancel()"
            )
        return (await self._backend.cancel(topic, keys)).count("cancelled")

    async def get(self, topic: str, key: str) -> Record | None:
        """The key's timer, or else its dead letter, or else None."""
        return await self._backend.get(topic, key)

    async def page(
        self,
        topic: str,
        state: State | None = None,
        prefix: str | None = None,
        cursor: str | None = None,
        limit: int = 100,
    ) -> Page:
        """One page of `list`, with about `limit` timers. Pass its `cursor` to get the next page."""
        return await self._backend.page(topic, state, prefix, cursor, limit)

    async def list(self, topic: str, state: State | None = None, prefix: str | None = None) -> AsyncIterator[Record]:
        """Iterate lazily over timers and dead letters, in unspecified order."""
        cursor: str | None = ""
        while cursor is not None:
            page = await self._backend.page(topic, state, prefix, cursor, _LIST_PAGE_SIZE)
            cursor = page.cursor
            for record in page.timers:
                yield record

    async def upcoming(self, topic: str, limit: int = 20) -> builtins.list[Record]:
        """The timers that will run next, earliest first. `limit` is at most 100."""
        return await self._backend.upcoming(topic, limit)

    async def replay(self, topic: str, key: str | None = None) -> int:
        """Schedule every dead letter, or only that of `key`, to run once now, and return the count.

        A dead letter is skipped if its key has a pending or running timer.
        """
        return await self._backend.replay(topic, key)

    async def purge(self, topic: str, state: State | Literal["all"]) -> int:
        """Delete the timers in `state`, and return the count."""
        return await self._backend.purge(topic, state)

    async def stats(self) -> StatsByTopic:
        """The counters of each topic."""
        return StatsByTopic(await self._backend.stats())

    async def pause(self, topic: str) -> None:
        """Stop claims on `topic`. Timers can still be scheduled, and runs in flight continue."""
        await self._backend.set_paused(topic, True)

    async def resume(self, topic: str) -> None:
        """Allow claims on a paused topic."""
        await self._backend.set_paused(topic, False)

    async def claim(
        self, topic: str | Iterable[str], limit: int = 100, wait: Duration = 0, lease: Duration = "30s"
    ) -> builtins.list[Delivery]:
        """Lease due timers, waiting up to `wait` for the first. Pass each delivery to `ack`, `fail` or `release`.

        With a list of topics, `limit` is the total, and is divided evenly among those that are due.
        """
        topics = (
            check_topics(topic, "topic")
            if isinstance(topic, Iterable) and not isinstance(topic, str | bytes)
            else [topic]
        )
        return await self._backend.claim(dict.fromkeys(topics, limit), limit, wait, lease)

    async def ack(self, deliveries: Delivery | Iterable[Delivery]) -> builtins.list[str]:
        """Report success. Returns the receipts that were stale."""
        return await self._backend.ack(_group_receipts(deliveries))

    async def renew(self, deliveries: Delivery | Iterable[Delivery], lease: Duration = "30s") -> builtins.list[str]:
        """Make the leases expire `lease` from now. Returns the receipts that were stale."""
        return await self._backend.renew(_group_receipts(deliveries), lease)

    async def fail(self, delivery: Delivery | Iterable[Delivery], error: BaseException | str) -> builtins.list[str]:
        """Report a failed attempt; `error` may be `GiveUp` or `RetryAfter`. Returns the receipts that were stale."""
        return await self._backend.fail(_group_receipts(delivery), to_failure(error))

    async def release(self, deliveries: Delivery | Iterable[Delivery]) -> builtins.list[str]:
        """End the leases of unstarted deliveries, without counting an attempt. Returns the receipts that were stale."""
        return await self._backend.release(_group_receipts(deliveries))

    async def ping(self) -> None:
        """Raise a `StoreError` unless the store is available."""
        await self._backend.ping()

    async def close(self) -> None:
        """Wait for the calls in flight, and close the connection to the store."""
        self._is_closed = True
        await self._backend.close()

    async def __aenter__(self) -> Self:
        self._reopen_if_closed()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()


def _group_receipts(deliveries: Delivery | Iterable[Delivery]) -> dict[str, list[str]]:
    return group_receipts(deliveries if isinstance(deliveries, Iterable) else [deliveries])


def _make_blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Timers, P], T]:
    @wraps(method)
    def blocking_method(self: Timers, /, *args: P.args, **kwargs: P.kwargs) -> T:
        interruption_count = thread_state.interruption_count
        try:
            return run_sync(method(self, *args, **kwargs))
        finally:
            if thread_state.interruption_count != interruption_count:
                raise HandlerTimeoutError from None

    blocking_method.__qualname__ = f"Timers.{method.__name__}"
    return blocking_method


class Timers(_BaseClient):
    """Durable timers in SQLite, in Redis or through the HTTP service. Thread-safe, and usable after a fork."""

    _is_blocking = True

    schedule = _make_blocking(AsyncTimers.schedule)
    schedule_many = _make_blocking(AsyncTimers.schedule_many)
    reset = _make_blocking(AsyncTimers.reset)
    cancel = _make_blocking(AsyncTimers.cancel)
    cancel_many = _make_blocking(AsyncTimers.cancel_many)
    get = _make_blocking(AsyncTimers.get)
    page = _make_blocking(AsyncTimers.page)
    upcoming = _make_blocking(AsyncTimers.upcoming)
    replay = _make_blocking(AsyncTimers.replay)
    purge = _make_blocking(AsyncTimers.purge)
    stats = _make_blocking(AsyncTimers.stats)
    pause = _make_blocking(AsyncTimers.pause)
    resume = _make_blocking(AsyncTimers.resume)
    claim = _make_blocking(AsyncTimers.claim)
    ack = _make_blocking(AsyncTimers.ack)
    renew = _make_blocking(AsyncTimers.renew)
    fail = _make_blocking(AsyncTimers.fail)
    release = _make_blocking(AsyncTimers.release)
    ping = _make_blocking(AsyncTimers.ping)

    def list(self, topic: str, state: State | None = None, prefix: str | None = None) -> Iterator[Record]:
        """Iterate lazily over timers and dead letters, in unspecified order."""
        page = self.page(topic, state, prefix, None, _LIST_PAGE_SIZE)
        yield from page.timers
        while page.cursor is not None:
            page = self.page(topic, state, prefix, page.cursor, _LIST_PAGE_SIZE)
            yield from page.timers

    def close(self) -> None:
        """Wait for the calls in flight, and close the connection to the store."""
        # All the methods that `_make_blocking` creates share one code object, so `ping` stands for each of them.
        method_codes = (Timers.ping.__code__, Timers.close.__code__)
        frames = traceback.walk_stack(sys._getframe(1))
        backend = self._backend
        self._is_closed = True
        if any(frame.f_code in method_codes and frame.f_locals["self"] is self for frame, _ in frames):
            # A signal handler would deadlock if it waited for the call that it interrupted.
            close_in_background(lambda: run_sync(backend.close()))
        else:
            run_sync(backend.close())

    def __enter__(self) -> Self:
        self._reopen_if_closed()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
