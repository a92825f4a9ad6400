cimport cython

from tickwheel._core.heap cimport TimerHeap
from tickwheel._core.sorted_batch cimport SortedBatch
from tickwheel._core.timer cimport Timer

cdef long long NEVER
cdef int NOT_QUEUED, PARKED, NEXT_PASS, FIRST_LEVEL_SLOT
cdef int CASCADE_THRESHOLD, CASCADE_STEP_SIZE, MIN_SLOT_CAPACITY, MIN_SORT_BATCH_SIZE

@cython.final
cdef class Level:
    cdef readonly int shift, offset, slot_count, occupied_count
    cdef readonly Level upper

@cython.final
cdef class Slot:
    cdef readonly list timers
    cdef readonly int count, index
    cdef readonly long long earliest_ns
    cdef readonly Level level
    cdef bint needs_cascade
    cdef int trim_capacity(self) except -1
    cdef long long get_cascade_time_ns(self) noexcept

@cython.final
cdef class TimingWheel:
    cdef readonly list slots, levels
    cdef list cascading_slots
    cdef readonly bytearray occupied
    cdef Level lowest_level
    cdef readonly long long cursor_ns, earliest_ns, cascade_time_ns, tick_mask
    cdef Slot earliest_slot
    cdef bint is_earliest_stale

    cdef void advance_cursor(self, long long now_ns) noexcept
    @cython.locals(level=Level, slot=Slot, target_ns=cython.longlong, slot_index=int)
    cdef int insert(self, Timer timer) except -1
    cdef int append_to_slot(self, Timer timer, Slot slot) except -1
    @cython.locals(slot=Slot, last=Timer)
    cdef int remove(self, Timer timer) except -1
    cdef int _mark_slot_empty(self, Slot slot) except -1
    @cython.locals(level=Level)
    cdef int refresh_earliest(self) except -1
    @cython.locals(slot=Slot, slot_index=int, start=int, end=int, cursor_span=cython.longlong)
    cdef _scan_level(self, Level level)
    @cython.locals(timer=Timer, timers_to_sort=list, index=int, count=int, tick_end_ns=cython.longlong)
    cdef int expire_slot(self, Slot slot, TimerHeap current_tick_heap, SortedBatch sorted_batch) except -1
    @cython.locals(slot=Slot, source=Slot, timer=Timer, move_count=int)
    cdef int cascade_step(self) except -1
