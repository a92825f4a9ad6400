"""Batch functions on timers, built from a session's primitives. Each takes validated items with distinct keys."""

from collections.abc import Coroutine, Iterator
from typing import Any

from msgspec import structs

from tickwheel.durable._models import STATES, CancelResult
from tickwheel.durable._requests import compute_first_due_time
from tickwheel.durable._rows import Row, UpsertRequest
from tickwheel.durable._stores.protocol import Session
from tickwheel.durable._validation import MAX_BATCH_SIZE

MAX_BATCH_BYTES = 8 * 2**20


def split_into_batches(requests: list[UpsertRequest]) -> Iterator[list[UpsertRequest]]:
    """Batches of at most MAX_BATCH_SIZE rows and MAX_BATCH_BYTES, so that each locks the store only briefly."""
    for start in range(0, len(requests), MAX_BATCH_SIZE):
        yield from _split_by_size(requests[start : start + MAX_BATCH_SIZE])


def _split_by_size(requests: list[UpsertRequest]) -> list[list[UpsertRequest]]:
    if len(requests) == 1 or sum([len(request.body) for request in requests]) <= MAX_BATCH_BYTES:
        return [requests]
    middle = len(requests) // 2
    return _split_by_size(requests[:middle]) + _split_by_size(requests[middle:])


def upsert_timers(topic: str, requests: list[UpsertRequest], session: Session) -> Coroutine[Any, Any, list[int | Row]]:
    for request in requests:
        if request.wall_clock_recurrence is not None:
            return _upsert_at_store_time(topic, requests, session)
    return session.upsert_timers(topic, requests)


async def _upsert_at_store_time(topic: str, requests: list[UpsertRequest], session: Session) -> list[int | Row]:
    now_us = await session.now_us(requests[0].key)
    resolved_requests = []
    for request in requests:
        if request.wall_clock_recurrence is not None:
            due_us, due_offset_us = compute_first_due_time(request.wall_clock_recurrence, now_us)
            request = structs.replace(request, due_us=due_us, due_offset_us=due_offset_us)
        resolved_requests.append(request)
    return await session.upsert_timers(topic, resolved_requests)


async def restore_timers(topic: str, requests: list[UpsertRequest], session: Session) -> list[bool]:
    """False for each timer whose key exists."""
    return [isinstance(result, int) for result in await session.upsert_timers(topic, requests)]


async def restore_dead_letters(topic: str, requests: list[UpsertRequest], session: Session) -> list[bool]:
    return await session.insert_dead_letters(topic, requests)


async def reschedule_timers(topic: str, changes: list[tuple[str, int, bool]], session: Session) -> list[bool]:
    return await session.reschedule_timers(topic, changes)


async def cancel_timers(topic: str, keys: list[str], session: Session) -> list[CancelResult]:
    results: list[CancelResult] = []
    for deleted in await session.delete_timers(topic, keys, STATES):
        if deleted is None:
            results.append("not_found")
            continue
        state, is_repeat = deleted
        if state == "pending" or (state == "running" and is_repeat):
            results.append("cancelled")  # a future run was prevented
        else:
            results.append(state)
    return results


async def get_rows(topic: str, keys: list[str], session: Session) -> list[Row | None]:
    return await session.get_rows(topic, keys)
