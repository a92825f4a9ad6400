cimport cython
from cpython.time cimport monotonic_ns

from tickwheel._core.histogram cimport Histogram
from tickwheel._core.key_index cimport KeyIndex
from tickwheel._core.timer cimport ExtendedTimer, ShardBase, Timer, add_saturating, clear_callback, copy_call
from tickwheel._core.timer_queue cimport TimerQueue
from tickwheel._core.wakeup cimport WakeupController

cdef extern from "pythread.h":
    unsigned long get_ident "PyThread_get_thread_ident" ()

cdef long long NEVER, NO_NEXT_RUN
cdef int PENDING, RUNNING, DONE, CANCELLED, IN_EXECUTOR_QUEUE, HANDLE

cdef class TimerShard(ShardBase):
    cdef readonly TimerQueue queue
    cdef readonly KeyIndex key_index
    cdef readonly Histogram lateness
    cdef readonly set wall_clock_timers
    cdef WakeupController wakeup
    cdef list deferred_updates
    cdef bint is_mutating
    cdef public bint has_event_loop, disable_gc_tracking
    cdef public object clock, check_thread_affinity
    cdef public unsigned long owner_thread_id
    cdef public long long max_pending
    cdef readonly long long pending_count, fired_count, cancelled_count, failed_count, deferred_dispatch_count
    cdef readonly long long sequence_limit, pass_started_ns
    cdef long long next_sequence, prioritized_count

    cpdef long long now_ns(self) except? -1
    @cython.locals(replaced=Timer)
    cdef int add(self, Timer timer, long long deadline_ns, long long now_ns) except -1
    cdef int _reject_unless_replacing(self, Timer timer) except -1
    cdef Timer _add_to_indexes(self, ExtendedTimer timer)
    cdef Timer find(self, object key)
    cpdef bint cancel(self, Timer timer) except -1
    @cython.locals(extended=ExtendedTimer)
    cdef bint reset(self, Timer timer, long long delay_ns) except -1
    @cython.final
    cdef inline int _check_thread(self, Timer timer) except -1
    @cython.locals(extended=ExtendedTimer)
    @cython.final
    cdef inline bint _deactivate_timer(self, Timer timer, int final_state) except -1

    cdef int begin_pass(self, long long now_ns) except -1
    cdef Timer peek_due(self, long long started_ns, long long now_ns)
    cdef Timer peek_executor_queue(self)
    @cython.final
    cdef inline bint _is_still_due(self, Timer timer, long long now_ns, long long sequence_limit) noexcept
    cdef bint defer_dispatch(self, Timer timer, int location, long long now_ns) except -1
    cdef bint commit_one_shot(self, Timer timer, long long now_ns, long long sequence_limit) except -1
    @cython.final
    cdef inline int _record_run(self, Timer timer, long long now_ns) except -1
    cdef bint mark_running(self, ExtendedTimer timer, long long now_ns, long long sequence_limit,
                           bint from_executor_queue) except -1
    @cython.locals(call=Timer)
    cdef Timer commit_running(self, ExtendedTimer timer, bint is_last_run, long long now_ns)
    cdef reschedule_running(self, ExtendedTimer timer, long long deadline_ns, bint keep_sequence)
    cdef int record_failure(self) except -1
    cdef int advance_wheel(self, long long now_ns) except -1
    cdef long long get_next_wakeup_ns(self) except? -1
    @cython.locals(timer=Timer)
    cdef long long close(self) except -1

    cdef _update_position(self, Timer timer, long long deadline_ns, long long now_ns)
    @cython.final
    cdef inline int _end_mutation(self) except -1
    cdef int _apply_deferred_updates(self) except -1
