"""Detects coroutine functions, with fast paths for the common types of callable."""

import reprlib
from functools import partial
from inspect import CO_COROUTINE
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from tickwheel._errors import ArgumentTypeError

if TYPE_CHECKING:
    import cython
else:
    from tickwheel._core import cython_shim as cython

if not cython.compiled:
    get_code = attrgetter("__code__")


def is_coroutine_function(callback: Any) -> bool:
    """Whether calling `callback` creates a coroutine. Raises TypeError if `callback` is not callable."""
    if type(callback) is FunctionType:
        code = get_code(callback)
        return bool(code.co_flags & CO_COROUTINE)
    if type(callback) is MethodType:
        return is_coroutine_function(callback.__func__)
    if type(callback) is BuiltinFunctionType:
        return False
    if type(callback) is partial:
        return is_coroutine_function(callback.func)
    if not callable(callback):
        raise ArgumentTypeError(
            "fn", f"the callback must be callable, not {reprlib.repr(callback)}; pass the function, then its arguments"
        )
    if isinstance(callback, type):
        return False
    # Compiled functions and mocks have a __code__ too.
    flags = getattr(getattr(callback, "__code__", None), "co_flags", None)
    if isinstance(flags, int):
        return bool(flags & CO_COROUTINE)
    return type(type(callback).__call__) is FunctionType and is_coroutine_function(type(callback).__call__)
