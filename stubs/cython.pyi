"""The part of Cython's pure Python mode that the source uses."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

_T = TypeVar("_T")

compiled: bool
longlong = int

def critical_section(guarded: object) -> AbstractContextManager[None, None]: ...
def cast(target_type: type[_T], value: object) -> _T: ...
def cclass(cls: type[_T]) -> type[_T]: ...
def freelist(size: int) -> Callable[[_T], _T]: ...
