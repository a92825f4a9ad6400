"""Dispatches due timers. A subclass supplies the wait mechanism, and decides where callbacks run."""

from __future__ import annotations

import itertools
import reprlib
import threading
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeAlias

from tickwheel._core.clocks import Clock, WallClockOffset
from tickwheel._core.constants import COROUTINE, HANDLE, IN_EXECUTOR_QUEUE, PARKED
from tickwheel._core.lag_monitor import (
    LAG_WARNING_INTERVAL_NS,
    LAG_WARNING_THRESHOLD_NS,
    SLOW_CALLBACK_THRESHOLD_NS,
    LagMonitor,
)
from tickwheel._core.timer import get_callback_name
from tickwheel._errors import ArgumentTypeError, ArgumentValueError
from tickwheel._logging import logger
from tickwheel._time.units import INT64_MAX, NEVER, NS_PER_SECOND

if TYPE_CHECKING:
    from contextvars import Context

    import cython

    from tickwheel._core.geometry import Geometry
    from tickwheel._core.timer import Timer
else:
    from tickwheel._core import cython_shim as cython

if not cython.compiled:
    from tickwheel._core.callables import is_coroutine_function
    from tickwheel._core.heap import precedes
    from tickwheel._core.shard import TimerShard
    from tickwheel._core.timer import ExtendedTimer, add_saturating, clear_callback, invoke_callback
    from tickwheel._core.wakeup import WakeupController

OnError: TypeAlias = Callable[["Timer", BaseException], object]

NO_SEQUENCE_LIMIT = INT64_MAX
NOT_RUN = -1  # returned instead of an end time when a run was not committed
WALL_CLOCK_POLL_INTERVAL_NS = NS_PER_SECOND


def parse_max_pending(max_pending: int | None) -> int:
    """Return the limit as a 64-bit integer. None, for no limit, becomes the largest one."""
    if max_pending is None:
        return INT64_MAX
    if not isinstance(max_pending, int) or max_pending < 0:
        raise ArgumentValueError(
            "max_pending", f"max_pending must be a non-negative integer or None, not {reprlib.repr(max_pending)}"
        )
    return min(max_pending, INT64_MAX)


class TimerDriver:
    """Each wakeup is `wakeup.suspend_requests()`, then a dispatch pass (`run_pass`), then `rearm()`.

    `shard` is `shards[0]`. There are more shards only without a GIL, and they hold only timers from `call_later` with
    no key or retry policy.
    """

    def __init__(
        self,
        geometry: Geometry,
        clock: Clock | None,
        max_pending: int | None,
        on_error: OnError | None,
        slack_ns: int = 0,
        shard_count: int = 1,
    ) -> None:
        self.geometry = geometry
        self.set_on_error(on_error)
        self.wall_clock = WallClockOffset(clock)
        self.uses_executor = False
        self.reset_state(clock, parse_max_pending(max_pending), slack_ns, shard_count)

    def reset_state(self, clock: Clock | None, max_pending: int, slack_ns: int, shard_count: int) -> None:
        """Start with empty shards, at construction or in a forked child."""
        self.wakeup = WakeupController(self.set_alarm, slack_ns)
        self.shards = [TimerShard(self.geometry, self.wakeup, clock, max_pending) for _ in range(shard_count)]
        self.shard = self.shards[0]
        self.thread_local = threading.local() if shard_count > 1 else None
        self.shard_counter = itertools.count()
        self.lag_monitor = LagMonitor()
        self.is_running = False
        self.is_watching_clock = False
        self.polls_wall_clock = True  # a subclass clears this once it is notified of clock steps
        self.wakeup_count = 0
        self.consecutive_run_count = 0  # runs since the driver was last idle
        self.next_lag_warning_ns = 0
        self.coalesce_until_ns = 0

    def reset_locks_after_fork(self) -> None:
        """Call first in a forked child. Without a GIL, a lock may belong to a thread that the fork did not copy."""
        if cython.compiled:
            for guarded in (self, self.wakeup, *self.shards):
                reset_lock(guarded)  # type: ignore[name-defined]  # noqa: F821

    def set_on_error(self, on_error: OnError | None) -> None:
        if on_error is not None and (not callable(on_error) or is_coroutine_function(on_error)):
            raise ArgumentTypeError(
                "on_error", f"on_error must be a synchronous function of (timer, error), not {on_error!r}"
            )
        self.on_error = on_error

    def get_thread_shard(self) -> TimerShard:
        """The calling thread's shard. Threads are assigned round-robin, so that they do not contend for one lock."""
        if self.thread_local is None:
            return self.shard
        try:
            return self.thread_local.shard  # type: ignore[no-any-return]
        except AttributeError:
            self.thread_local.shard = self.shards[next(self.shard_counter) % len(self.shards)]
            return self.get_thread_shard()

    def count_pending(self) -> int:
        return sum([shard.pending_count for shard in self.shards])

    def close(self) -> int:
        """Cancel every active timer, and return the count."""
        cancelled_count = 0
        for shard in self.shards:
            cancelled_count += shard.close()
        return cancelled_count

    # Hooks for subclasses

    def set_alarm(self, deadline_ns: int) -> None:
        """Schedule a wakeup at `deadline_ns`, replacing the previous one."""

    def watch_clock_changes(self) -> None:
        """Subscribe to steps of the wall clock. Called before the first timer that follows it is added."""

    def submit_to_executor(self) -> None:
        """Submit a job that calls `run_from_executor_queue` once."""
        raise NotImplementedError

    def start_task(self, timer: Timer, sequence: int) -> None:
        """Start a task that calls `commit_parked`, awaits the callback and calls `complete_attempt`."""
        raise NotImplementedError

    def run_coroutine(self, timer: Timer, coroutine: Coroutine[Any, Any, object], context: Context | None) -> None:
        """Run a coroutine that a synchronous callback returned, and call `complete_attempt` when it ends."""
        coroutine.close()
        raise TypeError(
            f"the callback returned the coroutine {get_callback_name(coroutine)}, which needs tickwheel.aio"
        )

    def should_propagate(self, timer: Timer, error: BaseException) -> bool:
        """Whether to raise `error` from `run_pass`, instead of reporting it as a failure of the callback."""
        return isinstance(error, KeyboardInterrupt)

    def report_error(self, timer: Timer, callback_name: str, error: BaseException) -> None:
        logger.error("the callback %s of %r failed", callback_name, timer, exc_info=error)

    # Dispatch

    def run_due(self) -> int:
        """Handle one wakeup of a single-threaded driver. A re-entrant call, from a callback, does nothing."""
        if self.is_running:
            return 0
        self.is_running = True
        try:
            self.wakeup.suspend_requests()
            return self.run_pass(NEVER)
        finally:
            self.is_running = False
            self.rearm()

    def run_pass(self, budget_ns: int) -> int:
        """Dispatch timers until none is due or `budget_ns` has elapsed, and return the count."""
        self.wakeup_count += 1
        if self.shard.wall_clock_timers:
            self.apply_clock_step()
        started_ns = now_ns = self.shard.now_ns()
        for shard in self.shards:
            shard.begin_pass(started_ns)
        run_count = 0
        has_started_task = False
        while now_ns - started_ns < budget_ns:
            timer = self._peek_due(started_ns, now_ns, False)
            if timer is None:
                for shard in self.shards:
                    shard.advance_wheel(now_ns)
                break
            shard = timer.shard  # type: ignore[assignment]
            if shard is None:  # deactivated since the peek
                continue
            if self.uses_executor:
                if shard.defer_dispatch(timer, IN_EXECUTOR_QUEUE, now_ns):
                    self.submit_to_executor()
                ended_ns = shard.now_ns()
            elif timer.callback_kind == COROUTINE:
                if shard.defer_dispatch(timer, PARKED, now_ns):
                    self.start_task(timer, timer.sequence)
                    has_started_task = True
                ended_ns = shard.now_ns()
            elif has_started_task:
                break  # the task first runs in the next loop iteration, and this timer must not overtake it
            else:
                ended_ns = self._run_timer(timer, shard, now_ns, shard.sequence_limit)
            if ended_ns == NOT_RUN:
                now_ns = shard.now_ns()
            else:
                now_ns = ended_ns
                run_count += 1
        # If this pass ran several timers, assume dense deadlines and delay the next wakeup until started_ns + slack_ns.
        self.coalesce_until_ns = add_saturating(started_ns, self.wakeup.slack_ns) if run_count > 1 else 0
        return run_count

    def _peek_due(self, started_ns: int, now_ns: int, from_executor_queue: bool) -> Timer | None:
        """The first timer in dispatch order across all shards."""
        first = None
        for shard in self.shards:
            timer = shard.peek_executor_queue() if from_executor_queue else shard.peek_due(started_ns, now_ns)
            if timer is not None and (first is None or precedes(timer, first, True)):
                first = timer
        return first

    def run_from_executor_queue(self) -> bool:
        """Run the first timer that is waiting for an executor job. False if there is none."""
        while True:
            count_before_scan = self._count_deferred_dispatches()
            timer = self._peek_due(0, 0, True)
            if timer is None:
                # The scan is not atomic: a timer may have been queued on a shard already scanned, while its job
                # consumed this job's timer from a later shard. Rescan if any deferred_dispatch_count changed.
                if count_before_scan == self._count_deferred_dispatches():
                    return False
                continue
            shard: TimerShard = timer.shard  # type: ignore[assignment]
            if shard is not None and self._run_timer(timer, shard, shard.now_ns(), NO_SEQUENCE_LIMIT) != NOT_RUN:
                return True

    def _count_deferred_dispatches(self) -> int:
        count = 0
        for shard in self.shards:
            count += shard.deferred_dispatch_count
        return count

    def commit_parked(self, timer: Timer, sequence: int) -> Timer | None:
        """Commit the run for which `start_task` was called. A reset since then has raised `timer.sequence`."""
        return self._commit(timer, self.shard, self.shard.now_ns(), sequence + 1)

    def _run_timer(self, timer: Timer, shard: TimerShard, now_ns: int, sequence_limit: int) -> int:
        """Commit a run and invoke the callback. Returns the time at which it ended, or NOT_RUN."""
        call = self._commit(timer, shard, now_ns, sequence_limit)
        if call is None:
            return NOT_RUN
        callback = call.callback
        try:
            result = invoke_callback(call)
            # isinstance() against the Coroutine ABC is slow, so the common result types are excluded first.
            if result is not None and not isinstance(result, (int, str, list)) and isinstance(result, Coroutine):
                self.run_coroutine(timer, result, call.context)
            elif call is not timer:  # the timer has a schedule
                self.complete_attempt(timer, shard, None)
        except BaseException as error:
            self.fail_attempt(timer, shard, callback, error)
        finally:
            clear_callback(call)
        ended_ns = shard.now_ns()
        if ended_ns - now_ns > SLOW_CALLBACK_THRESHOLD_NS:
            self.lag_monitor.record_slow_callback(callback, now_ns, ended_ns)
        return ended_ns

    def _commit(self, timer: Timer, shard: TimerShard, now_ns: int, sequence_limit: int) -> Timer | None:
        """Return the call to invoke (`timer`, or a copy if it has a schedule), or None if it must not run now."""
        self.consecutive_run_count += 1
        if (
            timer.deadline_ns < now_ns - LAG_WARNING_THRESHOLD_NS
            and now_ns >= self.next_lag_warning_ns
            and not timer.scheduled_in_past
            and self.lag_monitor.log_warning(timer.deadline_ns, now_ns, self.consecutive_run_count, shard.clock is None)
        ):
            self.next_lag_warning_ns = add_saturating(now_ns, LAG_WARNING_INTERVAL_NS)
        if isinstance(timer, ExtendedTimer):
            extended = timer
            if extended.schedule is not None:
                return self._commit_with_schedule(extended, shard, now_ns, sequence_limit)
        return timer if shard.commit_one_shot(timer, now_ns, sequence_limit) else None

    def _commit_with_schedule(
        self, timer: ExtendedTimer, shard: TimerShard, now_ns: int, sequence_limit: int
    ) -> Timer | None:
        schedule = timer.schedule
        if schedule.wall_clock is not None:
            self.apply_clock_step()  # the timer would run early if the clock had stepped back during this pass
        if not shard.mark_running(timer, now_ns, sequence_limit, self.uses_executor):
            return None
        if timer.was_reset:
            timer.was_reset = False
            schedule.apply_reset(timer.deadline_ns)
        missed_count = schedule.begin_attempt(now_ns)
        call = None
        if missed_count is not None:
            if schedule.attempt == 1:
                timer.missed_count = missed_count
            call = shard.commit_running(timer, schedule.runs_once, now_ns)
        if call is None:
            shard.reschedule_running(timer, schedule.get_deadline_ns(), True)
        return call

    def fail_attempt(self, timer: Timer, shard: TimerShard, callback: object, error: BaseException) -> None:
        """Report or propagate `error`. In either case, complete the attempt."""
        try:
            if self.should_propagate(timer, error):
                raise error
            shard.record_failure()
            if self.on_error is None or timer.callback_kind == HANDLE:
                self.report_error(timer, get_callback_name(callback), error)
                return
            try:
                self.on_error(timer, error)
            except BaseException as handler_error:
                if self.should_propagate(timer, handler_error):
                    raise
                self.report_error(timer, get_callback_name(self.on_error), handler_error)
        finally:
            self.complete_attempt(timer, shard, error)

    def complete_attempt(self, timer: Timer, shard: TimerShard, error: BaseException | None) -> None:
        """If `timer` has a schedule, move it to its retry or its next occurrence, or finish it."""
        if not isinstance(timer, ExtendedTimer):
            return
        extended = timer
        if extended.schedule is not None:
            deadline_ns = extended.schedule.end_attempt(error, shard.now_ns())
            # An occurrence that was due when this pass began keeps its sequence, and so runs in this pass. A retry or
            # a later occurrence gets a new sequence.
            keep_sequence = extended.schedule.override_deadline_ns is None and deadline_ns <= shard.pass_started_ns
            shard.reschedule_running(extended, deadline_ns, keep_sequence)

    # Wakeups

    def get_next_wakeup_ns(self) -> int:
        wakeup_ns = NEVER
        for shard in self.shards:
            wakeup_ns = min(wakeup_ns, shard.get_next_wakeup_ns())
        if self.polls_wall_clock and self.shard.wall_clock_timers:
            wakeup_ns = min(wakeup_ns, add_saturating(self.shard.now_ns(), WALL_CLOCK_POLL_INTERVAL_NS))
        return wakeup_ns

    def rearm(self) -> int:
        """Set the alarm for the next wakeup, and return its time."""
        if self.shard.wall_clock_timers:
            self.apply_clock_step()
        self.wakeup.resume_requests()  # before the scan, so that a timer added during it requests its own wakeup
        wakeup_ns = self.get_next_wakeup_ns()
        if wakeup_ns > self.shard.now_ns():
            self.consecutive_run_count = 0
        if wakeup_ns > self.shard.pass_started_ns:  # a backlog left by the last pass is not delayed
            wakeup_ns = max(wakeup_ns, self.coalesce_until_ns)
        self.wakeup.request_wakeup(wakeup_ns)
        return wakeup_ns

    # The wall clock

    def track_wall_clock(self) -> WallClockOffset:
        """Ensure that clock steps are detected, and return the refreshed offset. Call before adding a timer on it."""
        if not self.is_watching_clock:
            self.watch_clock_changes()
            self.is_watching_clock = True
        self.apply_clock_step()
        if self.polls_wall_clock:
            next_poll_ns = add_saturating(self.shard.now_ns(), WALL_CLOCK_POLL_INTERVAL_NS)
            if next_poll_ns < self.wakeup.rearm_threshold_ns:
                self.wakeup.request_wakeup(next_poll_ns)
        return self.wall_clock

    def apply_clock_step(self) -> None:
        """If the wall clock has stepped, recompute the deadlines of the timers that follow it."""
        if not self.wall_clock.refresh_offset():
            return
        now_ns = self.shard.now_ns()
        for timer in self.shard.wall_clock_timers.copy():
            # A timer that is running or was reset is skipped: it applies the step when its attempt ends or begins.
            if not timer.was_reset and self.shard.mark_running(timer, NEVER, NO_SEQUENCE_LIMIT, False):
                timer.schedule.apply_clock_step(now_ns)
                deadline_ns = timer.schedule.get_deadline_ns()
                timer.scheduled_in_past = deadline_ns < now_ns
                self.shard.reschedule_running(timer, deadline_ns, True)
