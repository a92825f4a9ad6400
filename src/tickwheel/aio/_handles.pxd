cimport cython

from tickwheel._core.driver cimport TimerDriver
from tickwheel._core.timer cimport Timer, add_saturating, capture_context, parse_delay_ns, set_callback

cdef int HANDLE

@cython.locals(timer=Timer)
cdef Timer add_handle(TimerDriver driver, long long deadline_ns, long long now_ns, object callback, tuple args,
                      object context)

@cython.final
cdef class LoopTimers:
    cdef TimerDriver driver
    cdef public bint debug
    cdef int _check_call(self, object delay_or_when, str none_message, object callback) except -1
