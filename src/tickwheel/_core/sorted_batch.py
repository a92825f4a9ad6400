# cython: boundscheck=False, wraparound=False
"""Sorts the timers of a dense tick once, in linear time, which costs far less than popping each from a heap."""

from __future__ import annotations

from array import array
from typing import TYPE_CHECKING, Any

from tickwheel._core.constants import IN_SORTED_BATCH, NOT_QUEUED

if TYPE_CHECKING:
    import cython

    from tickwheel._core.heap import TimerHeap
    from tickwheel._core.timer import Timer
else:
    from tickwheel._core import cython_shim as cython

if not cython.compiled:
    from tickwheel._core.heap import precedes

MAX_INSERTION_DISTANCE = 12  # keeps the insertion sort linear: a timer that must move this far goes to a heap instead


class SortedBatch:
    """`timers[head:]` is in dispatch order and holds `count` timers. A removed timer's entry becomes None."""

    def __init__(self) -> None:
        self.timers: list[Any] = []
        self.head = 0
        self.count = 0

    def peek(self) -> Timer | None:
        if not self.count:
            return None
        while self.timers[self.head] is None:
            self.head += 1
        return self.timers[self.head]  # type: ignore[no-any-return]

    def remove(self, timer: Timer) -> None:
        timer.location = NOT_QUEUED
        self.timers[timer.index] = None
        self.count -= 1
        if not self.count:
            self.timers = []

    def fill(self, timers: list[Timer], overflow_heap: TimerHeap) -> None:
        """Sort `timers` into this batch, which must be empty: a bucket sort, then a bounded insertion sort."""
        batch = bucket_sort_timers(timers)
        count = 0
        for timer in batch:
            index = count
            while index and count - index < MAX_INSERTION_DISTANCE and precedes(timer, batch[index - 1], False):
                index -= 1
            if count - index == MAX_INSERTION_DISTANCE:
                overflow_heap.push(timer)
                continue
            for shifted_index in range(count, index, -1):
                batch[shifted_index] = batch[shifted_index - 1]
            batch[index] = timer
            count += 1
        del batch[count:]
        for index in range(count):
            timer = batch[index]
            timer.location = IN_SORTED_BATCH
            timer.index = index
        self.timers = batch
        self.head = 0
        self.count = count


def bucket_sort_timers(timers: list[Timer]) -> list[Any]:
    """Counting sort into at most `len(timers)` buckets, each of which is left unsorted. Overwrites `timer.index`.

    The sort key is `deadline_ns`, or `sequence` if all deadlines are equal.
    """
    first = timers[0]
    min_key = max_key = first.deadline_ns
    min_sequence = max_sequence = first.sequence
    for timer in timers:
        min_key = min(min_key, timer.deadline_ns)
        max_key = max(max_key, timer.deadline_ns)
        min_sequence = min(min_sequence, timer.sequence)
        max_sequence = max(max_sequence, timer.sequence)
    by_sequence = min_key == max_key
    if by_sequence:
        min_key = min_sequence
        max_key = max_sequence

    size = len(timers)
    shift = 1  # not 0, so that the difference of two shifted keys cannot overflow 64 bits
    while (max_key >> shift) - (min_key >> shift) >= size:
        shift += 1

    bucket_starts = array("i", bytes(4 * size + 4))
    for timer in timers:
        timer.index = ((timer.sequence if by_sequence else timer.deadline_ns) >> shift) - (min_key >> shift)
        bucket_starts[timer.index + 1] += 1
    for bucket in range(size):
        bucket_starts[bucket + 1] += bucket_starts[bucket]

    batch: list[Any] = [None] * size
    for timer in timers:
        batch[bucket_starts[timer.index]] = timer
        bucket_starts[timer.index] += 1
    return batch
