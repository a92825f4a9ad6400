cimport cython

@cython.final
cdef class Histogram:
    cdef readonly long long[400] counts
    cdef readonly long long max_ns
    cdef readonly double total_ns
    @cython.locals(bucket=int, scaled=cython.longlong)
    cpdef int record(self, long long duration_ns) except -1
