"""Advances several operations in rounds, so that a store can run their primitives together.

A primitive queues its work and awaits `wait_for_round`. When every operation has finished or is waiting,
`run_interleaved` suspends, and the store, which is stepping it, does the queued work. No event loop takes part in this.
"""

from collections.abc import Callable, Coroutine, Generator, Sequence
from types import coroutine
from typing import Any, TypeVar

T = TypeVar("T")


@coroutine
def wait_for_round() -> Generator[None, None, None]:
    yield


async def run_interleaved(operations: Sequence[Callable[[T], Coroutine[Any, Any, Any]]], argument: T) -> list[Any]:
    """Advance each operation once in each round, in order. Return the result or the Exception of each."""
    results: list[Any] = [None] * len(operations)
    coroutines: dict[int, Coroutine[Any, Any, Any]] = {}
    indexes: Sequence[int] = range(len(operations))
    while True:
        suspended_indexes = []
        for index in indexes:
            try:
                if index not in coroutines:
                    coroutines[index] = operations[index](argument)
                coroutines[index].send(None)
                suspended_indexes.append(index)
            except StopIteration as stop:
                results[index] = stop.value
            except Exception as error:
                results[index] = error
        if not suspended_indexes:
            return results
        indexes = suspended_indexes
        await wait_for_round()
