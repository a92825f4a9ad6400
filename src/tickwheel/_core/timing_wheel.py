# cython: boundscheck=False, wraparound=False
"""A hierarchical timing wheel. It stores timers by deadline; `TimerQueue` orders them and `TimerDriver` runs them.

Each level is a ring of slots, and each slot is an unordered array of the timers whose deadlines fall in one span of
time. A slot of level 0 spans one tick, and a slot of any other level spans one rotation of the level below. All spans
are powers of two, so a shift and a mask find the slot, and insertion and removal are O(1).

For example, with a tick of 1 and four slots per rotation, and the cursor at 0:

    level 1, span 4:  |  0-3  |  4-7  |  8-11 | 12-15 |
    level 0, span 1:  |0|1|2|3|4|5|6|7|                   (two rotations; see the last invariant)

A timer due at 5 goes to slot 5 of level 0. Timers due at 9 and 11 are beyond level 0, and share the slot 8-11 of
level 1. So does a timer due at 25, which wraps around the top level.

The wheel does not visit every tick: the cursor jumps to the earliest deadline. At 9, the slot 8-11 expires. The timer
due at 9 leaves the wheel, the one due at 11 cascades to slot 3 (11 mod 8) of level 0, and the one due at 25 returns
to the same slot.

Expiring a very large slot at once would delay the timers that are due. A slot that reaches CASCADE_THRESHOLD is
therefore cascaded early, in steps, during the span before its own.

Invariants:
- `slot.earliest_ns` is a lower bound on the deadlines in the slot. A deadline may be later than the slot's span,
  because a postponed timer stays in its slot until that expires.
- `cursor_ns` never passes an occupied slot, so a position in a ring identifies one span.
- Each level below the top holds two rotations: the spans of the current and the next slot of the level above. The
  second is the room into which the next slot cascades early. The top level is one ring, shared by all its rotations.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tickwheel._core.constants import FIRST_LEVEL_SLOT, NEXT_PASS, NOT_QUEUED, PARKED
from tickwheel._time.units import NEVER

if TYPE_CHECKING:
    from tickwheel._core.heap import TimerHeap
    from tickwheel._core.sorted_batch import SortedBatch
    from tickwheel._core.timer import Timer

CASCADE_THRESHOLD = 2048  # a slot with this many timers is cascaded before it expires
CASCADE_STEP_SIZE = 2048  # timers moved by one cascade_step()
MIN_SORT_BATCH_SIZE = 32  # the timers of a smaller slot go through a heap instead of being sorted
MIN_SLOT_CAPACITY = 16  # unused entries that a slot may always retain


class Level:
    """A ring of `slot_count` slots, each spanning 2**shift ns, that starts at `TimingWheel.slots[offset]`."""

    def __init__(self, shift: int, offset: int, slot_count: int) -> None:
        self.shift = shift
        self.offset = offset
        self.slot_count = slot_count
        self.occupied_count = 0
        self.upper: Level | None = None

    def set_upper(self, upper: Level) -> None:
        self.upper = upper


class Slot:
    """An unordered array of timers. For each of `timers[:count]`, `timers[timer.index] is timer`; the rest are None."""

    def __init__(self, index: int, level: Level | None) -> None:
        self.timers: list[Any] = []
        self.count = 0
        self.index = index  # in TimingWheel.slots
        self.earliest_ns = NEVER
        self.level = level  # None for the PARKED and NEXT_PASS slots
        self.needs_cascade = False

    def trim_capacity(self) -> None:
        if len(self.timers) > 2 * self.count + MIN_SLOT_CAPACITY:
            del self.timers[self.count + (self.count >> 1) :]

    def get_cascade_time_ns(self) -> int:
        """The start of the span before this slot's. From then on, the level below has room for its timers."""
        assert self.level is not None
        return ((self.earliest_ns >> self.level.shift) - 1) << self.level.shift


class TimingWheel:
    def __init__(self, tick_bits: int, level_bits: tuple[int, ...]) -> None:
        self.levels: list[Level] = []
        shift = tick_bits
        offset = FIRST_LEVEL_SLOT
        for level_index, bits in enumerate(level_bits):
            rotation_count = 1 if level_index == len(level_bits) - 1 else 2
            slot_count = rotation_count << bits
            level = Level(shift, offset, slot_count)
            if level_index:
                self.levels[level_index - 1].set_upper(level)
            self.levels.append(level)
            shift += bits
            offset += slot_count
        self.lowest_level = self.levels[0]
        self.tick_mask = (1 << tick_bits) - 1
        self.slots: list[Any] = [None] * offset  # of all levels; each is allocated on first use
        self.slots[PARKED] = Slot(PARKED, None)
        self.slots[NEXT_PASS] = Slot(NEXT_PASS, None)
        self.occupied = bytearray(offset)  # 1 for each slot of a level that holds a timer
        self.cascading_slots: list[Slot] = []  # those with needs_cascade set
        self.cursor_ns = 0
        self.cascade_time_ns = NEVER  # when cascade_step() next has work
        # The slot with the lowest earliest_ns, and that value. While is_earliest_stale, earliest_slot is invalid and
        # earliest_ns is only a lower bound.
        self.earliest_ns = NEVER
        self.earliest_slot: Slot | None = None
        self.is_earliest_stale = False

    def advance_cursor(self, now_ns: int) -> None:
        self.cursor_ns = max(self.cursor_ns, min(now_ns, self.earliest_ns))

    def insert(self, timer: Timer) -> None:
        """Insert `timer` into the lowest level that covers its deadline."""
        target_ns = max(timer.deadline_ns, self.cursor_ns)
        level = self.lowest_level
        while level.upper is not None and (target_ns >> level.upper.shift) - (self.cursor_ns >> level.upper.shift) > 1:
            level = level.upper
        slot_index = level.offset + ((target_ns >> level.shift) & (level.slot_count - 1))
        slot = self.slots[slot_index]
        if slot is None:
            slot = Slot(slot_index, level)
            self.slots[slot_index] = slot
        if not slot.count:
            self.occupied[slot_index] = 1
            level.occupied_count += 1
        self.append_to_slot(timer, slot)
        if timer.deadline_ns < self.earliest_ns:
            self.earliest_ns = timer.deadline_ns
            self.earliest_slot = slot
            self.is_earliest_stale = False
        # The lowest level has nowhere to cascade to, and a slot of the top level may mix several rotations.
        if (
            slot.count >= CASCADE_THRESHOLD
            and not slot.needs_cascade
            and level is not self.lowest_level
            and level.upper is not None
        ):
            slot.needs_cascade = True
            self.cascading_slots.append(slot)
        if slot.needs_cascade:
            self.cascade_time_ns = min(self.cascade_time_ns, slot.get_cascade_time_ns())

    def append_to_slot(self, timer: Timer, slot: Slot) -> None:
        if slot.count < len(slot.timers):
            slot.timers[slot.count] = timer
        else:
            slot.timers.append(timer)
        timer.location = slot.index
        timer.index = slot.count
        slot.count += 1
        slot.earliest_ns = min(slot.earliest_ns, timer.deadline_ns)

    def remove(self, timer: Timer) -> None:
        """Remove `timer` by moving the last timer of its slot into its entry."""
        slot = self.slots[timer.location]
        timer.location = NOT_QUEUED
        slot.count -= 1
        if timer.index != slot.count:
            last = slot.timers[slot.count]
            slot.timers[timer.index] = last
            last.index = timer.index
        slot.timers[slot.count] = None
        if not slot.count:
            self._mark_slot_empty(slot)
        slot.trim_capacity()

    def _mark_slot_empty(self, slot: Slot) -> None:
        slot.count = 0
        slot.earliest_ns = NEVER
        if slot.level is not None:
            self.occupied[slot.index] = 0
            slot.level.occupied_count -= 1
            if slot is self.earliest_slot:
                self.is_earliest_stale = True

    def refresh_earliest(self) -> None:
        """Recompute `earliest_ns` and `earliest_slot` if they are stale."""
        if self.is_earliest_stale:
            self.is_earliest_stale = False
            self.earliest_ns = NEVER
            self.earliest_slot = None
            for level in self.levels:
                if level.occupied_count:
                    self._scan_level(level)

    def _scan_level(self, level: Level) -> None:
        """Visit occupied slots in ring order from the cursor, up to the first that is due in the current rotation."""
        cursor_span = self.cursor_ns >> level.shift
        start = level.offset + (cursor_span & (level.slot_count - 1))
        end = level.offset + level.slot_count
        for _segment in range(2):  # from the cursor to the end of the ring, then from its start to the cursor
            slot_index = self.occupied.find(1, start, end)
            while slot_index >= 0:
                slot = self.slots[slot_index]
                if slot.earliest_ns < self.earliest_ns:
                    self.earliest_ns = slot.earliest_ns
                    self.earliest_slot = slot
                if (slot.earliest_ns >> level.shift) < cursor_span + level.slot_count:
                    return
                slot_index = self.occupied.find(1, slot_index + 1, end)
            end = start
            start = level.offset

    def expire_slot(self, slot: Slot, current_tick_heap: TimerHeap, sorted_batch: SortedBatch) -> None:
        """Empty `slot`. Timers due by the end of the cursor's tick leave the wheel, and the others are reinserted."""
        count = slot.count
        timers_to_sort: list[Timer] | None = [] if count >= MIN_SORT_BATCH_SIZE and not sorted_batch.count else None
        self._mark_slot_empty(slot)
        tick_end_ns = self.cursor_ns | self.tick_mask
        for index in range(count):
            # A timer of a later rotation returns to this slot at an index <= `index`, so no unread entry is lost.
            timer = slot.timers[index]
            slot.timers[index] = None
            if timer.deadline_ns > tick_end_ns:
                self.insert(timer)
            elif timers_to_sort is None:
                current_tick_heap.push(timer)
            else:
                timers_to_sort.append(timer)
        slot.trim_capacity()
        if timers_to_sort:
            sorted_batch.fill(timers_to_sort, current_tick_heap)

    def cascade_step(self) -> None:
        """Reinsert up to CASCADE_STEP_SIZE timers from the earliest slot whose cascade time has been reached."""
        source = None
        for slot in self.cascading_slots:
            if (
                slot.count
                and slot.get_cascade_time_ns() <= self.cursor_ns
                and (source is None or slot.earliest_ns < source.earliest_ns)
            ):
                source = slot
        if source is not None:
            move_count = min(source.count, CASCADE_STEP_SIZE)
            for _move in range(move_count):
                timer = source.timers[source.count - 1]
                self.remove(timer)
                self.insert(timer)
        self.cascade_time_ns = NEVER
        remaining_slots = []
        for slot in self.cascading_slots:
            slot.needs_cascade = slot.count > 0
            if slot.needs_cascade:
                remaining_slots.append(slot)
                self.cascade_time_ns = min(self.cascade_time_ns, slot.get_cascade_time_ns())
        self.cascading_slots = remaining_slots
