cdef Py_ssize_t _HEADER_SIZE

cpdef bytes pack_record_tail(row)
cpdef unpack_record(bytes key, state, bytes record)
