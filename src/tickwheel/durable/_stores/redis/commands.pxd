cimport cython

cdef Py_ssize_t _CACHED_LENGTH_COUNT
cdef list _LENGTH_PREFIXES

@cython.locals(encoded=bytes)
cpdef append_elements(list parts, elements)
