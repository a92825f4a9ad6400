"""Must stay uncompiled: a native coroutine returns without raising StopIteration, and a compiled one does not."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


async def call_in_coroutine(function: Callable[[T], T], argument: T) -> T:
    return function(argument)
