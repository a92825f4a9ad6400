cimport cython
from cpython.contextvars cimport PyContext_CopyCurrent as copy_context

from tickwheel._core.callables cimport is_coroutine_function
from tickwheel._core.driver cimport TimerDriver
from tickwheel._core.shard cimport TimerShard
from tickwheel._core.timer cimport (
    ExtendedTimer, Timer, add_saturating, capture_context, parse_delay_ns, set_callback, to_seconds
)

cdef extern from "Python.h":
    void gc_untrack "PyObject_GC_UnTrack" (Timer timer)

cdef int COROUTINE

cdef class SchedulerBase:
    cdef public TimerDriver _driver
    cdef object __weakref__
    cdef TimerDriver _get_driver(self)
    cdef TimerShard _get_thread_shard(self)

@cython.locals(timer=Timer, extended=ExtendedTimer)
cdef Timer create_timer(TimerShard shard, object fn, tuple args, object key, object priority, object schedule)
cdef Timer add_timer(TimerDriver driver, Timer timer, long long deadline_ns)
cdef object create_recurring_schedule(TimerDriver driver, object recurrence, object retry)
cdef object parse_monotonic_time_ns(object when, double now_seconds)
