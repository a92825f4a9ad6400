"""The `Timer` handle, and functions on the callback that it holds. Its shard makes every state transition."""

from __future__ import annotations

from contextvars import Context
from math import inf
from typing import TYPE_CHECKING, Any

from tickwheel._core.constants import CANCELLED, DONE, HANDLE, NOT_QUEUED
from tickwheel._time.durations import Duration, parse_duration_ns
from tickwheel._time.units import NEVER, NS_PER_SECOND

if TYPE_CHECKING:
    from collections.abc import Hashable

    import cython
else:
    from tickwheel._core import cython_shim as cython

if not cython.compiled:
    from contextvars import copy_context

COMPILED: bool = cython.compiled

_EMPTY_CONTEXT = Context()  # a sentinel that is never entered; materialize_context() replaces it with a new Context


class ShardBase:
    """The part of `TimerShard` that a timer calls. It is declared here to avoid an import cycle."""

    closed: bool

    def now_ns(self) -> int:
        raise NotImplementedError

    def cancel(self, timer: Timer) -> bool:
        raise NotImplementedError

    def reset(self, timer: Timer, delay_ns: int) -> bool:
        raise NotImplementedError


@cython.freelist(256)
@cython.cclass
class Timer:
    """A scheduled call, as returned by a scheduler's `call_*` methods. It can be cancelled, reset and inspected."""

    shard: ShardBase | None  # None once inactive
    callback: Any
    args: Any  # the argument itself if has_single_arg, which saves a tuple
    context: Context | None
    deadline_ns: int
    sequence: int  # FIFO tie-breaker; increases each time a timer of the shard is scheduled or reset
    location: int  # the slot, heap or batch that holds the timer; see constants.py
    index: int  # within that container
    priority: int
    state: int
    callback_kind: int
    has_single_arg: bool
    scheduled_in_past: bool  # the deadline had passed when it was set, so lateness is not recorded

    def cancel(self) -> bool:
        """Prevent every run that is not yet committed. True if the timer was active."""
        shard = self.shard
        if shard is not None:
            return shard.cancel(self)
        if self.callback_kind == HANDLE:
            self.state = CANCELLED  # an asyncio handle reports cancelled() even if it had already run
        return False

    def reset(self, delay: Duration) -> bool:
        """Move the next run to `delay` from now; an interval continues from there. False if the timer is inactive."""
        delay_ns = parse_delay_ns(delay)
        shard = self.shard
        return shard is not None and shard.reset(self, delay_ns)

    @property
    def active(self) -> bool:
        shard = self.shard
        return shard is not None and not shard.closed and self.state < DONE

    @property
    def deadline(self) -> float:
        """When the next run is due, or the last one was, in seconds on the scheduler's clock."""
        return to_seconds(self.deadline_ns)

    @property
    def remaining(self) -> float:
        """Seconds until the deadline; 0 once it has passed or the timer is inactive."""
        shard = self.shard
        if shard is None or shard.closed:
            return 0.0
        if self.deadline_ns == NEVER:
            return inf
        now_ns = shard.now_ns()
        return to_seconds(max(self.deadline_ns, now_ns) - now_ns)

    @property
    def key(self) -> Hashable | None:
        return None

    @property
    def missed(self) -> int:
        """The count of missed occurrences that were coalesced into the current or latest run."""
        return 0

    # The interface of asyncio.TimerHandle

    def when(self) -> float:
        return to_seconds(self.deadline_ns)

    def cancelled(self) -> bool:
        return self.state == CANCELLED

    def get_context(self) -> Context | None:
        with cython.critical_section(self):
            return materialize_context(self)

    def __repr__(self) -> str:
        state = ("pending", "running", "done", "cancelled")[self.state]
        key = "" if self.key is None else f" key={self.key!r}"
        call = copy_call(self)
        callback = "" if call.callback is None else f" {get_callback_name(call.callback)}"
        return f"<Timer {state}{key} deadline={self.deadline:.6f}{callback}>"


@cython.cclass
class ExtendedTimer(Timer):
    """A timer with a key or a `ScheduleState`. The fields are in a subclass to keep other timers small."""

    user_key: Hashable | None
    key_hash: int | None
    next_in_chain: ExtendedTimer | None  # the next timer in the KeyIndex with the same key_hash
    schedule: Any  # ScheduleState | None
    missed_count: int
    was_reset: bool  # reset() has been called, and `schedule` has not yet applied it

    @property
    def key(self) -> Hashable | None:
        return self.user_key

    @property
    def missed(self) -> int:
        return self.missed_count


def get_callback_name(callback: object) -> str:
    """The qualified name of `callback`. Unlike its repr, this omits bound arguments, which may be sensitive."""
    try:
        return str(getattr(callback, "func", callback).__qualname__)  # type: ignore[attr-defined]
    except Exception:
        return type(callback).__qualname__


def parse_delay_ns(delay: Any) -> int:
    """Like `parse_duration_ns`, but clamped to 0..NEVER, and with a fast path for ordinary numbers."""
    if type(delay) is float or (type(delay) is int and 0 <= delay < 1_000_000_000):
        seconds = delay
        if 1e-9 <= seconds < 1e9 or seconds == 0:
            return cython.cast(cython.longlong, seconds * 1e9 + 0.5)
    return max(parse_duration_ns(delay), 0)


def add_saturating(time_ns: int, delay_ns: int) -> int:
    return NEVER if delay_ns >= NEVER - time_ns else time_ns + delay_ns


def to_seconds(time_ns: int) -> float:
    return float("inf") if time_ns == NEVER else time_ns / NS_PER_SECOND


def set_callback(timer: Timer, callback: object, args: tuple[object, ...]) -> None:
    """Initialize a new timer, which is not yet queued, with its callback and arguments."""
    timer.location = NOT_QUEUED
    timer.callback = callback
    timer.has_single_arg = len(args) == 1
    timer.args = args[0] if timer.has_single_arg else args


def capture_context() -> Context:
    """Copy the current context for a timer that runs once.

    Returns a shared sentinel if the context is empty: an empty copy per timer would double the garbage collector's
    work.
    """
    context = copy_context()
    return context if len(context) else _EMPTY_CONTEXT


def materialize_context(timer: Timer) -> Context | None:
    """Return the context of `timer`, first replacing the sentinel from `capture_context` with a new one."""
    if timer.context is _EMPTY_CONTEXT:
        timer.context = Context()
    return timer.context


def clear_callback(timer: Timer) -> None:
    """Drop the references to user objects. Their finalizers may run here, so the caller must hold no lock."""
    with cython.critical_section(timer):  # without a GIL, another thread may be reading these fields
        # The locals delay finalization until the critical section has ended.
        _callback, _args, _context = timer.callback, timer.args, timer.context
        timer.callback = None
        timer.args = None
        timer.context = None


def copy_call(timer: Timer) -> Timer:
    """Copy the callback, arguments and context to an unscheduled `Timer`, which a concurrent cancel cannot clear."""
    call = Timer.__new__(Timer)
    with cython.critical_section(timer):
        call.callback = timer.callback
        call.args = timer.args
        call.has_single_arg = timer.has_single_arg
        call.context = timer.context
    return call


def invoke_callback(timer: Timer) -> Any:
    context = materialize_context(timer)
    if context is None:
        return timer.callback(timer.args) if timer.has_single_arg else timer.callback(*timer.args)
    if timer.has_single_arg:
        return context.run(timer.callback, timer.args)
    return context.run(timer.callback, *timer.args) if timer.args else context.run(timer.callback)
