"""An independently locked set of timers. Every state transition is atomic, and any thread may call any method.

Two kinds of concurrency are handled separately:
- Other threads are excluded by `cython.critical_section`, which costs nothing in a compiled build with a GIL.
- A signal handler or finalizer can re-enter on the same thread, inside a critical section, at any call. So no call
  may separate a test of `timer.state` from its assignment. And while `is_mutating` is set, the queue may be
  inconsistent, so a re-entrant change is appended to `deferred_updates` and applied when the outer change ends.

`clear_callback` (which may run finalizers) and `request_wakeup` (a system call) are called outside critical sections.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tickwheel._core.constants import CANCELLED, DONE, HANDLE, IN_EXECUTOR_QUEUE, PENDING, RUNNING
from tickwheel._core.schedule_state import NO_NEXT_RUN
from tickwheel._errors import TooManyTimers
from tickwheel._time.units import NEVER

if TYPE_CHECKING:
    import cython

    from tickwheel._core.clocks import Clock
    from tickwheel._core.geometry import Geometry
    from tickwheel._core.timer import Timer
    from tickwheel._core.wakeup import WakeupController
else:
    from tickwheel._core import cython_shim as cython

if not cython.compiled:
    from threading import get_ident
    from time import monotonic_ns

    from tickwheel._core.histogram import Histogram
    from tickwheel._core.key_index import KeyIndex
    from tickwheel._core.timer import ExtendedTimer, ShardBase, add_saturating, clear_callback, copy_call
    from tickwheel._core.timer_queue import TimerQueue


class TimerShard(ShardBase):
    """A run is committed at the point after which a cancel can no longer prevent it.

    A timer without a schedule goes from PENDING to DONE in `commit_one_shot`. One with a schedule goes through
    `mark_running`, `commit_running` and `reschedule_running`. Either can become CANCELLED while it is active.
    """

    def __init__(self, geometry: Geometry, wakeup: WakeupController, clock: Clock | None, max_pending: int) -> None:
        self.queue = TimerQueue(geometry.tick_bits, geometry.level_bits)
        self.key_index = KeyIndex()
        self.wall_clock_timers: set[ExtendedTimer] = set()
        self.wakeup = wakeup
        self.clock = clock
        self.max_pending = max_pending
        self.has_event_loop = False  # if set, callbacks run in their caller's context and may be coroutine functions
        self.disable_gc_tracking = False  # set if a thread keeps pending timers alive, so the GC need not visit them
        self.closed = False
        self.is_mutating = False
        self.deferred_updates: list[tuple[Timer, int]] = []  # (timer, deadline_ns)
        # If owner_thread_id is nonzero, a cancel or reset from another thread first calls check_thread_affinity().
        self.owner_thread_id = 0
        self.check_thread_affinity: Any = None
        self.next_sequence = 0
        self.sequence_limit = 0  # next_sequence at the start of the current dispatch pass
        self.pass_started_ns = 0
        self.pending_count = 0
        self.prioritized_count = 0  # active timers with a nonzero priority
        self.fired_count = 0
        self.cancelled_count = 0
        self.failed_count = 0
        self.deferred_dispatch_count = 0  # only increases, so that a reader can detect a concurrent defer_dispatch()
        self.lateness = Histogram()

    def now_ns(self) -> int:
        if self.clock is None:
            return monotonic_ns()
        return self.clock.now_ns()

    # Called by the scheduling methods and by Timer

    def add(self, timer: Timer, deadline_ns: int, now_ns: int) -> None:
        """Activate a new timer, and cancel the active timer with the same key, if any."""
        replaced = None
        with cython.critical_section(self):
            if self.closed:
                raise RuntimeError("the scheduler is closed")
            if self.pending_count >= self.max_pending:
                self._reject_unless_replacing(timer)
            timer.shard = self
            if isinstance(timer, ExtendedTimer):
                replaced = self._add_to_indexes(timer)
            timer.sequence = self.next_sequence
            self.next_sequence += 1
            self.pending_count += 1
            if timer.priority:
                self.prioritized_count += 1
            if replaced is not None and not self._deactivate_timer(replaced, CANCELLED):
                replaced = None
            self._update_position(timer, deadline_ns, now_ns)
        if replaced is not None:
            clear_callback(replaced)
        if deadline_ns < self.wakeup.rearm_threshold_ns:
            try:
                self.wakeup.request_wakeup(deadline_ns)
            except BaseException:
                self.cancel(timer)  # the caller never receives the timer, so it must not run
                raise

    def _reject_unless_replacing(self, timer: Timer) -> None:
        if self.find(timer.key) is None:
            raise TooManyTimers(f"{self.pending_count} timers are pending, and max_pending is {self.max_pending}")

    def _add_to_indexes(self, timer: ExtendedTimer) -> Timer | None:
        """Returns the active timer that `timer` replaces, if any."""
        replaced = None if timer.user_key is None else self.key_index.insert(timer)
        if timer.schedule is not None and timer.schedule.follows_wall_clock:
            self.wall_clock_timers.add(timer)
        return replaced

    def find(self, key: object) -> Timer | None:
        key_hash = hash(key)
        with cython.critical_section(self):
            return None if self.closed else self.key_index.find(key, key_hash)

    def cancel(self, timer: Timer) -> bool:
        self._check_thread(timer)
        with cython.critical_section(self):
            if self.closed or not self._deactivate_timer(timer, CANCELLED):
                return False
        clear_callback(timer)
        return True

    def reset(self, timer: Timer, delay_ns: int) -> bool:
        self._check_thread(timer)
        now_ns = self.now_ns()
        deadline_ns = add_saturating(now_ns, delay_ns)
        with cython.critical_section(self):
            if self.closed or timer.state >= DONE:
                return False
            timer.sequence = self.next_sequence
            self.next_sequence += 1
            timer.scheduled_in_past = False
            if isinstance(timer, ExtendedTimer):
                extended = timer
                extended.was_reset = True  # another thread may be using the schedule, so the driver applies this later
            self._update_position(timer, deadline_ns, now_ns)
        if deadline_ns < self.wakeup.rearm_threshold_ns:
            self.wakeup.request_wakeup(deadline_ns)
        return True

    def _check_thread(self, timer: Timer) -> None:
        if self.owner_thread_id and self.owner_thread_id != get_ident() and timer.callback_kind != HANDLE:
            self.check_thread_affinity()

    def _deactivate_timer(self, timer: Timer, final_state: int) -> bool:
        """Move `timer` to DONE or CANCELLED. Of several racing callers, exactly one gets True."""
        if timer.state >= DONE:
            return False
        timer.state = final_state
        timer.shard = None
        self.pending_count -= 1
        if final_state == CANCELLED:
            self.cancelled_count += 1
        if timer.priority:
            self.prioritized_count -= 1
        if isinstance(timer, ExtendedTimer):
            extended = timer
            if extended.user_key is not None:
                self.key_index.remove(extended)
            if extended in self.wall_clock_timers:
                self.wall_clock_timers.discard(extended)
                if not self.wall_clock_timers:
                    self.wall_clock_timers.clear()  # frees the hash table, which discard() does not
        self._update_position(timer, timer.deadline_ns, 0)
        return True

    # Called by the driver

    def begin_pass(self, now_ns: int) -> None:
        """Start a dispatch pass. A timer scheduled or reset after this call waits for the next pass."""
        with cython.critical_section(self):
            self.sequence_limit = self.next_sequence
            self.pass_started_ns = now_ns
            if not self.is_mutating:
                self.is_mutating = True
                try:
                    self.queue.begin_pass()
                finally:
                    self._end_mutation()

    def peek_due(self, started_ns: int, now_ns: int) -> Timer | None:
        """The next timer of the pass that began at `started_ns`.

        While priorities are in use, the cutoff is `now_ns` instead, so that a high-priority timer that becomes due
        during the pass can overtake the backlog.
        """
        with cython.critical_section(self):
            if self.is_mutating or self.closed:
                return None
            self.is_mutating = True
            try:
                return self.queue.peek_due(
                    now_ns if self.prioritized_count else started_ns, self.sequence_limit, self.prioritized_count > 0
                )
            finally:
                self._end_mutation()

    def peek_executor_queue(self) -> Timer | None:
        with cython.critical_section(self):
            return None if self.closed else self.queue.executor_queue.peek()

    def _is_still_due(self, timer: Timer, now_ns: int, sequence_limit: int) -> bool:
        """The lock is released after a peek, so `timer` may have been cancelled, reset or started since."""
        return (
            timer.state == PENDING
            and timer.sequence < sequence_limit
            and timer.deadline_ns <= now_ns
            and not self.closed
        )

    def defer_dispatch(self, timer: Timer, location: int, now_ns: int) -> bool:
        """Move a due timer to `location`, for an executor job or a task to commit. Until then it can be cancelled."""
        with cython.critical_section(self):
            if self.is_mutating or not self._is_still_due(timer, now_ns, self.sequence_limit):
                return False
            self.deferred_dispatch_count += 1
            self.is_mutating = True
            try:
                self.queue.defer_dispatch(timer, location)
            finally:
                self._end_mutation()
            return True

    def commit_one_shot(self, timer: Timer, now_ns: int, sequence_limit: int) -> bool:
        """Commit the run of a timer without a schedule. If True, the caller must invoke and clear its callback."""
        with cython.critical_section(self):
            if not (self._is_still_due(timer, now_ns, sequence_limit) and self._deactivate_timer(timer, DONE)):
                return False
            self._record_run(timer, now_ns)
            return True

    def _record_run(self, timer: Timer, now_ns: int) -> None:
        self.fired_count += 1
        if not timer.scheduled_in_past:
            self.lateness.record(now_ns - timer.deadline_ns)

    def mark_running(self, timer: ExtendedTimer, now_ns: int, sequence_limit: int, from_executor_queue: bool) -> bool:
        """If True, the caller has exclusive use of `timer.schedule` until it calls `reschedule_running`."""
        with cython.critical_section(self):
            if from_executor_queue and timer.location != IN_EXECUTOR_QUEUE:
                return False  # another job ran the peeked occurrence, and the next one will get its own job
            # The state is tested again so that no call separates the test from the assignment.
            if not self._is_still_due(timer, now_ns, sequence_limit) or timer.state != PENDING:
                return False
            timer.state = RUNNING
            self._update_position(timer, timer.deadline_ns, 0)
            return True

    def commit_running(self, timer: ExtendedTimer, is_last_run: bool, now_ns: int) -> Timer | None:
        """Commit a run and return a copy of its call, or None if `timer` was cancelled or reset since it was marked."""
        with cython.critical_section(self):
            call = copy_call(timer)  # before the test: a signal handler may cancel and clear the timer just after it
            if (
                self.closed
                or timer.state != RUNNING
                or timer.was_reset
                or (is_last_run and not self._deactivate_timer(timer, DONE))
            ):
                return None
            self._record_run(timer, now_ns)
            timer.scheduled_in_past = False
        if is_last_run:
            clear_callback(timer)
        return call

    def reschedule_running(self, timer: ExtendedTimer, deadline_ns: int, keep_sequence: bool) -> None:
        """Return a RUNNING timer to PENDING, or finish it if `deadline_ns` is NO_NEXT_RUN.

        A cancel or reset since `mark_running` takes precedence over `deadline_ns`.
        """
        with cython.critical_section(self):
            if timer.state != RUNNING:
                return
            if timer.was_reset:
                deadline_ns = timer.deadline_ns
            elif deadline_ns == NO_NEXT_RUN:
                self._deactivate_timer(timer, DONE)
            elif not keep_sequence:
                timer.sequence = self.next_sequence
                self.next_sequence += 1
            if timer.state == RUNNING:
                timer.state = PENDING
                self._update_position(timer, deadline_ns, 0)
        if deadline_ns == NO_NEXT_RUN:
            clear_callback(timer)
        elif deadline_ns < self.wakeup.rearm_threshold_ns:
            self.wakeup.request_wakeup(deadline_ns)

    def record_failure(self) -> None:
        with cython.critical_section(self):
            self.failed_count += 1

    def advance_wheel(self, now_ns: int) -> None:
        with cython.critical_section(self):
            if not self.is_mutating:
                self.is_mutating = True
                try:
                    self.queue.advance_wheel(now_ns)
                finally:
                    self._end_mutation()

    def get_next_wakeup_ns(self) -> int:
        with cython.critical_section(self):
            if self.closed:
                return NEVER
            if self.is_mutating:
                return 0  # the queue cannot be read now, and an early wakeup is harmless
            self.is_mutating = True
            try:
                return self.queue.get_next_wakeup_ns()
            finally:
                self._end_mutation()

    def abandon_after_fork(self) -> None:
        """Make every timer inactive without writing to it, which would copy its page and run its finalizers."""
        self.closed = True

    def close(self) -> int:
        """Cancel every active timer, and return the count."""
        with cython.critical_section(self):
            if self.closed:
                return 0
            self.closed = True
            pending_count = self.pending_count
            timers = self.queue.list_timers()
        for timer in reversed(timers):
            with cython.critical_section(self):
                was_active = self._deactivate_timer(timer, CANCELLED)
            if was_active:
                clear_callback(timer)
        return pending_count

    # Re-entrancy. These methods are called inside the critical section.

    def _update_position(self, timer: Timer, deadline_ns: int, now_ns: int) -> None:
        if self.is_mutating or self.deferred_updates:  # earlier deferred updates must be applied first
            self.deferred_updates.append((timer, deadline_ns))
            if not self.is_mutating:
                self._apply_deferred_updates()
            return
        self.is_mutating = True
        try:
            self.queue.update_position(timer, deadline_ns, now_ns)
        finally:
            self._end_mutation()

    def _end_mutation(self) -> None:
        self.is_mutating = False
        if self.deferred_updates:
            self._apply_deferred_updates()

    def _apply_deferred_updates(self) -> None:
        while self.deferred_updates:
            self.is_mutating = True
            try:
                if self.deferred_updates:  # a signal handler may have emptied the list before is_mutating was set
                    timer, deadline_ns = self.deferred_updates.pop(0)
                    self.queue.update_position(timer, deadline_ns, 0)
            finally:
                self.is_mutating = False
