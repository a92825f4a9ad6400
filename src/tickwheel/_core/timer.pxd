cimport cython
from cpython.contextvars cimport PyContext_CopyCurrent as copy_context

cdef long long NEVER, NS_PER_SECOND
cdef int DONE, CANCELLED, HANDLE, NOT_QUEUED
cdef object _EMPTY_CONTEXT

cdef class Timer

cdef class ShardBase:
    cdef readonly bint closed
    cpdef long long now_ns(self) except? -1
    cpdef bint cancel(self, Timer timer) except -1
    cdef bint reset(self, Timer timer, long long delay_ns) except -1

# 96 bytes, including the object and GC headers. A C method would add a vtable pointer, so the helpers are functions.
cdef class Timer:
    cdef ShardBase shard
    cdef readonly object callback
    cdef object args
    cdef readonly object context
    cdef readonly long long deadline_ns, sequence
    cdef readonly int location, index, priority
    cdef readonly unsigned char state, callback_kind, has_single_arg, scheduled_in_past

@cython.final
cdef class ExtendedTimer(Timer):
    cdef object user_key, key_hash, schedule
    cdef ExtendedTimer next_in_chain
    cdef long long missed_count
    cdef bint was_reset

@cython.locals(seconds=double)
cdef long long parse_delay_ns(object delay) except? -1
cdef long long add_saturating(long long time_ns, long long delay_ns) noexcept
cdef double to_seconds(long long time_ns) noexcept
cdef int set_callback(Timer timer, object callback, tuple args) except -1
cdef object capture_context()
cdef object materialize_context(Timer timer)
cpdef int clear_callback(Timer timer) except -1
@cython.locals(call=Timer)
cdef Timer copy_call(Timer timer)
cpdef object invoke_callback(Timer timer)
