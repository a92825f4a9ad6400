cimport cython

from tickwheel._core.driver cimport TimerDriver
from tickwheel._core.timer cimport Timer, add_saturating, parse_delay_ns, to_seconds
from tickwheel.aio._handles cimport add_handle
from tickwheel.aio._running_loop cimport get_running_driver, get_running_task

cdef int CREATED, ACTIVE, EXPIRING, EXPIRED, FINISHED
cdef object _COMPUTE_FROM_DEADLINE, _enter_callback, _expire_callback, call_in_coroutine
cdef object _EXHAUSTED_ITERATOR, _COMPLETED

@cython.final
cdef class _CompletedAwaitable:
    pass

@cython.final
cdef class Timeout:
    cdef TimerDriver _driver
    cdef Timer _timer
    cdef object _soon_handle, _task, _when
    cdef long long _deadline_ns
    cdef Py_ssize_t _cancelling_on_entry
    cdef int _state
    cdef object __weakref__
    cdef int _set_deadline(self, object when) except -1
    cdef int _set_delay(self, object delay) except -1
    cdef int _check_active(self) except -1
    cdef _arm(self)
    cdef int _disarm(self) except -1
    cdef int _on_enter(self) except -1
    cdef _on_exit(self, object error)

cpdef Timeout _enter_timeout(Timeout manager)
@cython.locals(manager=Timeout)
cpdef Timeout timeout(object delay)
