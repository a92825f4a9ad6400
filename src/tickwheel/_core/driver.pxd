cimport cython

from tickwheel._core.callables cimport is_coroutine_function
from tickwheel._core.heap cimport precedes
from tickwheel._core.shard cimport TimerShard
from tickwheel._core.timer cimport ExtendedTimer, Timer, add_saturating, clear_callback, invoke_callback
from tickwheel._core.wakeup cimport WakeupController

# CPython has no API to reset a per-object lock. Py_BEGIN_ALLOW_THREADS releases the critical sections that this
# thread holds, and Py_END_ALLOW_THREADS acquires them again, so the reset cannot corrupt one of them.
cdef extern from *:
    """
    #ifdef Py_GIL_DISABLED
    #define reset_lock(op) do { Py_BEGIN_ALLOW_THREADS (op)->ob_mutex = (PyMutex){0}; Py_END_ALLOW_THREADS } while (0)
    #else
    #define reset_lock(op) ((void)(op))
    #endif
    """
    void reset_lock(object guarded)

cdef long long NEVER, NO_SEQUENCE_LIMIT, NOT_RUN, WALL_CLOCK_POLL_INTERVAL_NS
cdef long long LAG_WARNING_THRESHOLD_NS, LAG_WARNING_INTERVAL_NS, SLOW_CALLBACK_THRESHOLD_NS
cdef int COROUTINE, HANDLE, IN_EXECUTOR_QUEUE, PARKED

cdef class TimerDriver:
    cdef readonly TimerShard shard
    cdef readonly list shards
    cdef readonly WakeupController wakeup
    cdef readonly object wall_clock
    cdef public object on_error, loop, run_token
    cdef object __weakref__
    cdef object lag_monitor, thread_local, geometry, shard_counter
    cdef public bint uses_executor, polls_wall_clock
    cdef readonly bint is_running
    cdef bint is_watching_clock
    cdef readonly long long wakeup_count
    cdef long long consecutive_run_count, next_lag_warning_ns, coalesce_until_ns

    cdef TimerShard get_thread_shard(self)
    @cython.locals(shard=TimerShard, timer=Timer, started_ns=cython.longlong, now_ns=cython.longlong,
                   ended_ns=cython.longlong, run_count=cython.longlong)
    cpdef long long run_pass(self, long long budget_ns) except -1
    @cython.locals(shard=TimerShard, first=Timer, timer=Timer)
    cdef Timer _peek_due(self, long long started_ns, long long now_ns, bint from_executor_queue)
    @cython.locals(call=Timer, ended_ns=cython.longlong)
    cdef long long _run_timer(self, Timer timer, TimerShard shard, long long now_ns,
                              long long sequence_limit) except? -2
    @cython.locals(extended=ExtendedTimer)
    cdef Timer _commit(self, Timer timer, TimerShard shard, long long now_ns, long long sequence_limit)
    cdef Timer _commit_with_schedule(self, ExtendedTimer timer, TimerShard shard, long long now_ns,
                                     long long sequence_limit)
    @cython.locals(extended=ExtendedTimer, deadline_ns=cython.longlong, keep_sequence=bint)
    cpdef complete_attempt(self, Timer timer, TimerShard shard, object error)
    @cython.locals(timer=ExtendedTimer)
    cpdef apply_clock_step(self)
    @cython.locals(shard=TimerShard, wakeup_ns=cython.longlong)
    cpdef long long get_next_wakeup_ns(self) except? -1
    @cython.locals(wakeup_ns=cython.longlong)
    cpdef long long rearm(self) except? -1
    @cython.locals(timer=Timer, shard=TimerShard, count_before_scan=cython.longlong)
    cpdef bint run_from_executor_queue(self) except -1
    @cython.locals(shard=TimerShard, count=cython.longlong)
    cdef long long _count_deferred_dispatches(self) except -1
    cpdef Timer commit_parked(self, Timer timer, long long sequence)
    @cython.locals(shard=TimerShard)
    cpdef long long close(self) except -1
    cpdef fail_attempt(self, Timer timer, TimerShard shard, object callback, object error)
