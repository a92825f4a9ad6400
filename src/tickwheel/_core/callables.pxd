cimport cython

# Returns a borrowed pointer: without a GIL, threads would contend for the reference count of the code object.
cdef extern from "Python.h":
    ctypedef struct PyCodeObject:
        int co_flags
    PyCodeObject *get_code "(PyCodeObject *)PyFunction_GET_CODE" (object function)

cdef int CO_COROUTINE
cdef object BuiltinFunctionType, FunctionType, MethodType, partial

cpdef bint is_coroutine_function(object callback) except -1
