cimport cython

from tickwheel._core.heap cimport TimerHeap, precedes
from tickwheel._core.timer cimport Timer

cdef int IN_SORTED_BATCH, NOT_QUEUED, MAX_INSERTION_DISTANCE

@cython.final
cdef class SortedBatch:
    cdef readonly list timers
    cdef readonly int head, count
    cdef Timer peek(self)
    cdef int remove(self, Timer timer) except -1
    @cython.locals(timer=Timer, batch=list, count=int, index=int, shifted_index=int)
    cdef int fill(self, list timers, TimerHeap overflow_heap) except -1

@cython.locals(timer=Timer, first=Timer, min_key=cython.longlong, max_key=cython.longlong,
               min_sequence=cython.longlong, max_sequence=cython.longlong, by_sequence=bint, size=Py_ssize_t,
               bucket=Py_ssize_t, shift=int, bucket_starts="int[::1]")
cdef list bucket_sort_timers(list timers)
