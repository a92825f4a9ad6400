"""`asyncio.timeout` on the timing wheel. The states and error messages are asyncio's."""

from __future__ import annotations

import sys
from asyncio import CancelledError
from typing import TYPE_CHECKING, Any

from tickwheel._time.durations import parse_duration_ns
from tickwheel.aio._native_coroutine import call_in_coroutine

if TYPE_CHECKING:
    from asyncio import Handle
    from collections.abc import Awaitable, Coroutine, Iterator

    import cython

    from tickwheel._core.timer import Timer
    from tickwheel._time.durations import Duration
    from tickwheel.aio._driver import LoopDriver
else:
    from tickwheel._core import cython_shim as cython

if not cython.compiled:
    from tickwheel._core.timer import add_saturating, parse_delay_ns, to_seconds
    from tickwheel.aio._handles import add_handle
    from tickwheel.aio._running_loop import get_running_driver, get_running_task

CREATED = 0
ACTIVE = 1
EXPIRING = 2
EXPIRED = 3
FINISHED = 4
_STATE_NAMES = ("created", "active", "expiring", "expired", "finished")

_COMPUTE_FROM_DEADLINE: Any = object()  # a value of _when: when() converts _deadline_ns on demand

_EXHAUSTED_ITERATOR: Iterator[None] = iter(())


class _CompletedAwaitable:
    """Awaiting it returns None immediately, with no allocation."""

    def __await__(self) -> Any:
        return _EXHAUSTED_ITERATOR


_COMPLETED = _CompletedAwaitable()


@cython.freelist(64)
@cython.cclass
class Timeout:
    """Cancels the task that entered it at a deadline, and turns that cancellation into `TimeoutError`."""

    _driver: LoopDriver
    _timer: Timer | None
    _soon_handle: Handle | None  # used instead of _timer if the deadline has already passed
    _task: Any
    _when: float | None
    _deadline_ns: int
    _state: int

    def __init__(self, when: float | None) -> None:
        self._set_deadline(when)

    def when(self) -> float | None:
        """Return the deadline, in seconds on the loop's clock."""
        return to_seconds(self._deadline_ns) if self._when is _COMPUTE_FROM_DEADLINE else self._when

    def expired(self) -> bool:
        return self._state in (EXPIRING, EXPIRED)

    def reschedule(self, when: float | None) -> None:
        """Move the deadline to `when`, in seconds on the loop's clock. None removes it."""
        self._check_active()
        self._set_deadline(when)
        self._arm()

    def reset(self, delay: Duration | None) -> None:
        """Move the deadline to `delay` from now. None removes it."""
        self._check_active()
        self._set_delay(delay)
        self._arm()

    # A compiled coroutine would end by raising StopIteration, which costs more than the rest of the timeout.
    def __aenter__(self) -> Coroutine[Any, Any, Timeout]:
        return call_in_coroutine(_enter_callback, self)

    def __aexit__(self, exc_type: object, error: BaseException | None, traceback: object) -> Awaitable[None]:
        self._on_exit(error)
        return _COMPLETED

    def __repr__(self) -> str:
        when = self.when()
        detail = f" when={None if when is None else round(when, 3)}" if self._state == ACTIVE else ""
        return f"<Timeout [{_STATE_NAMES[self._state]}]{detail}>"

    def _set_deadline(self, when: float | None) -> None:
        if when is not None:
            self._deadline_ns = 0 if when < 0 else parse_delay_ns(when)
        self._when = when

    def _set_delay(self, delay: Duration | None) -> None:
        self._when = None if delay is None else _COMPUTE_FROM_DEADLINE
        if delay is not None:
            delay_ns = parse_delay_ns(delay)
            self._deadline_ns = add_saturating(self._driver.shard.now_ns(), delay_ns)
            if not delay_ns:  # when() reports a negative delay unclamped, as asyncio does
                self._when = to_seconds(self._deadline_ns) + to_seconds(parse_duration_ns(delay))

    def _check_active(self) -> None:
        if self._state == CREATED:
            raise RuntimeError("Timeout has not been entered")
        if self._state != ACTIVE:
            raise RuntimeError(f"Cannot change state of {_STATE_NAMES[self._state]} Timeout")

    def _arm(self) -> None:
        self._disarm()
        if self._when is None:
            return
        now_ns = self._driver.shard.now_ns()
        if self._deadline_ns <= now_ns:
            self._soon_handle = self._driver.loop.call_soon(_expire_callback, self)
        else:
            self._timer = add_handle(self._driver, self._deadline_ns, now_ns, _expire_callback, (self,), None)

    def _disarm(self) -> None:
        if self._timer is not None:
            self._driver.shard.cancel(self._timer)
            self._timer = None
        elif self._soon_handle is not None:
            self._soon_handle.cancel()
            self._soon_handle = None

    def _expire(self) -> None:
        self._task.cancel()
        self._state = EXPIRING
        self._timer = None
        self._soon_handle = None

    def _on_enter(self) -> None:
        if self._state != CREATED:
            raise RuntimeError("Timeout has already been entered")
        if self._driver is not None:
            self._task = get_running_task(self._driver.loop)
        if self._task is None:  # no driver yet, or the timeout was created on another loop
            self._driver = get_running_driver()
            self._task = get_running_task(self._driver.loop)
        if self._task is None:
            raise RuntimeError("Timeout should be used inside a task")
        self._cancelling_on_entry = self._task.cancelling()
        self._arm()
        self._state = ACTIVE

    def _on_exit(self, error: BaseException | None) -> None:
        self._disarm()
        if self._state != EXPIRING:
            self._state = FINISHED
            return
        self._state = EXPIRED
        if self._task.uncancel() > self._cancelling_on_entry or error is None:
            return  # an external cancellation takes precedence, and a block that suppressed this one ends normally
        if isinstance(error, CancelledError):
            raise TimeoutError from error
        if sys.version_info >= (3, 13):
            for exception in (error, *(error.exceptions if isinstance(error, ExceptionGroup) else ())):
                _insert_timeout_error(exception)


def _enter_timeout(manager: Timeout) -> Timeout:
    manager._on_enter()
    return manager


# Cached as C globals, to avoid a lookup on each use.
_enter_callback = _enter_timeout
_expire_callback = Timeout._expire


def _insert_timeout_error(error: BaseException) -> None:
    """Insert a TimeoutError into the context chain of an `error` raised while handling the CancelledError."""
    while error.__context__ is not None and not isinstance(error.__context__, CancelledError):
        error = error.__context__
    if error.__context__ is not None:
        timeout_error = TimeoutError()
        timeout_error.__context__ = timeout_error.__cause__ = error.__context__
        error.__context__ = timeout_error


def timeout(delay: Duration | None) -> Timeout:
    """Limit an `async with` block to `delay` from now."""
    manager = Timeout.__new__(Timeout)
    manager._driver = get_running_driver()
    manager._set_delay(delay)
    return manager


def timeout_at(when: float | None) -> Timeout:
    """Limit an `async with` block to the deadline `when`, in seconds on the loop's clock."""
    return Timeout(when)
