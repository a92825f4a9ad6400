cimport cython

from tickwheel._core.timer cimport ExtendedTimer

cdef int DONE

@cython.final
cdef class KeyIndex:
    cdef readonly dict chains
    cdef long long version
    cdef Py_ssize_t peak_size
    @cython.locals(timer=ExtendedTimer)
    cdef ExtendedTimer find(self, object key, object key_hash)
    @cython.locals(replaced=ExtendedTimer)
    cdef ExtendedTimer insert(self, ExtendedTimer timer)
    @cython.locals(previous=ExtendedTimer)
    cdef int remove(self, ExtendedTimer timer) except -1
