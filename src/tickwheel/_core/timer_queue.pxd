cimport cython

from tickwheel._core.heap cimport TimerHeap, precedes
from tickwheel._core.sorted_batch cimport SortedBatch
from tickwheel._core.timer cimport Timer
from tickwheel._core.timing_wheel cimport Slot, TimingWheel

cdef long long NEVER
cdef int PENDING, RUNNING
cdef int IN_SORTED_BATCH, IN_EXECUTOR_QUEUE, IN_PRIORITY_HEAP, IN_CURRENT_TICK_HEAP
cdef int NOT_QUEUED, PARKED, NEXT_PASS, FIRST_LEVEL_SLOT

@cython.final
cdef class TimerQueue:
    cdef readonly TimingWheel wheel
    cdef readonly TimerHeap current_tick_heap, priority_heap, executor_queue
    cdef readonly SortedBatch sorted_batch
    cdef Slot parked_slot, next_pass_slot

    @cython.locals(slot=Slot)
    cdef update_position(self, Timer timer, long long deadline_ns, long long now_ns)
    cdef int defer_dispatch(self, Timer timer, int location) except -1
    cdef int _remove(self, Timer timer) except -1
    cdef int begin_pass(self) except -1
    @cython.locals(timer=Timer)
    cdef Timer peek_due(self, long long cutoff_ns, long long sequence_limit, bint by_priority)
    @cython.locals(timer=Timer, limit_ns=cython.longlong)
    cdef Timer _peek_earliest_due(self, long long cutoff_ns)
    @cython.locals(heap_timer=Timer, batch_timer=Timer)
    cdef Timer _peek_current_tick(self)
    cdef int advance_wheel(self, long long now_ns) except -1
    @cython.locals(timer=Timer, wakeup_ns=cython.longlong)
    cdef long long get_next_wakeup_ns(self) except *
    cdef list list_timers(self)
