cimport cython

from tickwheel._core.driver cimport TimerDriver
from tickwheel._core.timer cimport Timer, add_saturating, parse_delay_ns, set_callback
from tickwheel.aio._running_loop cimport get_running_driver

cdef int HANDLE, PENDING, CANCELLED
cdef object _noop

@cython.final
cdef class SleepFuture(Timer):
    cdef object loop, cancel_message
    cdef public bint _asyncio_future_blocking
    cdef bint was_awaited

@cython.locals(sleep_future=SleepFuture)
cpdef SleepFuture create_sleep_future(object delay)
