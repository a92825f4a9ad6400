cimport cython

cdef long long MAX_KEY_BYTES, MAX_PAYLOAD_DEPTH

cpdef check_key(object key)
cpdef check_prefix(object text, object field=*)
cpdef to_builtin_str(object text)
cpdef long long check_payload(object value, long long depth, long long remaining_bytes) except -1
@cython.locals(delay_seconds=double)
cpdef parse_delay_us(object delay, object field=*)
