cimport cython
from cpython.object cimport PyObject

from tickwheel._core.driver cimport TimerDriver
from tickwheel._core.scheduler_base cimport SchedulerBase
from tickwheel._core.shard cimport TimerShard

cdef extern from "Python.h":
    PyObject *PyThreadState_GetDict()

cdef bint IS_PYTHON_311
cdef object get_running_loop, current_task, _tasks_by_loop, _cached_driver_ref

cpdef TimerDriver get_running_driver()
cdef object get_running_task(object loop)

cdef class RunningLoopScheduler(SchedulerBase):
    cdef TimerDriver _get_driver(self)
    cdef TimerShard _get_thread_shard(self)
