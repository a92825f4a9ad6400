cimport cython

from tickwheel._core.timer cimport Timer

cdef int NOT_QUEUED

cdef bint precedes(Timer first, Timer second, bint by_priority) noexcept

@cython.final
cdef class TimerHeap:
    cdef readonly list timers
    cdef int location
    cdef bint by_priority
    cdef Timer peek(self)
    cdef int push(self, Timer timer) except -1
    @cython.locals(last=Timer, child=Timer, hole_index=Py_ssize_t, child_index=Py_ssize_t, size=Py_ssize_t)
    cdef remove(self, Timer timer)
    @cython.locals(parent=Timer, parent_index=Py_ssize_t)
    cdef int _sift_up(self, Timer timer, Py_ssize_t hole_index) except -1
