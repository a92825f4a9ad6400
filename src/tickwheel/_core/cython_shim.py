"""Replaces the `cython` module in uncompiled code."""

from collections.abc import Callable
from threading import RLock
from typing import Any, TypeVar

from tickwheel._fork import ForkStage, register_fork_handlers

T = TypeVar("T")

compiled = False
longlong = int

# In compiled code, a critical section is a per-object lock or the GIL. Uncompiled code shares this one lock.
_lock: Any = RLock()
register_fork_handlers(
    ForkStage.CRITICAL_SECTION, before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def critical_section(_guarded: object) -> Any:
    return _lock


def in_critical_section() -> bool:
    """True in a signal handler or finalizer that interrupted a critical section, and so must not wait for threads."""
    return bool(_lock._is_owned())


def cast(target_type: object, value: Any) -> Any:
    return int(value) if target_type is longlong else value


def cclass(cls: type[T]) -> type[T]:
    """Default each annotated field to 0 or None, as in an extension type."""
    for field, annotation in cls.__annotations__.items():
        setattr(cls, field, 0 if annotation in ("int", "bool") else None)
    return cls


def freelist(_size: int) -> Callable[[T], T]:
    return lambda cls: cls
