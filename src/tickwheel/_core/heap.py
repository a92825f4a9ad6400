# cython: boundscheck=False, wraparound=False
"""A binary heap of timers with O(log n) removal of any member. It orders the few timers that are about to run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tickwheel._core.constants import NOT_QUEUED

if TYPE_CHECKING:
    from tickwheel._core.timer import Timer


def precedes(first: Timer, second: Timer, by_priority: bool) -> bool:
    """The dispatch order: higher priority (if `by_priority`), then earlier deadline, then lower sequence."""
    if by_priority and first.priority != second.priority:
        return first.priority > second.priority
    if first.deadline_ns == second.deadline_ns:
        return first.sequence < second.sequence
    return first.deadline_ns < second.deadline_ns


class TimerHeap:
    """For each member, `timer.location == location` and `timers[timer.index] is timer`."""

    def __init__(self, location: int, by_priority: bool) -> None:
        self.timers: list[Timer] = []
        self.location = location
        self.by_priority = by_priority

    def peek(self) -> Timer | None:
        return self.timers[0] if self.timers else None

    def push(self, timer: Timer) -> None:
        timer.location = self.location
        self.timers.append(timer)
        self._sift_up(timer, len(self.timers) - 1)

    def remove(self, timer: Timer) -> None:
        timer.location = NOT_QUEUED
        timers = self.timers
        last = timers.pop()
        if last is timer:
            return
        # Move the hole down to a leaf, then sift `last` up from there: half the comparisons of sifting `last` down.
        size = len(timers)
        hole_index = timer.index
        child_index = 2 * hole_index + 1
        while child_index < size:
            if child_index + 1 < size:
                # Branchless, because a branch on this comparison would be mispredicted half the time.
                child_index += precedes(timers[child_index + 1], timers[child_index], self.by_priority)
            child = timers[child_index]
            timers[hole_index] = child
            child.index = hole_index
            hole_index = child_index
            child_index = 2 * hole_index + 1
        self._sift_up(last, hole_index)

    def _sift_up(self, timer: Timer, hole_index: int) -> None:
        timers = self.timers
        while hole_index:
            parent_index = (hole_index - 1) >> 1
            parent = timers[parent_index]
            if not precedes(timer, parent, self.by_priority):
                break
            timers[hole_index] = parent
            parent.index = hole_index
            hole_index = parent_index
        timers[hole_index] = timer
        timer.index = hole_index
