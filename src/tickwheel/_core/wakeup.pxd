cimport cython

cdef long long NEVER

@cython.final
cdef class WakeupController:
    cdef object set_alarm
    cdef readonly long long armed_deadline_ns, rearm_threshold_ns, slack_ns
    cpdef void suspend_requests(self) noexcept
    cpdef int resume_requests(self) except -1
    cpdef int request_wakeup(self, long long deadline_ns) except -1
    @cython.locals(deadline_ns=cython.longlong)
    cdef _sync_alarm(self)
