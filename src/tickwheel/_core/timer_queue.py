"""Returns due timers in exact dispatch order. It takes no lock and never changes `Timer.state`.

A timer waits in a slot of `wheel`. When its tick is reached, it moves to `current_tick_heap` or `sorted_batch`. It
then passes through `priority_heap` only if priorities are in use.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tickwheel._core.constants import (
    FIRST_LEVEL_SLOT,
    IN_CURRENT_TICK_HEAP,
    IN_EXECUTOR_QUEUE,
    IN_PRIORITY_HEAP,
    IN_SORTED_BATCH,
    NEXT_PASS,
    NOT_QUEUED,
    PARKED,
    PENDING,
    RUNNING,
)
from tickwheel._time.units import NEVER

if TYPE_CHECKING:
    import cython

    from tickwheel._core.timer import Timer
else:
    from tickwheel._core import cython_shim as cython

if not cython.compiled:
    from tickwheel._core.heap import TimerHeap, precedes
    from tickwheel._core.sorted_batch import SortedBatch
    from tickwheel._core.timing_wheel import TimingWheel


class TimerQueue:
    def __init__(self, tick_bits: int, level_bits: tuple[int, ...]) -> None:
        self.wheel = TimingWheel(tick_bits, level_bits)
        self.current_tick_heap = TimerHeap(IN_CURRENT_TICK_HEAP, by_priority=False)
        self.sorted_batch = SortedBatch()
        self.priority_heap = TimerHeap(IN_PRIORITY_HEAP, by_priority=True)
        self.executor_queue = TimerHeap(IN_EXECUTOR_QUEUE, by_priority=True)  # due, and waiting for an executor job
        self.parked_slot = self.wheel.slots[PARKED]
        self.next_pass_slot = self.wheel.slots[NEXT_PASS]

    def update_position(self, timer: Timer, deadline_ns: int, now_ns: int) -> None:
        """Set the deadline of `timer`, and insert, move, park or remove it according to that and to its state.

        `now_ns` only advances the wheel's cursor. A caller that has not read the clock passes 0.
        """
        awaits_deadline = timer.state == PENDING and deadline_ns != NEVER
        if awaits_deadline and timer.location >= FIRST_LEVEL_SLOT:
            slot = self.wheel.slots[timer.location]
            if deadline_ns >= slot.earliest_ns:
                timer.deadline_ns = deadline_ns  # moved lazily: it is reinserted when the slot expires
                return
        self._remove(timer)
        timer.deadline_ns = deadline_ns
        if awaits_deadline:
            self.wheel.advance_cursor(now_ns)
            self.wheel.insert(timer)
        elif timer.state <= RUNNING:
            self.wheel.append_to_slot(timer, self.parked_slot)

    def defer_dispatch(self, timer: Timer, location: int) -> None:
        """Move a due timer to `location`: IN_EXECUTOR_QUEUE, NEXT_PASS or PARKED."""
        self._remove(timer)
        if location == IN_EXECUTOR_QUEUE:
            self.executor_queue.push(timer)
        else:
            self.wheel.append_to_slot(timer, self.next_pass_slot if location == NEXT_PASS else self.parked_slot)

    def _remove(self, timer: Timer) -> None:
        if timer.location > NOT_QUEUED:
            self.wheel.remove(timer)
        elif timer.location == IN_SORTED_BATCH:
            self.sorted_batch.remove(timer)
        elif timer.location == IN_CURRENT_TICK_HEAP:
            self.current_tick_heap.remove(timer)
        elif timer.location == IN_PRIORITY_HEAP:
            self.priority_heap.remove(timer)
        elif timer.location == IN_EXECUTOR_QUEUE:
            self.executor_queue.remove(timer)

    def begin_pass(self) -> None:
        """Requeue the timers that the previous dispatch pass postponed."""
        if self.next_pass_slot.count:
            self.wheel.expire_slot(self.next_pass_slot, self.current_tick_heap, self.sorted_batch)

    def peek_due(self, cutoff_ns: int, sequence_limit: int, by_priority: bool) -> Timer | None:
        """The next timer to run among those due by `cutoff_ns`. It stays in the queue.

        Timers with `sequence >= sequence_limit` are postponed to the next pass.
        """
        while True:
            timer = self._peek_earliest_due(cutoff_ns)
            if by_priority or self.priority_heap.timers:
                while timer is not None:
                    self._remove(timer)
                    self.priority_heap.push(timer)
                    timer = self._peek_earliest_due(cutoff_ns)
                timer = self.priority_heap.peek()
            if timer is None or timer.sequence < sequence_limit:
                return timer
            self.defer_dispatch(timer, NEXT_PASS)

    def _peek_current_tick(self) -> Timer | None:
        heap_timer = self.current_tick_heap.peek()
        batch_timer = self.sorted_batch.peek()
        if batch_timer is None or (heap_timer is not None and precedes(heap_timer, batch_timer, False)):
            return heap_timer
        return batch_timer

    def _peek_earliest_due(self, cutoff_ns: int) -> Timer | None:
        # A slot is expired only if it may hold the earliest timer, so current_tick_heap stays small during a backlog.
        while True:
            timer = self._peek_current_tick()
            limit_ns = cutoff_ns if timer is None else min(cutoff_ns, timer.deadline_ns)
            if self.wheel.earliest_ns > limit_ns:
                return timer if timer is not None and timer.deadline_ns <= cutoff_ns else None
            if self.wheel.is_earliest_stale:
                self.wheel.refresh_earliest()
            elif self.wheel.earliest_slot is not None:
                self.wheel.advance_cursor(cutoff_ns)
                self.wheel.expire_slot(self.wheel.earliest_slot, self.current_tick_heap, self.sorted_batch)

    def advance_wheel(self, now_ns: int) -> None:
        """Advance the cursor, and run one cascade step if one is due."""
        self.wheel.advance_cursor(now_ns)
        if self.wheel.cascade_time_ns <= now_ns:
            self.wheel.cascade_step()

    def get_next_wakeup_ns(self) -> int:
        """A lower bound on the time of the next deadline or cascade step, or NEVER."""
        if self.priority_heap.timers or self.next_pass_slot.count:
            return 0
        self.wheel.refresh_earliest()
        wakeup_ns = self.wheel.earliest_ns
        if wakeup_ns != NEVER:
            wakeup_ns = min(wakeup_ns, self.wheel.cascade_time_ns)
        timer = self._peek_current_tick()
        return wakeup_ns if timer is None else min(wakeup_ns, timer.deadline_ns)

    def list_timers(self) -> list[Timer]:
        timers = self.current_tick_heap.timers + self.priority_heap.timers + self.executor_queue.timers
        timers += filter(None, self.sorted_batch.timers)
        for slot in self.wheel.slots:
            if slot is not None:
                timers += filter(None, slot.timers)
        return timers
